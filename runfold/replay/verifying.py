"""Folds a run again from the log, and holds its projection against the result."""

from pydantic_core import to_jsonable_python

from runfold.core import Core
from runfold.projections.analytics.costs import Cost
from runfold.projections.analytics.totals import totals_of
from runfold.projections.increments import facts_in
from runfold.projections.judgement import Judgement
from runfold.projections.store import run_row
from runfold.projections.views import RunView, View, moment
from runfold.replay.comparing import ABSENT, Difference, differences
from runfold.replay.history import History, Refold, Share, history
from runfold.schemas import State


class Verification(View):
    run_id: str
    verified: bool
    events: int
    """How many were folded again."""
    missing: int
    """Records that the log no longer holds. If there are any, nothing is compared."""
    differences: list[Difference]
    """The log on the left, the projection on the right. A path starts with `view` or `row`."""


def verify(core: Core, run_id: str) -> Verification:
    """The projection is read at one instant and held against the records that it names, so the run may go on."""
    past = history(core, run_id)
    if past.missing:
        return Verification(run_id=run_id, verified=False, events=0, missing=past.missing, differences=[])
    refold = _refold(run_id, past.shares)
    view, stored = refold.view(past.charges), Refold(run_id, past.shares).view(past.charges)
    found = list(differences(view.model_dump(mode="json"), stored.model_dump(mode="json"), "view"))
    found += _row_differences(past, Judgement(refold.run), view)
    return Verification(run_id=run_id, verified=not found, events=view.revision, missing=0, differences=found)


def _refold(run_id: str, shares: list[Share]) -> Refold:
    refold = Refold(run_id)
    for share in shares:
        refold.add(each.event for each in share.fetched)
        refold.run.revision += not facts_in(share.facts)  # As in `add_stored`.
    return refold


def _row_differences(past: History, judgement: Judgement, view: RunView) -> list[Difference]:
    if (row := past.row) is None:
        return [Difference(path="row", left="a row in runfold_runs", right=ABSENT)]
    costs = [*(call.cost for call in view.calls), *(request.cost for request in view.other_requests)]
    totals = totals_of(judgement, [Cost(**cost.model_dump()) for cost in costs if cost])
    expected = run_row(judgement.snapshot(), totals, None)
    del expected["sweep_at"]  # The sweeper moves it.
    earlier = [share for share in past.shares if share.base_revision < row["revision"]]
    if judgement.state == State.IN_PROGRESS and 0 < len(earlier) < len(past.shares):
        # While a reply streams, the row keeps these two from the last batch that changed anything else.
        then = Judgement(_refold(past.run_id, earlier).run)
        expected |= {"revision": then.run.revision, "updated_at": moment(then.updated_at)}
    stored = {name: row[name] for name in expected}
    return list(differences(to_jsonable_python(expected), to_jsonable_python(stored), "row"))
