"""Which API an SDK's method calls, and the one conversation form that needs an SDK's own types."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.gemini_generate_content import GenerateContentConversation
from runfold.producers.adapters.registry import APIS, conversation_form, model_apis
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.tap._genai import contents_of
from runfold.schemas import Api
from runfold.util.versions import require
from runfold.workflows.errors import WorkflowError


class _GenaiConversation(GenerateContentConversation):
    """Google's SDK takes and gives typed objects for generateContent, and adapters import no SDK."""

    def with_tools(self, settings: Json, tools: list[Json]) -> Json:
        from google.genai import types

        given = settings.get("config") or {}
        config = types.GenerateContentConfig(**given) if isinstance(given, Mapping) else given
        declarations = [each for tool in tools for each in tool["function_declarations"]]
        ours = [types.Tool(function_declarations=declarations)] if declarations else []
        # The SDK would run functions by its own judgement of a reply.
        manual = types.AutomaticFunctionCallingConfig(disable=True)
        changes = {"tools": [*(config.tools or ()), *ours] or None, "automatic_function_calling": manual}
        return settings | {"config": config.model_copy(update=changes)}

    def wire_body(self, settings: Json) -> Json:
        from google.genai import types
        from pydantic import TypeAdapter

        config = dict(settings["config"])
        if isinstance(schema := config["response_schema"], types.Schema):
            config["response_schema"] = self.dump(schema)
        elif schema is not None and not isinstance(schema, Mapping):
            config["response_schema"] = TypeAdapter(schema).json_schema()
        return {"generationConfig": config}

    def as_items(self, conversation: Any) -> list[Any]:
        return [self.dump(content) for content in contents_of(conversation)]

    def reply_items(self, body: Json) -> list[Json]:
        from google.genai import types

        # The SDK drops a field that it does not know from a reply, and refuses one in a request.
        known = [types.Content.model_validate(each, extra="ignore") for each in super().reply_items(body)]
        return [{"role": "model"} | self.dump(each) for each in known]


_WITH_SDK_TYPES: Final[dict[str, ConversationForm]] = {_GenaiConversation.api: _GenaiConversation()}


def form_of(create: Callable[..., Any], api: str | None) -> ConversationForm:
    """Returns the conversation form of `api`, or without one, of the API that the SDK's method `create` calls."""
    if api is None:
        api = _api_of(create)
    elif api not in model_apis():
        raise WorkflowError(f"There is no API {api!r:.50}. Choose one of {', '.join(Api)}.")
    if _owner_of(create).__module__.startswith("google.genai."):
        require_sdk_for(api)
    return _WITH_SDK_TYPES.get(api) or conversation_form(api)


def require_sdk_for(api: str) -> None:
    """Raises UsageError if the installed SDK speaks an earlier form of the API than its adapter reads."""
    if api == Api.GEMINI_INTERACTIONS:
        require("google-genai", "2.0", "Gemini's Interactions API")


def require_sdk_to_continue() -> None:
    """Raises UsageError if a reply that Gemini paused stayed so because the SDK cannot continue it."""
    require("google-genai", "3.0", "Continuing a reply that Gemini paused")


def for_streaming(form: ConversationForm, create: Callable[..., Any], request: Json) -> tuple[Callable[..., Any], Json]:
    """Returns the method and the arguments by which the SDK takes `stream=True`."""
    if (streaming := form.sdk_method.streaming) is None:
        return create, request | form.stream_arguments(request) if request.get("stream") else request
    method = _beside(create, streaming) if request.get("stream") else None
    return method or create, {name: value for name, value in request.items() if name != "stream"}


def job_fetcher(form: ConversationForm, create: Callable[..., Any]) -> Callable[[str], Any] | None:
    """Returns the SDK's method that fetches a background job, unless `create` is a wrapper."""
    return _beside(create, form.sdk_method.polling) if form.sdk_method.polling else None


def _beside(create: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    return getattr(getattr(create, "__self__", None), name, None)


def _owner_of(create: Callable[..., Any]) -> type:
    return type(getattr(create, "__self__", None))


def _api_of(create: Callable[..., Any]) -> str:
    owner, name = _owner_of(create), getattr(create, "__name__", None)
    for form in filter(None, (spec.conversation for spec in APIS.values())):
        method = form.sdk_method
        owner_name = owner.__name__.removesuffix("Resource")  # As google-genai before 2.9 names it.
        is_owner = owner.__module__.startswith(method.module) and owner_name.endswith(method.owner)
        if is_owner and name is not None and name in (method.path.rpartition(".")[2], method.streaming):
            return form.api
    raise WorkflowError(
        f"The loop cannot tell which API {name or type(create).__name__} calls. Give it the SDK's own method, such as "
        f"client.responses.create, or say api=: one of {', '.join(Api)}."
    )
