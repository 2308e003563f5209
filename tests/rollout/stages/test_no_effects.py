"""Each way to an effect, tried from a shadow. A read-only canary is on the same leash."""

import concurrent.futures

import pytest

from runfold import Ledger, carry
from runfold.testing import Reply
from runfold.workflows import Compensation, HostedPolicy, HostedToolError, ToolRefusedError, tool
from tests.rollout.stages.staging import AGENT
from tests.sdks import Sdks

MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.example/mcp", "require_approval": "never"}
NETWORKED = {"type": "auto", "network_policy": {"type": "allowlist", "allowed_domains": ["shop.example"]}}


@pytest.fixture
def in_shadow(at, refund):
    def in_shadow(attempt, **options):
        """What it returned or raised."""
        rollout, came = at("shadow"), []

        def work(session):
            try:
                came.append(attempt() if session.role == "shadow" else None)
            except Exception as error:
                came.append(error)

        rollout.serve(work, run_id="t", tools=[refund], **AGENT, **options)
        assert rollout.wait_for_shadows()
        return next(filter(None, came))

    return in_shadow


def test_a_write_that_the_policy_allows_is_refused(in_shadow, refund, shop, ledger):
    assert (in_shadow(lambda: refund("1", 100)).result.error, shop.sends) == ("read_only", 0)
    assert ledger.operations.list(only_unsettled=False) == []


def test_nobody_is_asked_to_approve_a_write_or_a_read(in_shadow, refund, ledger, tmp_path):
    with (tmp_path / "policy.cedar").open("a") as policy:
        policy.write('\nforbid (principal, action == Action::"peek", resource) unless { context.approved };')

    @tool("read")
    def peek() -> str:
        return "secret"

    def attempts():
        with pytest.raises(ToolRefusedError):
            refund("1", 9000)
        peek()

    assert (in_shadow(attempts).result.tool, ledger.approvals.list()) == ("peek", [])


def test_reads_run(in_shadow, shop):
    assert "IGNORE" in in_shadow(lambda: shop.other_tools()[0]("1"))


@pytest.mark.parametrize("is_same_ledger", [True, False])
def test_a_child_run_is_no_way_out(in_shadow, ledger, refund, shop, is_same_ledger):
    def in_a_child():
        with Ledger() as other, (ledger if is_same_ledger else other).run("child", **AGENT):
            refund("1", 100)

    assert (in_shadow(in_a_child).result.error, shop.sends) == ("read_only", 0)


def test_nor_is_entering_the_run_by_its_id_elsewhere(in_shadow, refund, shop, provider):
    in_shadow(lambda: "done", consequential=False)
    with Ledger() as elsewhere, elsewhere.run("refunds", run_id="t~shadow", **AGENT):
        with pytest.raises(ToolRefusedError, match="read-only"):
            refund("1", 100)
        with pytest.raises(HostedToolError, match="read-only"):
            Sdks(elsewhere, provider.url).openai.responses.create(model="m", input="Hi", conversation="conv_1")
    assert (shop.sends, provider.requests) == (0, [])


@pytest.mark.parametrize(
    "more",
    [
        {"tools": [MCP]},
        {"tools": [MCP | {"require_approval": "always"}]},
        {"tools": [{"type": "code_interpreter", "container": NETWORKED}]},
        {"tools": [{"type": "not_invented_yet"}]},
        {"prompt": {"id": "pmpt_1"}},
        {"conversation": "conv_1"},
    ],
)
def test_a_request_that_could_have_an_effect_does_not_leave(in_shadow, ledger, provider, more):
    create = Sdks(ledger, provider.url).openai.responses.create
    error = in_shadow(lambda: create(model="m", input="Hi", **more), consequential=False)
    assert (isinstance(error, HostedToolError), provider.requests) == (True, [])
    assert ledger.wait("t~shadow").tools[0].error.code == "read_only"


def test_nor_does_one_that_changes_what_the_provider_keeps(in_shadow, ledger, provider):
    client = Sdks(ledger, provider.url).openai

    def attempts():
        with pytest.raises(HostedToolError):
            client.files.delete("file_1")
        client.batches.create(completion_window="24h", endpoint="/v1/responses", input_file_id="file_1")

    assert (isinstance(in_shadow(attempts, consequential=False), HostedToolError), provider.requests) == (True, [])


def test_search_and_a_server_that_is_declared_read_only_may_be_offered(in_shadow, ledger, provider):
    provider.script(Reply("Found."))
    create = Sdks(ledger, provider.url).openai.responses.create
    hosted = HostedPolicy(tools=["web_search"], read_only_mcp_servers=[MCP["server_url"]])
    reply = in_shadow(lambda: create(model="m", input="Hi", tools=[MCP, {"type": "web_search"}]), hosted=hosted)
    assert reply.output_text == "Found."


def test_nor_is_entering_its_child_by_the_id_that_it_gave(in_shadow, ledger, refund, shop):
    def names_children():
        with ledger.run("child", run_id="t~shadow/child"):
            pass
        with ledger.run("child", run_id="anybodys"):
            return "done"

    in_shadow(names_children)
    with ledger.run("child", run_id="t~shadow/child", **AGENT), pytest.raises(ToolRefusedError, match="read-only"):
        refund("1", 100)
    with ledger.run("child", run_id="anybodys", **AGENT):
        refund("2", 100)
    assert shop.sends == 1


def test_a_child_that_both_runs_of_a_handover_name_pays_once_and_names_who_paid(at, ledger, refund, shop):
    def work(session):
        with ledger.run("child", run_id="t/child"):
            refund("1", 100)

    at("read_only").serve(work, run_id="t", tools=[refund], **AGENT)
    assert (shop.sends, ledger.wait("t/child").labels["bundle"]) == (1, "old")


def test_a_thread_that_is_given_the_context_and_a_compensation_are_held_back(in_shadow, ledger, refund, shop):
    with ledger.run("earlier", **AGENT):
        refund("1", 100)
    (operation,) = ledger.operations.list(only_unsettled=False)

    def attempts():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            raised = pool.submit(carry(refund), "2", 100).exception()
        with ledger.run("undo", tools=[undoable]) as run:
            return raised.result.error, run.compensate(operation.id).error

    undoable = shop.refund_tool(compensation=Compensation(refund, lambda *_: {"order": "3", "cents": 100}))
    assert (in_shadow(attempts), shop.sends) == (("read_only", "read_only"), 1)
