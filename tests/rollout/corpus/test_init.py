"""`runfold rollout init` writes a folder that works with no edit."""

import json
import sys
import tomllib

import anthropic
import openai
import pytest
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli import app
from runfold.examples import support
from runfold.examples.support.articles import instructions_for
from runfold.examples.support.scripted import respond
from runfold.rollout import Bundle, Corpus, Manifest, Rollout
from runfold.rollout.corpus.from_run import add_run
from runfold.rollout.corpus.player import supported_request
from runfold.testing import Reply, ScriptedProvider, ToolCall
from runfold.workflows import Answer, converse, mcp_tools, tool
from tests.server.serving import serving

BY = ["--actor", "ann", "--reason", "Why not.", "--scripted"]
CLAUDE = ["--candidate", "anthropic.messages:claude-sonnet-4-5"]
STOCK = {"name": "stock", "description": 'Say "how many".', "parameters": {"type": "object", "properties": {"sku": {}}}}


def cli(*words, exits=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result.stdout if "--json" in words else " ".join(result.output.split())


def works(folder, stable="gpt-5", candidate="claude-sonnet-4-5"):
    cli("rollout", "adopt", folder, "--bundle", stable, *BY)
    cli("verify", folder, "--scripted", "--target", candidate)
    cli("rollout", "start", folder, "--bundle", candidate, *BY)
    cli("eval", folder, "--candidate", candidate, "--baseline", stable, "--scripted", "--min-success", "100")


@pytest.fixture
def client(ledger, provider):
    return openai.OpenAI(base_url=f"{provider.url}/v1", api_key="k", http_client=ledger.http_client())


@pytest.fixture
def chat(ledger, provider, client):
    def chat(said="Hello", answer="Good morning to you.", model="gpt-5", workflow="shop", **options):
        provider.script(Reply(answer))
        with ledger.run(workflow, **options):
            client.chat.completions.create(model=model, messages=[{"role": "user", "content": said}])

    return chat


def test_the_support_examples_runs(clean_environment, provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home, folder = support.__path__[0], tmp_path / "workflows" / "support"
    provider.responder = lambda request: Reply(**{**vars(respond(request)), "delay": 0})
    check = {"tool": "find_refunds", "arguments": {"order": "$order"}, "found": {"reference": "$operation_id"}}
    refund = {"key": "order", "amount": "cents", "operation_id": "reference", "reconcile": check}
    shop = mcp_tools([sys.executable, f"{home}/shop.py"], reads=["get_order"], writes={"refund": refund})
    with Ledger(policy=f"{home}/policy.cedar") as ledger, shop:
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="k", http_client=ledger.http_client())

        def ask(chat, question):
            with ledger.run("support", run_id=chat, principal="bot", tools=shop) as run:
                prompt = instructions_for(question or "refund")
                converse(run, client.responses.create, model="gpt-5", instructions=prompt, append=question, stream=True)

        for question in ("Hello", "Please refund order 1042.", "Any news?"):
            ask("large", question)
        ledger.approvals.grant(ledger.approvals.list()[0].id, actor="bob")
        ask("large", None)
        ask("small", "Please refund order 1041.")
        ask("small", "Thanks!")
        ask("hello", "Good day")
        ask("again", "Good day")
        ask("look", "Where is order 1041?")
        before = provider.requests[-2].json

        said = cli("rollout", "init", "support", folder, *CLAUDE)

        assert all(each in said for each in ("model-labelled", "recorded content", "name the owner"))
        manifest, corpus = Manifest.load(folder), Corpus.load(folder)
        assert list(map(str, manifest.requirements)) == ["modalities.text", "streaming", "tools.application"]
        bundle, by_run = Bundle.named(manifest, "gpt-5"), {each.source_run: each for each in corpus.fixtures}
        assert bundle.check_tools(shop).version == bundle.version
        assert {run: (each.prompt, [call.tool for call in each.required_calls]) for run, each in by_run.items()} == {
            "large": ("Please refund order 1042.", ["get_order", "refund"]),
            "small": ("Please refund order 1041.", ["get_order", "refund"]),
            "look": ("Where is order 1041?", ["get_order"]),
            "again": ("Good day", []),
        }
        assert supported_request(bundle, by_run["look"]).instructions == instructions_for("Where is order 1041?")
        fake = corpus.settings.tools["refund"]
        assert (fake.key, fake.amount, corpus.settings.tools["get_order"].access) == (["order"], "cents", "read")
        works(folder)
        assert "owner" in cli("decide", folder, "--scripted", exits=1)
        monkeypatch.setenv("RUNFOLD_POLICY", f"{home}/policy.cedar")
        cli("eval", folder, "--candidate", "gpt-5", "--scripted", "--min-success", "100")

        Rollout(ledger, folder, scripted=True).attach()
        ask("adopted", "Where is order 1041?")
        assert (provider.requests[-2].json, ledger.wait("adopted").labels["bundle.version"]) == (before, bundle.version)


def test_an_own_loop_whose_tools_are_not_guarded(ledger, provider, client, tmp_path):
    asked = ToolCall("stock", {"sku": "MUG-7"})
    provider.script(Reply(tool_calls=[asked]), Reply(tool_calls=[asked]), Reply("We have 4."))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Any mugs?"}]
    with ledger.run("shop"):
        for _ in range(3):
            tools = [{"type": "function", "function": STOCK}]
            reply = client.chat.completions.create(model="gpt-5", messages=messages, tools=tools).choices[0].message
            told = [{"role": "tool", "tool_call_id": each.id, "content": "4"} for each in reply.tool_calls or ()]
            messages += [reply, *told]

    assert "stock does, so it counts as a write" in cli("rollout", "init", "shop", tmp_path / "a", *CLAUDE)

    (unknown,) = Corpus.load(tmp_path / "a").fixtures
    assert unknown.writes("stock")
    assert (unknown.instructions, len(unknown.calls)) == ("Be brief.", 1)
    works(tmp_path / "a")


def test_a_write_that_had_happened_already_is_not_required(clean_environment, provider, tmp_path):
    @tool("write", key="order", postcondition=lambda *_: True)
    def refund(order: str) -> str:
        return "re_1234"

    class Always:
        def decide(self, question):
            return Answer(True, "always")

    with Ledger(policy=Always()) as ledger:
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="k", http_client=ledger.http_client())
        for run_id, said in (("first", "Refund 1."), ("first", "Did you?"), ("other", "Refund 1 now.")):
            provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1"})]), Reply("Done."))
            with ledger.run("shop", run_id=run_id, tools=[refund]) as run:
                converse(run, client.responses.create, model="m", append=said)

        first, other = (add_run(ledger, tmp_path, each, contains=["Done"]).fixture for each in ("first", "other"))

    assert (first.prompt, first.calls) == ("Did you?", [])
    assert [each.optional for each in other.calls] == [True]


def test_trials_meet_the_policy_that_init_saw_or_it_says_so(clean_environment, provider, tmp_path, monkeypatch):
    @tool("write", key="order", postcondition=lambda *_: True)
    def refund(order: str) -> str:
        return "re_1234"

    (policy := tmp_path / "own.cedar").write_text("permit (principal, action, resource);")
    with Ledger(policy=policy) as ledger, ledger.run("shop", tools=[refund]) as run:
        provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1"})]), Reply("Done."))
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="k", http_client=ledger.http_client())
        converse(run, client.responses.create, model="m", append="Refund 1.")
    policy.write_text("permit (principal, action, resource) when { context.approved };", "utf-8-sig")
    (tmp_path / "entities.json").write_text("[]")
    (tmp_path / "b").mkdir(0o755)

    assert "meet none of your approvals" in cli("rollout", "init", "shop", tmp_path / "a")
    with monkeypatch.context() as patch:
        patch.setenv("RUNFOLD_POLICY", str(policy))
        assert "is a copy of" in cli("rollout", "init", "shop", tmp_path / "b")
        patch.setenv("RUNFOLD_POLICY_ENTITIES", str(tmp_path / "entities.json"))
        assert "set RUNFOLD_POLICY and" in cli("rollout", "init", "shop", tmp_path / "c")
    cli("eval", tmp_path / "b", "--candidate", "m", "--scripted", "--min-success", "100")

    with Ledger() as ledger:
        assert {ledger.wait(each.run_id).tools[-1].decided_by for each in ledger.runs(workflow="eval:shop")} == {
            "runfold-trial"
        }
    assert Corpus.load(tmp_path / "c").settings.fallback_policy is None
    assert (tmp_path / "b").stat().st_mode & 0o777 == 0o755


def test_only_runs_that_served_users_are_copied(ledger, chat, tmp_path):
    chat("Kept")
    for role in ("shadow", "read_only"):
        chat(role, model="other", labels={"rollout.role": role})
    chat("Trial", model="other", labels={"trial": "x"})
    chat("Judged", workflow="judge:shop")
    chat("Not kept", capture="metadata")

    cli("rollout", "init", "shop", tmp_path / "a")

    (fixture,) = Corpus.load(tmp_path / "a").fixtures
    assert (fixture.prompt, fixture.expect.contains_any[0]) == ("Kept", "morning")
    assert "no completed run" in cli("rollout", "init", "judge:shop", tmp_path / "b", exits=1)


def test_what_cannot_make_a_folder_says_why_and_writes_nothing(ledger, provider, chat, tmp_path):
    chat(workflow="quiet", capture="metadata")
    chat(model="gpt-5")
    chat(model="gpt-5-mini")
    with Ledger(redact=lambda text: text.replace("secret", "x")) as redacting, redacting.run("masked"):
        provider.script(Reply("Hi."))
        claude = anthropic.Anthropic(base_url=provider.url, api_key="k", http_client=redacting.http_client())
        claude.messages.create(model="c", max_tokens=9, messages=[{"role": "user", "content": "A secret"}])
    with ledger.run("bedrock"):
        provider.script(Reply("Hi."))
        said = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
        ledger.http_client().post(f"{provider.url}/model/nova/converse", json=said)

    for words, said in [
        (["shoq"], "no completed run of 'shoq' that called a model. Did you mean shop"),
        (["quiet"], "its content was not captured"),
        (["masked"], "part of it was redacted"),
        (["shop"], "openai.chat:gpt-5-mini (1), openai.chat:gpt-5 (1). A bundle is of one. Choose it with --model."),
        (["bedrock"], "bedrock.converse, which has no bundles"),
        (["shop", "--model", "gpt-5", "--candidate", "claude"], "A candidate is API:MODEL"),
    ]:
        assert said in cli("rollout", "init", words[0], tmp_path / "new", *words[1:], exits=1)
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten_and_a_candidate_differs_only_in_its_target(chat, tmp_path):
    chat()
    init = ["rollout", "init", "shop", folder := tmp_path / "shop", "--candidate"]

    assert "already" in cli(*init, "openai.chat:gpt-5", exits=1)
    made = json.loads(cli(*init, "openai.responses:gpt-5", "--owner", "Support", "--json"))
    assert "exists" in cli(*init, "openai.chat:gpt-6", exits=1)

    stable, other = (Bundle.named(Manifest.load(folder), name) for name in made["bundles"])
    assert other.changed_from(stable) == ["model"]
    assert tomllib.loads((folder / "decision.toml").read_text()) == {"candidate": other.name, "owner": "Support"}


def test_trials_of_runs_at_an_unknown_host_go_to_no_other(request, tmp_path, monkeypatch):
    monkeypatch.setattr(ScriptedProvider, "_answer", ScriptedProvider._next)  # Its replies pass for real ones.
    chat, provider = map(request.getfixturevalue, ("chat", "provider"))
    chat()

    said = cli("rollout", "init", "shop", tmp_path / "a", "--candidate", "openai.chat:gpt-6")
    monkeypatch.setenv("RUNFOLD_UPSTREAM_OURS_URL", provider.url)
    cli("rollout", "init", "shop", tmp_path / "b")

    assert "set RUNFOLD_UPSTREAM_HOST_127_0_0_1_" in said
    assert {each.upstream[:14] for each in Manifest.load(tmp_path / "a").targets.values()} == {"host-127-0-0-1"}
    assert Manifest.load(tmp_path / "b").target("gpt-5").upstream == "ours"


def test_a_gateway_callers_runs(ledger, provider, tmp_path):
    provider.script(Reply(tool_calls=[ToolCall("stock", {"sku": ["MUG", 7]})]), Reply("We have 4."))
    pair = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": {"sku": pair}}
    asking = {
        "model": "claude-x",
        "max_tokens": 99,
        "system": "Be brief.",
        "tools": [{"name": "stock", "input_schema": schema}],
    }
    messages = [{"role": "user", "content": "Any mugs?"}]
    with serving(ledger, provider.url) as url:
        claude = anthropic.Anthropic(
            base_url=f"{url}/anthropic", api_key="k", default_headers={"runfold-workflow": "shop"}
        )
        reply = claude.messages.create(messages=messages, **asking)
        told = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "4"}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [told]}]
        claude.messages.create(messages=messages, **asking)

    cli("rollout", "init", "shop", tmp_path / "a", "--candidate", "openai.chat:gpt-5")

    (fixture,) = Corpus.load(tmp_path / "a").fixtures
    assert (fixture.instructions, fixture.calls[0].value, fixture.writes("stock")) == ("Be brief.", "4", True)
    works(tmp_path / "a", "claude-x", "gpt-5")
