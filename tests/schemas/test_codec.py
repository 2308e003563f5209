"""The codec against fastavro and the Avro specification, and on bytes that are no record."""

import contextlib
import io
import json
import random

import fastavro
import msgspec
import pytest
from fastavro.schema import to_parsing_canonical_form
from msgspec import inspect

from runfold.schemas import (
    Detail,
    Draft,
    Event,
    Kind,
    ModelEvent,
    Quarantined,
    RunEvent,
    RunSnapshot,
    avro,
    codec,
    decoding,
)
from runfold.schemas.codec import StreamEncoder, encode, header_of
from runfold.schemas.decoding import Decoder, UndecodableError
from runfold.schemas.vocabulary import MODEL_KINDS, RUN_KINDS

SCHEMA = avro.checked_in(Event)[-1]
DETAIL = inspect.type_info(Detail)
SIZES = [0, 1, 2, 5, 63, 64, 4095, 4096, 8191, 8192]
"""Around the ends of a varint's bytes and of the encoder's table."""
NUMBERS = [*SIZES, 1_700_000_000_000_000, 2**62 - 1]
PLAIN = ModelEvent("r", "s", 1, "text_delta", 2, "Hi")


def random_text(rng, size):
    return "".join(rng.choices(rng.choice(["ab", "a\0é\u2028😀"]), k=size))


def random_value(node, rng):
    match node:
        case inspect.Metadata():
            return random_value(node.type, rng)
        case inspect.UnionType():
            return random_value(rng.choice(node.types), rng)
        case inspect.StructType():
            return node.cls(**{field.name: random_value(field.type, rng) for field in node.fields})
        case inspect.ListType():
            return [random_value(node.item_type, rng) for _ in range(rng.randrange(3))]
        case inspect.DictType():
            return {random_text(rng, 3): random_value(node.value_type, rng) for _ in range(rng.randrange(3))}
    return {
        inspect.NoneType: None,
        inspect.StrType: random_text(rng, rng.randrange(4)),
        inspect.BytesType: rng.randbytes(rng.randrange(4)),
        inspect.IntType: rng.choice([*NUMBERS, -1, -(2**63), 2**63 - 1]),
        inspect.BoolType: rng.random() < 0.5,
    }[type(node)]


def random_event(seed, sizes=SIZES):
    rng = random.Random(seed)
    kind = str(rng.choice(list(Kind)))
    return (ModelEvent if kind in MODEL_KINDS else RunEvent)(
        random_text(rng, rng.choice([1, 64])),
        random_text(rng, 8),
        rng.choice(NUMBERS),
        kind,
        rng.choice(NUMBERS),
        rng.choice([None, random_text(rng, rng.choice(sizes))]),
        rng.choice([None, rng.randbytes(rng.choice(sizes))]),
        random_value(DETAIL, rng) if rng.random() < 0.4 else None,
    )


def by_fastavro(schema, fields):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, json.loads(schema), fields)
    return header_of(schema) + out.getvalue()


def fields_of(event):
    return msgspec.to_builtins(event, builtin_types=(bytes,))


def fault_of(value, decoder=None):
    with pytest.raises(UndecodableError) as raised:
        (decoder or Decoder()).event(value)
    return raised.value.fault


def rabin(data):
    """The specification's 64-bit fingerprint, a bit at a time."""
    empty = value = 0xC15D213AA4D7A795
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (empty if value & 1 else 0)
    return value


def test_every_kind_is_a_model_kind_or_a_run_kind():
    assert sorted([*MODEL_KINDS, *RUN_KINDS]) == sorted(Kind)


def test_the_header_is_that_of_the_single_object_encoding():
    canonical = to_parsing_canonical_form(json.loads(SCHEMA)).encode()
    assert encode(PLAIN)[:10] == b"\xc3\x01" + rabin(canonical).to_bytes(8, "little")


def test_the_fast_encoder_writes_the_bytes_that_fastavro_does():
    for seed in range(300):
        event = random_event(seed)
        draft = Draft(event.kind, event.text, event.detail, event.raw)
        events = [event, msgspec.structs.replace(event, seq=event.seq + 1)]
        values = StreamEncoder(event.run_id, event.stream_id).encode(event.seq, event.at, [draft, draft])
        assert values == [encode(each) for each in events], f"seed {seed}"
        assert values[0] == by_fastavro(SCHEMA, fields_of(event)), f"seed {seed}"


def test_a_draft_that_waited_keeps_its_own_time():
    times, kinds = [0, 5, 5, 0, 7], ["text_delta", "text_delta", "marker", "marker", "text_delta"]
    drafts = [Draft(kind, "a", None, b"b", at) for kind, at in zip(kinds, times, strict=True)]

    values = StreamEncoder("r", "s").encode(4094, 9, drafts)

    events = [ModelEvent("r", "s", seq, d.kind, d.at or 9, "a", b"b") for seq, d in enumerate(drafts, 4094)]
    assert values == [encode(event) for event in events]


def test_the_fast_reader_and_fastavro_read_the_same_values(monkeypatch):
    events, decoder = [random_event(seed) for seed in range(300)], Decoder()
    assert [decoding._quick_event(encode(event), {}, {}) for event in events] == events
    monkeypatch.setattr(decoding, "_quick_event", None)
    assert [decoder.event(encode(event)) for event in events] == events


@pytest.mark.parametrize("record", [RunSnapshot, Quarantined])
def test_the_other_records_come_back_as_they_went(record):
    decoder = Decoder()
    for seed in range(30):
        value = random_value(inspect.type_info(record), random.Random(seed))
        assert decoder.record(encode(value), record) == value, f"seed {seed}"


def test_a_kind_from_a_later_version_is_read():
    event = Event("r", "s", 0, "from_the_future", 1)
    assert Decoder().event(encode(event)) == event


def test_a_newer_writer_schema_is_looked_up_once_and_read():
    schema, asked = json.loads(SCHEMA), []
    novel = {"name": "novel", "type": ["null", "string"], "default": None}
    schema["fields"][-1]["type"][1]["fields"].insert(0, novel)
    schema["fields"].insert(2, novel)
    newer = json.dumps(schema)
    value = by_fastavro(newer, fields_of(PLAIN) | {"novel": "x", "detail": {"novel": "y", "parts": 2}})
    decoder = Decoder(lambda header: asked.append(header) or newer)

    assert decoder.event(value) == decoder.event(value) == msgspec.structs.replace(PLAIN, detail=Detail(parts=2))
    assert asked == [header_of(newer)]
    assert fault_of(value) == "unknown_schema"


def test_a_field_that_an_older_writer_lacked_has_its_default():
    schema = json.loads(SCHEMA)
    schema["fields"] = [field for field in schema["fields"] if field["name"] != "raw"]
    older = json.dumps(schema)
    assert Decoder(lambda header: older).event(by_fastavro(older, fields_of(PLAIN))) == PLAIN


def test_a_lookup_that_cannot_tell_does_not_condemn_the_record():
    def lookup(header):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        Decoder(lookup).event(codec.MARKER + bytes(20))


@pytest.mark.parametrize("schema", ["not json", '{"type": "nothing"}', '"string"'])
def test_a_writer_schema_that_is_not_ours_is_named(schema):
    assert fault_of(codec.MARKER + bytes(9), Decoder(lambda header: schema)) == "wrong_schema"


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (None, "empty_value"),
        (b"", "empty_value"),
        (b'{"kind": "text_delta"}', "not_avro"),
        (encode(PLAIN) + b"\0", "bad_avro"),
        (encode(PLAIN).replace(b"Hi", b"\xff\xff"), "bad_avro"),
        (encode(PLAIN)[:10] + b"\xfe" + b"\xff" * 7 + b"\x7f", "bad_avro"),
        (encode(RunSnapshot(run_id="r", revision=1, state="completed", started_at=0, updated_at=0)), "wrong_schema"),
    ],
)
def test_an_unreadable_value_names_its_fault(value, fault):
    assert fault_of(value) == fault


def test_no_truncation_is_read():
    decoder = Decoder()
    for seed in range(30):
        value = encode(random_event(seed, SIZES[:5]))
        assert {fault_of(value[:stop], decoder) for stop in range(10, len(value))} == {"bad_avro"}, f"seed {seed}"


def test_garbage_is_read_as_fastavro_reads_it_or_is_undecodable(monkeypatch):
    rng, values = random.Random(0), []
    for seed in range(200):
        value = encode(random_event(seed, SIZES[:5]))
        for _ in range(20):
            at = rng.randrange(10, len(value))
            junk = rng.choice([rng.randbytes(1), rng.randbytes(9), b"\xff" * 12, b"\xfe\xff\xff\xff\xff\x7f"])
            values.append(value[:at] + junk + value[at + rng.randrange(2) :])

    def readable():
        decoder, events = Decoder(), {}
        for value in values:
            with contextlib.suppress(UndecodableError):
                events[value] = decoder.event(value)
        return events

    with_fast_reader = readable()
    monkeypatch.setattr(decoding, "_quick_event", None)
    assert with_fast_reader == readable()
    assert 0 < len(with_fast_reader) < len(values) / 2


def streak_of(seed):
    """Deltas around the ends of a second, of a varint's bytes and of the tables."""
    rng = random.Random(seed)
    first, at = rng.choice([0, 60, 4090, 8188]), rng.choice([1 << 48, 1_700_000_000_000_000, (1 << 55) - 500_000])
    kind, events = rng.choice(["text_delta", "reasoning"]), []
    for seq in range(first, first + 12):
        at += rng.choice([0, 1, rng.randrange(200_000)])
        text = random_text(rng, rng.choice([1, 3, 3, 5, 5, 15, 0, 63, 64]))
        raw = rng.randbytes(rng.choice([64, 100, 100, 200, 200, 4095, 63, 4096]))
        events.append(ModelEvent("ré", "s.1", seq, kind, at, text, raw))
    return events


def test_a_streak_of_deltas_is_read_as_fastavro_reads_each_whatever_byte_is_wrong(monkeypatch):
    monkeypatch.setattr(decoding, "_quick_event", None)
    decoder, rng, whole, damaged = Decoder(), random.Random(0), 0, 0
    for seed in range(100):
        events = streak_of(seed)
        values = [encode(event) for event in events]
        for place, event in enumerate(events, 1):
            found = decoder.deltas_after(event, values, place)
            assert found == events[place : place + len(found)], f"seed {seed}"
            whole += len(found)
            for _ in range(40 if found else 0):
                value = values[place]
                at = rng.choice([rng.randrange(55), len(value) - 1, len(value)])
                junk = rng.choice([b"", b"\0", b"\2", rng.randbytes(1)])
                value = value[:at] + junk + value[at + rng.choice([0, 1, 1, len(value)]) :]
                for read in decoder.deltas_after(event, [value, None], 0):
                    assert read == decoder.event(value), f"seed {seed}"
                    damaged += value != values[place]
    assert whole > 300
    assert damaged > 300


def test_times_within_one_second_are_read_whatever_their_low_bytes():
    decoder, rng = Decoder(), random.Random(0)
    for _ in range(500):
        event = msgspec.structs.replace(
            PLAIN, at=rng.choice([1, -1]) * (1_700_000_000_000_000 + rng.randrange(3 << 20))
        )
        assert decoder.event(encode(event)) == event


def test_a_detail_with_any_few_fields_is_read_by_the_fast_reader():
    for seed in range(200):
        rng = random.Random(seed)
        detail = Detail(**{each.name: random_value(each.type, rng) for each in rng.sample(DETAIL.fields, seed % 4)})
        event = msgspec.structs.replace(PLAIN, detail=detail)
        assert decoding._quick_event(encode(event), {}, {}) == event, f"seed {seed}"
