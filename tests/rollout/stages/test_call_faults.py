"""Direct calls when something goes wrong: a kill, an upstream that echoes its key, or a tool request that is unfit."""

import contextlib
import json
import threading

import httpx2
import openai
import pytest

from runfold.producers.adapters.portable import offers
from runfold.producers.adapters.portable.settings import functions_of
from runfold.producers.adapters.registry import portable_form
from runfold.producers.recording import request as recorded_request
from runfold.rollout import BundleStoppedError
from runfold.testing import HttpError, Raw, Reply, Stall, ToolCall
from runfold.workflows import converse
from tests.rollout.stages.staging import AGENT, BY
from tests.rollout.stages.test_calls import HI, OTHER, RULES, SAME, TOOLS, answered, rig, rig_for, wants  # noqa: F401
from tests.sdks import Sdks

# ruff: noqa: F811
RESPONSES = "api = 'openai.responses'"
ENDINGS = [{"cut": True}, {"drop": True}, {"error": "Oops."}, {"stop": "length"}]


def post(rig, run_id="r", **body):
    """Returns the response, and all of its body that came before any error."""
    seen, response = "", None
    with contextlib.suppress(httpx2.TransportError, BundleStoppedError), rig.sdks(run_id) as sdks:
        client, body = sdks.openai, {"model": "old-model", "messages": HI, "tools": TOOLS} | body
        url = f"{client.base_url}chat/completions"
        with client._client.stream("POST", url, json=body, headers=client._custom_headers) as response:
            for piece in response.iter_text():
                seen += piece
    return response, seen


def test_a_killed_bundles_write_does_not_reach_the_caller_however_its_reply_ends(rig, provider):
    rig.at("canary")
    for number, (text, ending) in enumerate((text, each) for text in ("", "Cancelling.") for each in ENDINGS):
        stall, calls = Stall(), [ToolCall("cancel", {"order": "o-666"})]
        late = Reply(text, tool_calls=calls, stall=stall, after=int(bool(text)), **ending)
        provider.responder = lambda request, late=late: late if request.model == "new-model" else Reply("Hello.")

        def kill(stall=stall):
            stall.wait()
            rig.rollout.kill("new", **BY)
            stall.release()

        (killer := threading.Thread(target=kill)).start()
        _, seen = post(rig, f"r{number}", stream=True)
        killer.join()
        rig.rollout.revive("new", **BY)

        assert '"arguments":"{' not in seen.replace(" ", ""), (text, ending)
        assert "o-666" not in seen
        if not text and "drop" not in ending:
            assert ("Hello." in seen, rig.view(f"r{number}").state) == (True, "completed"), ending


def test_a_read_only_candidates_write_does_not_reach_the_caller_however_its_reply_ends(rig, provider):
    rig.at("read_only")
    for number, ending in enumerate(ENDINGS):
        provider.script(Reply("Secret.", tool_calls=[ToolCall("cancel", {"order": "1"})], **ending), Reply("Hello."))
        _, seen = post(rig, f"r{number}", stream=True)
        assert ("Hello." in seen, "cancel" in seen, "Secret" in seen) == (True, False, False), ending


@pytest.mark.parametrize(("way", "new"), [("gateway", SAME), ("gateway", OTHER), ("tap", SAME)])
def test_the_key_in_settings_does_not_reach_the_caller(rig_for, provider, monkeypatch, way, new):
    monkeypatch.setenv("RUNFOLD_UPSTREAM_EU_URL", provider.url)
    monkeypatch.setenv("RUNFOLD_UPSTREAM_EU_API_KEY", key := "the-servers-own")
    rig = rig_for(way).at("canary", f"{new}\nupstream = 'eu'")
    echo = {"x-request-id": key, "request-id": key, "x-debug": key, "openai-organization": "org-of-the-server"}
    cases = [
        (HttpError(401, f"Incorrect API key provided: {key}, the-se***own", headers=echo), 502),
        (HttpError(403, f"{key} may not", headers=echo), 502),
        (HttpError(400, "API key not valid."), 502),
        (HttpError(429, f"Too many for {key}", retry_after=7, headers=echo), 429),
        (Raw(f"<p>{key}</p>".encode(), 500, echo), 500),
        (Reply("Hel", error=f"Revoked: {key}"), 200),
    ]
    for reply, status in cases:
        provider.script(reply)
        response, seen = post(rig, stream=True)

        assert not any(each in seen + str(response.headers.raw) for each in (key, "the-se*", "org-of")), reply
        assert response.status_code == status
        assert ("Your own key was not used" in seen) == (status == 502)
        assert response.headers.get("retry-after") == ("7" if status == 429 else None)
    assert "Revoked" in seen
    assert [call.http_status for call in rig.view().calls] == [401, 403, 400, 429, 500, 200]


def test_the_callers_own_bad_key_is_still_a_401(rig, provider):
    rig.at("canary")
    provider.script(HttpError(401, "Yours is bad."))
    with pytest.raises(openai.AuthenticationError, match="Yours is bad"):
        rig.chat()


def test_a_retry_makes_up_for_a_call_whichever_bundle_serves_it_and_another_call_does_not(rig, provider):
    rig.at("canary", more="instructions = 'Be brief.'")
    other = [{"role": "system", "content": "You translate."}, HI[1]]
    going_on = [*HI, {"role": "assistant", "content": "Hm"}, {"role": "user", "content": "Well?"}]
    for run_id in ("retried", "going-on", "unrelated", "same-words"):
        provider.script(HttpError(400))
        post(rig, run_id)
    provider.responder = lambda request: Reply("Hello.")
    rig.chat(other, "same-words")  # The bundle makes the same request of it.
    rig.rollout.kill("new", **BY)

    for run_id, messages in {"retried": HI, "going-on": going_on, "unrelated": other}.items():
        rig.chat(messages, run_id)

    states = [rig.view(each).state for each in ("retried", "going-on", "unrelated", "same-words")]
    assert states == ["completed", "completed", "failed", "failed"]


def test_the_loops_retry_on_the_stable_bundle_makes_up_for_its_call(rig_for, provider, ledger):
    rig = rig_for("tap").at("canary", tools=())
    provider.script(HttpError(400), Reply("Hello."))

    with ledger.run("refunds", run_id="r", consequential=True) as run:
        create = Sdks(ledger, provider.url).openai.chat.completions.create
        with pytest.raises(openai.BadRequestError):
            converse(run, create, model="old-model", messages=HI)
        rig.rollout.kill("new", **BY)
        converse(run, create, model="old-model", messages=HI)

    assert (rig.models, rig.view().state) == (["new-model", "old-model"], "completed")


def test_a_candidates_unfit_requests_for_tools_are_its_faults(rig, provider):
    rig.at("canary")

    def fault(run_id, *replies, result="Done.", more=(), **arguments):
        provider.script(*replies)
        message = rig.chat(run_id=run_id, **arguments)
        if replies[1:]:
            rig.chat([*answered(message, result), *more], run_id, stream=True)
        return rig.view(run_id).labels.get("rollout.fault")

    assert fault("unknown", wants("wire_money")) == "it asked for a tool that was not offered"
    assert fault("none", wants("cancel"), tools=openai.omit) == "it asked for a tool that was not offered"
    assert fault("schema", wants("find", order=5)) == "it asked for find with arguments against the schema"
    assert fault("again", wants("cancel"), wants("cancel")) == "it asked for the same cancel again after its result"
    assert fault("read", wants("find"), wants("find")) is None
    assert fault("another", wants("cancel"), wants("cancel", order="2")) is None
    assert fault("failed", wants("cancel"), wants("cancel"), result='{"error": "Busy"}') is None
    assert fault("asked", wants("cancel"), wants("cancel"), more=[{"role": "user", "content": "Again"}]) is None
    rig.rollout.flag(False, **BY)
    assert fault("stable", wants("wire_money")) is None


def test_a_write_is_known_again_in_a_conversation_that_the_provider_holds(rig_for, provider):
    rig = rig_for("gateway").at("canary", RESPONSES, RESPONSES)
    provider.script(wants("cancel"), wants("cancel"))
    call = {"model": "old-model", "instructions": RULES, "tools": [{"type": "function"} | t["function"] for t in TOOLS]}

    with rig.sdks() as sdks:
        first = sdks.openai.responses.create(**call, input="Cancel it")
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Done."}
        sdks.openai.responses.create(**call, input=[result], previous_response_id=first.id)

    assert rig.view().labels["rollout.fault"] == "it asked for the same cancel again after its result"


def test_a_read_only_candidates_unfit_read_is_not_passed_on(rig_for, provider):
    rig = rig_for("tap").at("read_only", OTHER)
    provider.script(wants("find", order=5), Reply("Hello."))

    assert rig.chat().content == "Hello."
    assert rig.traffic().faults == {"r": "it asked for find with arguments against the schema"}


@pytest.mark.parametrize(
    ("body", "may"),
    [
        ({"tools": [{"name": "g", "input_schema": {}}, {"type": "web_search"}]}, False),
        ({"tools": [{"functionDeclarations": [{"name": "g"}]}, {"googleSearch": {}}]}, False),
        ({"tools": [{"functionDeclarations": [{"name": "f"}]}]}, True),
        ({"tools": [{"type": "bash_20250124", "name": "f"}]}, True),
        ({"tools": [{"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "f"}]}]}, True),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, True),
        ({"tools": [{"computerUse": {}}]}, True),
        ({"input": [{"type": "tool_search_output", "tools": [{"type": "function", "name": "f"}]}]}, True),
        ({"functions": [{"name": "f"}]}, True),
        ({"prompt": {"id": "pmpt_1"}}, True),
    ],
)
def test_a_tool_is_not_offered_only_if_the_body_shows_that(body, may):
    assert offers.may_offer(body, "f") == may


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_result_is_found_in_each_apis_form(has_failed):
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Hm", "is_error": has_failed}
    messages = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    response = {"name": "f", "response": {"error" if has_failed else "output": "Hm"}}
    contents = [
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"n": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": response}]},
    ]
    for api, body in {
        "anthropic.messages": {"messages": messages},
        "gemini.generate_content": {"contents": contents},
    }.items():
        assert [offers.has_result(api, body, "f", {"n": n}) for n in (1, 2)] == [not has_failed, False]


def test_reading_a_bodys_tools_leaves_it_as_it_will_be_sent():
    declared = {
        "name": "find",
        "parameters": {"type": "OBJECT", "properties": {"a": {"type": "STRING", "nullable": True}}},
    }
    written = json.dumps(body := {"tools": [{"functionDeclarations": [declared]}]})

    (found,) = functions_of(portable_form("gemini.generate_content"), body)

    assert (found["parameters"]["properties"]["a"], json.dumps(body)) == ({"type": ["string", "null"]}, written)


@pytest.mark.parametrize(("enters_again", "again"), [(False, 900), (True, 800), (False, None)])
def test_a_write_that_a_kill_drops_may_be_asked_for_again(at, ledger, provider, refund, shop, enters_again, again):
    rollout, client = at("canary").attach(), Sdks(ledger, provider.url).openai
    asking = [
        Reply(tool_calls=[ToolCall("refund", {"order": "1042", "cents": cents})]) for cents in (900, again) if cents
    ]
    provider.script(*asking, Reply("That is all."))
    items = [{"role": "user", "content": "Refund 1042"}]

    def ask():
        reply = client.responses.create(
            model="old-model", input=items, tools=[refund.contract.render("openai.responses")]
        )
        items.extend(each.to_dict() for each in reply.output)

    def execute(run):
        (request,) = run.tool_requests()
        result = run.execute(request)
        items.append({"type": "function_call_output", "call_id": request.call_id, "output": result.content})
        return result

    with contextlib.ExitStack() as stack:
        options = {"run_id": "r", "consequential": True, "tools": [refund], **AGENT}
        run = stack.enter_context(ledger.run("refunds", **options))
        ask()
        if enters_again:
            stack.close()
        rollout.kill("new", **BY)
        if enters_again:
            run = stack.enter_context(ledger.run("refunds", **options))
        dropped = execute(run)
        assert (dropped.error, len(shop.refunds)) == ("blocked", 0)
        assert all(words in dropped.content for words in ("was not run", "Call it again"))
        ask()
        if again:
            assert not execute(run).is_error
            ask()

    view = ledger.wait("r")
    assert (view.state, view.reason, len(shop.refunds)) == (
        ("completed", None, 1) if again else ("incomplete", "write_denied", 0)
    )


def test_a_body_is_parsed_once_to_serve_it_and_once_to_record_it(rig, provider, monkeypatch):
    rig.at("canary")
    provider.script(Reply("Hello."))
    parsed, parse = [], recorded_request.parse_json
    monkeypatch.setattr(recorded_request, "parse_json", lambda data: parsed.append(data) or parse(data))

    rig.chat()

    assert [json.loads(each)["model"] for each in parsed] == ["old-model", "new-model"]


@pytest.mark.parametrize(("query", "opening"), [("", "[{"), ("?alt=sse", "data: {")])
def test_a_translated_stream_of_generate_content_is_framed_as_it_was_asked_for(rig_for, provider, query, opening):
    rig = rig_for("tap").at("canary", SAME, "api = 'gemini.generate_content'", tools=())
    provider.script(Reply("Hello."))
    url = f"{provider.url}/v1beta/models/old-model:streamGenerateContent{query}"

    with rig.sdks() as sdks:
        reply = sdks.openai._client.post(url, json={"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]})

    assert (rig.models, reply.text[: len(opening)]) == (["new-model"], opening)
