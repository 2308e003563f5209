"""The operator's side of a rollout: its actions, and the report of its status."""

import contextlib
import heapq
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Final

from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import View
from runfold.rollout.bundles import Bundle, schemas_of, tool_changes
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Capability, ToolSpec
from runfold.rollout.stages.bar import ScoreBar, TrafficCriteria
from runfold.rollout.stages.drift import Drift
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.overview import Sides, sides_of, steps_of
from runfold.rollout.stages.rollback import RollbackReport, finish_rollback, mirror
from runfold.rollout.stages.state import (
    WITH_TRAFFIC,
    Candidate,
    DeployedBundle,
    RolloutAction,
    RolloutError,
    RolloutEvent,
    RolloutState,
    Stage,
)
from runfold.rollout.stages.traffic import TrafficReport
from runfold.rollout.stages.watcher import load_judges
from runfold.rollout.targets import Clients
from runfold.runtime.access import runtime_of
from runfold.util.config_files import FileError, choices
from runfold.workflows.guard import contracts_of

if TYPE_CHECKING:
    from runfold.rollout.stages.checks import StageChecks

FIRST_PERCENT: Final = {Stage.SHADOW: 10.0, Stage.READ_ONLY: 5.0, Stage.CANARY: 5.0}
NARROW_PERCENT: Final = 25.0
"""The most that a canary may begin with."""


class BundleStatus(View):
    name: str
    version: str
    target: str
    layers: dict[str, str]
    capabilities: list[str]
    stopped: str | None
    """killed, or rolled back."""
    serving: str
    """Its version with the tools that the application has now."""
    tool_changes: list[str]


class RolloutStatus(View):
    workflow: str
    scripted: bool
    revision: int
    flag: bool
    stable: BundleStatus | None
    previous: BundleStatus | None
    """What a rollback of the stable bundle restores."""
    stopped: list[BundleStatus]
    candidate: BundleStatus | None = None
    stage: Stage | None = None
    percent: float | None = None
    bar: TrafficCriteria | None = None
    traffic: TrafficReport | None = None
    objections: list[str] = []
    """What stands in the way of the next stage."""
    unchecked: list[str] = []
    """What a quick status could not check, for lack of the workflow's manifest."""
    sides: Sides | None = None
    """Both sides in the latest step with traffic, also after a rollback or a promotion."""


def status_of(rollout_log: RolloutLog, state: RolloutState) -> RolloutStatus:
    """Returns the status without the checks of the next stage."""

    def described(release: DeployedBundle) -> BundleStatus:
        bundle = rollout_log.bundle(state, release.version)
        serving = Drift(rollout_log).current(bundle) if release in (state.stable, state.candidate) else bundle
        return BundleStatus(
            name=bundle.name,
            version=release.version,
            target=bundle.target_name,
            layers=bundle.layers,
            capabilities=list(release.capabilities),
            stopped=state.stopped.get(release.version),
            serving=serving.version,
            tool_changes=list(tool_changes(bundle.tools, serving.tools)),
        )

    candidate = state.candidate
    return RolloutStatus(
        workflow=rollout_log.workflow,
        scripted=rollout_log.scripted,
        revision=state.revision,
        flag=state.is_on,
        stable=described(state.releases[-1]) if state.releases else None,
        previous=described(state.releases[-2]) if state.releases[1:] else None,
        stopped=[described(DeployedBundle(version)) for version in state.stopped],
        candidate=described(candidate) if candidate else None,
        stage=candidate.stage if candidate else None,
        percent=candidate.percent if candidate else None,
        bar=candidate.bar if candidate else None,
    )


class RolloutAdmin:
    """An operator's actions.

    Each takes an `actor` and a `reason`, returns its event, and raises RolloutError if it changed nothing.
    """

    def __init__(self, rollout_log: RolloutLog, clients: Clients, manifest: Callable[[], Manifest]) -> None:
        self._log, self._clients, self._manifest = rollout_log, clients, manifest
        self.scripted = rollout_log.scripted

    def adopt(self, bundle: str, *, actor: str, reason: str) -> RolloutEvent:
        """Names the bundle that the workflow runs today. It is done once."""
        whole = Bundle.named(self._manifest(), bundle).as_logged()
        return self._log.append(self._log.change(self._log.current(), RolloutAction.ADOPT, **whole), actor, reason)

    def start(
        self,
        bundle: str,
        *,
        actor: str,
        reason: str,
        min_runs: int = 20,
        max_fault_percent: float = 5,
        scores: Iterable[ScoreBar] = (),
    ) -> RolloutEvent:
        """Makes a bundle the candidate, if its target shows parity. Each step with traffic must then meet this bar.

        The bar has the manifest's required judges. A score with a judge's name sets other limits for it.
        """
        if not (1 <= min_runs <= 1000 and 0 <= max_fault_percent < 100):
            raise RolloutError("A step needs from 1 to 1,000 runs, and allows from 0 to under 100% of faults.")
        state, candidate = self._log.current(), Bundle.named(manifest := self._manifest(), bundle)
        bars = _bars(manifest, list(scores))
        bar = TrafficCriteria(min_runs=min_runs, max_fault_percent=max_fault_percent, scores=bars)
        load_judges(self._log, manifest, self._clients, bar)
        change = self._log.change(state, RolloutAction.START, stage=Stage.PARITY, bar=bar, **candidate.as_logged())
        checks = self._new_checks(state, manifest, candidate)
        checks.check_changed_layers()
        checks.check_parity([])
        return self._log.append(checks.attached_to(change, f"{bundle} cannot start."), actor, reason)

    def advance(self, to: Stage | str, *, actor: str, reason: str, percent: float | None = None) -> RolloutEvent:
        """Moves the candidate to the next stage, which is named so that a repeated command cannot go further."""
        if to not in list(Stage):
            raise RolloutError(f"There is no stage {to!r:.50}.", choices(to, Stage))
        state, stage = self._log.current(), Stage(to)
        candidate = _candidate(state)
        if stage not in FIRST_PERCENT and percent is not None:
            raise RolloutError(f"The {stage} stage takes no percent.")
        if stage in WITH_TRAFFIC:
            percent = _checked_percent(FIRST_PERCENT.get(stage, candidate.percent) if percent is None else percent)
        if stage == Stage.CANARY and (percent or 0) > NARROW_PERCENT:
            raise RolloutError(f"A canary begins with at most {NARROW_PERCENT:g}%.", "Widen it later, with `share`.")
        return self._append_checked(
            state, RolloutAction.ADVANCE, actor, reason, f"advance to {stage}", stage=stage, percent=percent
        )

    def share(self, percent: float, *, actor: str, reason: str) -> RolloutEvent:
        """Sets the share of keys that get the candidate. Widening a canary needs evidence, as an advance does."""
        state, percent = self._log.current(), _checked_percent(percent)
        candidate = _candidate(state)
        if percent > candidate.percent and candidate.stage in (Stage.CANARY, Stage.CAPABILITIES):
            return self._append_checked(state, RolloutAction.SHARE, actor, reason, "be widened", percent=percent)
        change = self._log.change(state, RolloutAction.SHARE, version=candidate.version, percent=percent)
        return self._log.append(change, actor, reason)

    def enable(self, capability: Capability | str, *, actor: str, reason: str) -> RolloutEvent:
        """Enables one provider-specific capability. The next step needs runs that had it."""
        state, name = self._log.current(), _capability(capability)
        if name in self._log.bundle(state, _candidate(state).version).capabilities:
            raise RolloutError(f"The bundle uses {name} in every request already.")
        return self._append_checked(state, RolloutAction.ENABLE, actor, reason, f"be given {name}", capability=name)

    def disable(self, capability: Capability | str, *, actor: str, reason: str) -> RolloutEvent:
        state, name = self._log.current(), _capability(capability)
        change = self._log.change(state, RolloutAction.DISABLE, version=_candidate(state).version, capability=name)
        return self._log.append(change, actor, reason)

    def accept_tools(self, tools: Iterable[Callable[..., Any] | ToolSpec], *, actor: str, reason: str) -> RolloutEvent:
        """Records the exception under which both sides serve with these tools, whose schemas are not the bundles'."""
        _require_adopted(state := self._log.current(), self._log)
        stable = self._log.bundle(state, state.releases[-1].version)
        return Drift(self._log).accept(stable, schemas_of(tools), actor, reason)

    def flag(self, on: bool, *, actor: str, reason: str) -> RolloutEvent:
        """Turns the flag on or off.

        While it is off, every new run gets the stable bundle and no shadow. Runs in flight go on.
        """
        state = self._log.current()
        _require_adopted(state, self._log)
        return self._log.append(
            self._log.change(state, RolloutAction.FLAG_ON if on else RolloutAction.FLAG_OFF), actor, reason
        )

    def kill(self, bundle: str, *, actor: str, reason: str) -> RolloutEvent:
        """Stops a bundle. No run begins or resumes on the bundle, and those in flight start no further write."""
        return self._mirrored(self._switch(RolloutAction.KILL, bundle, actor, reason))

    def revive(self, bundle: str, *, actor: str, reason: str) -> RolloutEvent:
        """Undoes a kill. A bundle that was rolled back may then `start` again."""
        state = self._log.current()
        if (version := self._version(state, bundle)) not in state.stopped:
            mirror(self._log, version)  # An earlier revival may have died before it lifted the block.
        return self._mirrored(self._switch(RolloutAction.REVIVE, bundle, actor, reason))

    def roll_back(
        self, bundle: str, *, actor: str, reason: str, tools: Iterable[Callable[..., Any]] = ()
    ) -> RollbackReport:
        """Restores the bundle before this one, and ends this one's runs. Repeat it until nothing is `remaining`.

        Writes in doubt are reconciled with `tools`. None is sent, and none is undone.
        """
        contracts_of(tools := tuple(tools))
        return finish_rollback(self._log, self._switch(RolloutAction.ROLL_BACK, bundle, actor, reason), tools)

    def history(self) -> list[RolloutEvent]:
        """Returns the events in the order of the log, with those that were void and each change of tools."""
        return list(heapq.merge(self._log.current().history, Drift(self._log).events(), key=lambda each: each.at))

    def status(self, *, quick: bool = False) -> RolloutStatus:
        """Returns the status, with all that stands in the way of the next stage.

        With `quick` it needs no folder, leaves out `sides`, and neither waits for the worker nor objects to its lag.
        """
        state, manifest = self._log.current(), None
        status, objections = status_of(self._log, state), list[str]()
        if candidate := state.candidate:
            try:
                self._log.change(state, RolloutAction.ADVANCE, version=candidate.version, stage=candidate.stage.next)
            except RolloutError as error:
                objections += error.reasons
            with contextlib.suppress(FileError, RolloutError) if quick else contextlib.nullcontext():
                manifest = self._manifest()
            checks = self._run_checks(state, manifest, candidate.capabilities, waits=not quick)
            found = {"traffic": checks.traffic, "objections": objections + checks.objections}
            status = status.model_copy(update=found | {"unchecked": checks.unchecked})
        step = None if quick else next(reversed(steps_of(state).values()), None)
        return status.model_copy(update={"sides": step and sides_of(self._log, state, step)})

    def _new_checks(self, state: RolloutState, manifest: Manifest | None, bundle: Bundle) -> "StageChecks":
        # Imported late, as an application needs none of the probes and evaluations.
        from runfold.rollout.stages.checks import StageChecks

        return StageChecks(self._log, manifest, self._clients, state, Drift(self._log).current(bundle))

    def _run_checks(
        self, state: RolloutState, manifest: Manifest | None, capabilities: Iterable[str], *, waits: bool = True
    ) -> "StageChecks":
        candidate = _candidate(state)
        checks = self._new_checks(state, manifest, bundle := self._log.bundle(state, candidate.version))
        if waits:
            checks.check_projections()
        checks.objections += Drift(self._log).objections(bundle)
        checks.check_parity(list(capabilities))
        checks.check_verdict()
        if candidate.stage in WITH_TRAFFIC:
            checks.check_traffic(candidate)
        return checks

    def _append_checked(
        self, state: RolloutState, act: RolloutAction, actor: str, reason: str, aim: str, **fields: Any
    ) -> RolloutEvent:
        candidate = _candidate(state)
        change = self._log.change(state, act, version=candidate.version, **fields)
        checks = self._run_checks(
            state, self._manifest(), [*candidate.capabilities, *filter(None, [change.capability])]
        )
        refusal = f"{state.name_of(candidate.version)} cannot {aim}."
        return self._log.append(checks.attached_to(change, refusal), actor, reason)

    def _switch(self, act: RolloutAction, bundle: str, actor: str, reason: str) -> RolloutEvent:
        state = self._log.current()
        version = self._version(state, bundle)
        event = self._log.append(self._log.change(state, act, version=version), actor, reason)
        try:
            mirror(self._log, version)
        except DatabaseError as error:
            raise _unmirrored(event, f"Repeat it later. {error}") from None
        return event

    def _mirrored(self, event: RolloutEvent) -> RolloutEvent:
        if not runtime_of(self._log.ledger).tool_context.is_shared:
            raise _unmirrored(event, "Set RUNFOLD_DATABASE_URL, and repeat it.")
        return event

    def _version(self, state: RolloutState, bundle: str) -> str:
        """Returns the version of the bundle with that name or version, from the log alone.

        No guess is made between two of one name: a repeated rollback would hit the other.
        """
        _require_adopted(state, self._log)
        versions = [each for each in state.bundles if bundle in (each, state.name_of(each))]
        if not versions:
            known = dict.fromkeys(map(state.name_of, state.bundles))
            raise RolloutError(f"The rollout has no bundle {bundle!r:.60}.", choices(bundle, known))
        if len(versions) > 1:
            roles = {each.version: " (stable)" for each in state.releases[-1:]}
            roles |= {state.candidate.version: " (candidate)"} if state.candidate else {}
            listed = ", ".join(each + roles.get(each, "") for each in versions)
            raise RolloutError(f"Several bundles are named {bundle}.", f"Give a version: {listed}.")
        return versions[0]


def _unmirrored(event: RolloutEvent, remedy: str) -> DatabaseError:
    """Returns the error for an event that the database lacks.

    A run that is entered by its id, and not through a Rollout, goes by the database alone.
    """
    return DatabaseError(f"The log has the {event.act}, and every Rollout follows it. The database lacks it. {remedy}")


def _bars(manifest: Manifest, scores: list[ScoreBar]) -> tuple[ScoreBar, ...]:
    bars = {each.name: each for each in scores}
    if len(bars) < len(scores):
        raise RolloutError("A bar names each score once.")
    for name, judge in manifest.judges.items():
        if judge.required or name in bars:
            limits = judge.model_dump(include={"name", "at_least", "max_below_percent"})
            limits |= bars[name].model_dump(exclude_unset=True) if name in bars else {}
            kind = "function" if judge.function else "model"
            bars[name] = ScoreBar.model_validate(limits | {"judge": kind, "actor": judge.actor, "pair": judge.pair})
    return tuple(bars.values())


def _require_adopted(state: RolloutState, rollout_log: RolloutLog) -> None:
    if state.stable is None:
        kind = "scripted rollout" if rollout_log.scripted else "rollout"
        raise RolloutError(f"This ledger has no {kind} of {rollout_log.workflow!r}.", "See: runfold rollout adopt")


def _candidate(state: RolloutState) -> Candidate:
    if state.candidate is None:
        raise RolloutError("There is no candidate.", "See: runfold rollout start")
    return state.candidate


def _checked_percent(percent: float) -> float:
    if not 0 < percent <= 100:
        raise RolloutError(f"A share is above 0 and at most 100 percent, not {percent:g}.", "For none, use the flag.")
    return percent


def _capability(name: str) -> str:
    if name not in list(Capability):
        raise RolloutError(f"There is no capability {name!r:.50}.", choices(name, Capability))
    return str(name)
