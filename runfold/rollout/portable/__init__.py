"""Portable requests, which can be sent to any API. See `docs/guides/portable.md`."""

from runfold.producers.adapters.portable.error_kinds import ErrorKind
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Audio, Document, Image, Message, Part, Text, ToolCall, ToolOutput
from runfold.rollout.portable.client import Reply, asend, send
from runfold.rollout.portable.history import is_scripted, recorded
from runfold.rollout.portable.loop import Outcome, aconverse, converse
from runfold.rollout.portable.renderer import caveats, render, supported, unsupported
from runfold.rollout.portable.request import Request, ToolSpec, UnsupportedError

__all__ = ["Audio", "Document", "Image", "Message", "Part", "Text", "ToolCall", "ToolOutput"]
__all__ += ["Capability", "Request", "ToolSpec", "UnsupportedError", "caveats", "render", "supported", "unsupported"]
__all__ += ["ErrorKind", "Outcome", "Reply", "aconverse", "asend", "converse", "is_scripted", "recorded", "send"]
