"""The paths and bodies of the three providers' batches."""

import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple
from urllib.parse import quote, unquote

import msgspec

from runfold.producers.adapters.wire.shapes import count, dig, label
from runfold.schemas.batches import digest_of, sum_of
from runfold.schemas.payloads import Batch
from runfold.schemas.vocabulary import BatchApi, BatchEnding

OUTPUT: Final = "output"
ERRORS: Final = "errors"

_OPENAI_CREATE: Final = re.compile(r"/(?:v1|openai)/batches$")
_GEMINI_CREATE: Final = re.compile(r"/(?:models|tunedModels)/(?P<model>[^/]+):batchGenerateContent$")
_NAMES_OBJECT: Final = re.compile(
    r"/(?:batches/(?P<batch>[^/:]+)(?:[/:]cancel|/results)?|files/(?P<file>[^/:]+)(?:/content|:download))$"
)
_OPENAI_ENDINGS: Final[dict[str | None, str]] = {
    "completed": BatchEnding.FINISHED,
    "failed": BatchEnding.FAILED,
    "cancelled": BatchEnding.CANCELLED,
    "expired": BatchEnding.EXPIRED,
}
_GEMINI_ENDINGS: Final[dict[str, str]] = {
    "SUCCEEDED": BatchEnding.FINISHED,
    "FAILED": BatchEnding.FAILED,
    "CANCELLED": BatchEnding.CANCELLED,
    "EXPIRED": BatchEnding.EXPIRED,
}
_ANTHROPIC_COUNTS: Final = ("processing", "succeeded", "errored", "canceled", "expired")


def created_by(method: str, path: str, headers: Mapping[str, str]) -> BatchApi | None:
    """Returns the API of a request that creates a batch which can be followed."""
    if method != "POST":
        return None
    if path.endswith("/messages/batches"):
        return BatchApi.ANTHROPIC
    if _OPENAI_CREATE.search(path) or (path.endswith("/batches") and "OpenAI/" in headers.get("user-agent", "")):
        return BatchApi.OPENAI
    return BatchApi.GEMINI if _GEMINI_CREATE.search(unquote(path)) else None


def model_in(path: str) -> str | None:
    return label(match["model"]) if (match := _GEMINI_CREATE.search(unquote(path))) else None


def object_in(path: str) -> str | None:
    """Returns the id of the batch or the file that a request may be about."""
    match = _NAMES_OBJECT.search(path.replace("%3A", ":"))
    return label(unquote(match["batch"] or match["file"])) if match else None


class Paths(NamedTuple):
    """Where one batch is served. They follow from the path that created it, and never from a URL in a reply."""

    api: str
    created_at: str
    batch_id: str

    @property
    def _root(self) -> str:
        if self.api == BatchApi.GEMINI:
            return _GEMINI_CREATE.sub("", self.created_at.replace("%3A", ":"))
        return self.created_at.removesuffix("/batches")

    @property
    def status(self) -> str:
        return f"{self._root}/batches/{quote(self.batch_id, safe='')}"

    @property
    def cancel(self) -> str:
        return self.status + (":cancel" if self.api == BatchApi.GEMINI else "/cancel")

    def results(self, file_id: str) -> str:
        """Returns the path of a source. Gemini's inline results come with the status."""
        if not file_id:
            return f"{self.status}/results" if self.api == BatchApi.ANTHROPIC else self.status
        action = ":download" if self.api == BatchApi.GEMINI else "/content"
        return f"{self._root}/files/{quote(file_id, safe='')}{action}"

    def serves(self, path: str, file_id: str) -> bool:
        """Returns whether this is a source's path. Google redirects a download to the same path under /download."""
        own = self.results(file_id)
        return path == own or (self.api == BatchApi.GEMINI and path.replace("/download/", "/", 1) == own)


# The items stay slices of the body, which may be larger than memory.
class _AskedItem(msgspec.Struct, gc=False):
    custom_id: str


class _AnthropicRequest(msgspec.Struct):
    requests: list[_AskedItem]


class _GeminiItems(msgspec.Struct, rename="camel"):
    requests: list[msgspec.Raw] = []
    inlined_responses: list[msgspec.Raw] = []


class _GeminiPlace(msgspec.Struct, rename="camel"):
    requests: _GeminiItems | None = None
    inlined_responses: _GeminiItems | None = None
    responses_file: str | None = None


class _GeminiBatch(msgspec.Struct, rename="camel"):
    state: str | None = None
    batch_stats: Any = None
    input_config: _GeminiPlace | None = None
    output: _GeminiPlace | None = None


class _GeminiBody(msgspec.Struct):
    name: str | None = None
    batch: _GeminiBatch | None = None
    metadata: _GeminiBatch | None = None
    response: _GeminiPlace | None = None
    error: Any = None


class Status(NamedTuple):
    """What a reply says of its batch."""

    batch_id: str | None
    batch: Batch
    error: Any = None
    inline: list[msgspec.Raw] | None = None


def asked_in(api: BatchApi, body: Any) -> Batch:
    """Returns what the body of a request says of its items. That is nothing if they are in a file."""
    try:
        if api == BatchApi.ANTHROPIC:
            items = msgspec.json.decode(body, type=_AnthropicRequest).requests
            return Batch(total=len(items), ids=sum_of(digest_of(each.custom_id) for each in items))
        if api == BatchApi.GEMINI:
            batch = msgspec.json.decode(body, type=_GeminiBody).batch
            if batch and batch.input_config and batch.input_config.requests:
                return Batch(total=len(batch.input_config.requests.requests))
    except (ValueError, RecursionError):
        pass
    return Batch()


def input_file_in(api: BatchApi, body: Any) -> str | None:
    try:
        return label(dig(msgspec.json.decode(body), "input_file_id")) if api == BatchApi.OPENAI else None
    except (ValueError, RecursionError):
        return None


def status_in(api: str, body: Any) -> Status | None:
    """Returns what a reply's body says, or None if it names no batch."""
    try:
        if api == BatchApi.GEMINI:
            status = _of_gemini(msgspec.json.decode(body, type=_GeminiBody))
        else:
            status = (_of_openai if api == BatchApi.OPENAI else _of_anthropic)(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        return None
    return status if status.batch_id else None


def _of_openai(body: Any) -> Status:
    status = label(dig(body, "status"))
    batch = Batch(status=status, ending=_OPENAI_ENDINGS.get(status), endpoint=label(dig(body, "endpoint")))
    if batch.ending:
        files = {OUTPUT: label(dig(body, "output_file_id")), ERRORS: label(dig(body, "error_file_id"))}
        batch.sources = {source: file_id for source, file_id in files.items() if file_id}
        batch.total = count(dig(body, "request_counts", "total"))
    errors = dig(body, "errors", "data")
    return Status(label(dig(body, "id")), batch, errors[0] if isinstance(errors, list) and errors else None)


def _of_anthropic(body: Any) -> Status:
    batch = Batch(status=label(dig(body, "processing_status")))
    if batch.status == "ended":
        counts = {name: count(dig(body, "request_counts", name)) or 0 for name in _ANTHROPIC_COUNTS}
        batch.total, batch.sources = count(sum(counts.values())), {OUTPUT: ""}
        batch.ending = BatchEnding.EXPIRED if counts["expired"] else BatchEnding.FINISHED
        if counts["canceled"]:
            batch.ending = BatchEnding.CANCELLED
    return Status(label(dig(body, "id")), batch)


def _of_gemini(body: _GeminiBody) -> Status:
    about, inline = body.metadata or _GeminiBatch(), None
    status = label(about.state)
    batch = Batch(status=status, ending=_GEMINI_ENDINGS.get((status or "").partition("_STATE_")[2]))
    if batch.ending:
        total = dig(about.batch_stats, "requestCount")  # Google's JSON has a 64-bit integer as a string.
        batch.total = count(int(total) if isinstance(total, str) and total.isdecimal() else total)
        places = (each for each in (about.output, body.response) if each and each != _GeminiPlace())
        place = next(places, _GeminiPlace())
        if file_id := label((place.responses_file or "").removeprefix("files/")):
            batch.sources = {OUTPUT: file_id}
        elif place.inlined_responses:
            batch.sources, inline = {OUTPUT: ""}, place.inlined_responses.inlined_responses
    return Status(label((body.name or "").removeprefix("batches/")), batch, body.error, inline)


def error_in(body: Any) -> Any:
    """Returns the error in the body of a refusal."""
    try:
        return dig(msgspec.json.decode(body), "error")
    except (ValueError, RecursionError):
        return None
