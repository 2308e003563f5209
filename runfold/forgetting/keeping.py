"""What providers hold now, and pruning on demand."""

import sqlalchemy as sa

from runfold.consumers.pruning import Pruned, Pruner
from runfold.core import Core, UnknownRunError
from runfold.forgetting.deleting import owed
from runfold.forgetting.selecting import catch_up, objects_of, with_children
from runfold.forgetting.views import HeldObject
from runfold.log.erasing import EmbeddedFiles
from runfold.projections import tables
from runfold.projections.removing import forgotten_in
from runfold.projections.store import Store


def held_objects(
    core: Core, run_id: str | None = None, *, tenant: str | None = None, limit: int = 50
) -> list[HeldObject]:
    """Of a run with its children, or of the latest `limit` runs. Then what is still owed of forgotten runs."""
    core.refresh()
    column = tables.runs.c
    query = sa.select(column.run_id, column.tenant).order_by(column.started_at.desc(), column.run_id.desc())
    wanted = {name: value for name, value in (("run_id", run_id), ("tenant", tenant)) if value is not None}
    with core.database.transaction() as connection:
        runs = {row.run_id: row.tenant for row in connection.execute(query.filter_by(**wanted).limit(limit))}
        gone = [each for each, owner in forgotten_in(connection).runs.items() if tenant in (None, owner)]
    if run_id is None:
        return [*objects_of(core, runs, reads_all=False), *owed(core.database, tenant and f"tenant:{tenant}", gone)]
    if run_id in gone:
        return owed(core.database, f"run:{run_id}", [run_id])
    if not runs:
        raise UnknownRunError(f"There is no run {run_id!r} in {core.database}.")
    return list(objects_of(core, with_children(core.database, runs), reads_all=True))


def prune(core: Core, days: float, *, dry_run: bool = False) -> Pruned:
    """One whole pass, now."""
    source, partitions = catch_up(core)
    files = None if core.settings.kafka else EmbeddedFiles(core.backend.log)
    pruner, total = Pruner(Store(core.database), source, days, files), Pruned(0, 0, False)
    while not total.is_last:
        step = pruner.step(partitions, dry_run=dry_run)
        total = Pruned(total.runs + step.runs, total.kept + step.kept, step.is_last)
    return total
