import json

import pytest

from runfold.schemas import Kind
from tests.producers.adapters.wire import GENERATE, candidate, read, sse, text_stream


def partial(path, **value):
    return candidate({"functionCall": {"partialArgs": [{"jsonPath": path} | value], "willContinue": True}})


OPENING = candidate({"functionCall": {"name": "f", "willContinue": True}})
CLOSING = candidate({"functionCall": {}}, finish="STOP")


def test_only_a_clean_eof_after_the_last_finish_reason_ends_a_stream():
    events, more = text_stream(GENERATE, "a"), candidate({"text": "b"})

    assert read(GENERATE, events, clean=False).outcome is None
    assert read(GENERATE, [*events, more]).outcome is None
    assert read(GENERATE, sse([*events, more])[:-20]).outcome is None
    assert read(GENERATE, json.dumps(events).encode()[:-1]).outcome is None
    assert read(GENERATE, [*events, more, candidate(finish="MAX_TOKENS")]).ending == ("incomplete", "token_limit")


@pytest.mark.parametrize(
    ("word", "ending"),
    [
        ("STOP", ("completed", None)),
        ("SAFETY", ("incomplete", "content_filter")),
        ("CONTINUATION", ("in_progress", "paused")),
        ("MALFORMED_FUNCTION_CALL", ("incomplete", "invalid_arguments")),
        ("NOVEL", ("incomplete", "unknown_stop")),
    ],
)
def test_a_finish_reason_needs_no_content(word, ending):
    call = read(GENERATE, {"candidates": [{"finishReason": word}]})

    assert (call.ending, call.outcome.refused) == (ending, word == "SAFETY")


def test_an_unknown_finish_reason_is_flagged_on_its_own_frame():
    (frame,) = (draft for draft in read(GENERATE, [candidate(finish="NOVEL")], clean=False).of(Kind.UNKNOWN))

    assert frame.detail.unknown.category == "stop_reason"


def test_a_blocked_prompt_is_refused():
    call = read(GENERATE, {"promptFeedback": {"blockReason": "JAILBREAK"}})

    assert (call.ending, call.outcome.refused) == (("incomplete", "content_filter"), True)


@pytest.mark.parametrize(("ending", "certainty"), [([candidate(finish="STOP")], "final"), ([], "partial")])
def test_running_totals_are_drafted_first_and_last(ending, certainty):
    counts = {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 60,
        "toolUsePromptTokenCount": 7,
        "thoughtsTokenCount": 20,
    }
    events = [candidate({"text": "a"}, usage=counts | {"candidatesTokenCount": n}) for n in range(1, 11)]

    call = read(GENERATE, [*events, candidate({"text": "a"}, usage={"trafficType": "ON_DEMAND"}), *ending])

    assert [usage.certainty for usage in call.usages] == ["partial", certainty]
    assert call.tokens == (107, 30, 60, 20)


def test_parallel_calls_without_ids_stay_distinct():
    part = {"functionCall": {"name": "f", "args": {"a": 1}}}

    assert read(GENERATE, candidate(part, part, finish="STOP")).requests == [(None, "f", {"a": 1})] * 2


def test_partial_arguments_are_assembled():
    pieces = [
        partial("$.a[0].b", stringValue="x\ud83d"),
        partial("$.a[0].b", stringValue="\ude00"),
        partial("$.a[1]", boolValue=False),
        partial("$['c.d']", nullValue=None),
    ]

    assert read(GENERATE, [OPENING, *pieces, CLOSING]).requests == [
        (None, "f", {"a": [{"b": "x😀"}, False], "c.d": None})
    ]


@pytest.mark.parametrize("path", ["a", "$.a[999999999]", "$[0]"])
def test_a_path_that_cannot_be_followed_gives_no_request(path):
    call = read(GENERATE, [OPENING, partial(path, numberValue=1), CLOSING])

    assert (call.ending, call.requests) == (("incomplete", "gap"), [])


@pytest.mark.parametrize(("word", "reason"), [("MAX_TOKENS", "token_limit"), ("STOP", "invalid_arguments")])
def test_a_call_left_open_is_no_request(word, reason):
    call = read(GENERATE, [OPENING, partial("$.a", stringValue="x"), candidate(finish=word)])

    assert (call.ending, call.requests, call.fragments) == (("incomplete", reason), [], ['{"a":"x"}'])


def test_code_results_without_ids_answer_the_latest_code():
    code, outcomes = {"executableCode": {"code": "1"}}, ("OUTCOME_FAILED", "OUTCOME_OK")
    parts = [part for outcome in outcomes for part in (code, {"codeExecutionResult": {"outcome": outcome}})]

    call = read(GENERATE, candidate(*parts, finish="STOP"))

    assert [tool.status for tool in call.hosted.values()] == ["failed", "completed"]
    assert [draft.detail.tool.call_id for draft in call.of(Kind.TOOL_RESULT)] == list(call.hosted)


def test_grounding_does_not_count_a_search_that_a_part_shows():
    search = {"toolCall": {"id": "h1", "toolType": "GOOGLE_SEARCH_WEB"}}

    assert list(read(GENERATE, candidate(search, groundingMetadata={"webSearchQueries": ["q"]})).hosted) == ["h1"]


def test_a_part_is_unknown_only_without_any_known_field():
    call = read(GENERATE, candidate({"novel": {}}, {"text": "a", "extra": 1}, finish="STOP"))

    assert (call.unknowns, call.text, call.ending) == ([("item", "novel")], "a", ("completed", None))


def test_several_candidates_must_all_finish_and_do_not_mix():
    request = {"generationConfig": {"candidateCount": 2}}
    events = [candidate({"text": "a"}), candidate({"text": "x"}, index=1), candidate({"text": "b"}, finish="STOP")]

    assert read(GENERATE, events, request=request).outcome is None
    call = read(GENERATE, [*events, candidate(finish="STOP", index=1)], request=request)
    assert (call.text, call.ending) == ("ab", ("completed", None))
