"""The projections as readers use them."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from runfold.projections import tables
from runfold.projections.content import Piece
from runfold.projections.database import Database, storable
from runfold.projections.facts import Run
from runfold.projections.increments import add_stored, content_in, offsets_in
from runfold.projections.viewing import view_of
from runfold.projections.views import QuarantineView, RunSummary, RunView


class Place(NamedTuple):
    """Where a record lies."""

    source: str
    partition: int
    offset: int


class Queries:
    def __init__(self, database: Database) -> None:
        self.database = database

    def view(self, run_id: str) -> RunView | None:
        table, run = tables.increments, Run(run_id)
        content: dict[str, list[Piece]] = {}
        for row in self._rows(sa.select(table.c.facts, table.c.content).where(_of_run(table, run_id))):
            add_stored(run, row["facts"])
            for stream_id, pieces in content_in(row["content"]).items():
                content.setdefault(stream_id, []).extend(pieces)
        return view_of(run, content) if run.streams else None

    def places(self, run_id: str) -> list[Place]:
        """Of a run's records, in the order they were folded."""
        table = tables.increments
        return [
            Place(row["source"], row["partition"], offset)
            for row in self._rows(sa.select(table).where(_of_run(table, run_id)).order_by(table.c.base_revision))
            for offset in offsets_in(row["content"], row["first_offset"])
        ]

    def summary(self, run_id: str) -> RunSummary | None:
        rows = self._rows(sa.select(tables.runs).where(_of_run(tables.runs, run_id)))
        return RunSummary.model_validate(rows[0]) if rows else None

    def runs(
        self,
        *,
        state: str | None = None,
        workflow: str | None = None,
        tenant: str | None = None,
        labels: dict[str, str] | None = None,
        limit: int = 50,
    ) -> list[RunSummary]:
        """The latest to start first."""
        table = tables.runs
        equal = storable({"state": state, "workflow": workflow, "tenant": tenant})
        query = sa.select(table).filter_by(**{name: value for name, value in equal.items() if value is not None})
        for name, value in storable(labels or {}).items():
            query = query.where(self._has_label(name, value))
        query = query.order_by(table.c.started_at.desc(), table.c.run_id.desc()).limit(limit)
        return [RunSummary.model_validate(row) for row in self._rows(query)]

    def _has_label(self, name: str, value: str) -> sa.ColumnElement[bool]:
        if not self.database.is_sqlite:
            return sa.type_coerce(tables.runs.c.labels[name].as_string(), sa.Text) == value
        each = sa.func.json_each(tables.runs.c.labels).table_valued("key", "value")  # A path cannot spell every name.
        return sa.exists().where(each.c.key == name, each.c.value == value)

    def quarantined(self, *, run_id: str | None = None, limit: int = 50) -> list[QuarantineView]:
        """The latest first."""
        table = tables.quarantine
        query = sa.select(*(table.c[name] for name in QuarantineView.model_fields))
        if run_id is not None:
            query = query.where(_of_run(table, run_id))
        query = query.order_by(table.c.at.desc(), table.c.id).limit(limit)
        return [QuarantineView.model_validate(row) for row in self._rows(query)]

    def _rows(self, query: sa.Select[Any]) -> list[dict[str, Any]]:
        with self.database.transaction() as connection:
            return rows_of(connection, query)


def rows_of(connection: sa.Connection, query: sa.Select[Any]) -> list[dict[str, Any]]:
    """The same values from either database."""
    return [{name: _in_utc(value) for name, value in row.items()} for row in connection.execute(query).mappings()]


def _of_run(table: sa.Table, run_id: str) -> sa.ColumnElement[bool]:
    """No run has an id that the database could not even be asked for."""
    return table.c.run_id == run_id if storable(run_id) == run_id else sa.false()


def _in_utc(value: object) -> object:
    if not isinstance(value, datetime):
        return value
    return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
