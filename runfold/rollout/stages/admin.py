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
from runfold.rollout.stages.drift import Drift
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.rollback import Rollback, RollbackReport, mirror
from runfold.rollout.stages.state import (
    WITH_TRAFFIC,
    DeployedBundle,
    RolloutAction,
    RolloutError,
    RolloutEvent,
    RolloutState,
    ScoreBar,
    Stage,
    TrafficCriteria,
    require,
)
from runfold.rollout.stages.traffic import Sides, TrafficReport, sides_of, steps_of
from runfold.rollout.stages.watcher import load_judges
from runfold.rollout.targets import Clients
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
    candidate: BundleStatus | None
    stage: Stage | None = None
    percent: float | None = None
    bar: TrafficCriteria | None = None
    traffic: TrafficReport | None = None
    objections: list[str] = []
    """What stands in the way of the next stage."""
    unchecked: list[str] = []
    """What a quick status could not check, for lack of the workflow's manifest."""
    sides: Sides | None
    """Both sides in the latest step with traffic, also after a rollback or a promotion."""


class RolloutAdmin:
    """Each action takes an `actor` and a `reason`, returns its event, and raises RolloutError if it changed nothing."""

    def __init__(self, rollout_log: RolloutLog, clients: Clients, manifest: Callable[[], Manifest]) -> None:
        self._log, self._clients, self._manifest, self.scripted = rollout_log, clients, manifest, rollout_log.scripted

    def adopt(self, bundle: str, *, actor: str, reason: str) -> RolloutEvent:
        """Names the bundle that the workflow runs today. It is done once."""
        whole = Bundle.named(self._manifest(), bundle).as_logged()
        return self._log.append(self._log.change(self._log.current(), "adopt", **whole), actor, reason)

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
        bar = TrafficCriteria(min_runs=min_runs, max_fault_percent=max_fault_percent, scores=_bars(manifest, *scores))
        load_judges(self._log, manifest, self._clients, bar)
        change = self._log.change(state, "start", stage=Stage.PARITY, bar=bar, **candidate.as_logged())
        checks = self._checks(state, manifest, candidate).for_start()
        return self._log.append(checks.attached_to(change, f"{bundle} cannot start."), actor, reason)

    def advance(self, to: Stage | str, *, actor: str, reason: str, percent: float | None = None) -> RolloutEvent:
        """Moves the candidate to the next stage, which is named so that a repeated command cannot go further."""
        require(to in list(Stage), f"There is no stage {to!r:.50}.", choices(to, Stage))
        state, stage = self._log.current(), Stage(to)
        usual = FIRST_PERCENT.get(stage, state.the_candidate.percent)
        require(percent is None or stage in FIRST_PERCENT, f"The {stage} stage takes no percent.")
        if stage in WITH_TRAFFIC:
            percent = _checked_percent(usual if percent is None else percent)
        if stage == Stage.CANARY and (percent or 0) > NARROW_PERCENT:
            raise RolloutError(f"A canary begins with at most {NARROW_PERCENT:g}%.", "Widen it later, with `share`.")
        return self._step(state, "advance", actor, reason, f"advance to {stage}", stage=stage, percent=percent)

    def share(self, percent: float, *, actor: str, reason: str) -> RolloutEvent:
        """Sets the share of keys that get the candidate. Widening a canary needs evidence, as an advance does."""
        percent, candidate = _checked_percent(percent), (state := self._log.current()).the_candidate
        widens = percent > candidate.percent and candidate.stage in (Stage.CANARY, Stage.CAPABILITIES)
        return self._step(state, "share", actor, reason, "be widened" if widens else None, percent=percent)

    def enable(self, capability: Capability | str, *, actor: str, reason: str) -> RolloutEvent:
        """Enables one provider-specific capability. The next step needs runs that had it."""
        state, name = self._log.current(), _capability(capability)
        own = self._log.bundle(state, state.the_candidate.version).capabilities
        require(name not in own, f"The bundle uses {name} in every request already.")
        return self._step(state, "enable", actor, reason, f"be given {name}", capability=name)

    def disable(self, capability: Capability | str, *, actor: str, reason: str) -> RolloutEvent:
        return self._step(self._log.current(), "disable", actor, reason, None, capability=_capability(capability))

    def accept_tools(self, tools: Iterable[Callable[..., Any] | ToolSpec], *, actor: str, reason: str) -> RolloutEvent:
        """Records the exception under which both sides serve with these tools, whose schemas are not the bundles'."""
        stable = self._log.bundle(state := self._adopted(), state.releases[-1].version)
        return Drift(self._log).accept(stable, schemas_of(tools), actor, reason)

    def flag(self, on: bool, *, actor: str, reason: str) -> RolloutEvent:
        """While the flag is off, every new run gets the stable bundle and no shadow. Runs in flight go on."""
        return self._log.append(self._log.change(self._adopted(), "flag_on" if on else "flag_off"), actor, reason)

    def kill(self, bundle: str, *, actor: str, reason: str) -> RolloutEvent:
        """Stops a bundle. No run begins or resumes on the bundle, and those in flight start no further write."""
        return self._switch("kill", bundle, actor, reason)

    def revive(self, bundle: str, *, actor: str, reason: str) -> RolloutEvent:
        """Undoes a kill. A bundle that was rolled back may then `start` again."""
        return self._switch("revive", bundle, actor, reason)

    def roll_back(
        self, bundle: str, *, actor: str, reason: str, tools: Iterable[Callable[..., Any]] = ()
    ) -> RollbackReport:
        """Restores the bundle before this one, and ends this one's runs. Repeat it until nothing is `remaining`.

        Writes in doubt are reconciled with `tools`. None is sent, and none is undone.
        """
        contracts_of(tools := tuple(tools))
        return Rollback(self._log, self._switch("roll_back", bundle, actor, reason), tools).finish()

    def history(self) -> list[RolloutEvent]:
        """Returns the events in the order of the log, with those that were void and each change of tools."""
        return list(heapq.merge(self._log.current().history, Drift(self._log).events(), key=lambda each: each.at))

    def status(self, *, quick: bool = False) -> RolloutStatus:
        """Returns the status, with all that stands in the way of the next stage.

        With `quick` it needs no folder, leaves out `sides`, and neither waits for the worker nor objects to its lag.
        """
        state, manifest, found = self._log.current(), None, dict[str, Any]()
        if candidate := state.candidate:
            with contextlib.suppress(FileError, RolloutError) if quick else contextlib.nullcontext():
                manifest = self._manifest()
            checks = self._checks(state, manifest)
            try:
                self._log.change(state, "advance", version=candidate.version, stage=candidate.stage.next)
            except RolloutError as error:
                checks.objections += error.reasons
            checks.for_step(candidate, waits=not quick)
            found = {"traffic": checks.traffic, "objections": checks.objections, "unchecked": checks.unchecked}
            found |= {"stage": candidate.stage, "percent": candidate.percent, "bar": candidate.bar}
        step = None if quick else next(reversed(steps_of(state).values()), None)
        return RolloutStatus(
            workflow=self._log.workflow,
            scripted=self.scripted,
            revision=state.revision,
            flag=state.is_on,
            stable=self._described(state, state.stable) if state.stable else None,
            previous=self._described(state, state.releases[-2]) if state.releases[1:] else None,
            stopped=[self._described(state, DeployedBundle(version)) for version in state.stopped],
            candidate=self._described(state, candidate) if candidate else None,
            sides=sides_of(self._log, step) if step else None,
            **found,
        )

    def _described(self, state: RolloutState, release: DeployedBundle) -> BundleStatus:
        bundle = self._log.bundle(state, release.version)
        serving = Drift(self._log).current(bundle) if release in (state.stable, state.candidate) else bundle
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

    def _adopted(self) -> RolloutState:
        state, kind = self._log.current(), "scripted rollout" if self.scripted else "rollout"
        require(state.stable, f"This ledger has no {kind} of {self._log.workflow!r}.", "See: runfold rollout adopt")
        return state

    def _checks(self, state: RolloutState, manifest: Manifest | None, new: Bundle | None = None) -> "StageChecks":
        from runfold.rollout.stages.checks import StageChecks  # Late: an application needs no probes or evaluations.

        bundle = new or self._log.bundle(state, state.the_candidate.version)
        return StageChecks(self._log, manifest, self._clients, state, bundle)

    def _step(
        self, state: RolloutState, act: RolloutAction, actor: str, reason: str, risk: str | None, **fields: Any
    ) -> RolloutEvent:
        """Appends a change of the candidate. One with a `risk`, such as "be widened", must pass the checks."""
        change = self._log.change(state, act, version=state.the_candidate.version, **fields)
        if risk:
            checks = self._checks(state, self._manifest()).for_step(state.the_candidate, change.capability)
            change = checks.attached_to(change, f"{state.name_of(change.version)} cannot {risk}.")
        return self._log.append(change, actor, reason)

    def _switch(self, act: RolloutAction, bundle: str, actor: str, reason: str) -> RolloutEvent:
        """Stops or revives a bundle on the log, and in the database, which alone binds a run entered by its id."""
        version = _version(state := self._adopted(), bundle)
        if act == "revive" and version not in state.stopped:
            mirror(self._log, version)  # An earlier revival may have died before it lifted the block.
        event = self._log.append(self._log.change(state, act, version=version), actor, reason)
        problem = f"The log has the {act}, and every Rollout follows it. The database lacks it."
        if act != "roll_back" and not self._log.runtime.tool_context.is_shared:  # A rollback's report says so.
            raise DatabaseError(f"{problem} Set RUNFOLD_DATABASE_URL, and repeat it.")
        try:
            mirror(self._log, version)
        except DatabaseError as error:
            raise DatabaseError(f"{problem} Repeat it later. {error}") from None
        return event


def _version(state: RolloutState, bundle: str) -> str:
    """Finds a bundle by name or version. Between two of one name it never guesses: a repeat would hit the other."""
    versions = [each for each in state.bundles if bundle in (each, state.name_of(each))]
    known = dict.fromkeys(map(state.name_of, state.bundles))
    require(versions, f"The rollout has no bundle {bundle!r:.60}.", choices(bundle, known))
    sides = {" (stable)": state.stable, " (candidate)": state.candidate}
    roles = {each.version: role for role, each in sides.items() if each}
    listed = ", ".join(each + roles.get(each, "") for each in versions)
    require(len(versions) == 1, f"Several bundles are named {bundle}.", f"Give a version: {listed}.")
    return versions[0]


def _bars(manifest: Manifest, *scores: ScoreBar) -> tuple[ScoreBar, ...]:
    bars = {each.name: each for each in scores}
    require(len(bars) == len(scores), "A bar names each score once.")
    for name, judge in manifest.judges.items():
        if judge.required or name in bars:
            limits = judge.model_dump(include={"name", "at_least", "max_below_percent", "pair"})
            limits |= bars[name].model_dump(exclude_unset=True, exclude={"pair"}) if name in bars else {}
            kind = "function" if judge.function else "model"
            bars[name] = ScoreBar.model_validate(limits | {"judge": kind, "actor": judge.actor})
    return tuple(bars.values())


def _checked_percent(percent: float) -> float:
    if not 0 < percent <= 100:
        raise RolloutError(f"A share is above 0 and at most 100 percent, not {percent:g}.", "For none, use the flag.")
    return percent


def _capability(name: str) -> str:
    require(name in list(Capability), f"There is no capability {name!r:.50}.", choices(name, Capability))
    return str(name)
