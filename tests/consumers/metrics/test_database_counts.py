import sqlalchemy as sa

from runfold.consumers.metrics import database_counts
from runfold.projections.store import authority_tables, tables
from tests.events import finished


def counted(store):
    return {each.name: each.value for each in database_counts.count_in_database(store.database, "events")}


def test_it_counts_runs_quarantine_outbox_and_doubt(store, deliver):
    deliver([*finished("a").events, *finished("b").events, finished("c").events[0], (None, b"junk")])
    row = {"tool": "t", "attempt": 1, "digest": "", "settles_at": 0, "updated_at": 0}
    cases = [("in_doubt", 2**62), ("running", 1), ("running", 2**62), ("confirmed", 1), ("duplicated", 1)]
    with store.database.transaction(writes=True) as connection:
        rows = [row | {"id": str(n), "state": state, "deadline": deadline} for n, (state, deadline) in enumerate(cases)]
        connection.execute(authority_tables.operations.insert(), rows)

    counts = counted(store)

    assert {state: n for state, n in counts.pop("runfold_runs").items() if n} == {"completed": 2, "in_progress": 1}
    assert counts == {
        "runfold_outbox_batches": 1,
        "runfold_quarantine_records": 1,
        "runfold_operations_in_doubt": 2,
        "runfold_operations_duplicated": 1,
        "runfold_handlers_given_up": 0,
        "runfold_notifications_unsent": 0,
        "runfold_notifications_oldest_unsent_seconds": 0,
    }


def test_a_large_table_is_estimated(store, deliver, monkeypatch):
    monkeypatch.setattr(database_counts, "EXACT_UP_TO", 2500)
    deliver(finished().events)
    with store.database.transaction(writes=True) as connection:
        row = dict(connection.execute(tables.runs.select()).mappings().one())
        connection.execute(tables.runs.insert(), [row | {"run_id": str(n)} for n in range(4999)])
        connection.execute(sa.text("ANALYZE runfold_runs"))

    completed = counted(store)["runfold_runs"]["completed"]

    assert completed == 5000 if store.database.is_sqlite else 3300 < completed < 6700 and completed != 5000
