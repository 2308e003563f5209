"""What a conversation is made of, in terms that belong to no one API."""

import base64
import mimetypes
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_serializer, field_validator, model_validator

ID_FOR_ALL: Final = re.compile(r"[A-Za-z0-9_-]{1,40}")
"""A tool call's id. Messages allows only these characters, and Chat Completions only this length."""
FUNCTION_CALLS: Final = (None, "function", "function_call", "functionCall", "tool_use")
"""The types of a tool request that a `ToolCall` can hold."""


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Text(Value):
    type: Literal["text"] = "text"
    text: str


class Media(Value):
    """Either `data` or a `url` that the provider fetches."""

    family: ClassVar[str] = ""
    type: str
    media_type: str | None = None
    """Such as image/png. Data needs one, and so does a URL on Gemini."""
    data: bytes | None = Field(default=None, repr=False, min_length=1)
    """In JSON, and given as a string, it is base64."""
    url: str | None = Field(default=None, pattern=r"^(https?|gs)://\S+$")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Reads a file. By default the media type goes by the file's extension."""
        named = {"name": Path(path).name} if "name" in cls.model_fields else {}
        media_type = media_type or mimetypes.guess_type(path)[0]
        return cls.model_validate({"data": Path(path).read_bytes(), "media_type": media_type, **named})

    @field_validator("data", mode="before")
    @classmethod
    def _decoded(cls, data: Any) -> Any:
        try:
            return base64.b64decode("".join(data.split()), b"-_", validate=True) if isinstance(data, str) else data
        except ValueError:
            raise ValueError("It is not base64. Give bytes, or their base64.") from None

    @field_validator("media_type")
    @classmethod
    def _usual(cls, given: str | None) -> str | None:
        if given is None:
            return None
        name = given.partition(";")[0].strip().lower()
        if "/" not in name or not name.startswith(cls.family):
            raise ValueError(
                f"{given!r:.50} is not a media type of this part. Write it as {cls.family or 'TYPE/'}NAME."
            )
        others = {"image/jpg": "image/jpeg", "audio/x-wav": "audio/wav", "audio/mp3": "audio/mpeg"}
        return others.get(name, name)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.data is None) == (self.url is None):
            raise ValueError(f"The {self.type} needs one source. Give either data or url.")
        if self.data is not None and self.media_type is None:
            raise ValueError(f"The {self.type} has no media type. Give media_type.")
        return self

    @field_serializer("data", when_used="json-unless-none")
    def _encoded(self, data: bytes) -> str:
        return self.base64

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data or b"").decode()


class Image(Media):
    family = "image/"
    type: Literal["image"] = "image"


class Audio(Media):
    family = "audio/"
    type: Literal["audio"] = "audio"


class Document(Media):
    type: Literal["document"] = "document"
    name: str | None = None


class ToolCall(Value):
    """The model's request for an application tool."""

    type: Literal["tool_call"] = "tool_call"
    id: str = Field(min_length=1)
    name: str = Field(min_length=1)
    arguments: dict[str, JsonValue] = {}


class ToolOutput(Value):
    """What the model is told of a call. It goes in the user's message that follows."""

    type: Literal["tool_output"] = "tool_output"
    call_id: str = Field(min_length=1)
    content: str
    is_error: bool = False
    name: str | None = None
    """The tool's. Needed only where the provider holds the call."""


Part = Annotated[Text | Image | Audio | Document | ToolCall | ToolOutput, Field(discriminator="type")]


class Message(Value):
    role: Literal["user", "assistant"]
    parts: tuple[Part, ...] = Field(min_length=1)
    """A string stands for a `Text`."""

    @field_validator("parts", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        parts = [given] if isinstance(given, str) else given
        if not isinstance(parts, list | tuple):
            return parts
        return [Text(text=part) if isinstance(part, str) else part for part in parts]

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        allowed = (
            ("text", "tool_call") if self.role == "assistant" else ("text", "image", "audio", "document", "tool_output")
        )
        if stranger := next((part.type for part in self.parts if part.type not in allowed), None):
            raise ValueError(f"The {self.role}'s message holds a part of type {stranger}. Give it the other role.")
        return self

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class OwnMessages(tuple[Message, ...]):
    """Messages that were read from one API's own form. That API is sent `items`, with what no portable part holds."""

    api: str
    items: list[Any]


def own_items(messages: Sequence[Message], api: str) -> list[Any] | None:
    return messages.items if isinstance(messages, OwnMessages) and messages.api == api else None
