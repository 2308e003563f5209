"""Checks in the ledger that a rollout may take a step. Every objection is gathered, so all can be seen to at once."""

from typing import Any, Self

from runfold.rollout.bundles import Bundle
from runfold.rollout.evaluation import outdated
from runfold.rollout.evaluation.decisions import Decision, check_layers
from runfold.rollout.evaluation.store import decision_for, latest_evaluation
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import is_scripted
from runfold.rollout.routing.ranking import route
from runfold.rollout.stages.drift import Drift
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import WITH_TRAFFIC, Candidate, RolloutError, RolloutEvent, RolloutState, require
from runfold.rollout.stages.traffic import TrafficReport, await_fold, judged_runs, traffic_of
from runfold.rollout.stages.watcher import watch_warnings
from runfold.rollout.targets import Clients
from runfold.rollout.verifying.records import observations


class StageChecks:
    """Without a manifest, which only a status may lack, `unchecked` says what was left out."""

    def __init__(
        self, rollout_log: RolloutLog, manifest: Manifest | None, clients: Clients, state: RolloutState, bundle: Bundle
    ) -> None:
        self._log, self._ledger, self._manifest, self._clients = rollout_log, rollout_log.ledger, manifest, clients
        self._logged, self._bundle = bundle, Drift(rollout_log).current(bundle)
        self._stable = Drift(rollout_log).current(rollout_log.bundle(state, state.releases[-1].version))
        self._evidence, self.objections, self.unchecked = dict[str, Any](), list[str](), list[str]()
        self.traffic: TrafficReport | None = None

    def attached_to(self, change: RolloutEvent, refusal: str) -> RolloutEvent:
        require(not self.objections, refusal, *self.objections)
        return change.model_copy(update={"evidence": self._evidence})

    def for_start(self) -> Self:
        """Checks parity, and that one layer changes or decision.toml has an exception. There is no record of it yet."""
        changed = self._bundle.changed_from(self._stable)
        try:
            decision = Decision.found(self._manifest) if self._manifest and changed[1:] else None
            check_layers(self._bundle.name, self._stable.name, changed, decision)
        except RolloutError as error:
            self.objections.append(str(error))
        self._evidence["layers"] = ", ".join(changed)
        self.check_parity([])
        return self

    def for_step(self, candidate: Candidate, capability: str | None = None, *, waits: bool = True) -> Self:
        if waits and (behind := await_fold(self._log.runtime)):
            self.objections.append(f"The latest runs are not folded, and may hold a fault. {behind}")
        self.objections += Drift(self._log).objections(self._logged)
        self.check_parity([*candidate.capabilities, *filter(None, [capability])])
        self._check_verdict()
        if candidate.stage in WITH_TRAFFIC:
            self._check_traffic(candidate)
        return self

    def check_parity(self, capabilities: list[str]) -> None:
        """Checks that the target was seen to take what the manifest requires, and what this bundle's requests use."""
        ledger, manifest, name = self._ledger, self._manifest, self._bundle.target_name
        if manifest is None:
            self.unchecked.append(f"Whether the target {name} was verified to meet the manifest's requirements.")
            self.unchecked.append("Whether the bundle's file, the manifest or the policy changed since the evaluation.")
            return
        if manifest.targets.get(name) != self._bundle.target:
            self.objections.append(f"The manifest's target {name} is no longer the bundle's. Restore it, or roll back.")
            return
        request = self._bundle.request("Hello.", capabilities=capabilities)
        known = observations(ledger, manifest, name, self._clients)
        any_host = bool(known and known.scripted and self._log.scripted)
        rejections = route(ledger, manifest, request, clients=self._clients, any_host=any_host).rejected.get(name, [])
        self.objections += [f"The target {name}: {reason}" for reason in rejections]
        if known:
            self._note_source(f"The verification of {name}", is_scripted=known.scripted)
            self._evidence["parity"] = {"target": name, "model": known.served_model, "verified": known.at.isoformat()}

    def _check_verdict(self) -> None:
        ledger, bundle, stable = self._ledger, self._bundle, self._stable
        evaluation = latest_evaluation(ledger, bundle.workflow, bundle.version, scripted=self._log.scripted or None)
        if evaluation is None:
            since = " since the tools changed, so any verdict is historical" * (bundle.version != self._logged.version)
            self.objections.append(f"{bundle.name} has no evaluation{since}. See: runfold eval")
        else:
            self._note_source(f"The evaluation {evaluation.id}", is_scripted=evaluation.scripted)
            self._evidence["evaluation"] = evaluation.id
            if evaluation.baseline is None or evaluation.baseline.version != stable.version:
                self.objections.append(f"The evaluation {evaluation.id} is not against the stable {stable.name}.")
            self.objections += [f"The evaluation {evaluation.id} did not pass. {each}" for each in evaluation.reasons]
            stale = outdated(ledger, self._manifest, bundle, evaluation) if evaluation.passed else []
            self.objections += [f"The verdict is historical until it is retested. {each}" for each in stale]
        record = decision_for(ledger, bundle.workflow, bundle.version, scripted=self._log.scripted)
        if record is None:
            self.objections.append(f"{bundle.name} has no decision record that approves it. See: runfold decide")
        elif evaluation is not None and record.evaluation.id != evaluation.id:
            self.objections.append(f"The decision rests on another evaluation than {evaluation.id}. Decide again.")
        else:
            self._evidence["decision"] = {"id": record.id, "owner": record.owner}

    def _check_traffic(self, candidate: Candidate) -> None:
        runs, warnings = judged_runs(self._log, candidate), watch_warnings(self._log, candidate.bar)
        self.traffic = traffic = traffic_of(self._log, candidate, runs).model_copy(update={"warnings": warnings})
        self.objections += traffic.objections(candidate.bar)
        sound = [each.outcome for each in runs if each.outcome.kind == "sound" and not self._log.scripted]
        callers = (run_id for each in sound[: candidate.bar.min_runs] for run_id in each.callers)
        if run_id := next((each for each in callers if is_scripted(self._ledger, each)), None):
            self._note_source(f"The run {run_id}", is_scripted=True)
        counts = {"sound": len(traffic.sound), "faults": len(traffic.faults), "pending": traffic.pending}
        counts |= {"excused": len(traffic.excused)} if traffic.excused else {}
        self._evidence["runs"] = {"step": candidate.step, **counts}

    def _note_source(self, what: str, *, is_scripted: bool) -> None:
        if is_scripted and not self._log.scripted:
            self.objections.append(f"{what} came from the scripted provider, so it vouches only for a rehearsal.")
