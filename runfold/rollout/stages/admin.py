"""The operator's side of a rollout: its actions, the evidence that they need, and its status."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import View
from runfold.rollout.bundles import Bundle, schemas_of, tool_changes
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Capability, ToolSpec, is_scripted
from runfold.rollout.routing.ranking import route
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
from runfold.rollout.stages.traffic import TrafficReport, await_fold, judged_runs, traffic_of
from runfold.rollout.stages.watcher import load_judges, watch_warnings
from runfold.rollout.targets import Clients
from runfold.rollout.verifying.records import observations
from runfold.util.config_files import FileError, choices
from runfold.workflows.guard import contracts_of

FIRST_PERCENT: Final = {Stage.SHADOW: 10.0, Stage.READ_ONLY: 5.0, Stage.CANARY: 5.0}
NARROW_PERCENT: Final = 25.0
"""The most that a canary may begin with."""
_ONLY_REHEARSED: Final = "came from the scripted provider, so it vouches only for a rehearsal."
_UNCHECKED: Final = [
    "Whether the target was verified to meet the manifest's requirements.",
    "Whether the bundle's file, the manifest or the policy changed since the evaluation.",
]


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
    """What could not be checked, since the workflow's folder is absent or has a mistake."""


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
        from runfold.rollout.evaluation.decisions import Decision, check_layers  # Serving needs no evaluation.

        if not (1 <= min_runs <= 1000 and 0 <= max_fault_percent < 100):
            raise RolloutError("A step needs from 1 to 1,000 runs, and allows from 0 to under 100% of faults.")
        state, candidate = self._log.current(), Bundle.named(manifest := self._manifest(), bundle)
        bar = TrafficCriteria(min_runs=min_runs, max_fault_percent=max_fault_percent, scores=_bars(manifest, *scores))
        load_judges(self._log, manifest, self._clients, bar)
        change = self._log.change(state, "start", stage=Stage.PARITY, bar=bar, **candidate.as_logged())
        candidate, stable = Drift(self._log).current(candidate), self._as_served(state.releases[-1])
        change.evidence["layers"] = ", ".join(changed := candidate.changed_from(stable))
        objections = list(self._check_parity(manifest, candidate, [], change.evidence))
        try:  # There is no decision record yet. An evaluation will record the exception.
            check_layers(candidate.name, stable.name, changed, Decision.found(manifest) if changed[1:] else None)
        except RolloutError as error:
            objections.append(str(error))
        require(not objections, f"{bundle} cannot start.", *objections)
        return self._log.append(change, actor, reason)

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

        With `quick` it does not wait for the worker, and objects neither to its lag nor to a folder it cannot read.
        """
        state, found = self._log.current(), dict[str, Any]()
        if candidate := state.candidate:
            try:
                objections, traffic = self._check_step(state, self._manifest(), None, waits=not quick)
            except (FileError, RolloutError) as error:
                objections, traffic = self._check_step(state, None, None, waits=not quick)
                objections, found["unchecked"] = objections if quick else [str(error), *objections], _UNCHECKED
            try:
                self._log.change(state, "advance", version=candidate.version, stage=candidate.stage.next)
            except RolloutError as error:
                objections = [*error.reasons, *objections]
            found |= {"traffic": traffic, "objections": objections}
            found |= {"stage": candidate.stage, "percent": candidate.percent, "bar": candidate.bar}
        return RolloutStatus(
            workflow=self._log.workflow,
            scripted=self.scripted,
            revision=state.revision,
            flag=state.is_on,
            stable=self._described(state, state.stable) if state.stable else None,
            previous=self._described(state, state.releases[-2]) if state.releases[1:] else None,
            stopped=[self._described(state, DeployedBundle(version)) for version in state.stopped],
            candidate=self._described(state, candidate) if candidate else None,
            **found,
        )

    def _described(self, state: RolloutState, release: DeployedBundle) -> BundleStatus:
        bundle = self._log.bundle(state, release.version)
        serving = self._as_served(release) if release in (state.stable, state.candidate) else bundle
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

    def _as_served(self, release: DeployedBundle) -> Bundle:
        return Drift(self._log).current(self._log.bundle(self._log.cached(), release.version))

    def _step(
        self, state: RolloutState, act: RolloutAction, actor: str, reason: str, risk: str | None, **fields: Any
    ) -> RolloutEvent:
        """Appends a change of the candidate. One with a `risk`, such as "be widened", must pass the checks."""
        change = self._log.change(state, act, version=state.the_candidate.version, **fields)
        if risk:
            objections, _ = self._check_step(state, self._manifest(), change)
            require(not objections, f"{state.name_of(change.version)} cannot {risk}.", *objections)
        return self._log.append(change, actor, reason)

    def _check_step(
        self, state: RolloutState, manifest: Manifest | None, change: RolloutEvent | None, *, waits: bool = True
    ) -> tuple[list[str], TrafficReport | None]:
        """Returns every objection, so that all can be seen to at once. It adds what it read to the change."""
        evidence, capability = (change.evidence, change.capability) if change else ({}, None)
        candidate, behind = state.the_candidate, waits and await_fold(self._log.runtime)
        found = [f"The latest runs are not folded, and may hold a fault. {behind}"] if behind else []
        found += Drift(self._log).objections(self._log.bundle(state, candidate.version))
        bundle, capabilities = self._as_served(candidate), [*candidate.capabilities, *filter(None, [capability])]
        found += self._check_parity(manifest, bundle, capabilities, evidence) if manifest else ()
        found += self._check_verdict(state, manifest, bundle, evidence)
        if candidate.stage not in WITH_TRAFFIC:
            return found, None
        actors = [each.actor for each in manifest.judges.values()] if manifest else []
        runs, warnings = judged_runs(self._log, candidate, actors=actors), watch_warnings(self._log, candidate.bar)
        traffic = traffic_of(self._log, candidate, runs).model_copy(update={"warnings": warnings})
        found += traffic.objections(candidate.bar)
        sound = [each.outcome for each in runs if each.outcome.kind == "sound" and not self.scripted]
        callers = (run_id for each in sound[: candidate.bar.min_runs] for run_id in each.callers)
        if run_id := next((each for each in callers if is_scripted(self._log.ledger, each)), None):
            found.append(f"The run {run_id} {_ONLY_REHEARSED}")
        counts = {"sound": len(traffic.sound), "faults": len(traffic.faults), "excused": len(traffic.excused)}
        evidence["runs"] = {"step": candidate.step, **counts, "pending": traffic.pending}
        return found, traffic

    def _check_parity(
        self, manifest: Manifest, bundle: Bundle, enabled: list[str], evidence: dict[str, Any]
    ) -> Iterator[str]:
        """Checks that the target was seen to take what the manifest requires, and what this bundle's requests use."""
        ledger, name, request = self._log.ledger, bundle.target_name, bundle.request("Hello.", capabilities=enabled)
        if manifest.targets.get(name) != bundle.target:
            yield f"The manifest's target {name} is no longer the bundle's. Restore it, or roll back."
            return
        known = observations(ledger, manifest, name, self._clients)
        any_host = bool(known and known.scripted and self.scripted)
        for reason in route(ledger, manifest, request, clients=self._clients, any_host=any_host).rejected.get(name, []):
            yield f"The target {name}: {reason}"
        if known:
            evidence["parity"] = {"target": name, "model": known.served_model, "verified": known.at.isoformat()}
            if known.scripted and not self.scripted:
                yield f"The verification of {name} {_ONLY_REHEARSED}"

    def _check_verdict(
        self, state: RolloutState, manifest: Manifest | None, bundle: Bundle, evidence: dict[str, Any]
    ) -> Iterator[str]:
        from runfold.rollout.evaluation.decisions import decision_for, outdated
        from runfold.rollout.evaluation.results import latest_evaluation

        ledger, stable = self._log.ledger, self._as_served(state.releases[-1])
        evaluation = latest_evaluation(ledger, bundle.workflow, bundle.version, scripted=self.scripted or None)
        if evaluation is None:
            since = " since the tools changed, so any verdict is historical" * (bundle.version not in state.bundles)
            yield f"{bundle.name} has no evaluation{since}. See: runfold eval"
        else:
            evidence["evaluation"] = evaluation.id
            if evaluation.scripted and not self.scripted:
                yield f"The evaluation {evaluation.id} {_ONLY_REHEARSED}"
            if evaluation.baseline is None or evaluation.baseline.version != stable.version:
                yield f"The evaluation {evaluation.id} is not against the stable {stable.name}."
            yield from (f"The evaluation {evaluation.id} did not pass. {each}" for each in evaluation.reasons)
            stale = outdated(ledger, manifest, bundle, evaluation) if evaluation.passed else []
            yield from (f"The verdict is historical until it is retested. {each}" for each in stale)
        if (record := decision_for(ledger, bundle.workflow, bundle.version, scripted=self.scripted)) is None:
            yield f"{bundle.name} has no decision record that approves it. See: runfold decide"
        elif evaluation is not None and record.evaluation.id != evaluation.id:
            yield f"The decision record rests on another evaluation than {evaluation.id}. Decide again."
        else:
            evidence["decision"] = {"id": record.id, "owner": record.owner}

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
            bars[name] = ScoreBar.model_validate(limits | {"judge": "function" if judge.function else "model"})
    return tuple(bars.values())


def _checked_percent(percent: float) -> float:
    if not 0 < percent <= 100:
        raise RolloutError(f"A share is above 0 and at most 100 percent, not {percent:g}.", "For none, use the flag.")
    return percent


def _capability(name: str) -> str:
    require(name in list(Capability), f"There is no capability {name!r:.50}.", choices(name, Capability))
    return str(name)
