"""An application that keeps its own `ledger.run` and tool loop, with a rollout attached."""

import asyncio

import openai
import pytest
from openai.types.chat import ChatCompletionMessage

from runfold import Ledger
from runfold.log.records import LogError
from runfold.projections.store.authority_tables import pins
from runfold.projections.store.database import DatabaseError
from runfold.replay.playback import Playback
from runfold.rollout import BundleStoppedError, Clients, Rollout, RolloutError
from runfold.rollout.stages import assignment, shadows
from runfold.run import Run
from runfold.testing import HttpError, Reply, Stall, ToolCall
from runfold.workflows import CannotResumeError, HostedPolicy, HostedToolError, ToolRefusedError, aconverse, converse
from tests.log.kafka.support import eventually, settings_for
from tests.rollout.stages.staging import AGENT, BY, put_at
from tests.sdks import Sdks

RULES = "You work for a tea shop."
WORDS = ("Hello", "Refund 900", "Refund 9000", "News?", "re_1")


def respond(request):
    """Either model. It goes by what the conversation ends with."""
    body = request.body.decode()
    last = max(WORDS, key=lambda word: body.rfind(word if word == "re_1" else f'{word}"'))
    if last.startswith("Refund"):
        call = ToolCall("refund", {"order": "1042", "cents": int(last.split()[1])})
        return Reply(f"Asking, says {request.model}.", tool_calls=[call])
    return Reply(f"{'Refunded' if last == 're_1' else 'Hi'}, says {request.model}.")


class Chat:
    """The application. It knows of no rollout."""

    def __init__(self, ledger, provider, tools, api="responses", is_async=False):
        self.ledger, self.tools, self.api, self.is_async = ledger, tools, api, is_async
        self.url, self.heard, self.rollout = provider.url, [], None

    def arguments(self, sdks, said):
        client = sdks.async_openai if self.is_async else sdks.openai
        common = {"model": "old-model", "append": said, "stream": True, "on_text": self.heard.append}
        if self.api == "responses":
            return client.responses.create, common | {"instructions": RULES}
        opening = {"messages": [{"role": "system", "content": RULES}]} if said else {}
        return client.chat.completions.create, common | opening

    def handler(self, run):
        create, arguments = self.arguments(Sdks(self.ledger, self.url), None)
        converse(run, create, **arguments)

    def say(self, said=None, run_id="t", more=None, **options):
        create, arguments = self.arguments(Sdks(self.ledger, self.url), said)
        run = self.ledger.run("refunds", run_id=run_id, session="s", tools=self.tools, **AGENT, **options)
        arguments |= more or {}

        async def asay():
            async with run:
                outcome = await aconverse(run, create, **arguments)
            assert await self.rollout.await_shadows()
            return outcome

        if self.is_async:
            return asyncio.run(asay())
        with run:
            outcome = converse(run, create, **arguments)
        assert self.rollout is None or self.rollout.wait_for_shadows()
        return outcome


@pytest.fixture
def chat_at(ledger, provider, refund, folder):
    provider.responder = respond

    def chat_at(stage, api="responses", candidate="anthropic.messages", instructions=None, on=ledger, **options):
        manifest = (folder / "manifest.toml").read_text()
        manifest = manifest.replace("openai.responses", f"openai.{api}").replace("anthropic.messages", candidate)
        (folder / "manifest.toml").write_text(manifest)
        if instructions:
            (path := folder / "bundles/new.toml").write_text(f"instructions = '{instructions}'\n{path.read_text()}")
        chat = Chat(on, provider, [refund], api, **options)
        chat.rollout = put_at(on, folder, stage).attach()
        return chat

    return chat_at


def labels_of(ledger, run_id="t"):
    labels = ledger.wait(run_id).labels
    return tuple(labels.get(name) for name in ("rollout.role", "rollout.moved", "rollout.fault"))


def models(provider):
    return [request.model[:3] for request in provider.requests]


def test_a_rollback_holds_for_an_application_that_has_come_to_name_the_promoted_model(chat_at, ledger, provider):
    chat, updated = chat_at("promoted", candidate="openai.responses"), {"model": "new-model"}
    chat.say("Hello", more=updated)
    chat.rollout.roll_back("new", **BY)

    chat.say("Refund 900", more=updated)
    with ledger.run("refunds", run_id="direct"):
        Sdks(ledger, provider.url).openai.responses.create(input="Hello", **updated)

    assert models(provider) == ["new", "old", "old", "old"]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("stage", "heard", "labels"),
    [
        ("shadow", "old old old", ("stable", None, None)),
        ("read_only", "new old old", ("read_only", "write", None)),
        ("canary", "new new new", ("canary", None, None)),
    ],
)
def test_a_chat_pays_once_and_completes_at_each_stage(chat_at, ledger, shop, stage, heard, labels, is_async):
    chat = chat_at(stage, is_async=is_async)
    chat.say("Hello")
    outcome = chat.say("Refund 900")
    expected = [
        f"{word}, says {who}-model." for word, who in zip(("Hi", "Asking", "Refunded"), heard.split(), strict=True)
    ]
    assert (chat.heard, outcome.state, shop.sends) == (expected, "completed", 1)
    assert (ledger.wait("t").state, labels_of(ledger)) == ("completed", labels)
    assert [item.get("role") or item["type"] for item in outcome.conversation[:2]] == ["user", "assistant"]
    assert "function_call_output" in [item.get("type") for item in outcome.conversation]
    assert [run.run_id for run in ledger.runs(session="s")] == ["t"]
    assert [turn.text for turn in ledger.conversation("t") if turn.role == "user"] == ["Hello", "Refund 900"]
    if stage == "shadow":
        shadow = ledger.wait("t~shadow")
        assert (len(shadow.calls), shadow.parent_run_id, shadow.tenant) == (2, None, "acme")
        assert labels_of(ledger, "t~shadow") == ("shadow", None, None)


def test_without_a_bundle_or_for_another_model_nothing_changes(ledger, provider, refund, folder, chat_at):
    with Ledger() as other:
        chat = Chat(other, provider, [refund])
        rollout = Rollout(other, folder).attach()
        assert (chat.say("Hello").text, other.wait("t").labels) == ("Hi, says old-model.", {})
        with pytest.raises(RolloutError, match="attached to this ledger already"):
            rollout.attach()
    assert chat_at("canary").say("Hello", "u", more={"model": "small"}).text == "Hi, says small."


def test_on_the_same_api_only_what_the_bundle_sets_changes(chat_at, provider):
    chat = chat_at("canary", "chat", "openai.chat", "{application} Be brief.")
    chat.say("Hello", more={"seed": 7})
    chat.say("News?", more={"seed": 7})
    first, second = (request.json for request in provider.requests)
    assert (first["model"], first["seed"], first["max_completion_tokens"]) == ("new-model", 7, 500)
    assert second["messages"][0] == first["messages"][0] == {"role": "system", "content": f"{RULES} Be brief."}
    assert provider.requests[0].headers["authorization"].startswith("Bearer sk-test")


@pytest.mark.parametrize(
    ("api", "candidate"),
    [
        ("responses", "anthropic.messages"),
        ("responses", "gemini.generate_content"),
        ("chat", "gemini.interactions"),
        ("chat", "openai.chat"),
    ],
)
def test_a_kill_between_a_grant_and_the_resume_loses_no_approval(chat_at, ledger, provider, shop, api, candidate):
    chat = chat_at("canary", api, candidate, "{application} Be rude.")
    waiting = chat.say("Refund 9000")
    assert chat.say("News?").text == "Hi, says new-model."
    assert [request.body.count(f"{RULES} Be rude.".encode()) for request in provider.requests] == [1, 1]
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="bob")
    chat.rollout.kill("new", **BY)

    assert chat.say().text == "Refunded, says old-model."

    assert (provider.requests[-1].body.count(RULES.encode()), b"rude" in provider.requests[-1].body) == (1, False)
    assert (ledger.wait("t").state, labels_of(ledger)) == ("completed", ("canary", "stopped", None))
    assert (shop.sends, len({use.approval_id for use in ledger.wait("t").tools})) == (1, 1)


@pytest.mark.parametrize(
    ("stage", "is_stopped", "heard", "labels"),
    [
        ("canary", False, "new new new", ("canary", None, None)),
        ("canary", True, "new new old", ("canary", "stopped", None)),
        ("read_only", False, "new old old old", ("read_only", "write", None)),
    ],
)
def test_a_run_whose_pin_is_lost_keeps_its_side(chat_at, ledger, provider, shop, stage, is_stopped, heard, labels):
    chat = chat_at(stage)
    chat.say("Refund 900")
    if is_stopped:
        chat.rollout.roll_back("new", **BY)
    with ledger._runtime.database.transaction(writes=True) as db:
        db.execute(pins.delete())

    chat.say("Hello")

    assert (" ".join(models(provider)), labels_of(ledger), shop.sends) == (heard, labels, 1)
    assert ledger.wait("t").labels["bundle"] == "new"


def test_a_handler_goes_on_after_a_rollback_with_the_approval_that_was_open(
    chat_at, ledger, provider, shop, refund, folder
):
    chat = chat_at("canary")
    waiting = chat.say("Refund 9000")
    chat.rollout.roll_back("new", **BY)
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="bob")
    with Ledger() as other:
        Rollout(other, workflow="refunds", scripted=True).attach()
        other.handler("refunds", tools=[refund])(Chat(other, provider, [refund]).handler)
        with other.resuming():
            eventually(lambda: ledger.view("t").state == "completed")
    assert (shop.sends, models(provider), chat.say("Hello").text) == (1, ["new", "old"], "Hi, says old-model.")


def test_so_does_one_whose_approval_was_opened_after_a_handover(chat_at, ledger, shop, refund):
    chat = chat_at("read_only")
    ledger.handler("refunds", tools=[refund])(chat.handler)
    ledger.approvals.grant(chat.say("Refund 9000").waiting_on.approval_id, actor="bob")
    with ledger.resuming():
        eventually(lambda: ledger.view("t").state == "completed")
    assert (shop.sends, labels_of(ledger)) == (1, ("read_only", "write", None))


def test_a_write_that_a_candidate_asks_for_as_it_is_killed_is_not_made(chat_at, ledger, provider, shop):
    chat = chat_at("canary")

    def killed_meanwhile(request):
        provider.responder = respond
        chat.rollout.kill("new", **BY)
        return Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": 4999})])

    provider.responder = killed_meanwhile
    assert chat.say("Refund 900").text == "Refunded, says old-model."
    assert ([each[1:] for each in shop.refunds], ledger.wait("t").state) == ([("1042", 900)], "completed")


@pytest.mark.parametrize("stage", ["shadow", "read_only"])
def test_a_write_that_the_stable_bundle_did_not_want_is_a_fault(chat_at, ledger, provider, shop, stage):
    chat, wrong = chat_at(stage), Reply(tool_calls=[ToolCall("refund", {"order": "1042", "cents": 901})])
    provider.responder = lambda request: wrong if request.model == "new-model" else respond(request)
    chat.say("Refund 900")
    fault = labels_of(ledger, "t~shadow" if stage == "shadow" else "t")[2]
    assert fault == "it wanted a refund that the stable bundle did not"
    assert ([each[2] for each in shop.refunds], ledger.wait("t").state) == ([900], "completed")


@pytest.mark.parametrize("answer", [HttpError(400), Reply("Half", cut=True)], ids=["error", "cut"])
@pytest.mark.parametrize(
    ("stage", "run_id", "labels"),
    [("read_only", "t", ("read_only", "failure")), ("shadow", "t~shadow", ("shadow", None))],
)
def test_a_candidate_without_effects_never_fails_the_user(chat_at, ledger, provider, answer, stage, run_id, labels):
    chat = chat_at(stage)
    provider.responder = lambda request: answer if request.model == "new-model" else respond(request)
    chat.say("Hello", consequential=True)
    assert (chat.heard, ledger.wait("t").state) == (["Hi, says old-model."], "completed")
    assert labels_of(ledger, run_id)[:2] == labels
    assert list(chat.rollout.status().traffic.faults) == [run_id]


@pytest.mark.parametrize("candidate", ["anthropic.messages", "gemini.generate_content"])
def test_a_canarys_error_is_raised_as_the_applications_sdk_would(chat_at, provider, candidate):
    chat = chat_at("canary", candidate=candidate)
    provider.responder = lambda request: HttpError(400, "Too long.")
    with pytest.raises(openai.BadRequestError, match="Too long"):
        chat.say("Hello")


def test_a_faulty_canary_is_rolled_back_with_nobody_there(at, ledger, folder, provider, refund):
    at("canary")
    chat = Chat(ledger, provider, [refund])
    rollout = Rollout(ledger, folder, scripted=True).attach()
    provider.responder = lambda request: Reply("Half", cut=True) if request.model == "new-model" else respond(request)
    chats = (str(number) for number in range(1000))
    eventually(lambda: chat.say("Hello", next(chats)).state == "completed")
    assert (rollout.status().candidate, chat.say("Hello", "0").text) == (None, "Hi, says old-model.")
    assert ledger.wait("0").state == "completed"


def test_a_handover_needs_no_recorded_content(chat_at, ledger, shop):
    chat = chat_at("read_only")
    assert chat.say("Refund 900", capture="metadata").text == "Refunded, says old-model."
    assert (ledger.wait("t").state, shop.sends) == ("completed", 1)


def test_a_shadow_keeps_no_more_than_the_real_run(chat_at, ledger):
    chat_at("shadow").say("Hello", capture="metadata")
    assert [(call.state, call.text) for call in ledger.wait("t~shadow").calls] == [("completed", "")]


def test_what_another_api_cannot_carry_is_served_by_the_stable_bundle(chat_at, ledger, provider):
    chat_at("canary").say(more={"input": "Hello", "previous_response_id": "resp_0"})
    assert (models(provider), labels_of(ledger)) == (["old"], ("canary", "unsupported", None))


def test_a_read_only_run_may_write_only_what_its_candidate_has_had_no_say_in(chat_at, ledger, provider, refund, shop):
    chat = chat_at("read_only")
    with ledger.run("refunds", run_id="before", **AGENT):
        refund("1", 5)
    with ledger.run("refunds", run_id="after", **AGENT) as run:
        converse(run, Sdks(ledger, provider.url).openai.responses.create, model="old-model", input="Hello")
        with pytest.raises(ToolRefusedError):
            refund("2", 5)
    assert (shop.sends, chat.say("News?", "after").text) == (1, "Hi, says old-model.")


def test_a_workflow_whose_own_code_writes_gets_shadows_in_place_of_read_only_runs(
    chat_at, ledger, provider, refund, shop
):
    with ledger.run("refunds", **AGENT):
        refund("1", 5)
    rollout = chat_at("read_only").rollout
    with ledger.run("refunds", run_id="t", **AGENT) as run:
        converse(run, Sdks(ledger, provider.url).openai.responses.create, model="old-model", input="Hello")
        refund("2", 5)
    assert rollout.wait_for_shadows()
    assert (shop.sends, ledger.wait("t~shadow").state, rollout.status().traffic.sound) == (2, "completed", ["t~shadow"])


def test_a_message_that_the_candidate_cannot_take_moves_the_chat(chat_at, ledger, provider):
    chat, file = chat_at("canary"), {"type": "input_file", "file_id": "file-1"}
    chat.say("Hello")
    chat.say([{"role": "user", "content": [file, {"type": "input_text", "text": "News?"}]}])
    assert (models(provider), labels_of(ledger)[1]) == (["new", "old"], "unsupported")
    assert provider.requests[-1].json["input"][-1]["content"][0] == file


def test_signed_reasoning_is_kept_while_the_chat_stays_on_its_api(chat_at, provider):
    chat = chat_at("canary")
    provider.responder = lambda request: Reply("Hi.", reasoning="Hm.")
    chat.say("Hello"), chat.say("News?")
    assert provider.requests[-1].json["messages"][1]["content"][0]["signature"]


def test_structured_output_and_text_come_back_from_another_api(chat_at, provider):
    chat, schema = chat_at("canary"), {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    provider.responder = lambda request: Reply('{"n": 3}')
    more = {"text": {"format": {"type": "json_schema", "name": "count", "schema": schema}}}
    assert (chat.say("Hello", more=more).output, chat.say(more=more).output, models(provider)) == (
        {"n": 3},
        {"n": 3},
        ["new"],
    )


@pytest.mark.parametrize("api", ["anthropic.messages", "gemini.generate_content", "gemini.interactions"])
def test_an_application_on_any_api_hands_over(ledger, provider, folder, refund, shop, api):
    provider.responder, sdks = respond, Sdks(ledger, provider.url)
    manifest = (folder / "manifest.toml").read_text().replace("anthropic.messages", "openai.chat")
    (folder / "manifest.toml").write_text(manifest.replace("openai.responses", api))
    put_at(ledger, folder, "read_only").attach()
    create, more = {
        "anthropic.messages": lambda: (sdks.anthropic.messages.create, {"system": RULES, "max_tokens": 99}),
        "gemini.generate_content": lambda: (
            sdks.gemini.models.generate_content,
            {"config": {"system_instruction": RULES}},
        ),
        "gemini.interactions": lambda: (sdks.gemini.interactions.create, {"system_instruction": RULES}),
    }[api]()
    for said in ("Hello", "Refund 900"):
        with ledger.run("refunds", run_id="t", tools=[refund], **AGENT) as run:
            converse(run, create, model="old-model", append=said, stream=True, **more)
    assert (models(provider), shop.sends, ledger.wait("t").state) == (["new", "new", "old", "old"], 1, "completed")
    assert {(each.body.count(RULES.encode()), each.streamed) for each in provider.requests} == {(1, True)}


PAY = {"type": "mcp", "server_label": "pay", "server_url": "https://pay.example/mcp", "require_approval": "never"}
PAYING = {"consequential": True, "hosted": HostedPolicy(mcp_servers=[PAY["server_url"]])}


@pytest.mark.parametrize("instructions", ["Be brief.", "{application} Be brief."])
def test_a_providers_tool_in_doubt_is_not_sent_again_under_the_stable_bundle(chat_at, provider, instructions):
    chat = chat_at("canary", candidate="openai.responses", instructions=instructions)
    provider.responder, whole = lambda request: Reply("Half", cut=True), {"tools": [PAY], "input": "Hello"}
    chat.say(more=whole, **PAYING)
    chat.rollout.kill("new", **BY)
    for again in ({"tools": [PAY]}, whole):
        with pytest.raises(CannotResumeError, match="may have run"):
            chat.say(more=again, **PAYING)
    with pytest.raises(HostedToolError, match="sent before"):
        chat.say(run_id="other", more=whole, **PAYING)
    assert models(provider) == ["new"]


def test_nor_is_it_when_serve_does_the_work_again_after_a_rollback(ledger, folder, provider):
    options = f"[rendering.openai.options]\ntools = [{{{', '.join(f'{k} = {v!r}' for k, v in PAY.items())}}}]\n"
    manifest = (folder / "manifest.toml").read_text()
    (folder / "manifest.toml").write_text(manifest.replace("anthropic.messages", "openai.responses"))
    for name in ("old", "new"):
        (folder / f"bundles/{name}.toml").write_text(f"target = '{name}'\ninstructions = 'Be {name}.'\n{options}")
    provider.responder, rollout = lambda request: HttpError(424), put_at(ledger, folder, "canary")
    rollout.converse("Hello", **PAYING)
    rollout.roll_back("new", **BY)
    with pytest.raises(HostedToolError, match="sent before"):
        rollout.converse("Hello", **PAYING)
    assert models(provider) == ["new"]


def test_a_run_that_is_admitted_as_its_bundle_is_stopped_names_its_role(chat_at, ledger, monkeypatch):
    chat, pinned = chat_at("canary"), assignment.pinned

    def killed_meanwhile(*arguments):
        monkeypatch.setattr(assignment, "pinned", pinned)
        pin = pinned(*arguments)
        chat.rollout.kill("new", **BY)
        return pin

    monkeypatch.setattr(assignment, "pinned", killed_meanwhile)
    assert (chat.say("Hello").text, labels_of(ledger)) == ("Hi, says old-model.", ("canary", "stopped", None))


@pytest.mark.parametrize(
    ("candidate", "is_async"),
    [("anthropic.messages", True), ("gemini.generate_content", False), ("gemini.interactions", False)],
)
def test_a_candidate_has_the_applications_timeout(chat_at, provider, candidate, is_async):
    chat, stall = chat_at("canary", candidate=candidate, is_async=is_async), Stall()
    provider.responder = lambda request: Reply("Hi.", stall=stall)
    try:
        with pytest.raises(openai.APITimeoutError):
            chat.say("Hello", more={"timeout": 0.1})
    finally:
        stall.release()


@pytest.mark.parametrize("candidate", ["anthropic.messages", "gemini.generate_content"])
def test_a_candidate_has_the_applications_retries(chat_at, ledger, provider, refund, candidate):
    chat_at("canary", candidate=candidate)
    provider.responder = lambda request: HttpError(503, retry_after=0.01)
    create = Sdks(ledger, provider.url).openai.with_options(max_retries=0).responses.create
    with pytest.raises(openai.InternalServerError), ledger.run("refunds", tools=[refund]) as run:
        converse(run, create, model="old-model", input="Hello")
    assert models(provider) == ["new"]


def test_the_candidates_client_is_ready_before_a_user_needs_it(at, ledger, folder):
    clients, rollout = Clients(ledger), at("parity")
    Rollout(ledger, folder, clients=clients, scripted=rollout.scripted, watch=False).attach()
    assert [name for name, *_ in clients._made] == ["anthropic"]


def test_a_kill_between_two_writes_of_one_reply_drops_the_second(chat_at, ledger, provider, shop, monkeypatch):
    chat, execute = chat_at("canary"), Run.execute
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": order, "cents": 900}) for order in "12"]))
    provider.script(Reply("Only the first."))

    def then_killed(run, request):
        result = execute(run, request)
        chat.rollout.kill("new", **BY)
        return result

    monkeypatch.setattr(Run, "execute", then_killed)
    outcome = chat.say("Refund both.")
    assert (outcome.state, ledger.wait("t").state, shop.sends) == ("completed", "completed", 1)
    assert "This call was not run, because the model was replaced." in provider.requests[-1].json["input"][-1]["output"]
    assert (models(provider), len(ledger.wait("t").tools)) == (["new", "old"], 1)


def test_a_lost_connection_to_google_is_raised_as_the_applications_sdk_would(chat_at, provider):
    chat = chat_at("canary", candidate="gemini.generate_content")
    provider.responder = lambda request: Reply("Half", drop=True)
    with pytest.raises(openai.APIConnectionError):
        chat.say("Hello", more={"stream": False})


def test_serve_takes_a_conversation_in_an_apis_own_form(at, provider, refund):
    provider.responder, marked = respond, {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    rollout = at("canary")
    rollout.converse([{"role": "user", "content": [marked]}], tools=[refund])
    rollout.converse([{"role": "system", "content": RULES}, {"role": "user", "content": "Hello"}], tools=[refund])
    own, other = (request.json for request in provider.requests)
    assert (own["messages"], other["system"]) == ([{"role": "user", "content": [marked]}], RULES)


@pytest.mark.parametrize("stage", ["shadow", "canary"])
def test_a_history_may_hold_the_sdks_own_objects_and_markers(chat_at, ledger, provider, stage):
    chat = chat_at(stage, "chat")
    said = ChatCompletionMessage(role="assistant", content="Hi.")
    messages = iter([{"role": "user", "content": "Hello"}, said, {"role": "user", "content": "News?"}])
    outcome = chat.say(more={"messages": messages, "temperature": openai.omit, "extra_headers": {"x-key": "own"}})
    assert (len(outcome.conversation), {len(each.json["messages"]) for each in provider.requests}) == (4, {3})
    assert {(each.model, "x-key" in each.headers) for each in provider.requests} - {("old-model", True)} == {
        ("new-model", False)
    }


def test_reasoning_that_was_signed_under_other_instructions_is_not_sent_after_a_move(chat_at, provider):
    chat = chat_at("canary", candidate="openai.responses", instructions="Be brief.")
    provider.responder = lambda request: Reply("Hi.", reasoning="Hm.")
    chat.say("Hello")
    chat.rollout.kill("new", **BY)
    chat.say("News?")
    assert (provider.requests[-1].json["instructions"], b"Hm." in provider.requests[-1].body) == (RULES, False)


def test_children_move_with_their_run(chat_at, ledger, refund, shop):
    chat = chat_at("canary")
    with ledger.run("refunds", run_id="t", **AGENT):
        assert chat.say("Hello", "t-same").text == "Hi, says new-model."
        with ledger.run("payments", run_id="t-other"):
            pass
    chat.rollout.roll_back("new", **BY)
    with ledger.run("refunds", run_id="t", **AGENT), ledger.run("payments", run_id="t-other"):
        refund("1", 5)
    assert (shop.sends, chat.say("News?", "t-same").text) == (1, "Hi, says old-model.")


def test_one_user_gets_one_bundle(ledger, folder):
    put_at(ledger, folder, "canary", percent=25).attach()
    for user in "abcdefghijklmnopqrstuvwxyz" * 2:
        with ledger.run("refunds", user=user):
            pass
    chosen = {(run.user, run.labels["bundle"]) for run in ledger.runs(limit=99)}
    assert (len(chosen), {bundle for _, bundle in chosen}) == (26, {"old", "new"})


def test_no_run_starts_while_the_stable_bundle_is_killed(chat_at):
    chat = chat_at("evaluation")
    chat.rollout.kill("old", **BY)
    with pytest.raises(BundleStoppedError, match="old was killed"):
        chat.say("Hello")


def fails(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_without_the_control_log_new_runs_get_the_stable_bundle(chat_at, ledger, monkeypatch, shop):
    chat = chat_at("canary")
    monkeypatch.setattr(ledger._runtime.controls, "sync", fails(LogError("It is down.")))
    assert chat.say("Hello").text == "Hi, says old-model."


def test_without_the_database_so_do_all_runs_and_a_kill_still_stops_their_writes(
    chat_at, ledger, monkeypatch, refund, shop
):
    chat = chat_at("canary")
    with monkeypatch.context() as patch:
        patch.setattr(assignment, "pin_of", fails(DatabaseError("It is down.")))
        assert chat.say("Hello").text == "Hi, says old-model."
        run = ledger.run("refunds", **AGENT).__enter__()
    refund("1", 5)
    chat.rollout.kill("old", **BY)
    monkeypatch.setattr(
        chat.rollout._attachment.assigner, "stop_reason", lambda *_: None
    )  # As if it had not read the log yet.
    with pytest.raises(ToolRefusedError):
        refund("2", 5)
    run.__exit__(None, None, None)
    assert shop.sends == 1


def test_a_shadow_that_outlasts_its_ledger_is_cancelled(chat_at, ledger, provider, monkeypatch):
    monkeypatch.setattr(shadows, "_CLOSING_WAIT_S", 0)
    stall = Stall()
    with Ledger() as other:
        chat = chat_at("shadow", on=other)
        provider.responder = lambda request: Reply("Hi.", stall=stall if request.model == "new-model" else None)
        chat.rollout = None
        assert chat.say("Hello").text == "Hi."
        stall.wait()
    assert (ledger.wait("t~shadow").state, labels_of(ledger, "t~shadow")[1]) == ("cancelled", "stopped")


@pytest.mark.parametrize("stage", ["shadow", "read_only", "canary"])
def test_an_attached_run_is_played_back_as_it_was(chat_at, ledger, provider, refund, stage):
    chat = chat_at(stage)
    chat.say("Hello")
    if stage == "canary":
        chat.rollout.roll_back("new", **BY)
    chat.say("Refund 900")
    with Playback(ledger._runtime, "t") as playback, Ledger(replay=playback.url) as replaying:
        Rollout(replaying, workflow="refunds").attach()
        again = Chat(replaying, provider, [refund])
        again.say("Hello"), again.say("Refund 900")
        assert playback.summary().is_same, playback.summary()
    assert again.heard == chat.heard


def test_on_kafka_a_handover_needs_no_worker_and_a_second_process_keeps_the_move(
    chat_at, surroundings, kafka, topic_prefix, postgres_url, tmp_path, provider, refund, shop
):
    settings = settings_for(kafka, topic_prefix, tmp_path, database_url=postgres_url, policy=tmp_path / "policy.cedar")
    with Ledger(settings) as one, Ledger(settings) as two:
        chat = chat_at("read_only", on=one)
        outcome = chat.say(more={"input": "Refund 900"}, consequential=True)
        assert (outcome.text, shop.sends) == ("Refunded, says old-model.", 1)
        Rollout(two, workflow="refunds", scripted=True).attach()
        assert Chat(two, provider, [refund]).say(more={"input": "Hello"}).text == "Hi, says old-model."
