"""Where a ledger's events go once they are in the local log, and how they come to be folded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from runfold.consumers.decoder import Record
from runfold.log.control import ControlLog, LogName
from runfold.log.feeds import Feed, FeedOptions
from runfold.log.local.log import LocalLog
from runfold.log.offset_log import OffsetLog
from runfold.projections.authority.restore import UnfoldedEvents
from runfold.schemas.decoding import Decoder, SchemaLookup


class Backend(Protocol):
    """The embedded log or Kafka.

    Creating one does no I/O that could fail or stall. A deadline is a `time.monotonic()` value.
    """

    @property
    def log(self) -> LocalLog: ...

    def committed(self) -> None:
        """Notes that the local log has grown. The writer's thread calls this, so it must not block."""

    def undelivered(self, end: int, deadline: float) -> tuple[int, str | None]:
        """Waits until the log of record has the local log's events before `end`: how many it lacks, and why."""

    def await_folded(self, run_id: str, deadline: float) -> None:
        """Waits until the projections hold what was delivered of the run, or raises TimeoutError with the cause."""

    def refresh(self) -> None:
        """Does what is due before the projections are read."""

    def catch_up(self, operation_id: str) -> Mapping[str, UnfoldedEvents]:
        """Gives the authority tables what the log of record shows of writes, up to its present end, or raises why not.

        Returns, by run, the events that tell of this operation and may not be folded yet.
        """

    def restore_claims(self) -> bool:
        """Returns whether the log has given back every claim, after the SQLite database was deleted or replaced."""

    def decoder(self, first: SchemaLookup | None = None) -> Decoder:
        """Returns a decoder for the records that `read` gives. It asks the log only for schemas that `first` lacks."""

    def control_log(self, name: LogName = "control") -> ControlLog:
        """Opens a log of controls. Call it on the thread that will follow that log."""

    def feed(self, options: FeedOptions) -> Feed:
        """Opens a feed for a subscriber. It blocks until its group is joined."""

    def offset_log(self) -> OffsetLog:
        """Opens the log of record for those who follow one run."""

    def read(self, *, from_start: bool, follow: bool) -> Iterator[Record]:
        """Yields the log of record, from its start or from now. Without `follow`, up to its present end."""

    def fetch(self, source: str, partition: int, offsets: Sequence[int]) -> Sequence[Record]:
        """Returns those of the records at these ascending offsets that the log of record still has."""

    def is_damaged(self, source: str, offset: int) -> bool:
        """Returns whether `fetch` leaves this record out because the log has it in a damaged row."""

    def close(self) -> None:
        """Stops its threads, promptly."""

    def before_fork(self) -> None: ...

    def after_fork(self, *, in_child: bool) -> None:
        """Resumes after a fork.

        A child has none of the threads, and must neither use nor close its parent's connections.
        """
