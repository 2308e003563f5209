"""No record blocks its partition, and each that cannot be interpreted is kept with the cause."""

import pytest
from msgspec.structs import replace

from runfold.schemas import Closing, Event, Kind, Quarantined, Unknown, Usage
from runfold.schemas.codec import encode
from runfold.schemas.decoding import Decoder
from runfold.schemas.events import LATEST_TIME
from tests.events import START, Story, finished

BROKER_LIMIT = 1_000_000
BEAT = Event("r-1", "x", 0, "heartbeat", START)

UNREADABLE = {
    "empty_value": (None, "no value"),
    "not_avro": (b"\0\xff", "no Avro header"),
    "bad_avro": (encode(BEAT)[:-2], "does not follow its schema"),
    "unknown_schema": (b"\xc3\x01" + bytes(9), "never published"),
    "wrong_key": (encode(replace(BEAT, run_id="other")), "not the id of its run"),
    "out_of_range": (encode(replace(BEAT, run_id="out_of_range", at=2**63 - 1)), "impossible"),
    "from_the_future": (
        encode(replace(BEAT, run_id="from_the_future", kind="from_the_future")),
        "does not know the kind",
    ),
    "missing_detail": (encode(replace(BEAT, run_id="missing_detail", kind="terminal")), "needs detail.outcome"),
}
"""Each goes to a run that is named after its fault."""


def test_an_unreadable_record_is_an_unknown_event_of_the_run_that_its_key_names(queries, deliver, outbox):
    for run_id, (value, cause) in UNREADABLE.items():
        record = run_id.encode(), value
        deliver([record, *finished(run_id, consequential=True).events, record])
        deliver([record])

        view, (row,) = queries.view(run_id), queries.quarantined(run_id=run_id)
        assert (view.state, view.reason, view.quarantined) == ("failed", "unknown_event", 1)
        assert (view.calls[0].state, row.type) == ("completed", run_id)
        assert cause in row.cause
        copy = Decoder().record(outbox("quarantine")[-1].value, Quarantined)
        assert (copy.key, copy.value, copy.offset) == (*record, row.offset)
    assert len(outbox("quarantine")) == len(UNREADABLE)


def test_an_ordinary_run_goes_on_flagged(queries, deliver):
    deliver([(b"r-1", b"junk"), *finished().events])
    assert (queries.summary("r-1").state, queries.summary("r-1").quarantined) == ("completed", 1)


def test_what_was_quarantined_can_be_released_by_its_row(queries, deliver):
    story = finished(consequential=True)
    deliver([(b"r-1", b"junk"), *story.events])
    (row,) = queries.quarantined()
    deliver(story.alone().release(row.stream_id, row.seq).events)
    assert queries.summary("r-1").state == "completed"


def test_a_record_whose_key_names_no_run_belongs_to_none(queries, deliver):
    strays = [(key, encode(BEAT)) for key in (None, b"", b"\xff", b"a\0", b"k" * 100_000)]
    deliver([*strays, *strays, *finished().events])
    assert sorted((row.run_id, row.type) for row in queries.quarantined()) == [
        *[(None, "bad_key")] * 4,
        (None, "null_key"),
    ]
    assert [(run.run_id, run.state, run.quarantined) for run in queries.runs()] == [("r-1", "completed", 0)]


def test_extreme_numbers_fold_and_show(queries, deliver):
    story = Story()
    entry = story.enter(expire_after_ms=2**63 - 1)
    for _ in range(2):
        entry.call(attempt=2**63 - 1).add(Kind.USAGE, usage=Usage(input_tokens=2**63 - 1, output_tokens=-(2**63))).end()
    entry.add(Kind.ENTRY_CLOSED, closing=Closing(how="returned", streams=2**63 - 1))
    edges = [replace(BEAT, seq=2**53 - 1, at=LATEST_TIME), replace(BEAT, at=0)]
    beyond = [replace(BEAT, seq=2**63 - 1), replace(BEAT, seq=-1), replace(BEAT, at=-1)]
    deliver(story.events + edges + beyond)

    row = queries.summary("r-1")
    assert (row.reason, row.input_tokens, row.quarantined) == ("events_missing", 2**63 - 1, 3)
    assert (row.started_at.year, row.updated_at.year) == (1970, 9999)
    assert '"attempt": 9223372036854775807' in queries.view("r-1").model_dump_json()


@pytest.mark.parametrize(
    "write",
    [
        lambda story, long: [story.enter(**{name: long}) for name in ("workflow", "tenant", "parent_run_id")],
        lambda story, long: [story.enter({str(n): long}) for n in range(2)],
        lambda story, long: [story.enter({f"{n}-{m}": long[:1024] for m in range(64)}) for n in range(6)],
        lambda story, long: story.alone().add(Kind.UNKNOWN, unknown=Unknown(category=long[:9999], type=long)),
        lambda story, long: story.events.append(replace(BEAT, stream_id=long, kind="novel")),
    ],
    ids=["names", "long labels", "many labels", "unknown type", "stream id"],
)
def test_large_values_from_another_writer_make_no_message_that_a_broker_would_refuse(write, deliver, outbox):
    story = Story()
    write(story, "😀" * 230_000)
    deliver(story.events)

    messages = outbox("runs") + outbox("quarantine")
    sizes = [len(each.key + each.value) + sum(len(value) for _, value in each.headers) for each in messages]
    assert max(sizes) < BROKER_LIMIT
