"""From records to the events of each run. Whatever a record holds, it has a place and the partition moves on."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, Protocol

from msgspec import structs

from runfold.projections.fold import understood
from runfold.schemas import Detail, Event, Kind, ModelEvent, Quarantined, Unknown
from runfold.schemas.decoding import Decoder, UndecodableError
from runfold.schemas.events import LATEST_TIME
from runfold.schemas.names import MAX_STREAM_ID_BYTES, InvalidNameError, checked_name, clipped

MAX_COPY_BYTES: Final = 900_000
_MAX_KEY_BYTES: Final = 4096
_MAX_CAUSE_CHARS: Final = 1000
_MAX_SEQ: Final = 2**53


class Record(Protocol):
    """A record of the embedded log or of Kafka."""

    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int:
        """In milliseconds."""


@dataclass(slots=True)
class Arrivals:
    """One run's share of a batch."""

    run_id: str
    events: list[Event] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    suspects: dict[tuple[str, int], Quarantined] = field(default_factory=dict)
    """Copies of its unknown events, by stream id and seq."""


class Intake:
    def __init__(self, decoder: Decoder, source: str) -> None:
        self._decode, self._source = decoder.event, source

    def sort(self, partition: int, records: Iterable[Record]) -> tuple[list[Arrivals], list[Quarantined]]:
        """The events by run, and copies of the records that belong to none."""
        by_key: dict[bytes | None, Arrivals] = {}
        strays, checked_id = [], None
        for record in records:
            if (arrivals := by_key.get(record.key)) is None:
                try:
                    arrivals = by_key[record.key] = Arrivals(_run_id_in(record.key))
                except UndecodableError as error:
                    strays.append(self._copy(partition, record, _stand_in("", record, error)))
                    continue
            try:
                event = self._decode(record.value)
                if event.run_id != arrivals.run_id:
                    raise UndecodableError("wrong_key", f"Its key is not the id of its run, {event.run_id!r:.300}.")
                if not (0 <= event.at <= LATEST_TIME and 0 <= event.seq < _MAX_SEQ):
                    raise UndecodableError("out_of_range", f"Its seq, {event.seq}, or time, {event.at}, is impossible.")
                if event.stream_id is not checked_id and len(event.stream_id.encode()) > MAX_STREAM_ID_BYTES:
                    raise UndecodableError("out_of_range", f"Its stream id has more than {MAX_STREAM_ID_BYTES} bytes.")
                checked_id = event.stream_id
                if event.detail is not None or event.kind != "text_delta":
                    event = understood(event)
            except UndecodableError as error:
                event = _stand_in(arrivals.run_id, record, error)
            if event.detail is not None and event.kind == Kind.UNKNOWN:
                arrivals.suspects.setdefault((event.stream_id, event.seq), self._copy(partition, record, event))
            arrivals.events.append(event)
            arrivals.offsets.append(record.offset)
        return list(by_key.values()), strays

    def misplaced(self, partition: int, record: Record, run_id: str, cause: str) -> Quarantined:
        """A copy that stands for all the run's records on this partition."""
        detail = Detail(unknown=Unknown(category="record", type="wrong_partition"))
        event = ModelEvent(run_id, f"partition-{partition}", 0, Kind.UNKNOWN, _time_of(record), cause, None, detail)
        return self._copy(partition, record, event)

    def _copy(self, partition: int, record: Record, event: Event) -> Quarantined:
        unknown = (event.detail and event.detail.unknown) or Unknown(category="record", type="unknown")
        unknown = structs.replace(unknown, **{name: clipped(value) for name, value in structs.asdict(unknown).items()})
        identity = repr((event.run_id, event.stream_id, event.seq))
        return Quarantined(
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            run_id=event.run_id or None,
            stream_id=event.stream_id,
            seq=event.seq,
            unknown=unknown,
            cause=(event.text or f"Unknown {unknown.category} {unknown.type}.")[:_MAX_CAUSE_CHARS],
            at=event.at,
            source=self._source,
            partition=partition,
            offset=record.offset,
            key=record.key and record.key[:_MAX_KEY_BYTES],
            value=record.value and record.value[:MAX_COPY_BYTES],
        )


def _run_id_in(key: bytes | None) -> str:
    if key is None:
        raise UndecodableError("null_key", "The record has no key, so it belongs to no run.")
    try:
        return checked_name("key", key.decode())
    except (UnicodeDecodeError, InvalidNameError) as error:
        raise UndecodableError("bad_key", f"The key is no run id. {error}") from error


def _stand_in(run_id: str, record: Record, error: UndecodableError) -> Event:
    """An unknown event for a record that cannot be read. Its identity is its bytes, so a redelivery counts once."""
    digest = hashlib.sha256(repr((record.key, record.value is None)).encode() + (record.value or b"")).hexdigest()
    detail = Detail(unknown=Unknown(category="record", type=error.fault))
    return ModelEvent(run_id, f"record-{digest[:20]}", 0, Kind.UNKNOWN, _time_of(record), str(error), None, detail)


def _time_of(record: Record) -> int:
    return min(max(record.timestamp * 1000, 0), LATEST_TIME)
