"""Gathers the conversation of recorded requests in portable terms. Each API's portable form reads into it."""

import json
import mimetypes
from typing import Any, Final, Literal

from pydantic.alias_generators import to_snake

from runfold.producers.adapters.conversation import UNSIGNED
from runfold.producers.adapters.pieces import REASONING_TYPES
from runfold.producers.adapters.portable.parts import (
    Audio,
    Document,
    Image,
    Media,
    Message,
    Part,
    Text,
    ToolCall,
    ToolOutput,
)
from runfold.producers.adapters.wire.json_text import JsonError, parse_text
from runfold.producers.adapters.wire.shapes import Json, dig

Role = Literal["user", "assistant"]

REASONING: Final = "The model's reasoning and its signatures stay with the provider that made them."
HOSTED: Final = "The steps and results of hosted tools are left out. What the model said of them is kept."
MOVED: Final = "Instructions from the middle of the conversation now come before it."
CITATIONS: Final = "The citations of earlier replies are left out."


_TEXTS: Final = ("text", "input_text", "output_text", "refusal")
_HOSTED_STARTS: Final = (
    *("web_", "file_search", "code_", "mcp_", "google_", "url_context", "retrieval_", "processing_", "tool_search"),
    *("server_tool_use", "bash_code_", "text_editor_code_", "advisor_"),
)
_MEDIA: Final[dict[str, type[Media]]] = {"image": Image, "audio": Audio, "document": Document}


class NotPortableError(ValueError):
    """The conversation holds something that the model must know, and that no portable part can hold.

    The message names it.
    """


class Transcript:
    """A conversation, gathered from one request or from a chain of them."""

    def __init__(self) -> None:
        self.left_behind: list[str] = []
        self.lost: list[str] = []
        """Notes on what is left behind and would change the request's meaning."""
        self._opening: list[str] = []
        self._later: list[str] = []
        self._turns: list[tuple[Role, list[Part]]] = []
        self._open: list[ToolCall] = []
        self._calls = 0

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(Message(role=role, parts=tuple(parts)) for role, parts in self._turns)

    @property
    def opening(self) -> str | None:
        """The instructions that come before the conversation."""
        return "\n\n".join(filter(None, self._opening)) or None

    def instructions_after(self, opening: str | None) -> str | None:
        """Returns these instructions, and then those from the middle of the conversation."""
        return "\n\n".join(filter(None, [opening, *self._later])) or None

    def fields(self, opening: str | None) -> Json:
        """Returns what a portable request holds of it, given the instructions that come first."""
        notes = tuple(dict.fromkeys(self.left_behind))
        return {"instructions": self.instructions_after(opening), "messages": self.messages, "left_behind": notes}

    def lose(self, note: str) -> None:
        self.left_behind.append(note)
        self.lost.append(note)

    def set_instructions(self, given: Any) -> None:
        """Replaces those of earlier requests: a provider that holds a conversation does not hold its instructions."""
        self._opening, self._later = [text_of(given)] if given else [], []

    def read_items(self, conversation: Any) -> None:
        for item in as_items(conversation):
            self.read_item(item)

    def add(self, role: Role, part: Part) -> None:
        if isinstance(part, Text) and not part.text:
            return
        if not self._turns or self._turns[-1][0] != role:
            self._turns.append((role, []))
        self._turns[-1][1].append(part)
        if isinstance(part, ToolCall):
            self._open.append(part)
        elif isinstance(part, ToolOutput) and (answered := [each for each in self._open if each.id == part.call_id]):
            self._open.remove(answered[0])

    def add_call(self, given_id: Any, name: Any, arguments: Any) -> None:
        try:
            value = parse_text(arguments) if isinstance(arguments, str) and arguments else arguments or {}
        except JsonError:
            raise NotPortableError(f"a call of {name} whose arguments are not JSON") from None
        self._calls += 1
        self.add("assistant", ToolCall(id=given_id or f"call_unnamed_{self._calls}", name=name, arguments=value))

    def add_output(self, given_id: Any, name: Any, content: Any, is_error: Any = None) -> None:
        """Adds a tool's output. Without an id, it answers the first open call of its name."""
        fitting = [call for call in self._open if call.id == given_id]
        fitting = fitting or [call for call in self._open if name in (None, call.name)]
        if not fitting:
            raise NotPortableError("a tool's output without its call")
        text = text_of(content)
        failed = reports_error(text) if is_error is None else bool(is_error)
        self.add("user", ToolOutput(call_id=fitting[0].id, content=text, is_error=failed))

    def read_item(self, item: Json, role: Role = "user") -> None:
        """Reads an item of Responses, Messages or Interactions, or a content part of Chat.

        Their type names do not collide.
        """
        kind, speaker = str(item.get("type", "message" if "content" in item else "text")), item.get("role")
        self.left_behind += ["The cache markers in the conversation are left out."] * bool(item.get("cache_control"))
        if speaker in ("system", "developer") or kind == "system_input":
            (self._later if self._turns else self._opening).append(text_of(item.get("content")))
            if self._turns:
                self.left_behind.append(MOVED)
        elif kind in ("message", "user_input", "model_output"):
            if speaker not in (None, "user", "assistant", "model"):
                raise NotPortableError(f"a message with the role {speaker!r:.40}")
            role = "assistant" if speaker in ("assistant", "model") or kind == "model_output" else "user"
            for each in as_items(item.get("content")):
                self.read_item(each, role)
        elif kind in _TEXTS:
            if item and not item.keys() & {"type", "text"}:
                raise NotPortableError(f"an item with {', '.join(item)}")
            self.add(role, Text(text=item.get("text") or item.get("refusal") or ""))
            self.left_behind += [CITATIONS] * bool(item.get("annotations") or item.get("citations"))
        elif kind in ("function_call", "tool_use"):
            self.add_call(
                item.get("call_id") or item.get("id"), item.get("name"), item.get("arguments", item.get("input"))
            )
            self.left_behind += [REASONING] * (item.get("signature", UNSIGNED) != UNSIGNED)
        elif kind == "function_call_output":
            self.add_output(item.get("call_id"), None, item.get("output"))
        elif kind in ("tool_result", "function_result"):
            content, given_id = item.get("result", item.get("content")), item.get("tool_use_id") or item.get("call_id")
            self.add_output(given_id, item.get("name"), content, item.get("is_error", False))
        elif kind in REASONING_TYPES:
            self.left_behind.append(REASONING)
        elif kind.startswith(_HOSTED_STARTS):
            self.left_behind.append(HOSTED)
        else:
            self.add_media(role, _media_in(kind, item))
            self.lost += ["A document's citations have no portable form."] * bool(dig(item, "citations", "enabled"))

    def add_media(self, role: Role, part: Any) -> None:
        if role == "assistant":
            raise NotPortableError(f"the model's own {part.type}")
        self.add(role, part)


def reports_error(content: str) -> bool:
    """Returns whether a tool's output is the JSON in which an error is put where the API has no flag for one."""
    try:
        value = parse_text(content)
    except JsonError:
        return False
    return isinstance(value, dict) and bool(value.get("error")) and value.keys() <= {"error", "status", "message"}


def snake(fields: Json) -> Json:
    """Returns the fields in snake case and without nulls. Google's servers take a field under both spellings."""
    return {to_snake(name): value for name, value in fields.items() if value is not None}


def as_items(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"text": content}]
    if isinstance(content, list):
        return [item for each in content for item in as_items(each)]
    if content is not None and not isinstance(content, dict):
        raise NotPortableError(f"an item of type {type(content).__name__}")
    return [] if content is None else [content]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def text_of(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    if not all(isinstance(dig(block, "text"), str) for block in content):
        raise NotPortableError("instructions or a tool's output that are not text")
    return "\n".join(block["text"] for block in content)


def _media_in(kind: str, item: Json) -> Media:
    match kind:
        case "input_image":
            return media_part("image", None, None, item.get("image_url"))
        case "image_url":
            return media_part("image", None, None, dig(item, "image_url", "url"))
        case "input_audio":
            return media_part(
                "audio", f"audio/{dig(item, 'input_audio', 'format')}", dig(item, "input_audio", "data"), None
            )
        case "input_file" | "file":
            file = item.get("file", item)
            return media_part(
                "document", None, None, file.get("file_data") or file.get("file_url"), file.get("filename")
            )
        case "image" | "audio" | "document":
            source = item.get("source", item)
            data = source.get("data", "").encode() if source.get("type") == "text" else source.get("data")
            media_type = source.get("media_type") or source.get("mime_type")
            return media_part(kind, media_type, data, source.get("url") or source.get("uri"), item.get("title"))
    raise NotPortableError(f"an item of type {kind}")


def media_part(kind: str | None, media_type: str | None, data: Any, url: str | None, name: str | None = None) -> Media:
    if url and url.startswith("data:"):
        head, _, data = url.removeprefix("data:").partition(",")
        media_type, url = head, None
    media_type = media_type or mimetypes.guess_type(url or "")[0]
    if (kind := kind or (media_type or "").partition("/")[0]) == "video":
        raise NotPortableError("a video")
    if not (data or url) or (url or "").startswith(("https://generativelanguage.googleapis.com/", "files/")):
        raise NotPortableError("a file that was uploaded to the provider")
    made = _MEDIA.get(kind, Document)
    fits = (media_type or "").startswith(made.family)
    named = {"name": name} if made is Document else {}
    return made.model_validate({"media_type": media_type if fits else None, "data": data, "url": url, **named})
