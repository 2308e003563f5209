"""Which job is due, and who may fetch it now."""

import sqlalchemy as sa

from runfold.projections.database import Database
from runfold.projections.following_tables import leases
from runfold.projections.tables import objects


def hint(database: Database, provider: str, object_id: str) -> None:
    """Has a follower fetch the object soon, if it is a job that may still be running in a run that is folded."""
    if "\0" in object_id:
        return
    wanted = (objects.c.provider == provider) & (objects.c.object_id == object_id) & objects.c.running
    with database.transaction(writes=True) as connection:
        for run_id in connection.scalars(sa.select(objects.c.run_id).where(wanted).order_by("run_id")).all():
            key = {"provider": provider, "object_id": object_id, "run_id": run_id}
            fresh = {"due_at": 0, "hints": 1, "not_before": 0, "held_until": 0, "fetches": 0, "resumes": True}
            insert = database.insert(leases).values(key | fresh)
            hinted = {"due_at": 0, "hints": leases.c.hints + 1}
            connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=hinted))
