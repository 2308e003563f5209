"""Whether an earlier entry, in whichever process, was stopped by an unknown event."""

import contextlib

from runfold.projections.authority_tables import blocks
from runfold.projections.database import DatabaseError
from runfold.schemas import Reason, Unknown
from runfold.workflows.office import Office


def earlier_stop(office: Office, run_id: str) -> Unknown | None:
    """By its block, which is there before the projections show anything."""
    with contextlib.suppress(DatabaseError), office.authority.transaction() as (db, _):
        if db.execute(blocks.select().filter_by(scope=f"run:{run_id}", cause=Reason.UNKNOWN_EVENT.value)).first():
            return Unknown(category="event", type="of an earlier entry")
    return None
