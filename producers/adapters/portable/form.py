"""`PortableForm`: how one API spells a portable request, and reads a recorded one back."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Final, Protocol
from urllib.parse import quote, unquote

from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.portable.instructions import opening_messages, rewritten, text_in
from runfold.producers.adapters.portable.parts import Media, Message
from runfold.producers.adapters.portable.reply_writer import ReplyWriter
from runfold.producers.adapters.portable.transcript import Transcript
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.wire.shapes import Json

COMMON_IMAGES: Final = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MODEL_IN_PATH: Final = re.compile(
    r"/(?:models?|deployments)/(.+?)(?:(?::|%3A)[A-Za-z]+$|/invoke[^/]*$|/chat/completions$)"
)


class Capability(StrEnum):
    """What not every API has. None is used unless the request names it."""

    HOSTED_SEARCH = "hosted_search"
    CODE_EXECUTION = "code_execution"
    SERVER_STATE = "server_state"
    BACKGROUND = "background"
    CITATIONS = "citations"
    PROMPT_CACHING = "prompt_caching"
    MANAGED_AGENTS = "managed_agents"


_HOSTED: Final = frozenset({Capability.HOSTED_SEARCH, Capability.CODE_EXECUTION})


class PortableTool(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def parameters(self) -> Json: ...


class HeldReply(Protocol):
    @property
    def id(self) -> str: ...


class PortableRequest(Protocol):
    """What a form reads of a `runfold.rollout.portable.Request`."""

    @property
    def instructions(self) -> str | None: ...
    @property
    def messages(self) -> Sequence[Message]: ...
    @property
    def media(self) -> Sequence[Media]: ...
    @property
    def output_schema(self) -> Json | None: ...
    @property
    def tools(self) -> Sequence[PortableTool]: ...
    @property
    def tool_choice(self) -> str: ...
    @property
    def required_tool(self) -> str | None: ...
    @property
    def parallel_tool_calls(self) -> bool: ...
    @property
    def stop(self) -> Sequence[str]: ...
    @property
    def max_output_tokens(self) -> int | None: ...
    @property
    def capabilities(self) -> frozenset[Capability]: ...
    @property
    def continues(self) -> HeldReply | None: ...
    @property
    def is_stored(self) -> bool: ...


class PortableForm(ABC):
    """Options are further arguments of the SDK's method. A path names one of them, with dots between its keys."""

    writer: ClassVar[type[ReplyWriter]]
    """Spells a reply that another API gave."""
    capabilities: ClassVar[frozenset[Capability]]
    media_types: ClassVar[Mapping[str, tuple[str, ...] | None]]
    """By modality. None where the API's own list is open."""
    hosted: ClassVar[Mapping[Capability, Json]] = {}
    """The tool that gives a capability."""
    reserved: ClassVar[Mapping[str, str]] = {}
    """Options that only a field of the request may set: the option's path, and that field."""
    gated: ClassVar[Mapping[str, Capability]] = {}
    """Options that switch a capability on."""
    undoing: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Options' values that would take away something of any request."""
    tools_at: ClassVar[str] = "tools"
    """The path of the tools."""
    fetches_gs_urls: ClassVar[bool] = False
    cites_documents: ClassVar[bool] = False
    """It cites the documents that it is given, and not only what a search found."""
    shows_searches: ClassVar[bool] = True
    """A reply shows a hosted search as a tool call, and not only by its citations."""
    instructions_at: ClassVar[str | None] = None
    """The argument that holds the instructions, unless only messages do."""
    max_stop_sequences: ClassVar[int | None] = None
    client_arguments: ClassVar[tuple[str, ...]] = ("extra_headers", "extra_query")
    """Arguments of the SDK's method that reach the provider outside the body."""
    storing_option: ClassVar[str | None] = None
    """An option that has the provider keep content, and that no capability gates."""
    extra_body_replaces: ClassVar[bool] = True
    """The SDK replaces a whole argument by its namesake in `extra_body`."""
    events_to_first_delta: ClassVar[int] = 1
    """How many events of a plain stream must be read to reach its first delta."""

    def __init__(self, conversation: ConversationForm) -> None:
        self.api, self.key, self._conversation = conversation.api, conversation.key, conversation

    @property
    def instructions_in_messages(self) -> bool:
        return self.instructions_at is None

    @abstractmethod
    def arguments(self, request: PortableRequest, model: str) -> Json:
        """Returns the arguments of the SDK's method, for a request whose messages have been arranged."""

    @abstractmethod
    def read(self, transcript: Transcript, body: Json) -> None:
        """Adds the instructions and the conversation of a recorded request to the transcript."""

    def body(self, arguments: Json, as_json: Callable[[Json], Json] = dict) -> Json:
        """Returns the body that the SDK sends for these arguments. A body is returned as it is."""
        outside = (*self.client_arguments, "timeout", "automatic_continuation")
        sent = as_json({name: value for name, value in arguments.items() if name not in outside})
        return {name: value for name, value in self._conversation.wire_body(sent).items() if name != "extra_body"}

    def path_with(self, path: str, model: str) -> str:
        """Returns a request's path with this model, if it names one, as Google's, Bedrock's and Azure's do."""
        if not (found := _MODEL_IN_PATH.search(path)) or unquote(found[1]) == model.removeprefix("models/"):
            return path
        return path[: found.start(1)] + quote(model.removeprefix("models/"), safe="@") + path[found.end(1) :]

    def streams_as_array(self, route: Route, query: str) -> bool:
        """Returns whether a request's reply is streamed as one JSON array, and not as events."""
        return False

    def outside_body(self, arguments: Json) -> list[str]:
        """Returns the arguments that matter to the provider, and that `body` leaves out."""
        return [name for name in self.client_arguments if arguments.get(name)]

    def for_other_client(self, arguments: Json) -> Json:
        """Returns the SDK's arguments without those that may hold a key, an address or an account of their own."""
        return {name: value for name, value in arguments.items() if name not in self.client_arguments}

    def unpacked(self, arguments: Json) -> Json:
        """Returns the SDK's arguments with a table in place of any object that holds several of them."""
        return arguments

    def instructions_in(self, given: Json) -> str | None:
        """Returns the instructions that come before the conversation, in a body or in the SDK's arguments."""
        messages = opening_messages(given.get(self.key))
        return text_in([given.get(self.instructions_at or ""), *(each["content"] for each in messages)])

    def saying(self, given: Json, instructions: str | None, *, is_body: bool) -> Json:
        """Returns a body or the SDK's arguments with these instructions. If it has them, it is no copy."""
        table = given if is_body else self.unpacked(given)
        old, new = self.instructions_in(table) or "", instructions or ""
        return given if old == new else self.with_instructions(table, old, new, is_body=is_body)

    def with_instructions(self, given: Json, old: str, new: str, *, is_body: bool) -> Json:
        """Returns a copy with other instructions, in the first place that had any."""
        field, messages = self.instructions_at or "", opening_messages(given.get(self.key))
        content = rewritten([given.get(field), *(each["content"] for each in messages)], old, new)
        result = {name: value for name, value in given.items() if name != field}
        if messages:
            result[self.key] = list(given[self.key][len(messages) :])
        if content and field and (not messages or (given.get(field) and isinstance(content, str))):
            result[field] = content
        elif content and self.key in given:
            first = messages[0] if messages else {"role": "system"}
            if first.get("type") == "system_input" and isinstance(content, str):
                content = [{"type": "text", "text": content}]
            result[self.key] = [{**first, "content": content}, *self._conversation.as_items(result[self.key])]
        return result

    def functions_in(self, tool: Json) -> list[Json]:
        """Returns the functions that one item of a recorded request's `tools` declares."""
        return [tool.get("function", tool)] if tool.get("type") == "function" or "input_schema" in tool else []

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        """Yields what it cannot do, beyond its modalities and capabilities. Each text follows the API's name."""
        yield from ()

    def caveats(self, request: PortableRequest) -> Iterator[str]:
        """Yields what is weaker on this API than the request asks, and yet no reason to refuse."""
        yield from ()

    def normalized(self, options: Json) -> Json:
        """Returns the options in one spelling, where the SDK takes several."""
        return options

    def unsafe_options(self, options: Json) -> Iterator[str]:
        """Yields a sentence for each option of this SDK that no request may have."""
        yield from ()

    def extra_body(self, options: Json) -> Any:
        """Returns what the options put straight into the request's body, in the shape of options."""
        return options.get("extra_body")

    def refused_tools(
        self, request: PortableRequest, keywords: tuple[str, ...], beyond: Callable[[Json], list[str]]
    ) -> Iterator[str]:
        for tool in request.tools:
            if found := [keyword for keyword in keywords if keyword in tool.parameters]:
                yield f"refuses {', '.join(found)} at the root of the parameters of {tool.name}. Put it in a property."
            if found := beyond(tool.parameters):
                yield f"refuses the parameters of {tool.name}, which have {'; '.join(found[:10])}."

    def refused_controls(self, request: PortableRequest) -> Iterator[str]:
        if (most := self.max_stop_sequences) is not None and len(request.stop) > most:
            yield f"takes at most {most} stop sequences." if most else "takes no stop sequences."

    def hosted_tools(self, request: PortableRequest) -> list[Json]:
        return [dict(tool) for capability, tool in self.hosted.items() if capability in request.capabilities]


def function_of(tool: PortableTool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def choice_of(request: PortableRequest) -> str | None:
    """Returns `required` or `none`, or None where the model is free to choose or has no tool."""
    choice = "required" if request.required_tool else request.tool_choice
    return choice if choice != "auto" and (request.tools or request.capabilities & _HOSTED) else None


def is_serial(request: PortableRequest) -> bool:
    return bool(request.tools) and not request.parallel_tool_calls


def given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value != [] and value != {}}


def url_of(part: Media) -> str:
    return part.url or f"data:{part.media_type};base64,{part.base64}"
