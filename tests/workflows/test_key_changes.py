"""A deploy changes the parameters in a tool's key, while old code still runs."""

import hashlib
import itertools

import pytest
from pydantic import BaseModel, Field, SecretStr

from runfold import Ledger
from runfold.projections.store.authority_tables import former_ids, operations
from runfold.workflows import current_operation, tool
from runfold.workflows.authority.store import Authority
from tests.sdks import logged
from tests.workflows.loop.talking import reads
from tests.workflows.test_deploys import COMPLETED, LARGE, states, use, with_note


class Order(BaseModel):
    id: str


class RegionalOrder(Order):
    region: str | None = None


class TracedOrder(Order):
    trace: str = Field("", exclude=True)


def taking(shop, hint, **terms):
    @tool("write", **{"key": "order", "amount": "cents", "reconcile": shop.find} | terms)
    def refund(order: hint, cents: int) -> dict:
        return shop.send(current_operation().key, cents)

    return refund


def ask(ledger, refund, name, cents=900, run=None, **more):
    is_model = "$ref" in refund.contract.signature.schema["properties"]["order"]
    return use(ledger, refund, {"id": name} if is_model else name, cents, run or name, **more)


def changes(shop):
    """The tool before and after each deploy that leaves a call the same operation."""
    return [
        (taking(shop, Order), taking(shop, RegionalOrder)),
        tuple(taking(shop, hint, key=lambda given: ("v1", given.order)) for hint in (Order, RegionalOrder)),
        (taking(shop, str), with_note(shop, key=("note", "order"))),
        (taking(shop, str), taking(shop, SecretStr)),
    ]


def test_a_repeat_is_the_same_operation_in_old_and_new_code(any_ledger, shop):
    for number, (old, new) in enumerate(changes(shop)):
        is_secret = bool(new.contract.signature.with_secrets)
        for name, first, then in [(f"{number}a", old, new), (f"{number}b", new, old)]:
            assert ask(any_ledger, first, name, capture="metadata") == "paid"
            assert ask(any_ledger, then, name) == ("conflict" if is_secret and then is old else "paid"), name
            assert ask(any_ledger, then, name, 901) == "conflict"
    old, new = taking(shop, Order), taking(shop, TracedOrder)  # The release hid such a field in the old key.
    assert [ask(any_ledger, each, "a") for each in (old, new)] == ["paid", "conflict"]
    assert [ask(any_ledger, each, "b") for each in (new, old)] == ["paid", "paid"]
    assert shop.sends == 10


def test_a_secret_and_a_default_beside_the_key_do_not_hide_the_repeat(ledger, shop):
    def having(hint):
        @tool("write", key="order", reconcile=shop.find)
        def refund(order: hint, cents: int, token: SecretStr, notify: bool = True) -> dict:
            return shop.send(order.id, cents)

        return refund

    results = [ask(ledger, having(hint), "1", token="pw") for hint in (Order, RegionalOrder)]
    assert (results, shop.sends) == (["paid", "conflict"], 1)


def test_a_new_default_makes_another_operation_only_if_its_value_is_given(ledger, shop):
    old, new = (with_note(shop, default, key=("order", "note")) for default in ("2026", "2027"))
    assert [ask(ledger, each, "1") for each in (old, new)] == ["paid", "conflict"]
    assert (ask(ledger, new, "1", note="2026"), shop.sends) == ("paid", 1)
    assert (ask(ledger, new, "1", note="2027"), shop.sends) == ("paid", 2)
    assert ([ask(ledger, each, "1") for each in (old, new)], shop.sends) == (["paid", "paid"], 2)


def test_other_values_stay_other_operations_and_another_order_of_names_does_not(ledger, shop):
    def keyed(*key):
        @tool("write", key=key, reconcile=shop.find)
        def refund(order: str, cents: int, first: str = "", second: str = "") -> dict:
            return shop.send(order, cents)

        return refund

    refund, calls = keyed("order", "first", "second"), [{}, {"first": "a"}, {"second": "a"}]
    assert ([ask(ledger, refund, "1", **each) for each in calls], shop.sends) == (["paid"] * 3, 3)
    assert (ask(ledger, keyed("first", "order", "second"), "1", 901, first="a"), shop.sends) == ("conflict", 3)


def test_a_grant_holds_and_a_denial_reaches_the_other_codes_grant(ledger, shop):
    for number, codes in enumerate(changes(shop)[::3]):
        for turn, (first, then) in enumerate(itertools.permutations(codes)):
            name = f"{number}-{turn}"
            granted = ask(ledger, first, name, LARGE)
            ledger.approvals.grant(granted, actor="ann")
            ledger.approvals.deny(ask(ledger, then, name, LARGE + 1), actor="bob")
            assert (ask(ledger, first, name, LARGE), states(ledger, granted)) == ("approval_denied", ["denied"])
    for name, (first, then) in zip("ab", itertools.permutations(changes(shop)[0]), strict=True):
        ledger.approvals.grant(ask(ledger, first, name, LARGE), actor="ann")
        assert [ask(ledger, each, name, LARGE) for each in (then, first)] == ["paid"] * 2
        assert reads(ledger.wait(name)) == COMPLETED
    assert shop.sends == 2


@pytest.mark.parametrize(("capture", "by_other_code"), [("full", "paid"), ("metadata", "conflict")])
def test_reconcile_is_never_asked_with_another_key_than_was_sent(ledger, shop, capture, by_other_code):
    def find(operation):
        return next(({"id": "re"} for _, key, _ in shop.refunds if key == operation.key), None)

    def crash(refund, name, cents):
        shop.after.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            ask(ledger, refund, name, cents, capture=capture)
        with ledger._runtime.database.transaction(writes=True) as db:
            db.execute(operations.update().filter_by(state="running").values(state="in_doubt", settles_at=0))

    old, new = (taking(shop, hint, reconcile=find) for hint in (Order, RegionalOrder))
    crash(old, "1", 900)
    assert ask(ledger, new, "1", capture=capture) == "paid"
    crash(new, "2", 900)
    assert [ask(ledger, each, "2", capture=capture) for each in (old, new)] == [by_other_code, "paid"]
    ledger.approvals.grant(ask(ledger, new, "3", LARGE, capture=capture), actor="ann")
    crash(old, "3", LARGE)
    assert (ask(ledger, new, "3", LARGE, capture=capture), shop.sends) == (by_other_code, 3)

    crash(old, "4", 900)
    with ledger._runtime.database.transaction(writes=True) as db:  # As the log restores it.
        db.execute(operations.update().values(key=None))
    with ledger.run("refunds", run_id="4", tenant="acme", principal="agent", capture=capture, tools=[new]) as run:
        assert list(run.reconcile().values()) == ["in_doubt"]


def test_old_and_new_code_that_claim_at_once(ledger, shop, monkeypatch):
    claim, codes = Authority.claim, changes(shop)
    cases = [*itertools.permutations(codes[0]), *itertools.permutations(codes[-1])]
    for number, (first, rival) in enumerate(cases):

        def overtaken(*arguments, rival=rival, number=number):
            monkeypatch.setattr(Authority, "claim", claim)
            assert ask(ledger, rival, str(number), run="rival") == "paid"
            return claim(*arguments)

        monkeypatch.setattr(Authority, "claim", overtaken)
        assert ask(ledger, first, str(number)) == ("conflict" if first is codes[-1][0] else "paid")
        assert shop.sends == number + 1


def test_old_code_knows_the_write_after_forget_and_a_lost_database(clean_environment, policy_file, tmp_path, shop):
    old, new = (taking(shop, hint, reconcile=None, postcondition=lambda *_: True) for hint in (Order, RegionalOrder))
    with Ledger(policy=policy_file) as ledger:
        assert [ask(ledger, new, name) for name in "12"] == ["paid"] * 2
        ledger.forget("1", actor="ann", reason="Asked.")
    for path in (tmp_path / ".runfold").glob("ledger.db*"):
        path.unlink()
    with Ledger(policy=policy_file) as ledger:
        assert ([ask(ledger, old, name, run="later") for name in "12"], shop.sends) == (["already_done", "paid"], 2)


def test_no_fast_hash_of_a_secret_key_is_stored(ledger, shop):
    def having(hint):
        @tool("write", key=("order", "note"), reconcile=shop.find)
        def refund(order: hint, cents: int, note: str = "") -> dict:
            return shop.send("", cents)

        return refund

    assert use(ledger, having(SecretStr), "hunter2", 900, "r") == "paid"
    with ledger._runtime.database.transaction() as db:
        rows = [row._asdict() for table in (operations, former_ids) for row in db.execute(table.select())]
    stored, contract = repr([rows, list(logged(ledger))]), having(str).contract
    plain = contract.signature.from_program({"order": "hunter2", "cents": 900})
    ids = [contract.operation_id("acme", key) for key in ("hunter2", contract.key_of(plain))]
    fast = ["hunter2", hashlib.sha256(b"hunter2").hexdigest()[:24], plain.digest, *plain.short_digests, *ids]
    assert ("scrypt:" in stored, [each for each in fast if each in stored]) == (True, [])


@pytest.mark.parametrize("hint", [str, SecretStr])
def test_a_new_optional_secret_at_its_default_makes_no_other_call(ledger, shop, hint):
    default = SecretStr("built in")

    @tool("write", key="order", amount="cents", reconcile=shop.find)
    def refund(order: hint, cents: int, token: SecretStr = default) -> dict:
        return shop.send("", cents)

    for name, (first, then) in zip("12", itertools.permutations([taking(shop, hint), refund]), strict=True):
        ledger.approvals.grant(ask(ledger, first, name, LARGE), actor="ann")
        assert [ask(ledger, each, name, LARGE) for each in (then, first)] == ["paid"] * 2
        assert ask(ledger, refund, name, LARGE, token="another") == "conflict"
    assert shop.sends == 2
