"""What the leases share, by way of the simplest."""

import pytest

from runfold import Ledger
from runfold.projections.store.conversation_tables import leases as table
from runfold.runtime.access import runtime_of
from runfold.workflows import leases


@pytest.mark.parametrize("moved", [(6, 0), (0, 6), (6, -3600)], ids=["frozen", "asleep", "set back"])
def test_a_holder_asks_again_once_either_clock_says_so(tmp_path, monkeypatch, moved):
    monkeypatch.setattr(leases, "clocks", lambda: (100, 10_000))
    with Ledger(dir=tmp_path) as ledger:
        context = runtime_of(ledger).tool_context
        first, second = leases.ChoreLease(context, "chore"), leases.ChoreLease(context, "chore")
        assert (second.is_taken(), first.take(), second.is_taken(), second.take()) == (False, True, True, False)
        with context.authority.database.transaction(writes=True) as db:
            db.execute(table.update().values(held_until=0))
        assert (second.take(), first.take()) == (True, True)  # No time has passed for the first.

        monkeypatch.setattr(leases, "clocks", lambda: (100 + moved[0], 10_000 + moved[1]))
        assert not first.take()
        first.release()
        assert first.is_taken()
        second.release()
        assert not first.is_taken()
