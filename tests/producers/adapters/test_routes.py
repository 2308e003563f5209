import pytest

from runfold.producers.adapters import ReplyReader, describe, route
from runfold.schemas import RunfoldError
from tests.producers.adapters.wire import CHAT, GENERATE, INTERACTIONS, MESSAGES, PATHS, RESPONSES

VERTEX = "/v1/projects/p/locations/l/publishers"


@pytest.mark.parametrize(
    ("path", "api", "model", "streamed"),
    [
        ("/openai/v1/responses/", RESPONSES, None, False),
        ("/v1/responses/compact", RESPONSES, None, False),
        ("/openai/deployments/d/chat/completions", CHAT, None, False),
        ("/anthropic/v1/messages", MESSAGES, None, False),
        (f"{VERTEX}/anthropic/models/claude@1:streamRawPredict", MESSAGES, "claude@1", True),
        (f"{VERTEX}/mistralai/models/large:rawPredict", CHAT, "large", False),
        ("/v1beta/interactions", INTERACTIONS, None, False),
        ("/v1/models/flash%3AgenerateContent", GENERATE, "flash", False),
        (f"{VERTEX}/google/models/pro:streamGenerateContent", GENERATE, "pro", True),
    ],
)
def test_a_call_is_told_by_the_end_of_its_path(path, api, model, streamed):
    found = route("POST", path)

    assert (found.api, found.purpose, found.model, found.streamed) == (api, "create", model, streamed)
    assert not found.harmless


@pytest.mark.parametrize(
    ("method", "path", "query", "expected"),
    [
        ("GET", "/v1/responses/r1", "stream=false", (RESPONSES, "poll", None)),
        ("GET", "/v1/responses/r1", "stream=true&starting_after=0", (RESPONSES, "resume", "0")),
        ("POST", "/v1/responses/r1/cancel", "", (RESPONSES, "cancel", None)),
        ("GET", "/v1/interactions/r1", "stream=true&last_event_id=e%2F7", (INTERACTIONS, "resume", "e/7")),
        ("POST", "/v1/interactions/r1/cancel", "", (INTERACTIONS, "cancel", None)),
    ],
)
def test_a_poll_resume_or_cancel_names_its_object(method, path, query, expected):
    request = describe(route(method, path, query), None)

    assert (request.api, request.purpose, request.cursor) == expected
    assert request.target_id == "r1"


@pytest.mark.parametrize(
    ("method", "path", "harmless"),
    [
        ("POST", "/v1/threads/t1/messages", False),
        ("POST", "/v1/messages/batches", False),
        ("POST", "/v1/completions", False),
        ("POST", "/v1/models/imagen:predict", False),
        ("POST", "/v1/messages/count_tokens", True),
        ("POST", f"{VERTEX}/anthropic/models/count-tokens:rawPredict", True),
        ("POST", "/v1/responses/input_tokens", True),
        ("POST", "/model/us.anthropic.claude/count-tokens", True),
        ("POST", "/model/meta.llama3/invoke", False),
        ("POST", "/upload/v1beta/files", True),
        ("GET", "/v1/responses/r1/input_items", True),
        ("GET", "/v1/chat/completions", True),
        ("DELETE", "/v1/responses/r1", True),
    ],
)
def test_other_requests_are_no_calls(method, path, harmless):
    found = route(method, path)

    assert (found.api, found.purpose, found.harmless) == (None, "other", harmless)
    with pytest.raises(RunfoldError, match="no model call"):
        ReplyReader(found, None, 200, None)


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        (RESPONSES, {}, ("application", True, None)),
        (RESPONSES, {"store": False}, ("application", False, None)),
        (RESPONSES, {"conversation": {"id": "conv"}}, ("provider", True, "conv")),
        (RESPONSES, {"previous_response_id": "r0"}, ("provider", True, "r0")),
        (MESSAGES, {"thread": {"type": "create"}}, ("provider", True, None)),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "m0"}}, ("provider", True, "m0")),
        (INTERACTIONS, {"previous_interaction_id": "i0"}, ("provider", True, "i0")),
        (GENERATE, {}, ("application", False, None)),
    ],
)
def test_the_packet_says_who_holds_the_conversation(api, body, expected):
    request = describe(route("POST", PATHS[api]), body)

    assert (request.state_owner, request.stored, request.continues) == expected


def test_the_packet_names_model_and_mode():
    request = describe(
        route("POST", PATHS[INTERACTIONS]), {"agent": "a\ud800" * 300, "stream": True, "background": True}
    )

    assert (request.model, request.streamed, request.background) == ("a\ufffd" * 128, True, True)


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("odd", [None, [], [[]], {"type": {}}, 1.5])
def test_a_body_of_odd_shape_is_described_as_an_empty_one(api, odd):
    keys = "model stream store conversation text tools messages n response_format generationConfig output_config"
    found, body = route("POST", PATHS[api]), dict.fromkeys(keys.split(), odd)

    assert describe(found, body) == describe(found, {})
    assert ReplyReader(found, body, 200, None).finish(True) == []
