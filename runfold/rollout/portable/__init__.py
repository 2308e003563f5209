"""Portable requests, which can be sent to any API. See `docs/guides/portable.md`."""

from runfold.producers.adapters.portable.error_kinds import ErrorKind
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Audio, Document, Image, Message, Part, Text, ToolCall, ToolOutput
from runfold.rollout.portable.client import Reply, asend, send
from runfold.rollout.portable.history import is_scripted, recorded
from runfold.rollout.portable.loop import Outcome, aconverse, converse
from runfold.rollout.portable.renderer import caveats, render, supported, unsupported
from runfold.rollout.portable.request import Held, Request, ToolSpec, UnsupportedError

__all__ = [
    "Audio",
    "Capability",
    "Document",
    "ErrorKind",
    "Held",
    "Image",
    "Message",
    "Outcome",
    "Part",
    "Reply",
    "Request",
    "Text",
    "ToolCall",
    "ToolOutput",
    "ToolSpec",
    "UnsupportedError",
    "aconverse",
    "asend",
    "caveats",
    "converse",
    "is_scripted",
    "recorded",
    "render",
    "send",
    "supported",
    "unsupported",
]
