"""Checks in the ledger that a rollout may take a step.

Every objection is gathered, so that all can be seen to at once.
"""

from pydantic import JsonValue

from runfold.rollout.bundles import Bundle
from runfold.rollout.evaluation import latest_evaluation, outdated
from runfold.rollout.evaluation.decision_records import decision_for
from runfold.rollout.evaluation.decisions import Decision, DecisionError, check_layers
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import is_scripted
from runfold.rollout.routing.ranking import FixedHostClients, route
from runfold.rollout.stages.drift import Drift
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import Candidate, RolloutChange, RolloutError, RolloutState
from runfold.rollout.stages.traffic import TrafficReport, await_fold, judged_runs, report_on
from runfold.rollout.stages.watcher import watch_warnings
from runfold.rollout.targets import Clients
from runfold.rollout.verifying import observations
from runfold.runtime.access import runtime_of


class StageChecks:
    """Without a manifest, which only a status may lack, `unchecked` says what was left out."""

    def __init__(
        self, rollout_log: RolloutLog, manifest: Manifest | None, clients: Clients, state: RolloutState, bundle: Bundle
    ) -> None:
        self._log, self._ledger, self._is_rehearsal = rollout_log, rollout_log.ledger, rollout_log.scripted
        self._manifest, self._clients, self._bundle = manifest, clients, bundle
        self._stable = Drift(rollout_log).current(rollout_log.bundle(state, state.releases[-1].version))
        self._has_new_tools = bundle.version not in state.bundles
        self._evidence: dict[str, JsonValue] = {}
        self.objections: list[str] = []
        self.unchecked: list[str] = []
        self.traffic: TrafficReport | None = None

    def attached_to(self, change: RolloutChange, refusal: str) -> RolloutChange:
        if self.objections:
            raise RolloutError(refusal, *self.objections)
        return change.model_copy(update={"evidence": self._evidence})

    def check_changed_layers(self) -> None:
        """Checks that one layer changes, or that decision.toml has an exception.

        There is no decision record yet. An evaluation then records the exception.
        """
        changed = self._bundle.changed_from(self._stable)
        try:
            decision = Decision.found(self._manifest) if self._manifest and changed[1:] else None
            check_layers(self._bundle, self._stable, decision)
        except DecisionError as error:
            self.objections.append(str(error))
        self._evidence["layers"] = ", ".join(changed)

    def check_projections(self) -> None:
        if behind := await_fold(runtime_of(self._ledger)):
            self.objections.append(f"The latest runs are not folded, and may hold a fault. {behind}")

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
        clients = (
            FixedHostClients(ledger, known.host) if known and known.scripted and self._is_rehearsal else self._clients
        )
        rejections = route(ledger, manifest, request, clients=clients).rejected.get(name, [])
        self.objections += [f"The target {name}: {reason}" for reason in rejections]
        if known:
            self._note_source(f"The verification of {name}", is_scripted=known.scripted)
            self._evidence["parity"] = {"target": name, "model": known.served_model, "verified": known.at.isoformat()}

    def check_verdict(self) -> None:
        ledger, bundle, stable = self._ledger, self._bundle, self._stable
        wanted = True if self._is_rehearsal else None
        evaluation = latest_evaluation(ledger, bundle.workflow, bundle.version, scripted=wanted)
        if evaluation is None:
            since = " since the tools changed, so any verdict is historical" * self._has_new_tools
            self.objections.append(f"{bundle.name} has no evaluation{since}. See: runfold eval")
        else:
            self._note_source(f"The evaluation {evaluation.id}", is_scripted=evaluation.scripted)
            self._evidence["evaluation"] = evaluation.id
            if evaluation.baseline is None or evaluation.baseline.version != stable.version:
                self.objections.append(f"The evaluation {evaluation.id} is not against the stable {stable.name}.")
            self.objections += [f"The evaluation {evaluation.id} did not pass. {each}" for each in evaluation.reasons]
            stale = outdated(ledger, self._manifest, bundle, evaluation) if evaluation.passed else []
            self.objections += [f"The verdict is historical until it is retested. {each}" for each in stale]
        record = decision_for(ledger, bundle.workflow, bundle.version, scripted=self._is_rehearsal)
        if record is None:
            self.objections.append(f"{bundle.name} has no decision record that approves it. See: runfold decide")
        elif evaluation is not None and record.evaluation.id != evaluation.id:
            self.objections.append(
                f"The decision record rests on another evaluation than {evaluation.id}. Decide again."
            )
        else:
            self._evidence["decision"] = {"id": record.id, "owner": record.owner}

    def check_traffic(self, candidate: Candidate) -> None:
        runs = judged_runs(self._log, candidate, self._bundle.target.model, [candidate.step])
        warnings = watch_warnings(self._log, candidate.bar)
        self.traffic = traffic = report_on(self._log, candidate, runs).model_copy(update={"warnings": warnings})
        self.objections += traffic.objections(candidate.bar)
        sound = () if self._is_rehearsal else traffic.sound[: candidate.bar.min_runs]
        vouching = {each.run.run_id: each.outcome.callers for each in runs}
        if run_id := next((each for run in sound for each in vouching[run] if is_scripted(self._ledger, each)), None):
            self._note_source(f"The run {run_id}", is_scripted=True)
        counts = {"sound": len(traffic.sound), "faults": len(traffic.faults), "pending": traffic.pending}
        counts |= {"excused": len(traffic.excused)} if traffic.excused else {}
        self._evidence["runs"] = {"step": candidate.step, **counts}

    def _note_source(self, what: str, *, is_scripted: bool) -> None:
        if is_scripted and not self._is_rehearsal:
            self.objections.append(f"{what} came from the scripted provider, so it vouches only for a rehearsal.")
