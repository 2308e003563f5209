"""What came of one call, whichever API it went to."""

from typing import Any

from runfold.producers.adapters.portable.error_kinds import ErrorKind
from runfold.producers.adapters.portable.parts import Message, Text, ToolCall, Value
from runfold.projections.views.models import CitationView, ToolRequestView, UsageView
from runfold.rollout.portable.request import Held


class Failure(Value):
    """An error of the provider's, or of the way there."""

    kind: ErrorKind
    message: str
    status: int | None = None
    code: str | None = None
    """The provider's own word."""

    @property
    def is_transient(self) -> bool:
        """Returns whether the same request may succeed later. That does not say that it had no effect."""
        return self.kind in ("rate_limit", "unavailable", "timeout", "connection", "provider")


class Reply(Value):
    state: str
    """In the words of a call's state."""
    reason: str | None = None
    text: str = ""
    refusal: str = ""
    output: Any = None
    """The structured output, if the call completed and it fits the schema."""
    tool_calls: tuple[ToolCall, ...] = ()
    """Only of a call that ended waiting for them."""
    tool_requests: tuple[ToolRequestView, ...] = ()
    """The same, for `run.execute`."""
    hosted_tools: tuple[str, ...] = ()
    """The name of each tool call that the provider ran."""
    citations: tuple[CitationView, ...] = ()
    usage: UsageView = UsageView()
    error: Failure | None = None
    model: str | None = None
    """The one that answered."""
    held: Held | None = None
    """For `Request.continues`, if the provider stored it."""
    call_id: str | None = None
    """The id of the call in the run's view."""
    scripted: bool = False
    caveats: tuple[str, ...] = ()

    @property
    def message(self) -> Message | None:
        """Returns the reply as a message for `Request.then`, or None if the model said nothing."""
        parts: tuple[Text | ToolCall, ...] = (*([Text(text=self.text)] if self.text else []), *self.tool_calls)
        return Message(role="assistant", parts=parts) if parts else None
