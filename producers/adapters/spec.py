"""`ApiSpec`, in which an API describes itself to the rest of runfold. See `docs/internals/adding-an-api.md`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from runfold.producers.adapters import request_body
from runfold.producers.adapters.base import Adapter
from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.output_schema.output import OutputFormat
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route, SessionPath
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.providers import JobRoutes
from runfold.schemas import AgentApi, Api, Request, Usage

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm


def _never(*_: object) -> bool:
    return False


def _nothing(*_: object) -> None:
    return None


def tool_by_type(tool: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Returns the one tool of an item of `tools` that names it by its `type`, as most APIs do."""
    return [(tool.get("type") or "custom", tool)]


def _unchanged(body: Json, code: str) -> Json:
    return body


class SessionRoutes(NamedTuple):
    """The routes of an API whose provider keeps the conversation in an agent session."""

    path: re.Pattern[str]
    """It has the groups `id` and `rest`, which is what follows the id."""
    stream: str
    """The `rest` that streams the session's events."""
    read_list: Callable[[str, str, Mapping[str, str]], SessionPath | None]
    """Given the id, the `rest` and the query of any other GET, returns the list that it asks for."""
    sent: Callable[[Json], Json]
    """Returns what a request's body says to the agent, as `instructions` and `input` in any model API's shapes."""


class ReplyFiles(NamedTuple):
    """How the images and other files that a model makes are found. Only the reply's frames hold them."""

    parts_in: Callable[[Json], Iterable[Json]]
    """Returns the files in a frame or a body, as the parts that a request would give."""
    tool: str | None = None
    """The hosted tool that makes them, if the model itself does not."""


@dataclass(frozen=True)
class RequestSigns:
    """How an API's requests are told from an application's other traffic, when no provider's SDK sent them."""

    common_path: re.Pattern[str] | None = None
    """A path that other services have too. A request to it counts only if its body has a model and an input."""
    key_header: str | None = None
    """A header with which any request on the API's routes counts."""
    id_prefix: str | None = None
    """A poll, resume or cancel counts if its id begins with this."""
    sdk_only: bool = False
    """No request counts unless it has the headers of a provider's SDK."""


@dataclass(frozen=True)
class ReplySigns:
    """How a saved body or frame shows its API. Each test is tried on every API before the next test is."""

    is_reply: Callable[[Json], bool] = _never
    resembles_reply: Callable[[Json], bool] = _never
    is_error: Callable[[Json], bool] = _never


@dataclass(frozen=True)
class ErrorEvent:
    """How the gateway reports an error of its own in a stream whose status it has already sent."""

    is_named: bool = False
    """The frame has the line `event: error`."""
    data: Callable[[Json, str], Json] = _unchanged
    """Given the provider's form of the error and its code, returns the frame's data."""
    is_raised: bool = True
    """The SDK raises the event as an error. If it does not, the gateway also breaks the connection."""


@dataclass(frozen=True, kw_only=True)
class ApiSpec:
    """All that is particular to one API. Recording needs only the first five fields."""

    api: Api | AgentApi
    revision: str
    """Raise it when the same bytes would give other drafts."""
    adapter: type[Adapter]
    read_usage: Callable[[Json], Usage]
    """Normalises the counts that the adapter gives to `DraftWriter.meter`."""
    create_paths: tuple[re.Pattern[str], ...] = ()
    """How the paths end to which a call is posted. They may have the groups `model`, `streamed` and `compaction`."""

    # Other routes.
    jobs: JobRoutes | None = None
    session: SessionRoutes | None = None

    # Detection.
    request_signs: RequestSigns = RequestSigns()
    reply_signs: ReplySigns = ReplySigns()

    # What a request's body says.
    describe: Callable[[Request, Route, Body], None] = _nothing
    """Sets `continues` and `stored` on the record of a request that creates a call."""
    input_fields: tuple[str, ...] = ("messages", "input", "contents")
    """Where the input digest looks for the conversation. If it finds none, it digests the whole body."""
    output_limit: Callable[[Body], int | None] = request_body.output_limit
    output_format: Callable[[Body], OutputFormat | None] = _nothing
    """Returns the structured output that the request asks for."""
    continuation_token: Callable[[Body], Any] = _nothing
    """Returns a string if the request continues a reply that it does not hold."""

    # Tools that the provider runs.
    tool_fields: Callable[[Body], Body] = lambda body: body
    """Returns `tools`, `tool_choice` and the like as Messages spells them, for an API that keeps them elsewhere."""
    offered_tools: Callable[[Mapping[str, Any]], Iterable[tuple[Any, Any]]] = tool_by_type
    """Returns the name and the options of each tool in one item of a request's `tools`."""
    always_searches: Callable[[Body], bool] = _never
    """Returns whether the request's model searches the web without being offered a tool."""
    batch_calls: Callable[[Body], list[Any] | None] = _nothing
    """Returns the bodies of the calls in a request that creates a batch, or None if it is not this API's batch."""
    shows_mcp_calls: bool = False
    """A reply shows every call of an MCP server, so a whole reply without one proves that none ran."""

    # Streams.
    continues_after_terminal: bool = False
    """Frames with usage may follow the terminal event."""
    streams_json_array: bool = False
    """A stream may be one JSON array, and each of its chunks looks like a whole reply."""
    litellm_stops_early: bool = False
    """LiteLLM's sync client stops reading at the stop reason, before the terminal event."""
    error_event: ErrorEvent = ErrorEvent()

    # Reading and writing a conversation.
    conversation: ConversationForm | None = None
    """The ready loop, `ToolContract.render` and portable requests need it."""
    portable: Callable[[], type["PortableForm"]] | None = None
    """Imports the API's form of portable requests. That needs pydantic models, which recording does without."""
    stored_inputs: tuple[str, ...] = ()
    """The fields that name a prompt or a cached history, which the provider puts before the request's own."""
    reply_files: ReplyFiles | None = None
