"""Queues what a batch brings to light, unless it is only being folded again."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from runfold.projections.store.database import Database, among, storable
from runfold.projections.store.notification_tables import refolds
from runfold.projections.store.notifications import Notification, queue, turned_on_at
from runfold.projections.store.tables import runs
from runfold.schemas import State


class FoldedNews(NamedTuple):
    notification: Notification
    partition: int
    offset: int
    """Of the last record that it rests on."""
    unless_failed_before: bool = False
    """It is no news if its run already read failed."""


def queue_folded(database: Database, connection: sa.Connection, source: str, found: Sequence[FoldedNews]) -> None:
    """Call it in the batch's transaction, before its rows are written."""
    if not found or turned_on_at(database, connection) is None:
        return
    marks = {row.partition: row for row in connection.execute(refolds.select().filter_by(source=source))}
    asked = {storable(each.notification.run_id) for each in found if each.unless_failed_before}
    states = sa.select(runs.c.run_id, runs.c.state).where(among(connection, runs.c.run_id, asked))
    failed = {run_id for run_id, state in connection.execute(states) if state == State.FAILED}

    def is_old(each: FoldedNews) -> bool:
        if each.unless_failed_before and storable(each.notification.run_id) in failed:
            return True
        mark = marks.get(each.partition)
        return mark is not None and each.offset < mark.end_offset and (each.notification.at or 0) <= mark.noted_at

    queue(database, connection, *(each.notification for each in found if not is_old(each)))


def note_refolds(database: Database, source: str, positions: Mapping[int, int], reached: Mapping[int, int]) -> None:
    """Notes where the database is behind what is known to have been folded before, as it is after a restore."""
    if not (behind := {partition: end for partition, end in reached.items() if end > positions.get(partition, 0)}):
        return
    with database.transaction(writes=True) as connection:
        if turned_on_at(database, connection) is None:
            return
        for partition, end in sorted(behind.items()):
            mark = {"end_offset": end, "noted_at": time.time_ns() // 1000}
            insert = database.insert(refolds).values(source=source, partition=partition, **mark)
            key, is_further = ["source", "partition"], refolds.c.end_offset < end
            connection.execute(insert.on_conflict_do_update(index_elements=key, set_=mark, where=is_further))
