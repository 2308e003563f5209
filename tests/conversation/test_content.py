"""What turns hold, and why they may hold nothing."""

import base64
import random
import threading

import httpx2
import pytest

from runfold import Ledger
from runfold.conversation.reading import image_of
from runfold.log.records import LogError
from runfold.producers.adapters.wire.json_text import MAX_NESTING
from runfold.runtime.access import runtime_of
from runfold.schemas import Api
from runfold.testing import Reply, Stall, ToolCall, WebSearch
from runfold.workflows import converse, current_operation, tool
from tests.apis import SDK_APIS
from tests.conversation.conftest import chat, outline, poster, read
from tests.log.local.test_damage import spoil
from tests.sdks import Sdks

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4000
PNG_TEXT = base64.b64encode(PNG).decode()
POLICY = """permit (principal, action in Action::"read", resource);
permit (principal, action == Action::"refund", resource) when { context.approved };"""


@tool("read")
def look(order: str) -> dict[str, str | None]:
    """Looks an order up."""
    return {"order": order, "note": None}


@tool("write", key="order", reconcile=lambda operation: PAID.get(operation.id))
def refund(order: str) -> str:
    """Refunds an order."""
    return PAID.setdefault(current_operation().id, "refunded")


PAID = {}


@pytest.fixture
def ledger(tmp_path):
    PAID.clear()
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    with Ledger(policy=policy) as ledger:
        yield ledger


def loop_of(sdks, api):
    return {
        Api.OPENAI_CHAT: (sdks.openai.chat.completions.create, {"messages": chat("u")}),
        Api.OPENAI_RESPONSES: (sdks.openai.responses.create, {"input": "u"}),
        Api.ANTHROPIC_MESSAGES: (sdks.anthropic.messages.create, {"messages": chat("u"), "max_tokens": 99}),
        Api.GEMINI_GENERATE_CONTENT: (sdks.gemini.models.generate_content, {"contents": "u"}),
        Api.GEMINI_INTERACTIONS: (sdks.gemini.interactions.create, {"input": "u"}),
    }[api]


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_tool_loop_reads_the_same_in_every_api(ledger, sdks, provider, api):
    calls = [ToolCall("look", {"order": "1"}), ToolCall("look", {"order": "2"})]
    provider.script(Reply("a1", reasoning="Hm.", tool_calls=calls), Reply("a2"))
    create, arguments = loop_of(sdks, api)
    with ledger.run("w", run_id="r", principal="agent", tools=[look]) as run:
        converse(run, create, model="m", **arguments)

    turns = read(ledger)

    assert outline([*turns[:2], turns[4]]) == "u a1 a2"
    assert {turn.text for turn in turns[2:4]} == {'{"order":"1","note":null}', '{"order":"2","note":null}'}
    assert [turn.role for turn in turns] == ["user", "assistant", "tool", "tool", "assistant"]
    assert [part.type for part in turns[1].parts] == ["reasoning", "text", "tool_call", "tool_call"]
    assert {turn.parts[0].use_id for turn in turns[2:4]} == {use.id for use in ledger.view("r").tools}


def test_a_guarded_result_that_no_request_carries_and_its_approval(ledger, sdks, provider):
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1"})]), Reply("a"))
    create, arguments = loop_of(sdks, Api.OPENAI_CHAT)
    terms = {"run_id": "r", "principal": "agent", "tools": [refund], "consequential": True}
    with ledger.run("w", **terms) as run:
        converse(run, create, model="m", **arguments)
    assert read(ledger)[-1].parts[0].status == "waiting_for_approval"

    ledger.approvals.grant(ledger.view("r").tools[0].approval_id, actor="ann", reason="Fine.")
    with ledger.run("w", **terms) as run:
        converse(run, create, model="m")

    assert outline(read(ledger)) == "u assistant refunded a"


@pytest.mark.parametrize(("told", "shown"), [(str, ""), (lambda _: "other", " other[edited]")])
def test_what_the_model_was_told_of_a_guarded_result(ledger, post, told, shown):
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"order": "1"}'}}
    with ledger.run("w", run_id="r", principal="agent"):
        post(Reply(tool_calls=[ToolCall("look", {"order": "1"}, "c1")]), messages=chat("u"))
        result = {"role": "tool", "tool_call_id": "c1", "content": told(look("1"))}
        post("a", messages=[*chat("u"), {"role": "assistant", "tool_calls": [call]}, result])

    assert outline(read(ledger)) == f'u assistant {{"order":"1","note":null}}{shown} a'


def test_hosted_tools_citations_and_refusals(ledger, post):
    with ledger.run("w", run_id="r"):
        post(Reply("a1", search=WebSearch("weather")), Api.ANTHROPIC_MESSAGES, messages=chat("u1"))
        post(Reply(refusal="No."), messages=chat("u1", "a1", "u2"))

    _, searched, _, refused = read(ledger)

    hosted, _, citation = searched.parts
    assert (hosted.name, hosted.text, citation.url) == ("web_search", '{"query":"weather"}', WebSearch("").url)
    assert WebSearch("").title in hosted.result
    assert (refused.text, refused.parts[0].type, refused.state) == ("No.", "refusal", "incomplete")


def test_files_are_described_and_only_true_images_are_served(ledger, post):
    svg = base64.b64encode(b"<svg onload='alert(1)'/>").decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_TEXT}"}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{svg}"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_id": "file_1"}},
        {"type": "text", "text": f"Or this: {PNG_TEXT[:20_000]}"},
    ]
    drawn = {"content": {"parts": [{"text": "a2"}, {"inlineData": {"mimeType": "image/png", "data": PNG_TEXT}}]}}
    with ledger.run("w", run_id="r"):
        post("a1", messages=[{"role": "user", "content": content}])
        post({"candidates": [drawn | {"finishReason": "STOP"}]}, Api.GEMINI_GENERATE_CONTENT, contents=chat("u2"))

    asked, _, _, reply = turns = read(ledger)

    assert [(part.media_type, part.size, part.name, part.url, bool(part.image_id)) for part in asked.parts[:4]] == [
        ("image/png", len(PNG), None, None, True),
        ("image/png", 24, None, None, False),
        (None, None, None, "https://example.com/a.png", False),
        (None, None, "a.pdf", "file_1", False),
    ]
    assert asked.text == "Or this: [20,000 characters of base64]"
    assert sum(len(turn.model_dump_json()) for turn in turns) < 5000
    for part in (asked.parts[0], reply.parts[1]):
        assert image_of(runtime_of(ledger), "r", part.image_id) == (PNG, "image/png")
    assert image_of(runtime_of(ledger), "r", "no/such") is None


def test_a_running_reply(ledger, sdks, provider):
    provider.script(Reply(["a", "b"], stall=(stall := Stall())))
    with ledger.run("w", run_id="r"):
        reader = threading.Thread(target=sdks.call, kwargs={"prompt": "u"})
        reader.start()
        stall.wait()
        running = read(ledger)
        stall.release()
        reader.join()

    assert [(turn.role, turn.state) for turn in running] == [("user", None), ("assistant", "in_progress")]
    assert [turn.id for turn in read(ledger)] == [turn.id for turn in running]


def test_a_background_job_has_one_reply(ledger, sdks, provider):
    queued = {"id": "resp_1", "object": "response", "status": "queued", "output": [], "background": True}
    provider.script(Reply("a", id="resp_1"))
    with ledger.run("w", run_id="r"):
        poster(ledger)(queued, Api.OPENAI_RESPONSES, input="u", background=True)
        sdks.openai.responses.retrieve("resp_1")

    assert [(turn.text, turn.state) for turn in read(ledger)] == [("u", None), ("a", "completed")]


def failing_hook(text):
    raise RuntimeError


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"capture": "metadata"}, [("", "not_captured")] * 4),
        ({"capture": "metadata", "redact": str.upper}, [("", "not_captured")] * 4),
        ({"redact": failing_hook}, [("", "redacted")] * 4),
        ({"redact": lambda text: text.replace("u2", "u*")}, [("u1", None), ("a1", None), ("u*", None), ("a2", None)]),
        ({"redact": lambda text: text.replace("u2", "")}, [("u1", None), ("a1", None), ("a2", None)]),
    ],
)
def test_capture_and_redaction(provider, options, expected):
    provider.script(Reply("a1"), Reply("a2"))
    with Ledger(**options) as ledger:
        with ledger.run("w", run_id="r"):
            for history in (chat("u1"), chat("u1", "a1", "u2")):
                Sdks(ledger, provider.url).openai.chat.completions.create(model="m", messages=history)
        turns = read(ledger)

    assert [(turn.text, turn.absent) for turn in turns] == expected
    assert {(turn.thread, turn.redacted, bool(turn.note) == bool(turn.absent)) for turn in turns} == {
        (1, "capture" not in options, True)
    }


@pytest.mark.parametrize("change", ["body = substr(body, 1, length(body) - 1)", "tenant = 'other'"])
def test_a_damaged_row_takes_only_the_requests_that_rest_on_it(tmp_path, change):
    rng = random.Random(0)
    first, second, other = (f"u{rng.randbytes(3000).hex()}" for _ in range(3))
    with Ledger(dir=tmp_path) as ledger, ledger.run("w", run_id="r"):
        post = poster(ledger)
        post("a1", messages=chat(first))
        post("a2", messages=chat(first, "a1", second))
        post("a3", messages=chat(other))
    spoil(tmp_path / "log.db", change, "last_offset = (SELECT min(last_offset) FROM bundles WHERE length(body) > 3000)")

    with Ledger(dir=tmp_path) as ledger:
        found = [(turn.text, turn.absent) for turn in read(ledger)]

    lost = ("", "damaged")
    assert found == [lost, ("a1", None), lost, ("a2", None), (other, None), ("a3", None)]


@pytest.mark.parametrize(("depth", "absent"), [(MAX_NESTING - 1, None), (MAX_NESTING, "damaged"), (10**5, "damaged")])
def test_a_request_that_is_nested_too_deeply_is_not_read(ledger, depth, absent):
    body = b'{"model":"m","messages":[{"role":"user","content":"u"}],"x":%b}' % (b"[" * depth + b"]" * depth)
    provider = httpx2.MockTransport(lambda _: httpx2.Response(400, json={}))
    with ledger.http_client(transport=provider) as client, ledger.run("w", run_id="r"):
        client.post("http://127.0.0.1/v1/chat/completions", content=body)

    assert read(ledger)[0].absent == absent


def unreachable(*_):
    raise LogError("No broker answers.")


@pytest.mark.parametrize(("records", "absent"), [(lambda *_: [], "gone"), (unreachable, "unavailable")])
def test_replies_outlast_their_requests(ledger, post, monkeypatch, records, absent):
    with ledger.run("w", run_id="r"):
        post("a1", messages=chat("u1"))
        post("a2", messages=chat("u1", "a1", "u2"))
    monkeypatch.setattr(runtime_of(ledger), "records", records)

    assert [(turn.text, turn.absent) for turn in read(ledger)] == [
        ("", absent),
        ("a1", None),
        ("", absent),
        ("a2", None),
    ]


def test_odd_requests_are_still_read(ledger, post):
    odd = [7, [[]], {"role": 3}, {"role": "tool", "content": [None]}, {"type": "tool_use"}, {"functionResponse": 1}]
    odd += [{"type": ["x"], "source": 1}, {"type": "image", "data": "\ud83d"}, {"role": "user", "content": "\ud83d"}]
    with ledger.run("w", run_id="r"):
        for each in odd:
            post("a", messages=[each, *chat("u")])

    turns = read(ledger, limits=[5])

    assert [turn.text for turn in turns if turn.state] == ["a"] * len(odd)
    assert all(turn.model_dump_json() for turn in turns)
