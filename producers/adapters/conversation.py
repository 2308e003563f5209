"""How an API spells a conversation. It is all JSON as on the wire, so a recorded reply serves like a live one."""

import base64
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Final, Literal, NamedTuple

from runfold.producers.adapters.wire.shapes import Json
from runfold.schemas import Api

APPROVAL_REQUEST: Final = "mcp_approval_request"
UNSIGNED: Final = base64.b64encode(b"skip_thought_signature_validator").decode()
"""Gemini refuses a turn whose first call has no thought signature. Google documents this one for foreign calls."""


class SdkMethod(NamedTuple):
    """The method of the provider's SDK that creates a call."""

    path: str
    """From the client, such as `responses.create`."""
    module: str | tuple[str, ...]
    """How the module of the method's class begins."""
    owner: str
    """How the name of that class ends."""
    streaming: str | None = None
    """The name of that class's method that streams, if this one takes no `stream=True`."""
    polling: str | None = None
    """The name of that class's method that fetches a background job by its id."""


class ToolAnswer(NamedTuple):
    """What the model is told of one of its tool requests."""

    tool: str
    call_id: str | None
    content: str
    output_json: str | None
    """None unless the tool gave an output."""
    is_error: bool
    message: str


class ConversationForm(ABC):
    """One API's way to offer tools, to carry a reply into the next request, and to answer tool requests."""

    api: ClassVar[Api]
    sdk_method: ClassVar[SdkMethod]
    key: ClassVar[str]
    """The argument that holds the conversation."""
    links: ClassVar[tuple[str, ...]] = ()
    """The arguments that name state which the provider holds."""
    answerable: ClassVar[tuple[str, ...] | None] = None
    """The types of tool request that take a text for an answer, if not all do."""
    pause_continued_by: ClassVar[Literal["loop", "sdk"] | None] = None
    """Who sends the request that continues a paused reply."""

    @abstractmethod
    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        """Returns the item of a request's `tools` that offers a function."""

    @abstractmethod
    def reply_items(self, body: Json) -> list[Json]:
        """Returns what a reply adds to the conversation, unchanged."""

    @abstractmethod
    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        """Returns the items that answer a reply's `items`. `results` has one for each tool request, in order."""

    @abstractmethod
    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        """Returns a conversation that ends with this function call, as if the model had made it last."""

    @abstractmethod
    def assemble(self, frames: Sequence[Json]) -> Json:
        """Returns the body that a streamed reply would have had, unstreamed. It need not make sense of a cut one."""

    def stream_arguments(self, settings: Json) -> Json:
        """Returns what to add to the SDK's arguments so that a stream reports all that a whole reply does."""
        return {}

    def with_result(self, items: list[Any], call_id: str, arguments: Json, answer: ToolAnswer) -> list[Any]:
        """Returns a conversation that ends with a call and its result, since no API takes a result by itself."""
        call = self.with_call([], call_id, answer.tool, arguments)
        result = self.answer_items(call, [answer._replace(call_id=call_id)])
        return [*self.with_call(items, call_id, answer.tool, arguments), *result]

    def with_tools(self, settings: Json, tools: list[Json]) -> Json:
        """Returns the SDK's arguments, with these tools after their own."""
        offered = [*(settings.get("tools") or ()), *tools]
        return settings | {"tools": offered} if offered else settings

    def wire_body(self, settings: Json) -> Json:
        """Returns enough of the request's body to tell what output it asks for."""
        return {**settings, **(settings.get("extra_body") or {})}

    def is_reply(self, reply: Any) -> bool:
        """Returns whether `dump` takes what the SDK's method returned."""
        return hasattr(reply, "model_dump")

    def dump(self, reply: Any) -> Json:
        """Returns an object of the SDK as JSON."""
        body: Json = reply.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        return body

    def sdk_arguments(self, request: Json) -> Json:
        """Returns a request's JSON as the SDK's method takes it."""
        return request

    def stream_of(self, reply: Any) -> Any:
        """Returns the stream in what the SDK's method returned, or that itself if it holds none."""
        return reply

    def as_items(self, conversation: Any) -> list[Any]:
        """Returns a conversation as a list, in whichever form the SDK was given it."""
        return [{"role": "user", "content": conversation}] if isinstance(conversation, str) else list(conversation)

    def next_links(self, links: Json, body: Json) -> tuple[Json, bool]:
        """Returns the links of the request after this reply, and whether the provider holds the whole conversation."""
        return links, False


def call_ids(calls: list[Json], key: str) -> list[str]:
    """Returns the calls' ids, and first gives one to a call that has none: some servers want one in its answer."""
    for call in calls:
        call[key] = call.get(key) or f"call_{secrets.token_hex(8)}"
    return [call[key] for call in calls]


def last_message(items: list[Any], role: str) -> tuple[list[Any], Json]:
    """Returns the items before a last message of this role, and that message. If there is none, it is a new one."""
    if items and isinstance(items[-1], dict) and items[-1].get("role") == role:
        return items[:-1], items[-1]
    return items, {"role": role}
