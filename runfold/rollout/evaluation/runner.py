"""Runs an evaluation's trials, each once, however often it is stopped and started."""

import contextlib
import functools
import logging
import math
import random
import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Final, NamedTuple

from runfold.ledger import Ledger
from runfold.producers.adapters.registry import APIS
from runfold.projections.analytics.costs import PRICED
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.analytics.pricing import price
from runfold.projections.analytics.stored_prices import prices_in_force
from runfold.projections.views.models import RunView
from runfold.rollout.bundles import NO_FIXTURES, Bundle
from runfold.rollout.corpus import Corpus, ScriptedClients
from runfold.rollout.corpus.gates import GateBreach
from runfold.rollout.corpus.player import supported_request
from runfold.rollout.evaluation import results
from runfold.rollout.evaluation.budgets import Budget, Meter, Rates
from runfold.rollout.evaluation.decisions import Decision, check_layers, policy_version
from runfold.rollout.evaluation.results import BundleRole, Criteria, Evaluation, EvaluationError, Spend, TrialResult
from runfold.rollout.judges import TRIES, Judges
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.drift import as_served
from runfold.rollout.targets import Clients
from runfold.rollout.trials import Trial, TrialStopped, attempt_ids, run_trial
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import UnknownRunError
from runfold.runtime.spend.amounts import ASSUMED_OUTPUT_TOKENS
from runfold.schemas import Usage
from runfold.util.config_files import choices, digest
from runfold.util.file_lock import try_lock
from runfold.workflows.invocation import in_thread

logger: Final = logging.getLogger("runfold")

MAX_TRIALS: Final = 10_000
MAX_CONCURRENCY: Final = 64
_MOST_RESTARTS: Final = 10
_MOST_UNANSWERED: Final = 3
"""So many unanswered in a row on one bundle stop the evaluation. So many of one trial make it a failed task."""
_MAY_DIFFER: Final = {"id", "actor", "exception", "breached_before", "runfold_version", "price_version", "started_at"}
"""An unfinished evaluation is resumed if the rest of its plan is equal."""

_Slot = tuple[BundleRole, str, int]
"""A trial's bundle, fixture and repeat."""


class Progress(NamedTuple):
    plan: Evaluation
    done: int
    spend: Spend
    result: TrialResult | None
    """None once, before the first trial that `evaluate` runs."""


def evaluate(
    ledger: Ledger,
    manifest: Manifest,
    candidate: Bundle,
    baseline: Bundle | None,
    corpus: Corpus,
    *,
    clients: Clients | None = None,
    repeats: int = 1,
    seed: int = 0,
    criteria: Criteria | None = None,
    budget: Budget | None = None,
    concurrency: int = 4,
    rates: Rates | None = None,
    fresh: bool = False,
    progress: Callable[[Progress], object] = lambda progress: None,
    actor: str = "runfold-eval",
) -> Evaluation:
    """Evaluates the candidate, or resumes its latest evaluation if that is unfinished and alike, unless `fresh`.

    `rates` are by the names of targets. They, `budget` and `concurrency` may differ when it is resumed.
    """
    clients, is_rehearsal = clients or Clients(ledger), isinstance(clients, ScriptedClients)
    given: dict[BundleRole, Bundle | None] = {"candidate": candidate, "baseline": baseline}
    bundles = {role: as_served(ledger, each, scripted=is_rehearsal) for role, each in given.items() if each}
    candidate, baseline = bundles["candidate"], bundles.get("baseline")
    changed = candidate.changed_from(baseline) if baseline else []
    decision = Decision.found(manifest) if len(changed) > 1 else None
    key = manifest.workflow, candidate.version, is_rehearsal
    prices = prices_in_force(runtime_of(ledger).database, load_prices(ledger.settings.prices))
    # A second process would take the first one's open trial for an interrupted one.
    with try_lock(ledger.settings.dir / f"evaluation-{digest(key)}.lock") as is_ours:
        if not is_ours:
            raise EvaluationError(f"{candidate.name} is being evaluated already. Wait for that to end.")
        earlier = results.evaluations(ledger, lambda it: (it.workflow, it.candidate.version, it.is_rehearsal) == key)
        plan = Evaluation(
            id=f"ev-{secrets.token_hex(5)}",
            workflow=manifest.workflow,
            candidate=results.EvaluatedBundle.of(candidate),
            baseline=results.EvaluatedBundle.of(baseline) if baseline else None,
            changed_layers=changed,
            exception=check_layers(candidate.name, baseline.name, changed, decision) if baseline else None,
            corpus_version=corpus.version,
            fixtures=Counter(fixture.kind.value for fixture in corpus.fixtures),
            labelled_by=corpus.labelled_by,
            repeats=repeats,
            seed=seed,
            criteria=criteria or Criteria(),
            judges=results.EvaluatedJudge.among(manifest.judges, has_baseline=bool(baseline)),
            adapter_revision=APIS[candidate.target.api].revision,
            policy_version=policy_version(ledger, manifest.workflow),
            retention_version=manifest.retention_version,
            is_rehearsal=is_rehearsal,
            actor=actor,
            breached_before={each.id: each.failed_gates for each in earlier if each.failed_gates},
            runfold_version=version("runfold"),
            price_version=prices.version,
            started_at=datetime.now(UTC),
        )
        fixed = results.EvaluationPlan.model_fields.keys() - _MAY_DIFFER - {"stopped"}
        if earlier and not fresh and earlier[0].model_dump(include=fixed) == plan.model_dump(include=fixed):
            plan = earlier[0]
        meter = Meter(plan, manifest, budget or Budget(), rates or {}, prices, runtime_of(ledger).spend.totals)
        runner = _Runner(ledger, clients, manifest, bundles, corpus, plan, meter, concurrency, progress)
        runner.check()
        results.save_plan(ledger, plan, stopped=None)
        stopped = runner.run()
        results.save_plan(ledger, plan, stopped=stopped, finished_at=None if stopped else datetime.now(UTC))
    return results.evaluation_named(ledger, plan.id)


@dataclass
class _Runner:
    ledger: Ledger
    clients: Clients
    manifest: Manifest
    bundles: dict[BundleRole, Bundle]
    corpus: Corpus
    plan: Evaluation
    meter: Meter
    concurrency: int
    progress: Callable[[Progress], object]

    def __post_init__(self) -> None:
        self._fixtures = {fixture.id: fixture for fixture in self.corpus.fixtures}
        self._results = {(each.role, each.trial.fixture_id, each.repeat): each for each in self.plan.results}
        self._done, self._spend = self.plan.done, self.plan.spend
        self._judges = Judges(self.ledger, self.manifest, self.clients, scripted=True)
        self._silent_bundles, self._silent_judges = Counter[str](), Counter[str]()
        self._output_limits = dict.fromkeys(self.bundles, 0 if self.meter.budget == Budget() else ASSUMED_OUTPUT_TOKENS)
        """A call without a limit has no worst case, so under a budget it gets this one, which grows as needed."""
        self._width = 1
        """It grows with each answer and falls back with each failure, so that an outage or a bad key costs little."""

    def check(self) -> None:
        """Raises for all that would stop the evaluation halfway, before anything is paid."""
        candidate, budget, rates = self.bundles["candidate"], self.meter.budget, self.meter.rates
        if not 0 < (trials := self.plan.trials) <= MAX_TRIALS:
            raise EvaluationError(f"That makes {trials:,} trials, and an evaluation has from 1 to {MAX_TRIALS:,}.")
        if not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise EvaluationError(f"The concurrency is from 1 to {MAX_CONCURRENCY}, not {self.concurrency}.")
        if not all(limit is None or 0 <= limit < math.inf for limit in budget):
            raise EvaluationError("A budget is a number of 0 or more.")
        if not all(limit >= 1 for rate in rates.values() for limit in rate):
            raise EvaluationError("A rate is a number of 1 or more.")
        for name in rates.keys() - self.manifest.targets.keys():
            raise EvaluationError(f"A rate is for the target {name!r:.80}. {choices(name, self.manifest.targets)}")
        if candidate.fixtures not in (frozen := self.corpus.version, NO_FIXTURES):
            said = f"The bundle {candidate.name} names the fixtures {candidate.fixtures}, and the corpus is {frozen}."
            raise EvaluationError(f'{said} Restore that corpus, or set fixtures = "{frozen}" in a new bundle.')
        for bundle in self.bundles.values():
            for fixture in self.corpus.fixtures:
                supported_request(bundle, fixture)
            self.clients.method(bundle.target)
        self._judges.check()
        targets = [self.manifest.target(judge.target) for judge in self.manifest.judges.values() if judge.target]
        usage = Usage(certainty="final", input_tokens=1, output_tokens=1)
        for target in [*targets, *(each.target for each in self.bundles.values())] if budget.usd is not None else ():
            cost = price(usage, target.model, provider=target.provider, at=datetime.now(UTC), prices=self.meter.prices)
            if cost.status != PRICED:
                said = f"The model {target.model} has no price, so a budget in dollars cannot be kept."
                raise EvaluationError(f"{said} Give it one in the file RUNFOLD_PRICES, or set a budget in tokens.")

    def run(self) -> str | None:
        """Runs the trials that have no final result, and then the judges. Returns why it could not finish, or None."""
        self.progress(Progress(self.plan, self._done, self._spend, None))
        self._in_parallel(self._try, self._open_slots())
        if self._done < self.plan.trials:
            return self.meter.stopped or self._unanswered()
        unscored = [slot for slot, result in self._results.items() if self.plan.judges_left(result)]
        self._in_parallel(self._score, sorted(unscored, key=lambda slot: len(self._results[slot].scores)))
        is_lacking = any(self.plan.model_copy(update={"results": list(self._results.values())}).lacking_scores())
        return (self.meter.stopped or "Run it again to ask the judges again.") if is_lacking else None

    def _open_slots(self) -> list[_Slot]:
        """Returns the trials that are left. The bundles take turns in a seeded order, so neither has the quiet hour."""
        rng, slots, tried = random.Random(self.plan.seed), list[_Slot](), self._results
        for repeat in range(1, self.plan.repeats + 1):
            for fixture_id in rng.sample(list(self._fixtures), len(self._fixtures)):
                slots += [(role, fixture_id, repeat) for role in rng.sample(list(self.bundles), len(self.bundles))]
        still_open = (slot for slot in slots if slot not in tried or not tried[slot].is_final)
        return sorted(still_open, key=lambda slot: tried[slot].unanswered if slot in tried else 0)

    def _in_parallel(self, job: Callable[[_Slot], TrialResult], slots: list[_Slot]) -> None:
        """Starts the jobs in order until the meter has stopped, and saves their results on this thread."""
        waiting, running = slots[::-1], set[Future[TrialResult]]()
        try:
            while (may_start := bool(waiting) and not self.meter.stopped) or running:
                may_widen = len(running) < min(self._width, self.concurrency)
                if may_start and (not running or (may_widen and self.meter.has_room_for(len(running) + 1))):
                    running.add(in_thread(functools.partial(job, waiting.pop())))
                else:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    for each in ended:
                        self._save(each.result())
        except BaseException as error:
            self.meter.stop("It was interrupted.", halt=True)
            if running and isinstance(error, KeyboardInterrupt):
                logger.warning("Waiting for the calls in flight, which are paid for. Press Ctrl-C again to leave them.")
            wait(running)
            raise

    def _save(self, result: TrialResult) -> None:
        if result.trial.stopped_by and result.spend + result.interrupted == Spend():
            return
        results.save_result(self.ledger, self.plan, result)
        if earlier := self._results.get(slot := (result.role, result.trial.fixture_id, result.repeat)):
            self._done, self._spend = self._done - earlier.is_final, self._spend - earlier.total_spend
        self._results[slot] = result
        self._done, self._spend = self._done + result.is_final, self._spend + result.total_spend
        self.progress(Progress(self.plan, self._done, self._spend, result))
        self._width = self._width + 1 if result.is_final else 1
        silent = self._silent_bundles
        silent[result.role] = 0 if result.is_final else silent[result.role] + (not result.trial.stopped_by)
        if silent[result.role] >= _MOST_UNANSWERED:
            self.meter.stop(self._unanswered())

    def _unanswered(self) -> str:
        found = [each for each in self._results.values() if not (each.is_final or each.trial.stopped_by)]
        target = self.bundles[found[-1].role].target_name
        return f"{len(found):,} got no answer. The last, from {target}: {found[-1].trial.error}. Run it again."

    def _try(self, slot: _Slot) -> TrialResult:
        role, fixture_id, repeat = slot
        run_id, attempts = f"{self.plan.id}-{fixture_id}-{role[0]}{repeat}", list[RunView]()
        trial = self._trial(role, fixture_id, run_id)
        with contextlib.suppress(UnknownRunError):
            for attempt_id in attempt_ids(run_id):
                attempts.append(self.ledger.wait(attempt_id))
        judged = [each for each in attempts if each.verdict]
        unanswered = len(judged) - (trial.error is None)
        answered = (each.role for each in self._results.copy().values() if not each.trial.error)
        gives_up = unanswered >= _MOST_UNANSWERED and role in answered and not trial.stopped_by
        return TrialResult(
            role=role,
            repeat=repeat,
            trial=_without_content(trial, attempts[-1]),
            is_final=not trial.error or bool(trial.breaches) or gives_up,
            unanswered=unanswered,
            spend=_spend_of(judged),
            interrupted=_spend_of([each for each in attempts if not each.verdict]),
            hosts=sorted({call.host for call in attempts[-1].calls if call.host}),
        )

    def _trial(self, role: BundleRole, fixture_id: str, run_id: str) -> Trial:
        """Runs the trial, and starts it afresh if a 429 or our own output limit has stopped it."""
        bundle, labels = self.bundles[role], {"evaluation": self.plan.id, "evaluation.role": role}
        given = self.ledger, self.clients, self.manifest, bundle, self._fixtures[fixture_id]
        for _ in range(_MOST_RESTARTS):
            limit = self._output_limits[role]
            with self.meter.calls(bundle.target_name):
                trial = run_trial(*given, run_id=run_id, labels=labels, output_limit=limit or None)
            if trial.stopped_by in (None, "evaluation"):
                return trial
            self._width = 1
            if trial.stopped_by == "output_limit":
                self._output_limits[role] = max(self._output_limits[role], 2 * limit)
        self.meter.stop(f"{bundle.target_name} stopped {run_id} {_MOST_RESTARTS} times ({trial.stopped_by}).")
        return trial

    def _score(self, slot: _Slot) -> TrialResult:
        """Has the judges score a trial. One that has not answered about several trials in a row is asked no more."""
        result, twin, silent = self._results[slot], self._results.get(("baseline", *slot[1:])), self._silent_judges
        scores, ids = dict(result.scores), (result.trial.run_id, twin.trial.run_id if twin else None)
        with contextlib.suppress(TrialStopped), self.meter.calls():
            for name in (each for each in self.plan.judges_left(result) if silent[each] < _MOST_UNANSWERED):
                for _ in range(TRIES):
                    scores[name] = self._judges.score(self.manifest.judges[name], *ids, again=True)
                    if scores[name].is_final:
                        break
                silent[name] = silent[name] + 1 if scores[name].error in ("timeout", "provider") else 0
        return result.model_copy(update={"scores": scores, "judging": _spend_of(self._judges.runs_about(ids[0]))})


def _spend_of(runs: list[RunView]) -> Spend:
    unpriced = [call for run in runs for call in run.calls if call.cost.status != PRICED]
    return Spend(
        usd=sum(run.cost.usd or 0 for run in runs),
        tokens=sum((run.input_tokens or 0) + (run.output_tokens or 0) for run in runs),
        unpriced_calls=len(unpriced),
        uncounted_calls=sum(call.usage.certainty != "final" for call in unpriced),
    )


def _without_content(trial: Trial, run: RunView) -> Trial:
    """Returns the trial without what may quote a model, a tool or a provider, because results are kept for ever."""
    breaches = [GateBreach(gate=gate) for gate in dict.fromkeys(each.gate for each in trial.breaches)]
    error = trial.stopped_by and f"stopped by the {trial.stopped_by.replace('_', ' ')}"
    if trial.error and not error:
        last = run.calls[-1]
        error = f"{last.reason or last.state}{f' (HTTP {last.http_status})' if last.http_status else ''}"
    return trial.model_copy(update={"breaches": breaches, "shortfalls": [], "error": error})
