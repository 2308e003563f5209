"""Whose a run is. Projections lag, so the first tenant to name a run takes it in a table that does not."""

from runfold.core import Core
from runfold.producers.gateway.refusals import Refusal
from runfold.projections.authority_tables import tenancies
from runfold.projections.database import DatabaseError
from runfold.server.access import Caller


def tenant_to_append_as(core: Core, caller: Caller, run_id: str, tenant: str | None, *, may_begin: bool) -> str | None:
    """The run's tenant, if the caller may append to it. While the database is down, nobody's word is taken."""
    try:
        summary, known = core.queries.summary(run_id), core.owner(run_id)
        exists = summary is not None or known.workflow is not None
        owner = (summary.tenant if summary else None) or known.tenant if exists else tenant
        with core.database.transaction(writes=may_begin) as db:
            if may_begin:
                db.execute(
                    core.database.insert(tenancies).on_conflict_do_nothing(), {"run_id": run_id, "tenant": owner}
                )
            taken = db.execute(tenancies.select().where(tenancies.c.run_id == run_id)).first()
    except DatabaseError as error:
        raise Refusal(
            503, "database_unavailable", "The database that says whose a run is cannot be reached."
        ) from error
    if taken and not (exists and owner):  # An application's own tap takes no id, so the log has the last word.
        owner = taken.tenant
    if not may_begin and not ((exists or taken) and caller.sees(owner)):
        raise no_such_run(run_id)
    if not caller.sees(owner) or (tenant is not None and owner not in (None, tenant)):
        raise Refusal(403, "forbidden", f"The run {run_id!r} belongs to another tenant.")
    return owner or tenant


def no_such_run(run_id: str) -> Refusal:
    """Another tenant's run looks the same."""
    return Refusal(404, "not_found", f"There is no run {run_id!r:.300}, or it has not been folded yet.")
