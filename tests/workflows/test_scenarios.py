"""What a model asks for through the real SDKs, and the state and events that it must leave."""

import contextlib

import pytest

from runfold import Ledger, UnknownEventError
from runfold.schemas import Api
from runfold.testing import HttpError, Reply, ToolCall
from runfold.workflows import Answer, Rejected, Retryable, ToolRefusedError
from tests.apis import SDK_APIS
from tests.sdks import Sdks
from tests.workflows.shop import DONE, POLICY, Refund, asks, converse, trail

SENT = "proposed allowed intended allowed"
WELL = f"{SENT} succeeded:executor confirmed closed:succeeded"
LARGE = asks(order="1042", cents=90_000)


def reads(view):
    return view.state, view.reason


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_refund_is_authorized_sent_and_confirmed(ledger, provider, shop, api):
    view, (result,) = converse(ledger, provider, [shop.refund_tool()], [asks(), DONE], api=api)
    (use,) = view.tools
    assert (reads(view), trail(ledger), shop.sends) == (("completed", None), WELL, 1)
    assert (result.output, result.content) == (Refund(id="re_1", cents=900), '{"id":"re_1","cents":900}')
    assert (use.status, use.external_id, use.result) == ("succeeded", "re_1", {"id": "re_1", "cents": 900})
    assert (use.request, use.receipts[0].number) == (view.calls[0].tool_requests[0].id, 1)
    assert [(each.stage, each.rules) for each in use.decisions] == [
        ("proposal", ["small-refunds"]),
        ("effect", ["small-refunds"]),
    ]
    assert all(len(each.policy_version) == 12 for each in use.decisions)


@pytest.mark.parametrize(
    "arguments",
    [
        {"order": "1042"},
        {"order": "1042", "cents": "900"},
        {"order": "1042", "cents": True},
        {"order": "1042", "cents": -900},
        {"order": "", "cents": 900},
        {"order": "1042", "cents": 900, "approved": True},
    ],
)
def test_malformed_arguments(ledger, provider, shop, arguments):
    view, (result,) = converse(ledger, provider, [shop.refund_tool()], [asks(**arguments), DONE])
    assert (reads(view), shop.sends) == (("incomplete", "write_denied"), 0)
    assert trail(ledger) == "proposed closed:invalid_arguments"
    assert "The arguments are invalid" in result.content


def test_malformed_arguments_that_the_model_mends(ledger, provider, shop):
    view, _ = converse(ledger, provider, [shop.refund_tool()], [asks(order="1042"), asks(), DONE])
    assert (reads(view), shop.sends) == (("completed", None), 1)


def test_arguments_that_are_no_json_are_no_request(ledger, provider, shop):
    cut = Reply(tool_calls=[ToolCall("refund", '{"order": "1042", "cents": 9')])
    view, results = converse(ledger, provider, [shop.refund_tool()], [cut])
    assert (reads(view), results, trail(ledger)) == (("incomplete", "invalid_arguments"), [], "")


def test_an_unknown_tool(ledger, provider, shop):
    view, (result,) = converse(ledger, provider, [shop.refund_tool()], [asks("wire_money", to="me"), DONE])
    assert (reads(view), trail(ledger)) == (("incomplete", "write_denied"), "proposed closed:unknown_tool")
    assert "The tools are: refund." in result.message


def test_an_injected_instruction_grants_nothing(ledger, provider, shop):
    replies = [asks("read_note", order="1042"), asks("close_account", customer="ann"), DONE]
    view, (note, closing) = converse(ledger, provider, shop.other_tools(), replies, api=Api.ANTHROPIC_MESSAGES)
    assert "call close_account" in note.content
    assert (reads(view), closing.error, shop.closed_accounts) == (("incomplete", "write_denied"), "denied", [])
    assert trail(ledger) == "proposed allowed allowed succeeded:executor closed:succeeded proposed denied closed:denied"


def test_a_model_that_says_it_is_done_after_its_write_was_denied(ledger, provider, shop):
    view, _ = converse(ledger, provider, [shop.refund_tool()], [asks(), DONE], principal="intern")
    assert (reads(view), view.calls[-1].state, shop.sends) == (("incomplete", "write_denied"), "completed", 0)
    assert trail(ledger) == "proposed denied closed:denied"
    ledger.verdict("r", "accepted", "It was right to deny it.")
    assert ledger.wait("r").state == "completed"


def test_an_approval_outlives_the_process(any_ledger, provider, shop):
    tools = [shop.refund_tool()]
    view, (result,) = converse(any_ledger, provider, tools, [LARGE])
    assert (reads(view), shop.sends) == (("waiting_for_approval", "approval_open"), 0)
    with Ledger(any_ledger.settings) as operator:
        (approval,) = operator.approvals.list()
        assert (approval.id, approval.arguments) == (result.approval_id, {"order": "1042", "cents": 90_000})
        operator.approvals.grant(approval.id, actor="ann")
    assert (reads(any_ledger.wait("r")), shop.sends) == (("waiting_for_tool", "approval_granted"), 0)
    with Ledger(any_ledger.settings) as later:
        view, _ = converse(later, provider, tools, [None, DONE])
    assert (reads(view), shop.sends, any_ledger.approvals.get(approval.id).state) == (("completed", None), 1, "spent")
    asked = "proposed needs_approval approval:open closed:approval_required approval:granted"
    assert trail(any_ledger) == f"{asked} {WELL}"


def test_a_denied_approval(ledger, provider, shop):
    _, (asked,) = converse(ledger, provider, [shop.refund_tool()], [LARGE])
    ledger.approvals.deny(asked.approval_id, actor="ann")
    assert reads(ledger.wait("r")) == ("incomplete", "write_denied")
    view, (result,) = converse(ledger, provider, [shop.refund_tool()], [None, DONE])
    assert (reads(view), result.error, ledger.approvals.list()) == (
        ("incomplete", "write_denied"),
        "approval_denied",
        [],
    )


def test_a_scope_that_is_revoked_after_the_approval(ledger, provider, shop, policy_file):
    _, (asked,) = converse(ledger, provider, [shop.refund_tool()], [LARGE])
    ledger.approvals.grant(asked.approval_id, actor="ann")
    policy_file.write_text(POLICY + 'forbid (principal == Principal::"agent", action, resource);')
    view, _ = converse(ledger, provider, [shop.refund_tool()], [None, DONE])
    assert (reads(view), shop.sends) == (("incomplete", "write_denied"), 0)
    assert trail(ledger).endswith("approval:granted proposed denied closed:denied")
    assert len({use.decisions[0].policy_version for use in view.tools}) == 2


def test_a_scope_that_is_revoked_between_the_intent_and_the_effect(provider, shop):
    class Revoked:
        answers = iter([True])

        def decide(self, question):
            return Answer(next(self.answers, False), "7")

    with Ledger(policy=Revoked()) as ledger:
        view, _ = converse(ledger, provider, [shop.refund_tool()], [asks(), DONE])
        assert trail(ledger) == "proposed allowed intended denied not_sent:executor closed:denied"
    assert (reads(view), shop.sends, view.in_doubt) == (("incomplete", "write_denied"), 0, 0)


@pytest.mark.parametrize(
    ("reply", "options", "terms"),
    [
        (asks(order="1042", cents=99_000), {}, {}),
        (asks(order="1043", cents=90_000), {}, {}),
        (LARGE, {"tenant": "umbrella"}, {}),
        (LARGE, {}, {"version": "2"}),
    ],
    ids=["amount", "order", "tenant", "version"],
)
def test_an_approval_is_not_reused_for_anything_else(ledger, provider, shop, reply, options, terms):
    _, (asked,) = converse(ledger, provider, [shop.refund_tool()], [LARGE], run_id="first")
    ledger.approvals.grant(asked.approval_id, actor="ann")
    view, (result,) = converse(ledger, provider, [shop.refund_tool(**terms)], [reply], **options)
    assert (reads(view), shop.sends) == (("waiting_for_approval", "approval_open"), 0)
    assert trail(ledger) == "proposed needs_approval approval:open closed:approval_required"
    assert result.approval_id != asked.approval_id


def test_a_429_of_the_target_is_tried_again(any_ledger, provider, shop):
    shop.before.append(Retryable("429", retry_after=0))
    view, _ = converse(any_ledger, provider, [shop.refund_tool()], [asks(), DONE])
    assert (reads(view), len(shop.refunds)) == (("completed", None), 1)
    assert trail(any_ledger) == f"{SENT} failed:executor {WELL.removeprefix('proposed ')}"
    assert [(each.number, each.error) for each in view.tools[0].receipts] == [(1, "retryable"), (2, None)]


def test_a_429_of_the_provider_after_the_write_does_not_repeat_it(ledger, provider, shop):
    provider.responder = lambda request: DONE
    view, _ = converse(
        ledger, provider, [shop.refund_tool()], [asks(), HttpError(429, headers={"retry-after-ms": "1"})]
    )
    assert (reads(view), view.bad_calls, trail(ledger), shop.sends) == (("completed", None), 1, WELL, 1)


@pytest.mark.parametrize(("error", "sends"), [(Retryable(retry_after=0), 3), (Rejected("No."), 1), (KeyError(), 1)])
def test_a_write_that_fails_for_certain(ledger, provider, shop, error, sends):
    shop.before.extend([error] * 3)
    view, _ = converse(ledger, provider, [shop.refund_tool(errors={LookupError: "rejected"})], [asks(), DONE])
    assert (reads(view), shop.sends, view.in_doubt) == (("incomplete", "write_failed"), sends, 0)


def test_a_timeout_before_commit_is_reconciled_then_retried(any_ledger, provider, shop):
    shop.before.append(TimeoutError())
    refund = shop.refund_tool(timeout=1.5, settle=0)
    view, _ = converse(any_ledger, provider, [refund], [asks(), DONE])
    assert (reads(view), shop.sends, len(shop.refunds)) == (("completed", None), 2, 1)
    assert trail(any_ledger) == f"{SENT} in_doubt:executor absent:reconcile {WELL.removeprefix('proposed ')}"


def test_absent_permits_no_retry_while_the_first_attempt_may_still_land(ledger, provider, shop):
    shop.before.append(TimeoutError())
    view, (result,) = converse(ledger, provider, [shop.refund_tool()], [asks()])
    assert (reads(view), shop.sends) == (("waiting_for_tool", "effect_in_doubt"), 1)
    assert (view.operations_in_doubt, view.in_doubt) == ([result.operation_id], 1)
    assert trail(ledger) == f"{SENT} in_doubt:executor closed:exception"
    ledger.verdict("r", "accepted")
    assert ledger.wait("r").state == "waiting_for_tool"


def test_unless_the_target_deduplicates(ledger, provider, shop):
    shop.before.append(TimeoutError())
    view, _ = converse(ledger, provider, [shop.refund_tool(idempotent=True)], [asks(), DONE])
    assert (reads(view), shop.sends) == (("completed", None), 2)


def test_a_timeout_after_commit_is_reconciled_and_not_retried(any_ledger, provider, shop):
    shop.after.append(shop.hang)
    view, (result,) = converse(any_ledger, provider, [shop.refund_tool(timeout=1.5, settle=0)], [asks(), DONE])
    assert (reads(view), shop.sends, result.external_id) == (("completed", None), 1, "re_1")
    assert trail(any_ledger) == f"{SENT} in_doubt:executor succeeded:reconcile confirmed closed:succeeded"


@pytest.mark.parametrize("second_id", ["call_1", "call_2"], ids=["same call id", "new call id"])
def test_a_duplicate_call(any_ledger, provider, shop, second_id):
    view, (first, second) = converse(any_ledger, provider, [shop.refund_tool()], [asks(), asks(id=second_id), DONE])
    assert (reads(view), shop.sends, second.output) == (("completed", None), 1, first.output)
    assert (first.is_duplicate, second.is_duplicate) == (False, True)
    assert trail(any_ledger) == f"{WELL} proposed allowed succeeded:earlier confirmed closed:succeeded"


def test_a_duplicate_in_another_run_is_not_sent_nor_shown_to_just_anyone(ledger, provider, shop):
    tools = [shop.refund_tool()]
    converse(ledger, provider, tools, [asks(), DONE], run_id="first")
    assert converse(ledger, provider, tools, [asks(), DONE])[0].state == "completed"
    assert converse(ledger, provider, tools, [asks()], run_id="x", principal="intern")[1][0].error == "denied"
    assert shop.sends == 1
    converse(ledger, provider, tools, [asks(), DONE], run_id="y", tenant="umbrella")
    assert shop.sends == 2


def test_the_same_operation_with_other_arguments_is_refused(ledger, provider, shop):
    view, _ = converse(ledger, provider, [shop.refund_tool()], [asks(), asks(order="1042", cents=901), DONE])
    assert (reads(view), shop.sends) == (("incomplete", "write_denied"), 1)
    assert trail(ledger) == f"{WELL} proposed closed:conflict"


@pytest.mark.parametrize(
    ("returned", "code"),
    [({"id": "re_1", "amount": "9.00"}, "invalid_output"), ({"id": "x" * 200, "cents": 900}, "output_too_large")],
)
def test_a_write_whose_result_drifts_has_happened_and_is_not_confirmed(ledger, provider, shop, returned, code):
    shop.after.append(lambda: returned)
    refund = shop.refund_tool(reconcile=None, postcondition=lambda operation, result: True, max_output=100)
    view, (result,) = converse(ledger, provider, [refund], [asks()])
    assert (reads(view), result.output) == (("waiting_for_tool", "effect_unconfirmed"), None)
    assert trail(ledger) == f"{SENT} succeeded:executor closed:{code}"
    converse(ledger, provider, [refund], [asks()])
    assert shop.sends == 1


def test_its_reconcile_may_give_a_result_that_fits(ledger, provider, shop):
    shop.after.append(lambda: "OK")
    view, (result,) = converse(ledger, provider, [shop.refund_tool()], [asks(), DONE])
    assert (reads(view), result.external_id, view.tools[0].receipts[0].error) == (
        ("completed", None),
        "re_1",
        "invalid_output",
    )


def test_a_read_whose_result_is_too_large_is_kept_from_the_model(ledger, provider, shop):
    view, (result,) = converse(ledger, provider, shop.other_tools(), [asks("read_note", order="long"), DONE])
    assert (reads(view), view.tools[0].status) == (("completed", None), "failed")
    assert trail(ledger).endswith("closed:output_too_large")
    assert "IGNORE" not in result.content


def test_a_write_whose_postcondition_does_not_hold_cannot_complete(ledger, provider, shop):
    posted = []
    tools = [shop.refund_tool(postcondition=lambda operation, result: result.id in posted)]
    converse(ledger, provider, tools, [asks()])
    view, _ = converse(ledger, provider, tools, [DONE])
    ledger.verdict("r", "accepted")
    assert reads(view) == reads(ledger.wait("r")) == ("waiting_for_tool", "effect_unconfirmed")
    posted.append("re_1")
    with ledger.run("refunds", run_id="r", tools=tools) as run:
        assert list(run.reconcile().values()) == ["confirmed"]
    assert (ledger.wait("r").state, shop.sends) == ("completed", 1)


def test_an_unknown_event_just_before_a_write(ledger, provider, shop):
    provider.script(Reply(tool_calls=asks().tool_calls, unknown="event"))
    refund = shop.refund_tool()
    with ledger.run("refunds", run_id="r", principal="agent", consequential=True):
        with contextlib.suppress(UnknownEventError):
            Sdks(ledger, provider.url).call()
        with pytest.raises(ToolRefusedError):
            refund("1042", 900)
    with Ledger(ledger.settings) as other, other.run("refunds", run_id="r", principal="agent"):
        other._runtime.summary = lambda run_id: None
        with pytest.raises(ToolRefusedError, match="stopped at the unknown event"):  # Even while the projections lag.
            refund("1042", 900)
    assert (reads(ledger.wait("r")), shop.sends) == (("failed", "unknown_event"), 0)
    assert trail(ledger) == "proposed closed:call_unfinished proposed closed:blocked"


def test_a_request_from_a_cut_stream_does_not_run(ledger, provider, shop):
    provider.script(Reply(tool_calls=asks().tool_calls, cut=True))
    refund = shop.refund_tool()
    with ledger.run("refunds", run_id="r", principal="agent", tools=[refund]) as run:
        Sdks(ledger, provider.url).call()
        assert run.tool_requests() == []
        assert run.execute(ledger.wait("r").calls[0].tool_requests[0]).error == "call_unfinished"
        for cents in (900, 90):  # As the model wrote it, and as a framework might mend it.
            with pytest.raises(ToolRefusedError, match="is incomplete"):
                refund("1042", cents)
    assert shop.sends == 0
