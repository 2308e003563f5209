"""A deploy changes a tool's optional parameters while its approvals and writes are open, and old code still runs."""

import dataclasses
import hashlib
import itertools
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, SecretStr, create_model

from runfold import Ledger
from runfold.handlers.causes import pending_in
from runfold.projections.store.authority_tables import approvals, operations
from runfold.schemas import Api
from runfold.testing import Reply
from runfold.workflows import ApprovalConflictError, Retryable, ToolError, tool
from runfold.workflows.arguments.defaults import MAX_SHORT_DIGESTS
from runfold.workflows.arguments.operation_ids import OperationResolver
from runfold.workflows.authority import approvals as deciding
from runfold.workflows.authority.store import Authority
from runfold.workflows.recorded_run import RecordedRun
from tests.workflows.loop.pairing import said
from tests.workflows.loop.talking import reads, talk
from tests.workflows.shop import DONE, Refund, asks

LARGE = 9000
COMPLETED, DENIED = ("completed", None), ("incomplete", "write_denied")


def with_note(shop, default="", **terms):
    @tool("write", **{"key": "order", "amount": "cents", "reconcile": shop.find} | terms)
    def refund(order: str, cents: int, note: str = default) -> Refund:
        return shop.send(order, cents)

    return refund


def use(ledger, refund, order, cents=LARGE, run=None, capture="full", **more):
    """Returns "paid", the id of the approval that it waits for, or the error's code."""
    with ledger.run("refunds", run_id=run or order, tenant="acme", principal="agent", capture=capture):
        try:
            refund(order, cents, **more)
        except ToolError as error:
            return error.result.approval_id if error.result.error == "approval_required" else error.result.error
    return "paid"


def causes(ledger, run_id):
    return [each.cause.kind for each in pending_in(RecordedRun(ledger._runtime.tool_context, run_id).evidence, ())]


def states(ledger, *approval_ids):
    return [ledger.approvals.get(each).state for each in approval_ids]


def test_a_parameter_at_its_default_makes_no_other_write_and_needs_no_other_approval(any_ledger, shop):
    ledger, codes = any_ledger, [shop.refund_tool(), with_note(shop)]
    cases = itertools.product(itertools.permutations(codes), ["full", "metadata"])
    for number, ((first, then), capture) in enumerate(cases):
        order = str(number)
        approval_id = use(ledger, first, order, capture=capture)
        assert use(ledger, then, order, capture=capture) == approval_id
        ledger.approvals.grant(approval_id, actor="ann")
        assert use(ledger, then, order, capture=capture) == "paid"
        assert (reads(ledger.wait(order)), causes(ledger, order)) == (COMPLETED, [])
        assert [use(ledger, each, order, run=f"{order}-again", capture=capture) for each in codes] == ["paid"] * 2
        assert use(ledger, codes[1], order, run="other", note="Urgent") == "conflict"
        assert use(ledger, then, order, LARGE + 1, run="other") == "conflict"
    assert shop.sends == 4


def test_a_grant_covers_no_other_value_whether_it_is_passed_or_a_new_default(ledger, shop):
    approval_id = use(ledger, with_note(shop), "1")
    ledger.approvals.grant(approval_id, actor="ann")
    others = {use(ledger, with_note(shop), "1", note="Urgent"), use(ledger, with_note(shop, "Late"), "1")}
    assert (states(ledger, approval_id, *others), shop.sends) == (["granted", "open", "open"], 0)


@pytest.mark.parametrize("capture", ["full", "metadata"])
def test_a_write_in_doubt_is_reconciled_by_the_other_code(ledger, shop, capture):
    old, new = shop.refund_tool(), with_note(shop)
    for order, (first, then) in {"1": (old, new), "2": (new, old)}.items():
        shop.after.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            use(ledger, first, order, 900, capture=capture)
        with ledger._runtime.database.transaction(writes=True) as db:
            db.execute(operations.update().filter_by(state="running").values(state="in_doubt"))
        if capture == "full":
            with ledger.run("refunds", run_id=order, tenant="acme", principal="agent", tools=[then]) as run:
                assert list(run.reconcile().values()) == ["confirmed"]
        assert use(ledger, then, order, 900, capture=capture) == "paid"
        assert reads(ledger.wait(order)) == COMPLETED
    assert shop.sends == 2


def test_a_repeat_is_known_after_forget_and_after_the_database_is_lost(clean_environment, policy_file, tmp_path, shop):
    old, new = shop.refund_tool(), with_note(shop)
    cases = [("1", old, new), ("2", new, old), ("3", old, new), ("4", new, old)]
    with Ledger(policy=policy_file) as ledger:
        assert [use(ledger, first, order, 900) for order, first, _ in cases] == ["paid"] * 4
        for run_id in "12":
            ledger.forget(run_id, actor="ann", reason="Asked.")
        assert [use(ledger, then, order, 900, run="again") for order, _, then in cases[:2]] == ["paid"] * 2
    for path in (tmp_path / ".runfold").glob("ledger.db*"):
        path.unlink()
    with Ledger(policy=policy_file) as ledger:
        assert [use(ledger, then, order, 900, run="later") for order, _, then in cases] == ["paid"] * 4
        assert (reads(ledger.wait("later")), shop.sends) == (COMPLETED, 4)


def test_old_and_new_code_that_send_at_once(ledger, shop, monkeypatch):
    identify = OperationResolver.identify

    def overtaken(resolver):
        monkeypatch.setattr(OperationResolver, "identify", identify)
        identity = identify(resolver)
        assert use(ledger, shop.refund_tool(), "1", 900, run="rival") == "paid"
        return identity

    monkeypatch.setattr(OperationResolver, "identify", overtaken)
    assert use(ledger, with_note(shop), "1", 900) == "paid"
    assert (reads(ledger.wait("1")), shop.sends) == (COMPLETED, 1)


def test_a_key_that_gains_the_parameter_does_not_pay_again(ledger, shop):
    assert use(ledger, shop.refund_tool(), "1", 900) == "paid"
    assert (use(ledger, with_note(shop, key=("order", "note")), "1", 900), shop.sends) == ("paid", 1)


@pytest.fixture(params=["version", "default"])
def needs_another(request, shop):
    """The tool before and after a deploy that no grant outlasts."""
    return with_note(shop), with_note(shop, version="2") if request.param == "version" else with_note(shop, "Late")


def test_a_run_that_was_granted_twice_completes(ledger, provider, shop, needs_another):
    old, new = needs_another

    def say(refund, text=None):
        return talk(ledger, provider.url, [refund], Api.OPENAI_CHAT, prompt=None, append=text)

    provider.script(asks(order="1", cents=LARGE), Reply("It waits."), DONE)
    first = say(old, "Refund 1").waiting_on.approval_id
    say(old, "Any news?")
    ledger.approvals.grant(first, actor="ann")
    second = say(new).waiting_on.approval_id
    assert (second != first, causes(ledger, "r"), shop.sends) == (True, [], 0)
    ledger.approvals.grant(second, actor="ann")
    assert reads(say(new)) == reads(say(old)) == reads(ledger.wait("r")) == COMPLETED
    assert (causes(ledger, "r"), shop.sends, len(provider.requests)) == ([], 1, 3)

    for refund in needs_another:  # Without a model.
        ledger.approvals.grant(use(ledger, refund, "2"), actor="ann")
    assert (use(ledger, new, "2"), reads(ledger.wait("2")), causes(ledger, "2")) == ("paid", COMPLETED, [])


def test_a_superseded_approval_leaves_the_queue_once_no_run_waits_for_it(any_ledger, shop, needs_another):
    ledger, (old, new) = any_ledger, needs_another
    stale, other_call = use(ledger, old, "1"), use(ledger, old, "2")
    assert use(ledger, old, "1", run="also") == stale
    ledger.approvals.grant(use(ledger, new, "1"), actor="ann")
    assert (use(ledger, new, "1"), use(ledger, new, "2", 900)) == ("paid", "paid")
    assert [each.id for each in ledger.approvals.list()] == [stale, other_call]
    assert (use(ledger, new, "1", run="also"), reads(ledger.wait("also"))) == ("paid", COMPLETED)
    assert [each.id for each in ledger.approvals.list()] == [other_call]


def test_a_request_that_was_sent_keeps_the_default_that_it_was_sent_with(ledger, provider, shop):
    blind = with_note(shop, reconcile=None, postcondition=lambda operation, result: True)
    shop.after.append(ConnectionError())
    provider.script(asks(), DONE)
    assert reads(talk(ledger, provider.url, [blind], Api.OPENAI_CHAT)) == ("waiting_for_tool", "effect_in_doubt")
    assert reads(talk(ledger, provider.url, [with_note(shop, "Late")], Api.OPENAI_CHAT, prompt=None)) == COMPLETED
    assert (shop.sends, "re_1" in said(provider.requests[1], "result")[0]) == (1, True)


def test_a_denial_holds_in_old_and_new_code(ledger, shop, needs_another):
    old, new = needs_another
    granted, waiting, stale = (use(ledger, old, order) for order in "123")
    ledger.approvals.grant(granted, actor="ann")
    replacements = [use(ledger, new, order) for order in "1234"]
    for approval_id in (*replacements[:2], stale, replacements[3]):
        ledger.approvals.deny(approval_id, actor="bob", reason="Fraud.")

    assert (ledger.approvals.list(), ledger.approvals.get(granted).revoked_grant.actor) == ([], "ann")
    with pytest.raises(ApprovalConflictError, match="bob denied it"):
        ledger.approvals.grant(waiting, actor="ann")
    for order in "1234":
        assert (reads(ledger.wait(order)), causes(ledger, order)) == (DENIED, ["approval_denied"])
        assert [use(ledger, each, order) for each in (old, new)] == ["approval_denied"] * 2
    assert (ledger.approvals.list(), shop.sends) == ([], 0)


def test_a_denial_revokes_another_runs_grant_and_a_later_grant_holds(any_ledger, shop):
    ledger, refund = any_ledger, shop.refund_tool()
    granted, undecided, denied = (use(ledger, refund, "1", LARGE + n, run) for n, run in enumerate("abc"))
    ledger.approvals.grant(granted, actor="ann")
    with ledger._runtime.database.transaction(writes=True) as db:  # Ann's clock is an hour ahead.
        db.execute(approvals.update().filter_by(id=granted).values(decided_at=approvals.c.decided_at + 3600 * 10**6))
    ledger.approvals.deny(denied, actor="bob", reason="Fraud.")

    assert (states(ledger, granted, undecided), reads(ledger.wait("a"))) == (["denied", "open"], DENIED)
    assert (use(ledger, refund, "1", run="a"), shop.sends) == ("approval_denied", 0)
    ledger.approvals.grant(undecided, actor="ann")
    assert "Fraud." in [each.reason for each in ledger.approvals.get(undecided).earlier_denials]
    ledger.approvals.deny(denied, actor="bob")  # A repeat is no later denial.
    assert (use(ledger, refund, "1", LARGE + 1, "b"), shop.sends) == ("paid", 1)


def test_a_denial_stops_a_grant_that_it_could_not_revoke(any_ledger, shop, monkeypatch):
    ledger, refund = any_ledger, shop.refund_tool()

    def granted_and_denial(order):
        granted, other = (use(ledger, refund, order, LARGE + n, order + run) for n, run in enumerate(["", "b"]))
        ledger.approvals.grant(granted, actor="ann")
        return lambda: ledger.approvals.deny(other, actor="bob")

    with monkeypatch.context() as patch:  # As an earlier version stored them.
        patch.setattr(deciding, "extend_denial", lambda *_: [])
        granted_and_denial("1")()
    assert (use(ledger, refund, "1"), reads(ledger.wait("1"))) == ("approval_denied", DENIED)

    def fail_after(deny):
        deny()
        raise Retryable("Busy.")

    deny = granted_and_denial("2")
    shop.before.append(lambda: fail_after(deny))
    assert (use(ledger, refund, "2"), shop.sends) == ("approval_denied", 1)

    deny, block_on = granted_and_denial("3"), Authority.block_on  # Between the claim and the send.
    monkeypatch.setattr(Authority, "block_on", lambda *arguments: deny() and block_on(*arguments))
    assert (use(ledger, refund, "3"), shop.sends, shop.refunds) == ("approval_denied", 1, [])


def test_forgetting_a_run_revokes_no_other_runs_grant(ledger, shop):
    refund = shop.refund_tool()
    ledger.approvals.grant(use(ledger, refund, "1"), actor="ann")
    use(ledger, refund, "1", LARGE + 1, "gone")
    ledger.forget("gone", actor="ann", reason="Asked.")
    assert use(ledger, refund, "1") == "paid"


def test_a_read_keeps_its_grant(clean_environment, policy_file):
    policy_file.write_text("permit (principal, action, resource) when { context.approved };")

    @tool("read", name="look")
    def old(order: str, cents: int) -> None: ...

    @tool("read", name="look")
    def new(order: str, cents: int, note: str = "") -> None: ...

    with Ledger(policy=policy_file) as ledger:
        ledger.approvals.grant(use(ledger, old, "1"), actor="ann")
        assert (use(ledger, new, "1"), causes(ledger, "1")) == ("paid", [])


def arguments_of(given, **fields):
    """Returns the checked arguments of a tool whose one parameter is a list of models with these fields."""
    model = create_model("Item", **fields)

    def send(items: list[model]) -> None: ...

    return tool("read")(send).contract.signature.from_program({"items": given})


@dataclasses.dataclass(frozen=True)
class Options:
    note: str = dataclasses.field(default="", compare=False)


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Bank(BaseModel):
    kind: Literal["bank"] = "bank"


@pytest.mark.parametrize(
    ("hint", "default", "same", "other"),
    [
        (str | None, None, None, ""),
        (int | bool, 0, 0, False),
        (Decimal, Decimal(1), "1.00", "1.01"),
        (list[str], Field(default_factory=list), [], ["a"]),
        (Options, Options(), {}, {"note": "a"}),
        (Card | Bank, Card(), {"kind": "card"}, {"kind": "bank"}),
    ],
)
def test_a_new_field_of_a_model_counts_only_where_it_leaves_its_default(hint, default, same, other):
    before = arguments_of([{"id": 1}, {"id": 2}], id=int, size=(int, 1))
    for value, is_same in [(same, True), (other, False)]:
        after = arguments_of([{"id": 1}, {"id": 2, "new": value}], id=int, new=(hint, default), size=(int, 1))
        assert after.are_those_of(before.digest) == is_same
        assert before.are_those_of(after.digest, " ".join([after.digest, *after.short_digests])) == is_same


def test_a_digest_of_the_release_a_secret_and_a_schema_are_matched_too():
    released = hashlib.sha256(b'{"items":[{"price":"1.50"}]}').hexdigest()
    assert arguments_of([{"price": "1.50"}], price=Decimal, note=(str, "")).are_those_of(released)

    before = arguments_of([{"pin": "1"}], pin=SecretStr).digest
    assert [arguments_of([{"pin": n}], pin=SecretStr, note=(str, "")).are_those_of(before) for n in "12"] == [
        True,
        False,
    ]

    def checked(given, **more):
        schema = {"properties": {"order": {"type": "string"}} | more}
        return tool("read", name="look", schema=schema)(lambda **_: None).contract.signature.from_model(given)

    before, note = checked({"order": "1"}).digest, {"type": "string", "default": ""}
    assert checked({"order": "1"}, note=note).are_those_of(before)
    assert not checked({"order": "1", "note": "a"}, note=note).are_those_of(before)


def test_many_defaults_cost_a_bounded_number_of_digests():
    names = [f"n{number}" for number in range(22)]

    def having(names):
        return arguments_of([{"id": 1}], id=int, **dict.fromkeys(names, (int, 0)))

    after = having(names)
    assert len(after.short_digests) == MAX_SHORT_DIGESTS
    assert all(after.are_those_of(having(fewer).digest) for fewer in ([], names[:-8], names[1:]))
