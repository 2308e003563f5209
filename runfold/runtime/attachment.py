"""What a ledger knows of a rollout that is attached to one of its workflows."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from runfold.producers.recording.entry import EntryServing

if TYPE_CHECKING:
    from runfold.workflows.authority.pins import Pin


class Attachment(Protocol):
    def admit(
        self, run_id: str, key: str, tools: Sequence[Callable[..., Any]], *, has_begun: bool, waits: bool
    ) -> EntryServing | None:
        """Assigns and pins a run that is about to be entered. Returns None if no bundle serves it.

        Unless it `waits`, it passes over a database that is slow.
        """

    def frees(self, pin: "Pin") -> bool:
        """Returns whether the pin is this rollout's and its run can go on. It moves one whose bundle is stopped."""
