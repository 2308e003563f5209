"""Tells which of a run's writers are still at work, and which have died."""

import time
from pathlib import Path
from typing import Final, NamedTuple

import sqlalchemy as sa

from runfold.log.local import liveness
from runfold.log.local.run_index import remembered
from runfold.projections.fold.entries import streams_by_entry
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.tables import runs
from runfold.runtime.runtime import Runtime

_OPEN_RUNS_CHECKED: Final = 5000


class Writers(NamedTuple):
    dead: set[str]
    """The ids of the entries whose writers died before they had finished."""
    is_any_alive: bool


def writers_of(status: RunStatus, folder: Path) -> Writers:
    """Judges the run's unfinished entries. Call it under the run's lease, with the log folded to its end.

    A process on this machine is known to be alive or dead. One elsewhere is dead once it has been silent for its
    `expire_after`. A handler's is dead at once, because it has lost its lease and so makes no further request.
    """
    evidence, now = status.evidence, time.time_ns() // 1000
    states, streams = {each.stream.id: each for each in evidence.entry_states}, streams_by_entry(evidence.streams)
    dead, is_any_alive, is_recent = set(), False, False
    for name in set(map(entry_id_of, evidence.unfinished())):
        state = states.get(name)
        entry, process = (state.entry, state.order and state.order.process) if state else (None, None)
        silence_ms = (now - max(each.last_at for each in streams[name])) / 1000
        is_silent = silence_ms > (entry or evidence.entries[0]).expire_after_ms
        is_alive = liveness.is_alive(folder, process) if process else None
        if entry and entry.causes:
            is_alive = bool(is_alive) and not is_silent
        if is_alive or (is_alive is None and not is_silent):
            is_any_alive = True
        else:
            dead.add(name)
    if not dead and evidence.lacks_events():  # They may be on their way from a spool.
        is_recent = (now - status.updated_at) / 1000 < evidence.entries[-1].expire_after_ms
    return Writers(dead, is_any_alive or is_recent)


def dead_on_this_machine(runtime: Runtime, workflows: set[str]) -> set[tuple[str, str]]:
    """Returns the run and the entry of each writer that shared this folder, and has died in a run that has not expired.

    It reads only the runs that are open.
    """
    query = sa.select(runs.c.run_id, runs.c.workflow).where(runs.c.sweep_at.is_not(None))
    with runtime.database.reading() as connection:
        rows = connection.execute(query.order_by(runs.c.sweep_at).limit(_OPEN_RUNS_CHECKED)).all()
    file = runtime.backend.log.file
    return {
        (run_id, name)
        for run_id, workflow in rows
        if workflow in workflows and file.path.exists()
        for name, head in remembered(file, run_id).streams.items()
        if head.process and liveness.is_alive(runtime.settings.dir, head.process) is False
    }
