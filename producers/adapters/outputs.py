"""The structured output that a request asks for, and whether a reply's text is that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from runfold.producers.adapters.jsontext import parses
from runfold.producers.adapters.requests import Body, either
from runfold.producers.adapters.shapes import dig, objects
from runfold.schemas import Api

_JSON_FORMATS: Final = ("json_schema", "json_object")
_JSON_MEDIA_TYPES: Final = ("application/json", "APPLICATION_JSON")


class Judgement(NamedTuple):
    """The payload, or else the code and the message of what is wrong."""

    payload: str | None
    code: str | None = None
    message: str | None = None


@dataclass(frozen=True, slots=True)
class Wanted:
    """One JSON text."""

    schema: Any = None
    is_google: bool = False
    lead: str = ""
    """The text that the request has the model go on from."""

    def judge(self, texts: Iterable[str]) -> Judgement:
        """The payload is the first of the texts that parses."""
        texts = list(texts)
        if (payload := next(filter(parses, [self.lead + texts[0], *texts] if self.lead else texts), None)) is None:
            return Judgement(None, "not_json", "The output is not one whole JSON text.")
        if self.schema is None:
            return Judgement(payload)
        from runfold.producers.adapters.validating import Unchecked, misfit

        try:
            fault = misfit(self.schema, payload, is_google=self.is_google)
        except Unchecked as cause:
            return Judgement(None, "schema_unusable", f"The request's schema could not be checked: {cause}.")
        if fault is not None:
            return Judgement(None, "schema_mismatch", f"The output does not fit the request's schema: {fault}.")
        return Judgement(payload)


def wanted_by(api: Api, body: Body) -> Wanted | None:
    """None also for the rest of a reply that a token continues, since its beginning is not in the request."""
    match api:
        case Api.OPENAI_RESPONSES:
            form = dig(body, "text", "format")
            return Wanted(dig(form, "schema")) if dig(form, "type") in _JSON_FORMATS else None
        case Api.OPENAI_CHAT:
            form = dig(body, "response_format")
            schema = dig(form, "json_schema", "schema")
            if dig(form, "type") not in _JSON_FORMATS:
                return None
            return Wanted(dig(form, "schema") if schema is None else schema)
        case Api.ANTHROPIC_MESSAGES:
            form = dig(body, "output_config", "format") or dig(body, "output_format")
            if dig(form, "type") not in _JSON_FORMATS or dig(body, "resumption", "token"):
                return None
            return Wanted(dig(form, "schema"), lead=_lead(body))
        case Api.GEMINI_INTERACTIONS:
            return None if dig(body, "continuation_token") else _of_interaction(body)
        case Api.GEMINI_GENERATE_CONTENT:
            config = either(body, "generationConfig", "generation_config")
            goes_on = any(either(at, "continuationToken", "continuation_token") for at in (body, config))
            return None if goes_on else _of_generation(config)


def _lead(body: Body) -> str:
    """A prefill, or the text at which a turn was paused."""
    for last in objects(dig(body, "messages"))[-1:]:
        if last.get("role") == "assistant":
            content = last.get("content")
            text = content if isinstance(content, str) else dig((objects(content) or [{}])[-1], "text")
            return text if isinstance(text, str) else ""
    return ""


def _of_interaction(body: Body) -> Wanted | None:
    given = dig(body, "response_format")
    for form in [given, *objects(given)]:
        if dig(form, "mime_type") in _JSON_MEDIA_TYPES:
            return Wanted(dig(form, "schema"), is_google=True)
    kind = dig(given, "type")
    is_format = not isinstance(given, dict) or kind in ("text", "image", "audio", "video")
    if kind in ("object", "array", "OBJECT", "ARRAY") or dig(body, "response_mime_type") in _JSON_MEDIA_TYPES:
        return Wanted(dig(given, "schema") if is_format else given, is_google=True)
    return None


def _of_generation(config: Any) -> Wanted | None:
    given = either(config, "responseFormat", "response_format")
    for form in (dig(each, "text") for each in [given, *objects(given)]):
        if either(form, "mimeType", "mime_type") in _JSON_MEDIA_TYPES:
            return Wanted(dig(form, "schema") or either(form, "jsonSchema", "json_schema"), is_google=True)
    if either(config, "responseMimeType", "response_mime_type") not in _JSON_MEDIA_TYPES:
        return None
    schema = either(config, "responseJsonSchema", "response_json_schema")
    return Wanted(schema or either(config, "responseSchema", "response_schema"), is_google=True)
