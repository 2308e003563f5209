"""Whether reading a run, listing runs or finding one costs more as the ledger grows."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import sqlalchemy as sa
from msgspec import structs

import infra
from benchmarks.allowing import AllowsAll
from benchmarks.replies import MEASURED_APIS, reply_of
from benchmarks.report import Comparison, WrongResultError
from runfold import Ledger, Settings
from runfold.log.local.log import LocalLog
from runfold.log.records import EventBatch, RunKey
from runfold.projections.store import tables
from runfold.projections.store.authority_tables import operations
from runfold.projections.store.database import Database
from runfold.projections.times import to_datetime
from runfold.projections.views.pagination import cursor_at
from runfold.projections.views.search import find
from runfold.replay.steps import Replay
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import Runtime
from runfold.schemas import Event, Kind
from runfold.schemas.codec import encode
from runfold.testing import render
from runfold.workflows import tool

RUNS: Final = 100_000
FOLDED: Final = 700
"""So many runs are recorded and folded. The others are copies of their rows, which take a fraction of the time."""
FEWEST_RUNS: Final = 10 * FOLDED
GOAL: Final = 2

_PAGE: Final = 20
_TENANTS: Final = 7
_CUT_EVERY: Final = 10
_READS: Final = 30
"""In one round, of one kind, each about another run."""

Read = Callable[[Runtime, int], bool]
"""From a ledger and a run's number to whether the answer was right."""


@tool("read")
def look_up(order: str, currency: str) -> str:
    """Look up an order."""
    return "shipped"


def _recorded() -> list[list[Event]]:
    """Returns a run that was cut, then one that completed for each API, as the adapters record them."""
    replies = [(api, render(reply_of(5, seed=1), api)) for api in MEASURED_APIS]
    replies.insert(0, (replies[0][0], replies[0][1][:-1]))
    with TemporaryDirectory() as folder, Ledger(dir=folder, policy=AllowsAll()) as ledger:
        for number, (api, frames) in enumerate(replies):
            with ledger.run("support", run_id=str(number), principal="agent") as run:
                look_up("NUMBER", "EUR")
                run.ingest(frames, api=api)
            ledger.wait(str(number))
        return [runtime_of(ledger).events(str(number)) for number in range(len(replies))]


def _run_id(number: int) -> str:
    """Returns the run's id. Ids are not in the order of time, as real ones are not."""
    return f"{number * 2654435761 % 2**32:08x}-run"


def _copy(recorded: list[list[Event]], number: int, at: int) -> EventBatch:
    events = recorded[1 + number % (len(recorded) - 1) if number % _CUT_EVERY else 0]
    run_id, tenant, values = _run_id(number), f"t{number % _TENANTS}", []
    for event in events:
        if (detail := event.detail) and detail.entry:
            entry = structs.replace(detail.entry, tenant=tenant, session=f"chat-{number}")
            detail = structs.replace(detail, entry=entry, labels={"order": str(number)})
        elif detail and detail.outcome and detail.outcome.object_id:
            detail = structs.replace(detail, outcome=structs.replace(detail.outcome, object_id=f"resp_{run_id}"))
        text, since = event.text and event.text.replace("NUMBER", f"order-{number}"), event.at - events[0].at
        values.append(encode(structs.replace(event, run_id=run_id, at=at + since, text=text, detail=detail)))
    return EventBatch(RunKey(run_id, "support", tenant), [event.kind for event in events], values)


def _fill(folder: Path, recorded: list[list[Event]], start: int) -> None:
    log = LocalLog(folder / "log.db")
    with contextlib.closing(log.file):
        log.append([_copy(recorded, number, start + number * 1_000_000) for number in range(FOLDED)])


def _multiply(database: Database, start: int, runs: int) -> None:
    """Copies the folded runs' rows, each copy with a time, ids, a label, a session and a write's key of its own."""
    copies = sa.Table(
        "copies",
        sa.MetaData(),
        *(sa.Column(name, sa.Text) for name in ("original", "run_id", "number")),
        sa.Column("at", sa.DateTime(timezone=True)),
        prefixes=["TEMPORARY"],
    )
    rows = [
        (_run_id(number % FOLDED), _run_id(number), str(number), to_datetime(start + number * 1_000_000))
        for number in range(FOLDED, runs)
    ]
    if database.is_sqlite:
        rows = [(*row[:3], row[3].isoformat(" ", "microseconds")[:26]) for row in rows]  # type: ignore[misc]
    number, arguments = copies.c.number, tables.arguments.c
    own: dict[sa.ColumnElement[Any], sa.ColumnElement[Any]] = {
        tables.runs.c.session_id: "chat-" + number,
        tables.labels.c.value: number,
        tables.calls.c.provider_object_id: "resp_" + copies.c.run_id,
        tables.tool_uses.c.operation_id: "op_" + copies.c.run_id,
        arguments.value: sa.case((arguments.name == "order", "order-" + number), else_=arguments.value),
    }
    operation = {"id": "op_" + copies.c.run_id, "key": "key-" + number}
    operation |= {name: sa.literal("") for name in ("tool", "state", "digest")}
    operation |= {name: sa.literal(0) for name in ("attempt", "deadline", "settles_at", "updated_at")}
    with database.transaction(writes=True) as connection:
        if database.is_sqlite:
            connection.exec_driver_sql("PRAGMA cache_size = -400000")
        copies.create(connection)
        database.append(connection, copies, rows)
        for table in tables.of_runs():
            own |= {table.c.run_id: copies.c.run_id} | {
                each: copies.c.at for each in table.c if each.name == "started_at"
            }
            copied = sa.select(*(own.get(column, column) for column in table.c)).where(
                table.c.run_id == copies.c.original
            )
            connection.execute(table.insert().from_select(list(table.c), copied))
        connection.execute(operations.insert().from_select(list(operation), sa.select(*operation.values())))
        if not database.is_sqlite:  # As autovacuum would have by the time a ledger is this large.
            connection.exec_driver_sql("ANALYZE")


@contextlib.contextmanager
def _ledger(folder: Path, url: str | None, start: int, runs: int) -> Iterator[Runtime]:
    settings = Settings.load(dir=folder, database_url=url)
    with contextlib.closing(Runtime(settings, None)) as runtime:
        runtime.refresh()
        _multiply(runtime.database, start, runs)
    with contextlib.closing(Runtime(settings, None)) as runtime:
        yield runtime


def _first_page(runtime: Runtime, number: int) -> bool:
    return len(runtime.queries.page(limit=_PAGE).items) == _PAGE


def _deep_page(runtime: Runtime, number: int) -> bool:
    if (run := runtime.queries.summary(_run_id(number + _PAGE))) is None:
        return False
    page = runtime.queries.page(cursor=cursor_at(run.started_at, run.run_id), limit=_PAGE)
    return page.items[-1].run_id == _run_id(number)


def _by_state(runtime: Runtime, number: int) -> bool:
    return [run.reason for run in runtime.queries.page(state="incomplete", limit=_PAGE).items] == ["stream_cut"] * _PAGE


def _by_tenant(runtime: Runtime, number: int) -> bool:
    tenant = f"t{number % _TENANTS}"
    return [run.tenant for run in runtime.queries.page(tenant=tenant, limit=_PAGE).items] == [tenant] * _PAGE


def _by_label(runtime: Runtime, number: int) -> bool:
    found = runtime.queries.page(labels={"order": str(number)}, limit=_PAGE).items
    return [run.run_id for run in found] == [_run_id(number)]


def _finding(field: str, value_of: Callable[[int], str]) -> Read:
    def found(runtime: Runtime, number: int) -> bool:
        number = max(number, FOLDED)  # Only copies have a write's key.
        matches = find(runtime.database, value_of(number), limit=_PAGE)
        return [match.run.run_id for match in matches if match.matched[0].field == field] == [_run_id(number)]

    return found


def _common_argument(runtime: Runtime, number: int) -> bool:
    tenant = f"t{number % _TENANTS}"
    return [match.run.tenant for match in find(runtime.database, "EUR", tenant=tenant, limit=_PAGE)] == [tenant] * _PAGE


def _view(runtime: Runtime, number: int) -> bool:
    number %= FOLDED
    view = runtime.queries.view(_run_id(number))
    return view is not None and view.labels == {"order": str(number)} and bool(view.calls[0].text)


def _replay(runtime: Runtime, number: int) -> bool:
    number %= FOLDED
    replay = Replay(runtime, _run_id(number))
    *_, last = replay.steps()
    ending = Kind.ENTRY_CLOSED, "completed" if number % _CUT_EVERY else "incomplete"
    return not replay.missing and (last.event.kind, last.state) == ending


READS: Final[dict[str, Read]] = {
    "run list, first page": _first_page,
    "run list, a page at any depth": _deep_page,
    "run list, by state": _by_state,
    "run list, by tenant": _by_tenant,
    "run list, by label": _by_label,
    "find: a label": _finding("label", "order={}".format),
    "find: a tool's argument": _finding("argument", "order-{}".format),
    "find: a write's key": _finding("key", "key-{}".format),
    "find: a session": _finding("session", "chat-{}".format),
    "find: the start of an id": _finding("run_id_prefix", lambda number: _run_id(number)[:9]),
    "find: an argument of every run": _common_argument,
    "one run's view": _view,
    "one run's replay": _replay,
}


def _microseconds(read: Read, runtime: Runtime, number: int) -> float:
    began = time.perf_counter()
    if not read(runtime, number):
        raise WrongResultError(f"{read.__name__} gave a wrong answer about run {number} in {runtime.database}.")
    return (time.perf_counter() - began) * 1e6


def _compared(label: str, read: Read, sides: list[tuple[Runtime, int]], rounds: int) -> Comparison:
    """Compares one kind of read.

    The two ledgers take turns read by read. A round's figure is its median, and the first round only warms up.
    """
    rng = random.Random(label)
    medians: list[list[float]] = []
    for _ in range(rounds + 1):
        turns = [
            [_microseconds(read, runtime, rng.randrange(runs - _PAGE)) for runtime, runs in sides]
            for _ in range(_READS)
        ]
        medians.append([statistics.median(times) for times in zip(*turns, strict=True)])
    large, small = zip(*medians[1:], strict=True)
    return Comparison(label, "µs", large, small, at_most=GOAL)


def measure(rounds: int, runs: int = RUNS) -> Iterator[Comparison]:
    """Reads of a ledger of 100,000 runs (or --runs), against the same reads of one with a tenth as many."""
    recorded = _recorded()
    start = recorded[0][0].at - runs * 1_000_000
    with TemporaryDirectory() as root, infra.postgres_server() as server:
        for name in ("SQLite", "PostgreSQL"):
            with contextlib.ExitStack() as stack:
                sides = []
                for size in (runs, runs // 10):
                    _fill(folder := Path(root, f"{name}-{size}"), recorded, start)
                    url = None if name == "SQLite" else stack.enter_context(infra.fresh_database(server))
                    sides.append((stack.enter_context(_ledger(folder, url, start, size)), size))
                for label, read in READS.items():
                    yield _compared(f"{name}: {label}", read, sides, rounds)
