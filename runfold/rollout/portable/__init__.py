"""Portable requests, which can be sent to any API. See `docs/guides/portable.md`."""

from runfold.producers.adapters.portable.error_kinds import ErrorKind as ErrorKind
from runfold.producers.adapters.portable.form import Capability as Capability
from runfold.producers.adapters.portable.parts import Audio as Audio
from runfold.producers.adapters.portable.parts import Document as Document
from runfold.producers.adapters.portable.parts import Image as Image
from runfold.producers.adapters.portable.parts import Message as Message
from runfold.producers.adapters.portable.parts import Part as Part
from runfold.producers.adapters.portable.parts import Text as Text
from runfold.producers.adapters.portable.parts import ToolCall as ToolCall
from runfold.producers.adapters.portable.parts import ToolOutput as ToolOutput
from runfold.rollout.portable.client import Reply as Reply
from runfold.rollout.portable.client import asend as asend
from runfold.rollout.portable.client import send as send
from runfold.rollout.portable.history import is_scripted as is_scripted
from runfold.rollout.portable.history import recorded as recorded
from runfold.rollout.portable.loop import Outcome as Outcome
from runfold.rollout.portable.loop import aconverse as aconverse
from runfold.rollout.portable.loop import converse as converse
from runfold.rollout.portable.renderer import caveats as caveats
from runfold.rollout.portable.renderer import render as render
from runfold.rollout.portable.renderer import supported as supported
from runfold.rollout.portable.renderer import unsupported as unsupported
from runfold.rollout.portable.request import Request as Request
from runfold.rollout.portable.request import ToolSpec as ToolSpec
from runfold.rollout.portable.request import UnsupportedError as UnsupportedError
