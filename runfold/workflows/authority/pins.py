"""Pins: a run's restriction, kept in the database so that it holds in every process and for every entry."""

import contextlib
import hashlib
from typing import Final, NamedTuple

import sqlalchemy as sa

from runfold.producers.recording.entry import OpenEntry, Restriction
from runfold.projections.store.authority_tables import blocks, pins
from runfold.projections.store.database import DatabaseError
from runfold.schemas import Detail, Kind
from runfold.schemas.names import MAX_NAME_CHARS
from runfold.workflows.context import ToolContext

ROLLOUT: Final = "rollout"
"""The kind of the controls that are a rollout's events."""
ROLE_LABEL: Final = "rollout.role"
MOVED_LABEL: Final = "rollout.moved"
_ATTACHED: Final = '"attached":'
IS_ATTACHED: Final = pins.c.terms.contains(_ATTACHED)
"""Selects the pins of attached runs and their children. Those move to the stable bundle when their own is stopped."""


class Pin(NamedTuple):
    run_id: str
    scope: str
    read_only: bool
    terms: str
    """What the rollout chose, as JSON. Empty for a child of such a run, unless that is attached."""

    @property
    def is_attached(self) -> bool:
        return _ATTACHED in self.terms


def twin_id(run_id: str, role: str) -> str:
    """Returns the id of the run that shadows this one, or that takes its work over."""
    suffix = f"~{role}"
    if len(run_id + suffix) > MAX_NAME_CHARS:
        suffix = f"~{hashlib.sha256(run_id.encode()).hexdigest()[:16]}{suffix}"
    return run_id[: MAX_NAME_CHARS - len(suffix)] + suffix


def pin_of(tool_context: ToolContext, run_id: str) -> Pin | None:
    with tool_context.authority.transaction() as (db, _):
        row = db.execute(pins.select().filter_by(run_id=run_id)).first()
        return None if row is None else Pin(*row)


def pinned(tool_context: ToolContext, wanted: Pin, replacing: Pin | None = None) -> Pin | None:
    """Pins a run, and returns its pin: of rivals, the first holds. It returns None if the wanted scope is blocked.

    The pin that it is `replacing` gives way, and so do those of the run's children, which have the same terms.
    """
    with tool_context.authority.transaction(writes=True, synced=False) as (db, _):
        if _is_blocked(db, wanted.scope):
            return None
        if replacing is not None:
            moved = pins.update().filter_by(scope=replacing.scope, terms=replacing.terms)
            db.execute(moved.values(scope=wanted.scope, read_only=wanted.read_only, terms=wanted.terms))
        _insert(tool_context, db, wanted)
        return Pin(*db.execute(pins.select().filter_by(run_id=wanted.run_id)).one())


def is_blocked(tool_context: ToolContext, scope: str) -> bool:
    with tool_context.authority.transaction() as (db, _):
        return _is_blocked(db, scope)


def _is_blocked(db: sa.Connection, scope: str) -> bool:
    return db.execute(blocks.select().filter_by(scope=scope).limit(1)).first() is not None


def bind(tool_context: ToolContext, entry: OpenEntry, *, is_new: bool) -> None:
    """Pins the child of a restricted run, or restricts a pinned run that is entered by its id. No rollout made either.

    A shadow does what the real run does, and may name the same child. So a read-only run pins only a child whose id
    was made up for it or begins with its parent's: any other is read-only for this entry alone. And such a pin gives
    way to a parent that may write, as when the stable bundle does the work again.
    """
    run_id, parent_id = entry.owner.run_id, entry.entry.parent_run_id
    is_own = is_new or (parent_id is not None and run_id.startswith(parent_id))
    if entry.restrictions and (is_own or not entry.is_read_only):
        restriction = entry.restrictions[-1]
        pin, is_first = Pin(run_id, restriction.scope, entry.is_read_only, restriction.pin_terms), False
        outage = contextlib.suppress(DatabaseError) if pin.is_attached else contextlib.nullcontext()
        with outage, tool_context.authority.transaction(writes=True, synced=False) as (db, _):
            if not entry.is_read_only:
                db.execute(pins.delete().filter_by(run_id=run_id, read_only=True, terms=""))
            is_first = _insert(tool_context, db, pin)
        if is_first and restriction.labels:
            entry.append(Kind.LABELLED, Detail(labels=dict(restriction.labels)))
    elif not entry.restrictions and tool_context.is_shared:
        with contextlib.suppress(DatabaseError):  # Without the database no write is claimed either.
            if held := pin_of(tool_context, run_id):
                entry.restrictions = (Restriction(held.scope, held.read_only),)


def _insert(tool_context: ToolContext, db: sa.Connection, pin: Pin) -> bool:
    insert = tool_context.authority.database.insert(pins).on_conflict_do_nothing().returning(pins.c.run_id)
    return db.execute(insert, pin._asdict()).first() is not None
