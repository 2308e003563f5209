"""`PortableForm`: how one API spells a portable request, and reads a recorded one back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Final, Protocol

from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.portable.parts import Media, Message
from runfold.producers.adapters.portable.transcript import Transcript
from runfold.producers.adapters.wire.shapes import Json

COMMON_IMAGES: Final = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Capability(StrEnum):
    """What not every API has. None is used unless the request names it."""

    HOSTED_SEARCH = "hosted_search"
    CODE_EXECUTION = "code_execution"
    SERVER_STATE = "server_state"
    BACKGROUND = "background"
    CITATIONS = "citations"
    PROMPT_CACHING = "prompt_caching"
    MANAGED_AGENTS = "managed_agents"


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
    def max_output_tokens(self) -> int | None: ...
    @property
    def capabilities(self) -> frozenset[Capability]: ...
    @property
    def continues(self) -> HeldReply | None: ...
    @property
    def is_stored(self) -> bool: ...


class PortableForm(ABC):
    """Options are further arguments of the SDK's method. A path names one of them, with dots between its keys."""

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
    instructions_in_messages: ClassVar[bool] = False
    storing_option: ClassVar[str | None] = None
    """An option that has the provider keep content, and that no capability gates."""
    extra_body_replaces: ClassVar[bool] = True
    """The SDK replaces a whole argument by its namesake in `extra_body`."""
    events_to_first_delta: ClassVar[int] = 1
    """How many events of a plain stream must be read to reach its first delta."""

    def __init__(self, conversation: ConversationForm) -> None:
        self.api, self.key = conversation.api, conversation.key

    @abstractmethod
    def arguments(self, request: PortableRequest, model: str) -> Json:
        """Returns the arguments of the SDK's method, for a request whose messages have been arranged."""

    @abstractmethod
    def read(self, transcript: Transcript, body: Json) -> None:
        """Adds the instructions and the conversation of a recorded request to the transcript."""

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

    def refused_roots(self, request: PortableRequest, keywords: tuple[str, ...]) -> Iterator[str]:
        for tool in request.tools:
            if found := [keyword for keyword in keywords if keyword in tool.parameters]:
                yield f"refuses {', '.join(found)} at the root of the parameters of {tool.name}. Put it in a property."

    def hosted_tools(self, request: PortableRequest) -> list[Json]:
        return [dict(tool) for capability, tool in self.hosted.items() if capability in request.capabilities]


def function_of(tool: PortableTool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value != [] and value != {}}


def url_of(part: Media) -> str:
    return part.url or f"data:{part.media_type};base64,{part.base64}"
