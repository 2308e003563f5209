import codecs
import json

import pytest
from msgspec.structs import replace

from runfold.producers.adapters import MAX_FRAME_BYTES, MAX_NESTING, JsonError, detect_api, parse_json
from runfold.producers.adapters.wire import framing
from runfold.schemas import Kind
from tests.apis import SDK_APIS
from tests.producers.adapters.wire import (
    CHAT,
    GENERATE,
    INTERACTIONS,
    MESSAGES,
    RESPONSES,
    busy_stream,
    candidate,
    chunk,
    read,
    reader,
    sse,
    text_body,
    text_stream,
)

LAYOUTS = {
    "plain": sse,
    "crlf": lambda events: sse(events, "\r\n"),
    "cr": lambda events: sse(events, "\r"),
    "bom": lambda events: codecs.BOM_UTF8 + sse(events),
    "no final blank line": lambda events: sse(events).rstrip(),
    "no space": lambda events: sse(events).replace(b"data: ", b"data:"),
    "comments": lambda events: b"\n\n: hello\n\n" + sse(events).replace(b"\n\n", b"\nid: 1\n\n\n: wait\r\n\r\n"),
    "several data lines": lambda events: sse(events).replace(b"data: {", b"data: {\ndata: "),
    "array": lambda events: json.dumps(events, indent=1).encode() + b"\n",
}


def meaning(call):
    return [replace(draft, raw=None) for draft in call.drafts if draft.kind != Kind.MARKER]


@pytest.mark.parametrize("api", SDK_APIS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_means_the_same_under_any_chunking(api, layout):
    data = LAYOUTS[layout](busy_stream(api))
    whole = read(api, data)

    assert meaning(whole) == meaning(read(api, busy_stream(api)))
    assert detect_api(data) is api
    for size in (1, 2, 3, 7, 64, 301):
        assert read(api, data, size=size).drafts == whole.drafts


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_frame_is_returned_as_soon_as_it_is_whole(newline):
    reading = reader(CHAT)
    for event in text_stream(CHAT, "a", "b"):
        frame = sse([event], newline)

        assert reading.feed(frame[:-1]) == []
        assert reading.feed(frame[-1:])[0].raw == frame


def test_brackets_and_quotes_in_text_do_not_end_an_array_element():
    data = json.dumps(text_stream(GENERATE, '}]\\"', "\\", '[{"')).encode()

    assert read(GENERATE, data, size=1).text == '}]\\"\\[{"'


def test_a_last_frame_without_its_blank_line_needs_a_clean_eof():
    assert read(MESSAGES, sse(text_stream(MESSAGES, "a")).rstrip(), clean=False).outcome is None


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_whole_body_counts_even_without_eof_and_a_cut_one_does_not(api):
    data = codecs.BOM_UTF8 + b"\n " + json.dumps(text_body(api, "Hi")).encode()

    whole = read(api, data, clean=False, size=1)
    assert (whole.ending, whole.text, detect_api(data)) == (("completed", None), "Hi", api)
    assert [draft.kind for draft in read(api, data[:-1]).drafts] == [Kind.MARKER]


@pytest.mark.parametrize("api", SDK_APIS)
@pytest.mark.parametrize("body", [b"<html>\n\n<p>Sign in</p>\n\n</html>", b'{"hello": 1}', b"{nope}", b"7"])
def test_a_body_that_is_no_reply_is_one_unknown(api, body):
    call = read(api, body)

    assert [category for category, _ in call.unknowns] == ["frame"]
    assert (call.ending, detect_api(body)) == (("incomplete", "gap"), None)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "HTTP status 502"),
        (b"<h1>Bad gateway</h1>", "<h1>Bad gateway</h1>"),
        (b'{"error": {"message": "No", "code": 7}}', "No"),
        (b'[{"error": {"message": "No"}}]', "No"),
        (b'{"detail": "No"}', "No"),
    ],
)
def test_an_error_status_fails_the_call_whatever_the_body(body, message):
    call = read(CHAT, body, status=502, clean=False)

    assert (call.ending, call.texts(Kind.ERROR), call.unknowns) == (("failed", "http_error"), [message], [])


@pytest.mark.parametrize(
    ("body", "api"),
    [
        ({"type": "error", "error": {"type": "overloaded_error", "message": "x"}}, MESSAGES),
        ({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "x"}}, GENERATE),
        ({"error": {"code": "invalid_request", "message": "x"}}, INTERACTIONS),
        ({"error": {"type": "invalid_request_error", "param": None, "message": "x"}}, RESPONSES),
    ],
)
def test_a_saved_error_body_is_told_apart_and_fails(body, api):
    assert detect_api(json.dumps(body).encode()) is api
    assert read(api, body).ending == ("failed", "provider_error")


@pytest.mark.parametrize("clean", [True, False])
def test_a_bare_json_error_inside_a_stream_fails_the_call(clean):
    data = sse(text_stream(GENERATE, "a")) + json.dumps({"error": {"code": 503, "message": "Busy"}}, indent=2).encode()

    assert read(GENERATE, data, clean=clean).ending == ("failed", "provider_error")


@pytest.mark.parametrize("layout", ["plain", "array"])
def test_a_20_mb_image_in_small_chunks_is_kept(layout):
    image = candidate({"inlineData": {"mimeType": "image/png", "data": "A" * 20_000_000}}, finish="STOP")

    assert read(GENERATE, LAYOUTS[layout]([image]), size=1024).ending == ("completed", None)


def test_a_frame_over_the_limit_is_refused_before_it_ends():
    reading = reader(CHAT)

    (draft,) = reading.feed(b"data: " + b"a" * MAX_FRAME_BYTES)

    assert draft.detail.unknown.type == "too_large"
    assert f"{MAX_FRAME_BYTES:,}" in draft.text


@pytest.mark.parametrize("layout", ["plain", "crlf", "array"])
@pytest.mark.parametrize("length", [*range(900, 908), 3000])
def test_reading_goes_on_after_an_oversized_frame(monkeypatch, layout, length):
    monkeypatch.setattr(framing, "MAX_FRAME_BYTES", 500)
    monkeypatch.setattr(framing, "SLICE_BYTES", 11)
    data = LAYOUTS[layout](text_stream(CHAT, "a", "x" * length, "b"))

    call = read(CHAT, data)

    assert (call.text, call.ending, call.unknowns) == ("ab", ("incomplete", "gap"), [("frame", "too_large")])
    assert max(len(draft.raw or b"") for draft in call.drafts) <= 500
    assert read(CHAT, data, size=1).drafts == call.drafts


def test_a_frame_that_is_nested_too_deep_is_refused():
    deep = json.dumps(chunk(content="x"))[:-1] + ', "extra": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}"

    call = read(CHAT, [chunk(content="a"), deep, chunk("stop")])

    assert (call.text, call.ending, call.unknowns) == ("a", ("incomplete", "gap"), [("frame", "too_deep")])


def test_nesting_is_counted_exactly_and_outside_strings():
    assert parse_json(b"[" * MAX_NESTING + b"1" + b"]" * MAX_NESTING)
    assert parse_json(json.dumps(['\\"[' * 999, "\\", "{" * 999]).encode())[1] == "\\"
    with pytest.raises(JsonError, match=f"limit of {MAX_NESTING}"):
        parse_json(b"[[]," * MAX_NESTING + b"1" + b"]" * MAX_NESTING)


@pytest.mark.parametrize("data", [b"NaN", b'["\\ud800", NaN]', b'["\\ud800", 1e999]', b'"\xff"', b"{} {}", b""])
def test_parsing_is_strict(data):
    with pytest.raises(JsonError, match="Not valid JSON"):
        parse_json(data)
