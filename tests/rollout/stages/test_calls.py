"""An application's own SDK calls, and the gateway's callers, under a bundle. Most tests run both ways."""

import asyncio
import contextlib
import gzip
import json
import threading

import anthropic
import httpx2
import openai
import pytest

from runfold import Ledger
from runfold.producers.errors import HostedToolError
from runfold.replay.playback import Playback
from runfold.rollout import BundleStoppedError, Rollout
from runfold.rollout.stages.traffic import traffic_of
from runfold.schemas import Api
from runfold.server.access import Access
from runfold.server.app import Server
from runfold.testing import HttpError, Raw, Reply, ScriptedProvider, Stall, ToolCall
from runfold.upstreams import Upstreams
from tests.log.kafka.support import eventually
from tests.rollout.stages.staging import AGENT, BY, put_at
from tests.sdks import KEY, Sdks
from tests.server.serving import LOCAL_TOKEN, hosting, server_process, through

OUR_KEY = "scripted-key-0a1b2c3d"
RULES = "You work for a tea shop."
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}, "note": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("find", "cancel")]
HI = [{"role": "system", "content": RULES}, {"role": "user", "content": "Hi"}]
MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.example/mcp", "require_approval": "never"}
SAME, OTHER = "api = 'openai.chat'", "api = 'anthropic.messages'"


def wants(tool, order="1", text="", note="Because I can."):
    return Reply(text, tool_calls=[ToolCall(tool, {"order": order, "note": note})])


class Rig:
    """A rollout from old-model to new-model, and callers that know of neither."""

    def __init__(self, ledger, provider, folder, stack, way):
        self.ledger, self.provider, self.folder, self._stack, self.way = ledger, provider, folder, stack, way

    def at(self, stage, new=SAME, old=SAME, more="instructions = '{application} Be brief.'", tools=("find", "cancel")):
        (self.folder / "bundles").mkdir(parents=True)
        targets = f"[targets.old]\n{old}\nmodel = 'old-model'\n[targets.new]\n{new}\nmodel = 'new-model'\n"
        (self.folder / "manifest.toml").write_text(f"workflow = 'refunds'\n{targets}")
        shared = "".join(f"[tools.{name}]\nparameters = '{json.dumps(SCHEMA)}'\n" for name in tools)
        limit = "max_output_tokens = 500\n" * ("anthropic" in new)
        (self.folder / "bundles/old.toml").write_text(f"target = 'old'\nreads = ['find']\n{shared}")
        (self.folder / "bundles/new.toml").write_text(f"target = 'new'\nreads = ['find']\n{limit}{more}\n{shared}")
        self.rollout = put_at(self.ledger, self.folder, stage)
        if self.way == "gateway":
            server = Server(self.ledger, Upstreams.from_environment(), Access(None, LOCAL_TOKEN), [self.rollout])
            self.url = self._stack.enter_context(hosting(server))
        else:
            self.rollout.attach()
        return self

    @contextlib.contextmanager
    def sdks(self, run_id="r", token=LOCAL_TOKEN, **terms):
        if self.way == "gateway":
            named = {"run": run_id, "workflow": "refunds", "token": token} | {k: str(v) for k, v in terms.items()}
            yield through(self.url, **named)
        else:
            with self.ledger.run("refunds", run_id=run_id, **terms):
                yield Sdks(self.ledger, self.provider.url)

    def chat(self, messages=HI, run_id="r", stream=False, token=LOCAL_TOKEN, **arguments):
        """Returns the reply's message."""
        with self.sdks(run_id, token) as sdks:
            arguments = {"model": "old-model", "messages": messages, "tools": TOOLS} | arguments
            if not stream:
                return sdks.openai.chat.completions.create(**arguments).choices[0].message
            with sdks.openai.chat.completions.stream(**arguments) as events:
                return events.get_final_completion().choices[0].message

    def view(self, run_id="r"):
        assert self.rollout.wait_for_shadows()
        return self.ledger.wait(run_id)

    def traffic(self):
        self.view()
        return traffic_of(self.rollout._log, self.rollout._log.current().candidate)

    @property
    def models(self):
        return [request.model for request in self.provider.requests]


@pytest.fixture
def rig_for(ledger, provider, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda way: Rig(ledger, provider, tmp_path / "flow", stack, way)


@pytest.fixture(params=["tap", "gateway"])
def rig(rig_for, request):
    return rig_for(request.param)


def answered(message, result="Done."):
    (call,) = message.tool_calls
    function = {"name": call.function.name, "arguments": call.function.arguments}
    said = {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
    return [*HI, said, {"role": "tool", "tool_call_id": call.id, "content": result}]


def test_on_one_api_only_the_model_and_the_instructions_change(rig, provider):
    rig.at("canary")
    provider.script(HttpError(429, retry_after=0.01), Reply("Hello.", gzip=True), Reply("A title"))

    assert rig.chat(stream=True, extra_body={"next_year": [1.5]}).content == "Hello."
    rig.chat(model="small-model")

    _, sent, other = provider.requests
    assert sent.json["messages"] == [{"role": "system", "content": f"{RULES} Be brief."}, HI[1]]
    assert (sent.json["next_year"], sent.json["tools"], sent.headers["authorization"]) == (
        [1.5],
        TOOLS,
        f"Bearer {KEY}",
    )
    assert not any(name.startswith("runfold") for name in sent.headers)
    assert other.json["messages"] == HI
    assert (
        [call.requested_model for call in rig.view().calls] == ["new-model", "new-model", "small-model"] == rig.models
    )
    assert rig.traffic().sound == ["r"]


def test_a_compressed_body_is_patched_also_after_a_redirect_and_the_stable_bundle_leaves_it_alone(rig, provider):
    rig.at("canary")
    body = gzip.compress(json.dumps({"model": "old-model", "messages": HI}).encode())
    provider.script(Raw(b"", 307, {"location": "/eu/v1/chat/completions"}), Reply("Hello."), Reply("Hello."))

    def post(run_id):
        with rig.sdks(run_id) as sdks:
            headers = {**sdks.openai._custom_headers, "content-encoding": "gzip"}
            return sdks.openai._client.post(
                f"{sdks.openai.base_url}chat/completions", content=body, headers=headers, follow_redirects=True
            )

    first = post("r")
    rig.rollout.flag(False, **BY)
    second = post("s")

    redirected, unchanged = provider.requests[1:]
    assert (redirected.path, redirected.model) == ("/eu/v1/chat/completions", "new-model")
    assert redirected.json["messages"][0]["content"] == f"{RULES} Be brief."
    assert (unchanged.headers["content-encoding"], unchanged.headers["content-length"]) == ("gzip", str(len(body)))
    assert rig.view().state == "completed"
    if rig.way == "gateway":
        assert [reply.headers["runfold-bundle"] for reply in (first, second)] == ["new", "old"]


def test_another_upstream_gets_its_own_key_and_its_redirect_is_not_passed_on(rig, provider, monkeypatch):
    with ScriptedProvider() as other:
        monkeypatch.setenv("RUNFOLD_UPSTREAM_EU_URL", other.url)
        monkeypatch.setenv("RUNFOLD_UPSTREAM_EU_API_KEY", "key-of-eu-0a1b2c3d")
        rig.at("canary", f"{SAME}\nupstream = 'eu'")
        other.script(Reply("Hello."), Raw(b"", 307, {"location": f"{provider.url}/v1/chat/completions"}))

        assert rig.chat(extra_body={"next_year": 1}, extra_headers={"Cookie": "a=b"}).content == "Hello."
        with pytest.raises(Exception, match="redirects the call"):
            rig.chat()

    sent = other.requests[0]
    assert (sent.headers["authorization"], sent.json["next_year"]) == ("Bearer key-of-eu-0a1b2c3d", 1)
    assert "cookie" not in sent.headers
    assert provider.requests == []


def test_a_tool_loop_goes_through_another_api(rig, provider):
    rig.at("canary", OTHER)
    provider.script(HttpError(529, retry_after=0.01), wants("cancel", text="One moment."), Reply(["Can", "celled."]))

    first = rig.chat(stream=True)
    assert (first.content, rig.chat(answered(first)).content) == ("One moment.", "Cancelled.")

    last = provider.requests[-1]
    assert (last.api, OUR_KEY in str(last.headers), KEY in str(last.headers)) == (Api.ANTHROPIC_MESSAGES, True, False)
    assert last.json["messages"][-1]["content"][0]["tool_use_id"] == first.tool_calls[0].id
    view = rig.view()
    assert (view.state, [call.api for call in view.calls]) == ("completed", ["anthropic.messages"] * 3)


def test_a_translated_reply_streams_as_it_arrives(rig, provider):
    rig.at("canary", OTHER)
    provider.script(Reply(["Hel", "lo."], stall=(stall := Stall()), after=1))

    with rig.sdks() as sdks:
        stream = sdks.openai.chat.completions.create(model="old-model", messages=HI, tools=TOOLS, stream=True)
        texts = (text for chunk in stream if chunk.choices and (text := chunk.choices[0].delta.content))
        assert next(texts) == "Hel"
        stall.release()
        assert list(texts) == ["lo."]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Api.ANTHROPIC_MESSAGES, Api.GEMINI_GENERATE_CONTENT),
        (Api.GEMINI_GENERATE_CONTENT, Api.GEMINI_GENERATE_CONTENT),
        (Api.GEMINI_GENERATE_CONTENT, Api.GEMINI_INTERACTIONS),
        (Api.GEMINI_INTERACTIONS, Api.OPENAI_RESPONSES),
    ],
)
def test_each_sdk_sync_and_async(rig_for, provider, ledger, old, new):
    rig = rig_for("tap")
    rig.at("canary", f"api = '{new}'", f"api = '{old}'", tools=())
    provider.responder = lambda request: Reply("Hello there.")
    sdks = Sdks(ledger, provider.url, model="old-model")

    async def both():
        async with ledger.run("refunds", run_id="r"):
            return [await sdks.acall(old, streamed) for streamed in (False, True)]

    with ledger.run("refunds", run_id="r"):
        replies = [sdks.call(old, streamed) for streamed in (False, True)]

    assert all("Hello there." in str(reply) for reply in (*replies, *asyncio.run(both())))
    assert [(request.api, request.model) for request in provider.requests] == [(new, "new-model")] * 4
    assert rig.view().state == "completed"


def test_guarded_tools_run_from_a_translated_reply_and_after_a_read_only_run_has_moved(
    at, ledger, provider, refund, shop
):
    rollout, client = at("read_only").attach(), Sdks(ledger, provider.url).openai
    asking = Reply(tool_calls=[ToolCall("refund", {"order": "1042", "cents": 900})])
    provider.script(asking, asking, Reply("Refunded."))

    with ledger.run("refunds", run_id="r", consequential=True, tools=[refund], **AGENT) as run:
        offered = [refund.contract.render("openai.responses")]
        reply = client.responses.create(model="old-model", input="Refund 1042", tools=offered)
        (request,) = run.tool_requests()
        assert (request.call_id, run.execute(request).is_error) == (reply.output[0].call_id, False)
        output = {"type": "function_call_output", "call_id": request.call_id, "output": "ok"}
        client.responses.create(model="old-model", input=[output], previous_response_id=reply.id)

    assert [request.model for request in provider.requests] == ["new-model", "old-model", "old-model"]
    assert (ledger.wait("r").state, len(shop.refunds)) == ("completed", 1)
    assert traffic_of(rollout._log, rollout._log.current().candidate).sound == ["r"]


def test_what_cannot_be_translated_is_the_stable_bundles_and_no_fault(rig, provider):
    rig.at("canary", OTHER)
    provider.script(Reply("Hello."))

    rig.chat(n=2)

    assert (rig.models, rig.view().labels["rollout.moved"]) == (["old-model"], "unsupported")
    assert (rig.traffic().sound, rig.traffic().faults) == ([], {})


def test_a_conversation_that_is_continued_by_id_outlives_a_translation_and_a_rollback(rig, provider):
    rig.at("canary", OTHER, "api = 'openai.responses'", tools=())
    provider.script(Reply("One."), Reply("Two."), Reply("Three."))

    def say(run_id, text, **more):
        with rig.sdks(run_id) as sdks:
            return sdks.openai.responses.create(model="old-model", input=text, instructions=RULES, **more)

    second = say("s", "Second", previous_response_id=say("r", "First").id)
    rig.rollout.roll_back("new", **BY)
    assert say("s", "Third", previous_response_id=second.id).output_text == "Three."

    last = provider.requests[-1].json
    assert rig.models == ["new-model", "new-model", "old-model"]
    assert (last["instructions"], "previous_response_id" in last) == (RULES, False)
    assert all(word in json.dumps(last["input"]) for word in ("First", "One.", "Second", "Two.", "Third"))


@pytest.mark.parametrize(("way", "new"), [("tap", OTHER), ("gateway", SAME)])
def test_a_read_only_candidate_may_ask_for_declared_reads_only(rig_for, provider, way, new):
    rig = rig_for(way).at("read_only", new)
    provider.script(wants("find"), wants("cancel", text="Secret."), wants("cancel", note="As asked."), Reply("Done."))

    found = rig.chat(stream=True)
    message = rig.chat(answered(found), stream=True)
    assert (message.content or "", "As asked." in message.tool_calls[0].function.arguments) == ("", True)
    rig.chat(answered(message))

    assert rig.models == ["new-model", "new-model", "old-model", "old-model"]
    assert (rig.view().state, rig.view().labels["rollout.moved"], rig.traffic().sound) == ("completed", "write", ["r"])


def test_a_read_only_candidate_that_fails_or_wants_another_write_is_at_fault_unseen(rig, provider):
    rig.at("read_only", OTHER)
    provider.script(Reply("Half", cut=True), Reply("Whole."), wants("cancel"), Reply("No."))

    assert [rig.chat(run_id=run_id, stream=True).content for run_id in "rs"] == ["Whole.", "No."]

    assert (rig.view("r").state, rig.view("s").state) == ("completed", "completed")
    assert rig.traffic().faults == {
        "r": "it failed, and the stable bundle took over",
        "s": "it wanted a cancel that the stable bundle did not",
    }


@pytest.mark.parametrize(("way", "new"), [("tap", SAME), ("gateway", OTHER)])
def test_shadows_end_and_are_compared_by_their_writes(rig_for, provider, way, new):
    rig = rig_for(way).at("shadow", new)
    replies = {
        "r": (
            wants("find"),
            wants("cancel"),
            wants("cancel"),
            wants("cancel", note="Why not."),
            Reply("A"),
            Reply("B"),
        ),
        "extra": (Reply("No."), wants("cancel")),
        "missing": (wants("cancel"), Reply("No."), Reply("A"), Reply("B")),
        "failing": (Reply("Hello."), HttpError(400)),
    }
    for run_id, script in replies.items():
        messages = HI
        for real, shadow in zip(script[::2], script[1::2], strict=True):
            provider.script(real, shadow)
            message = rig.chat(messages, run_id, stream=True)
            rig.view(run_id)
            messages = answered(message) if message.tool_calls else HI

    assert rig.models == ["old-model", "new-model"] * 7
    shadow = rig.view("r~shadow")
    assert (shadow.state, shadow.calls[-1].text, shadow.tools, rig.view("extra~shadow").state) == (
        "completed",
        "B",
        [],
        "completed",
    )
    assert (rig.traffic().sound, rig.traffic().faults) == (
        ["r~shadow"],
        {
            "extra~shadow": "it wanted a cancel that the stable bundle did not",
            "missing~shadow": "it left out the stable bundle's cancel",
            "failing~shadow": "it reads failed (http_error)",
        },
    )


@pytest.mark.parametrize(("way", "stage"), [("tap", "shadow"), ("gateway", "read_only")])
def test_a_request_with_hosted_effects_is_sent_once_and_by_the_stable_bundle(rig_for, provider, way, stage):
    rig = rig_for(way).at(stage, *["api = 'openai.responses'"] * 2, tools=())
    provider.script(Reply("Done."))

    with rig.sdks() as sdks:
        sdks.openai.responses.create(model="old-model", input="Order tea", tools=[MCP])

    assert (rig.view().state, rig.models, rig.traffic().faults) == ("completed", ["old-model"], {})


def test_a_read_only_bundle_whose_own_options_have_an_effect_hands_over(rig_for, provider):
    server = ", ".join(f"{name} = {value!r}" for name, value in MCP.items())
    more = f"[rendering.openai.options]\ntools = [{{{server}}}]"
    rig = rig_for("tap").at("read_only", *["api = 'openai.responses'"] * 2, more=more, tools=())
    provider.script(Reply("Done."))

    with rig.sdks() as sdks:
        sdks.openai.responses.create(model="old-model", input="Order tea")

    assert (rig.models, rig.view().labels["rollout.moved"]) == (["old-model"], "unsupported")


def test_a_capability_that_is_enabled_reaches_a_translated_call(rig_for, provider):
    rig = rig_for("tap").at("capabilities", OTHER)
    log, state = rig.rollout._log, rig.rollout._log.current()
    log.append(log.change(state, "enable", version=state.candidate.version, capability="prompt_caching"), **BY)
    provider.script(Reply("Hello."))

    rig.chat()

    assert b"cache_control" in provider.requests[0].body


def test_a_hosted_effect_is_not_repeated_under_the_stable_bundle(rig, provider):
    rig.at("canary", *["api = 'openai.responses'"] * 2, tools=())
    provider.script(Reply("Order", drop=True))

    def order(run_id):
        with rig.sdks(run_id, consequential=True) as sdks:
            named = {"instructions": RULES, "stream": True}
            list(sdks.openai.responses.create(model="old-model", input="Order tea", tools=[MCP], **named))

    with pytest.raises((httpx2.TransportError, openai.APIError)):
        order("r")
    rig.rollout.kill("new", **BY)
    with pytest.raises((HostedToolError, openai.APIError), match="sent before"):
        order("s")
    assert rig.models == ["new-model"]


@pytest.mark.parametrize("text", ["", "Cancelling."])
def test_a_write_that_is_asked_for_after_the_kill_does_not_reach_the_caller(rig, provider, text):
    rig.at("canary")
    stall, seen = Stall(), []
    late = Reply(text, tool_calls=[ToolCall("cancel", {"order": "666"})], stall=stall, after=int(bool(text)))
    provider.script(late, Reply("Hello."))

    def kill():
        stall.wait()
        rig.rollout.kill("new", **BY)
        stall.release()

    (killer := threading.Thread(target=kill)).start()
    refused = pytest.raises((BundleStoppedError, openai.APIError), match="has been stopped")
    with refused if text else contextlib.nullcontext(), rig.sdks() as sdks:
        for chunk in sdks.openai.chat.completions.create(model="old-model", messages=HI, tools=TOOLS, stream=True):
            seen.append(chunk.model_dump_json())
    killer.join()

    assert "666" not in "".join(seen)
    assert "Hello." in (rig.chat().content if text else "".join(seen))
    assert (rig.models, rig.view().labels["rollout.moved"]) == (["new-model", "old-model"], "stopped")


def test_batches_and_signed_requests_are_not_the_candidates(rig_for, provider, ledger):
    rig = rig_for("tap").at("canary", OTHER, OTHER, tools=())
    provider.script(HttpError(400), Reply("Hello."))
    call = {"model": "old-model", "max_tokens": 9, "messages": HI[1:]}

    with rig.sdks("r") as sdks, pytest.raises(anthropic.BadRequestError):
        sdks.anthropic.messages.batches.create(requests=[{"custom_id": "a", "params": call}])
    with rig.sdks("s") as sdks:
        sdks.anthropic.messages.create(**call, extra_headers={"X-Amz-Date": "20270101T000000Z"})

    assert [rig.view(run_id).labels["rollout.moved"] for run_id in "rs"] == ["unsupported"] * 2
    assert (provider.requests[-1].json, rig.traffic().sound, rig.traffic().faults) == (call, [], {})


def test_a_call_on_a_socket_is_not_the_candidates(rig, provider):
    rig.at("canary", *["api = 'openai.responses'"] * 2, tools=())
    provider.script(Reply("Hello."))

    with rig.sdks() as sdks, sdks.openai.responses.connect(extra_headers=sdks.openai._custom_headers) as connection:
        connection.response.create(model="old-model", input="Hi")
        next(event for event in connection if event.type == "response.completed")

    assert (rig.models, rig.view().labels["rollout.moved"]) == (["old-model"], "unsupported")


def test_a_caller_without_a_token_spends_no_key_of_the_servers(rig_for, provider):
    rig = rig_for("gateway").at("canary", OTHER)
    provider.script(Reply("Hello."))

    rig.chat(token="")

    assert [(each.model, each.headers["authorization"]) for each in provider.requests] == [
        ("old-model", f"Bearer {KEY}")
    ]
    assert rig.view().labels["rollout.moved"] == "unsupported"


@pytest.mark.parametrize("stage", ["canary", "shadow"])
def test_a_tapped_client_through_the_gateway_is_served_and_counted_once(rig_for, provider, ledger, stage):
    rig = rig_for("gateway").at(
        stage, more="instructions = 'Be brief.'\n[rendering.openai]\ntemplate = '<{instructions}>'"
    )
    provider.responder = lambda request: Reply("Hello.")
    client = openai.OpenAI(api_key=KEY, base_url=f"{rig.url}/openai/v1", http_client=ledger.http_client())

    with ledger.run("refunds", run_id="r") as run:
        client.chat.completions.create(model="old-model", messages=HI, extra_headers=run.headers())

    served = rig.view("r" if stage == "canary" else "r~shadow")
    assert (rig.models[-1], len(rig.models), served.output_tokens) == ("new-model", 1 + (stage == "shadow"), 5)
    assert provider.requests[-1].json["messages"][0]["content"] == "<Be brief.>"


def test_the_server_rolls_a_faulty_canary_back_by_itself(rig_for, provider, ledger):
    rig = rig_for("tap").at("canary", tools=())
    provider.responder = lambda request: HttpError(400) if request.model == "new-model" else Reply("Hello.")

    with server_process(provider.url, "--rollout", str(rig.folder), "--scripted") as server:

        def served_by():
            body, headers = {"model": "old-model", "messages": HI}, {"Runfold-Workflow": "refunds"}
            return httpx2.post(
                f"{server.url}/openai/v1/chat/completions", json=body, headers=headers, timeout=60
            ).headers["runfold-bundle"]

        assert "new" in {served_by() for _ in range(10)}
        eventually(lambda: rig.rollout._log.current().stopped)
        assert served_by() == "old"


def test_an_odd_body_is_the_providers_to_refuse(rig_for, provider, ledger):
    rig_for("tap").at("canary", OTHER)
    provider.responder = lambda request: Raw(b"{}", 400)
    odd = [1, "x", [None], {"a": 1}, *([{"function": {"name": [], "parameters": each}}] for each in (7, {}))]
    fields = ("messages", "tools", "stream", "tool_choice", "response_format", "max_tokens", "previous_response_id")
    bodies = [{"model": "old-model", "messages": HI, field: value} for field in fields for value in odd]
    bodies += [
        {"model": "old-model", "previous_response_id": f"resp_runfold_{each}"} for each in ("ff", "20", "612062")
    ]

    with ledger.http_client() as client:
        for number, body in enumerate([*bodies, [], {"model": []}]):
            path = "responses" if "previous_response_id" in body else "chat/completions"
            with ledger.run("refunds", run_id=f"r{number}"):
                assert client.post(f"{provider.url}/v1/{path}", json=body).status_code == 400, body


def test_a_translated_run_is_played_back(rig_for, provider, ledger, monkeypatch):
    rig = rig_for("tap").at("read_only", OTHER)
    provider.script(wants("find"), wants("cancel"), Reply("No."))
    assert rig.chat(answered(rig.chat())).content == "No."
    rig.view()

    with Playback(ledger._runtime, "r") as playback:
        for name, value in playback.environment.items():
            monkeypatch.setenv(name, value)
        with Ledger() as rig.ledger:
            Rollout(rig.ledger, rig.folder, scripted=True).attach()
            assert rig.chat(answered(rig.chat())).content == "No."

    assert (playback.summary().is_same, len(provider.requests)) == (True, 3)
