"""Where a conversation stands when the loop returns."""

from dataclasses import dataclass, field
from typing import Any

from runfold.workflows.results import ToolResult


@dataclass(frozen=True, kw_only=True)
class Outcome:
    state: str
    """In the words of a run's state."""
    reason: str | None
    text: str
    """Of the model's last turn."""
    output: Any = None
    """The structured output, if the request asked for one, the model finished it and it fits the schema."""
    results: list[ToolResult] = field(default_factory=list)
    """Of the tools that this call of the loop ran, in the order that the model asked for them."""
    reply: Any = field(default=None, repr=False)
    """The SDK's last reply. None if the loop resumed and made no call."""
    conversation: list[Any] = field(default_factory=list, repr=False)
    """In the API's own form, with the last reply. Where the provider holds the state, only the part seen here."""

    @property
    def waiting_on(self) -> ToolResult | None:
        """The result that suspended the run. It names the approval or the operation."""
        return next((result for result in self.results if result.suspends), None)
