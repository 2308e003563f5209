"""What the loop's decisions ask its driver to do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from runfold.producers.adapters.wire.shapes import Json
from runfold.projections.views.models import ToolRequestView
from runfold.workflows.loop.call_events import CallEvents
from runfold.workflows.results import ToolResult


class LoopRun(Protocol):
    """What `Ledger.run` gives."""

    run_id: str
    tools: tuple[Callable[..., Any], ...]

    def execute(self, request: ToolRequestView) -> ToolResult: ...

    async def aexecute(self, request: ToolRequestView) -> ToolResult: ...

    def approve(self, request: ToolRequestView) -> ToolResult: ...

    async def aapprove(self, request: ToolRequestView) -> ToolResult: ...


@dataclass(frozen=True)
class Ask:
    """Call the model with these arguments, and read its reply to the end."""

    request: Json


@dataclass(frozen=True)
class Poll:
    """Call this method of the SDK, which fetches a background job."""

    fetch: Callable[[], Any]


@dataclass(frozen=True)
class Execute:
    """Run these at once."""

    requests: list[ToolRequestView]


@dataclass(frozen=True)
class Wait:
    """Call this, which may block on the ledger."""

    work: Callable[[], Any]


@dataclass(frozen=True)
class Emit:
    """Give `on_text` the text of this call, which was held back."""

    events: CallEvents


Step = Ask | Poll | Execute | Wait | Emit
