"""What a ledger knows of a rollout that is attached to one of its workflows."""

from typing import Protocol

from runfold.producers.recording.entry import EntryServing


class Attachment(Protocol):
    def admit(self, run_id: str, key: str, *, has_begun: bool, waits: bool) -> EntryServing | None:
        """Assigns and pins a run that is about to be entered. Returns None if no bundle serves it.

        Unless it `waits`, it passes over a database that is slow.
        """

    def can_serve(self) -> bool:
        """Returns whether there is a stable bundle that is not stopped."""

    def close(self) -> None:
        """Ends its shadows, just before the ledger closes."""
