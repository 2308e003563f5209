"""Pins: a run's leash, kept in the database so that it holds in every process and for every entry."""

import contextlib
from typing import NamedTuple

import sqlalchemy as sa

from runfold.producers.entries import Leash, OpenEntry
from runfold.projections.authority_tables import blocks, pins
from runfold.projections.database import DatabaseError
from runfold.workflows.office import Office


class Pin(NamedTuple):
    run_id: str
    scope: str
    read_only: bool
    terms: str
    """What the rollout chose, as JSON. Empty for a child of such a run."""


def pin_of(office: Office, run_id: str) -> Pin | None:
    with office.authority.transaction() as (db, _):
        row = db.execute(pins.select().filter_by(run_id=run_id)).first()
        return None if row is None else Pin(*row)


def pinned(office: Office, wanted: Pin) -> Pin | None:
    """The run's pin: of rivals, the first holds. None if the wanted scope is blocked."""
    with office.authority.transaction(writes=True, synced=False) as (db, _):
        if db.execute(blocks.select().filter_by(scope=wanted.scope).limit(1)).first():
            return None
        _insert(office, db, wanted)
        return Pin(*db.execute(pins.select().filter_by(run_id=wanted.run_id)).one())


def bind(office: Office, entry: OpenEntry, *, is_new: bool) -> None:
    """For an entry that no rollout made: a child of a run on a leash, or a pinned run that is entered by its id.

    A shadow does what the real run does, and may name the same child. So a read-only run pins only a child whose id
    was made up for it: any other is read-only for this entry alone.
    """
    run_id = entry.owner.run_id
    if entry.leashes and (is_new or not entry.is_read_only):
        with office.authority.transaction(writes=True, synced=False) as (db, _):
            _insert(office, db, Pin(run_id, entry.leashes[-1].scope, entry.is_read_only, ""))
    elif not entry.leashes and office.is_shared:
        with contextlib.suppress(DatabaseError):  # Without the database no write is claimed either.
            if pin := pin_of(office, run_id):
                entry.leashes = (Leash(pin.scope, pin.read_only),)


def _insert(office: Office, db: sa.Connection, pin: Pin) -> None:
    db.execute(office.authority.database.insert(pins).on_conflict_do_nothing(), pin._asdict())
