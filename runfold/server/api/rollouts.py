"""Routes that list rollouts, show one, say what blocks its next stage, and kill a bundle.

A rollout is every tenant's. So a token with a tenant sees only those that served it, and no actor, reason, evidence or
check, all of which may tell of another tenant's runs.
"""

import logging
import time
from datetime import datetime
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import JsonValue

from runfold.ops.errors import ForbiddenError, NotFoundError
from runfold.ops.lag import Lag
from runfold.producers.gateway.errors import GatewayError
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import View
from runfold.projections.views.pagination import Page
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import (
    RolloutAction,
    RolloutError,
    RolloutEvent,
    RolloutState,
    Stage,
    Step,
    TrafficCriteria,
)
from runfold.rollout.stages.watcher import is_watched
from runfold.server.access import Caller
from runfold.server.api.dependencies import BodyWithReason, Name, Operator, Reader, TheRuntime, json_of
from runfold.server.rollouts import KnownRollout, Rollouts
from runfold.workflows.authority.pins import is_blocked, pin_of

router: Final = APIRouter(tags=["Rollouts"])
logger: Final = logging.getLogger("runfold")

_USUAL_LAG_S: Final = 5
_SECOND_WRITE_S: Final = 3.0
"""How long a stop that is on the control log may take to reach the database."""
_LOOK_EVERY_S: Final = 0.1


class BundleSummary(View):
    name: str
    version: str
    api: str
    model: str
    stopped: str | None
    """killed, or rolled back."""


class HistoryEvent(View):
    id: str
    at: datetime
    act: RolloutAction
    version: str | None
    bundle_name: str | None
    stage: Stage | None
    percent: float | None
    capability: str | None
    is_automatic: bool
    """No person did it."""
    actor: str | None = None
    """A token with a tenant gets null, here and in `reason`, and no `evidence`."""
    reason: str | None = None
    evidence: dict[str, JsonValue] = {}
    void: str | None = None
    """Why it changed nothing."""


class RolloutView(View):
    """What the control log says of a rollout."""

    workflow: str
    scripted: bool
    """It is a rehearsal on the scripted provider."""
    problem: str | None = None
    """Why it cannot be read. Nothing else is then known."""
    flag: bool = True
    stable: BundleSummary | None = None
    candidate: BundleSummary | None = None
    changed_layers: list[str] = []
    stage: Stage | None = None
    percent: float | None = None
    bar: TrafficCriteria | None = None
    bundles: dict[str, BundleSummary] = {}
    """All that it has had, by version."""
    steps: list[Step] = []
    """Those with traffic, the earliest first. A step's id is its `candidate.step`."""
    history: list[HistoryEvent] = []
    """The earliest first."""


class Checks(View):
    is_pending: bool = False
    """They take long, and go on. Ask again."""
    objections: list[str] = []
    """What stands in the way of the next stage."""
    unchecked: list[str] = []
    """What was left out, for lack of the workflow's folder. Any of it may stand in the way too."""
    warnings: list[str] = []
    is_watched: bool | None = None
    """Whether a watcher is alive to roll the candidate back. Null unless it has traffic."""
    tool_changes: dict[str, list[str]] = {}
    """How the application's tools differ from those of the stable bundle and the candidate, by version."""
    unblocked: list[str] = []
    """The stopped versions whose kill the database lacks, and has lacked for 3 seconds."""
    unconfirmed: list[str] = []
    """The stopped versions of which this server cannot tell, since it has no answer from the shared database."""


class Kill(BodyWithReason):
    workflow: Name
    scripted: bool = False
    version: Name
    """The bundle's version. A name is not taken, since another bundle may have it by now."""
    is_stable: bool = False
    """It must be true to kill the stable bundle, so that a candidate that was promoted meanwhile is spared."""


def _rollouts(request: Request) -> Rollouts:
    rollouts: Rollouts = request.app.state.rollouts
    return rollouts


TheRollouts = Annotated[Rollouts, Depends(_rollouts)]


def _named(
    workflow: Name,
    caller: Reader,
    rollouts: TheRollouts,
    runtime: TheRuntime,
    scripted: Annotated[bool, Query(description="The rehearsal, and not the real rollout.")] = False,
    run: Annotated[Name | None, Query(description="A run of it, which stands in for `scripted`.")] = None,
) -> KnownRollout:
    owner = runtime.queries.owner(run) if run else None
    pin = pin_of(runtime.tool_context, run) if run and owner and caller.sees(owner[1]) else None
    for known in (each for each in rollouts.all() if each.log.workflow == workflow):
        is_meant = pin.scope.startswith(known.log.scope("")) if pin else known.log.scripted == scripted
        if is_meant and _is_visible(known.log, caller):
            return known
    raise _no_such_rollout(workflow, scripted)


def _no_such_rollout(workflow: str, scripted: bool) -> NotFoundError:
    return NotFoundError(f"There is no {'rehearsal' if scripted else 'rollout'} of the workflow {workflow!r}.")


TheRollout = Annotated[KnownRollout, Depends(_named)]


@router.get("/rollouts", response_model=Page[RolloutView])
def list_rollouts(caller: Reader, rollouts: TheRollouts) -> Response:
    """Lists the rollouts and rehearsals on the control log, on one page."""
    items = [_view_of(each, caller) for each in rollouts.all() if _is_visible(each.log, caller)]
    return json_of(Page[RolloutView](items=items, next=None))


@router.get("/rollout", response_model=RolloutView)
def read_rollout(known: TheRollout, caller: Reader) -> Response:
    """Returns a rollout's bundles, stage and history. It needs no worker, so the kill switch is always at hand."""
    return json_of(_view_of(known, caller))


@router.get("/rollout/checks", response_model=Checks)
def read_checks(request: Request, known: TheRollout, caller: Reader, rollouts: TheRollouts) -> Response:
    """Returns what stands in the way of the next stage. It needs a token without a tenant."""
    _require_all_tenants(caller)
    key = "checks", known.log, known.log.cached().revision
    checks = rollouts.answers.get(key, lambda: _checks_of(known, request.app.state.lag_gauge.read()))
    unblocked = _unblocked(known.log, rollouts)
    stops = {"unconfirmed": list(known.log.cached().stopped)} if unblocked is None else {"unblocked": unblocked}
    return json_of((checks or Checks(is_pending=True)).model_copy(update=stops))


@router.post("/rollout/kill", response_model=RolloutView)
def kill(given: Kill, caller: Operator, rollouts: TheRollouts) -> Response:
    """Stops a bundle for every tenant. It is safe to repeat.

    503 with the code `kill_incomplete` if the control log has the kill and the database lacks it.
    """
    _require_all_tenants(caller)
    named = {(each.log.workflow, each.log.scripted): each for each in rollouts.all(is_patient=True)}
    if (known := named.get((given.workflow, given.scripted))) is None:
        raise _no_such_rollout(given.workflow, given.scripted)
    state = known.log.cached()
    if given.version not in state.bundles:
        raise NotFoundError(f"The rollout has no bundle of the version {given.version!r}.")
    if state.stable and state.stable.version == given.version and not given.is_stable:
        name = state.name_of(given.version)
        raise GatewayError(409, "conflict", f"{name} is the stable bundle now, so it was not killed. Look again.")
    try:
        known.admin.kill(given.version, actor=caller.name, reason=given.reason)
    except DatabaseError as error:  # Its message names hosts and paths.
        logger.warning("%s", error)
        if given.version not in known.log.cached().stopped:
            raise
        raise GatewayError(
            503,
            "kill_incomplete",
            "The kill is recorded, and applications follow it within seconds. But the shared database lacks it, so a "
            "run that is entered by its id can still write. Repeat it once this server reaches that database.",
        ) from None
    return json_of(_view_of(known, caller))


def _require_all_tenants(caller: Caller) -> None:
    if caller.tenant is not None:
        raise ForbiddenError("A rollout holds for every tenant, so this needs a token without one.")


def _is_visible(log: RolloutLog, caller: Caller) -> bool:
    return caller.tenant is None or bool(log.ledger.runs(workflow=log.workflow, tenant=caller.tenant, limit=1))


def _view_of(known: KnownRollout, caller: Caller) -> RolloutView:
    log = known.log
    try:
        state, history = log.cached(), known.admin.history()
    except RolloutError as error:
        return RolloutView(workflow=log.workflow, scripted=log.scripted, problem=str(error))
    bundles = {version: _summary_of(log, state, version) for version in state.bundles}
    stable, candidate, changed = state.stable, state.candidate, []
    if stable and candidate:
        changed = log.bundle(state, candidate.version).changed_from(log.bundle(state, stable.version))
    return RolloutView(
        workflow=log.workflow,
        scripted=log.scripted,
        flag=state.is_on,
        stable=bundles[stable.version] if stable else None,
        candidate=bundles[candidate.version] if candidate else None,
        changed_layers=changed,
        stage=candidate.stage if candidate else None,
        percent=candidate.percent if candidate else None,
        bar=candidate.bar if candidate else None,
        bundles=bundles,
        steps=list(state.steps.values()),
        history=[_shown(event, state, caller) for event in history if caller.tenant is None or not event.void],
    )


def _summary_of(log: RolloutLog, state: RolloutState, version: str) -> BundleSummary:
    target, stopped = log.bundle(state, version).target, state.stopped.get(version)
    return BundleSummary(
        name=state.name_of(version), version=version, api=target.api, model=target.model, stopped=stopped
    )


def _shown(event: RolloutEvent, state: RolloutState, caller: Caller) -> HistoryEvent:
    fields = {
        name: value for name, value in event if caller.tenant is None or name not in ("actor", "reason", "evidence")
    }
    name = (event.bundle or state.bundles.get(event.version or "", {})).get("name")
    return HistoryEvent.model_validate(fields | {"bundle_name": name, "is_automatic": event.actor == "runfold"})


def _checks_of(known: KnownRollout, lag: Lag) -> Checks:
    status = known.admin.status(quick=True)
    is_behind = status.candidate and (lag.seconds is None or lag.seconds > _USUAL_LAG_S)
    behind = ["The latest runs may not be folded, and may hold a fault. Is the worker running?"] if is_behind else []
    return Checks(
        objections=behind + status.objections,
        unchecked=status.unchecked,
        warnings=status.traffic.warnings if status.traffic else [],
        is_watched=is_watched(known.log) if status.traffic else None,
        tool_changes={each.version: each.tool_changes for each in (status.stable, status.candidate) if each},
    )


def _unblocked(log: RolloutLog, rollouts: Rollouts) -> list[str] | None:
    """Returns the stopped versions that the database goes on lacking, or None if it cannot be asked.

    A stop or a revival is two writes, perhaps by another machine, and one look can fall between them. The time of the
    event is by that machine's clock, so this waits by its own.
    """
    context, lacking = log.runtime.tool_context, list(log.cached().stopped)
    if not context.is_shared:
        return None

    def look() -> list[str]:
        return [each for each in log.cached().stopped if not is_blocked(context, log.scope(each))]

    deadline = time.monotonic() + _SECOND_WRITE_S
    while lacking:
        is_last = time.monotonic() > deadline  # It is in the key, so that no earlier look stands in for the last.
        if (found := rollouts.answers.get(("unblocked", log, log.cached().revision, is_last), look)) is None:
            return None
        lacking = [each for each in lacking if each in found]
        if is_last or not lacking:
            break
        time.sleep(_LOOK_EVERY_S)
    return lacking
