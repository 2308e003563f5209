"""One request for every API. See `docs/portable.md`."""

from runfold.rollout.portable.parts import Audio, Document, Image, Message, Part, Text, ToolCall, ToolOutput
from runfold.rollout.portable.reply import ErrorKind, Failure, Reply
from runfold.rollout.portable.request import Capability, Held, Request, ToolSpec, UnsupportedError

__all__ = [
    "Audio",
    "Capability",
    "Document",
    "ErrorKind",
    "Failure",
    "Held",
    "Image",
    "Message",
    "Part",
    "Reply",
    "Request",
    "Text",
    "ToolCall",
    "ToolOutput",
    "ToolSpec",
    "UnsupportedError",
]
