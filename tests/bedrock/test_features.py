"""Where Converse meets the loop, policies, privacy, prices and frameworks."""

import base64
import json
from datetime import UTC, datetime

import pytest
from botocore.exceptions import ClientError
from langchain_aws import ChatBedrockConverse

from runfold import Ledger
from runfold.cli.reply_files import read_replies
from runfold.producers.errors import HostedToolError
from runfold.projections.analytics.pricing import price
from runfold.schemas import Usage
from runfold.testing import Raw, Reply, ToolCall, WebSearch, render
from runfold.testing import Usage as Tokens
from runfold.workflows import HostedPolicy, aconverse, converse, tool
from tests.bedrock.clients import MODEL, ask, async_client, client
from tests.conversation.test_content import read
from tests.sdks import stored_bytes
from tests.workflows.shop import POLICY, Shop

REFUND = ToolCall("refund", {"order": "1042", "cents": 100}, "c1")
SCRIPT = (Reply("One moment.", reasoning="Hm.", tool_calls=[REFUND]), Reply("Done."))
both_ways = pytest.mark.parametrize("streamed", [True, False])


@tool("read")
def look(order: str) -> str:
    return f"Note {order}"


@pytest.fixture
def ledger(clean_environment, tmp_path):
    (tmp_path / "policy.cedar").write_text(POLICY)
    with Ledger(policy=tmp_path / "policy.cedar") as ledger:
        yield ledger


@pytest.mark.anyio
@both_ways
@pytest.mark.parametrize("sync", [True, False])
async def test_the_loop_refunds_once_and_the_conversation_shows_it(ledger, provider, bedrock, streamed, sync):
    provider.script(*SCRIPT)
    shop, request = Shop(), {"modelId": MODEL, "messages": "Refund", "system": [{"text": "S"}], "stream": streamed}
    async with ledger.run("w", run_id="r", principal="agent", tools=[shop.refund_tool()], consequential=True) as run:
        if sync:
            outcome = converse(run, bedrock.converse, **request)
        else:
            async with async_client(provider.url) as other:
                outcome = await aconverse(run, ledger.boto_client(other).converse, **request)

    assert (outcome.state, outcome.text, shop.sends, ledger.wait("r").state) == ("completed", "Done.", 1, "completed")
    _, said, answered = provider.requests[1].json["messages"]
    assert [next(iter(block)) for block in said["content"]] == ["reasoningContent", "text", "toolUse"]
    assert answered["content"][0]["toolResult"]["toolUseId"] == "c1"
    assert [(turn.role, [part.type for part in turn.parts]) for turn in read(ledger)] == [
        ("system", ["text"]),
        ("user", ["text"]),
        ("assistant", ["reasoning", "text", "tool_call"]),
        ("tool", ["tool_result"]),
        ("assistant", ["text"]),
    ]


def test_a_later_entry_resumes_with_its_blobs_as_they_were(ledger, provider, bedrock):
    thought = {"reasoningContent": {"redactedContent": base64.b64encode(b"\xffhidden").decode()}}
    body = {"output": {"message": {"role": "assistant", "content": [thought, {"text": "a"}]}}, "stopReason": "end_turn"}
    provider.script(Raw(json.dumps(body).encode()), Reply("b"))
    shown = [{"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}]}]
    with ledger.run("w", run_id="r") as run:
        converse(run, bedrock.converse, modelId=MODEL, messages=shown)
    with ledger.run("w", run_id="r") as run:
        assert converse(run, bedrock.converse, modelId=MODEL, append="More").text == "b"
    first, second = (each.json["messages"] for each in provider.requests)
    assert second == [*first, body["output"]["message"], {"role": "user", "content": [{"text": "More"}]}]
    assert read(ledger)[0].parts[0].type == "file"


@both_ways
def test_a_guarded_tool_is_tied_to_its_request(ledger, provider, bedrock, streamed):
    provider.script(SCRIPT[0])
    refund = Shop().refund_tool()
    with ledger.run("w", run_id="r", principal="agent", tools=[refund]):
        ask(bedrock, streamed, toolConfig={"tools": [refund.contract.render("bedrock.converse")]})
        refund("1042", 100)
    assert [use.call_id for use in ledger.wait("r").tools] == ["c1"]


def test_the_hosted_policy_judges_system_tools_and_stored_prompts(ledger, provider, bedrock):
    def offering(name):
        return {"toolConfig": {"tools": [{"systemTool": {"name": name}}, look.contract.render("bedrock.converse")]}}

    provider.script(Reply("a", search=WebSearch("q")))
    policy = HostedPolicy(tools=["web_search"])
    with ledger.run("w", run_id="r", hosted=policy):
        ask(bedrock, True, **offering("nova_grounding"))
    own = {"additionalModelRequestFields": {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}}
    for request in (offering("nova_code_interpreter"), own, {"promptVariables": {"a": {"text": "b"}}}):
        with ledger.run("w", hosted=policy), pytest.raises(HostedToolError):
            ask(bedrock, **request)
    assert (len(provider.requests), ledger.wait("r").state) == (1, "completed")


@both_ways
@pytest.mark.parametrize("terms", [{"capture": "metadata"}, {"redact": lambda text: text.replace("Ada L", "[name]")}])
def test_private_text_is_not_stored_and_the_loop_still_has_it(clean_environment, provider, terms, streamed):
    provider.script(Reply(["Hi Ada", " L"]))
    with Ledger(**terms) as ledger:
        create = ledger.boto_client(client(provider.url)).converse
        with ledger.run("w", run_id="r") as run:
            assert converse(run, create, modelId=MODEL, messages="I am Ada L", stream=streamed).text == "Hi Ada L"
        assert (ledger.wait("r").state, b"Hi Ada" in (stored := stored_bytes(ledger))) == ("completed", False)
        assert b"Ada L" not in stored


def test_usage_is_priced_by_the_model_in_an_id_or_an_arn():
    def cost(model):
        usage = Usage(input_tokens=1000, output_tokens=100, certainty="final")
        return price(usage, model, provider="aws", at=datetime(2026, 12, 1, tzinfo=UTC)).usd

    arn = "arn:aws:bedrock:us-east-1:000000000000:"
    assert cost(f"{arn}inference-profile/{MODEL}") == cost(MODEL) > 0
    assert cost(f"{arn}foundation-model/amazon.nova-lite-v1:0") == cost("amazon.nova-lite-v1:0") > 0
    assert cost(f"{arn}application-inference-profile/a1") is None


@both_ways
def test_a_saved_reply_is_told_from_its_bytes(tmp_path, streamed):
    (tmp_path / "reply").write_bytes(data := b"".join(render(Reply("é"), "bedrock.converse", streamed)))
    (saved,) = read_replies(str(tmp_path / "reply"), None)
    assert (saved.api, saved.body) == ("bedrock.converse", data)


@both_ways
def test_a_spend_cap_stops_the_next_call_with_an_error_of_botos(ledger, provider, streamed):
    provider.script(Reply("a", usage=Tokens(2_000_000, 5)))
    bedrock = ledger.boto_client(client(provider.url, attempts=3))
    with ledger.run("w", spend_cap=1):
        ask(bedrock, streamed)
        with pytest.raises(ClientError, match=r"spend_cap_reached.*runfold: "):
            ask(bedrock, streamed)
        with pytest.raises(ClientError, match=r"spend_cap_reached.*runfold: "):
            bedrock.invoke_model(modelId=MODEL, body="{}")
    assert len(provider.requests) == 1


def test_langchain_is_recorded_once(ledger, provider):
    provider.script(Reply("a"), Reply(["b", "c"]))
    clients = {"client": client(provider.url), "bedrock_client": client(provider.url, service="bedrock")}
    model = ChatBedrockConverse(model=MODEL, region_name="us-east-1", **clients)
    with ledger.instrument(), ledger.run("w", run_id="r", consequential=True):
        assert (model.invoke("hi").text, "".join(chunk.text for chunk in model.stream("more"))) == ("a", "bc")
    assert [(call.text, call.state) for call in ledger.wait("r").calls] == [("a", "completed"), ("bc", "completed")]
