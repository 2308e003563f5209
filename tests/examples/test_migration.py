import contextvars
import json
import sqlite3
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli import app
from runfold.examples.migration import __main__ as migration
from runfold.examples.migration import shop

STEPS = [*("parity", "evaluation", "shadow", "read_only", "canary", "capabilities"), "enable"]


def test_it_goes_through_every_stage_and_back_with_no_duplicate_and_no_shadow_effect(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["migration", "--keep", str(kept := tmp_path / "kept")])
    assert migration.main() == 0
    said = capsys.readouterr().out
    assert said.startswith("SCRIPTED PROVIDER")
    assert all(each in said for each in ("The verdict is historical", "lost has a write in doubt", "['confirmed']"))

    with closing(sqlite3.connect(kept / "payments.db")) as db:
        paid = db.execute("SELECT order_id, role FROM refunds LEFT JOIN payers ON refund = id").fetchall()
    assert sorted(int(order) for order, _ in paid) == list(range(2000, 2000 + len(paid)))
    assert {role for _, role in paid} == {"stable", "canary"}

    monkeypatch.setenv("RUNFOLD_DIR", str(kept))
    history = CliRunner().invoke(app, ["rollout", "history", "--workflow", "refunds", "--scripted", "--json"]).stdout
    steps = [each["stage"] or each["act"] for each in json.loads(history)]
    assert steps == ["adopt", *STEPS, "kill", "roll_back", *STEPS, "promoted"]
    with Ledger() as ledger:
        for role in ("shadow", "read_only"):  # They did try.
            runs = ledger.runs(labels={"rollout.role": role})
            assert [run.reason for run in runs].count("write_denied") == 2
        assert [ledger.wait(name).state for name in ("large", "lost", "drifted")] == ["cancelled"] * 2 + ["failed"]
        assert all("bundle.version" in run.labels for run in ledger.runs(workflow="refunds", limit=1000))
        assert (ledger.wait("last").calls[0].provider, ledger.operations.list()) == ("anthropic", [])


@pytest.mark.parametrize(
    ("roles", "count"),
    [
        (["stable", "canary"], "1 duplicate effects"),
        (["shadow"], "1 effects from shadow runs"),
        (["read_only"], "1 effects from read-only runs"),
        ([], "1 refunds that were asked for and not paid"),
    ],
)
def test_each_count_can_fail(tmp_path, capsys, roles, count):
    books = shop.Books(tmp_path / "payments.db")

    def pay(role):
        shop._role.set(role)
        books.query("INSERT INTO refunds VALUES (NULL, 'op_1', '2000', 100) RETURNING *")

    for role in roles:
        contextvars.copy_context().run(pay, role)
    assert (migration.audit(books, ["2000"]), count in capsys.readouterr().out) == (1, True)
