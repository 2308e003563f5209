"""Runs an evaluation's trials, each once, however often it is stopped and started."""

import contextlib
import functools
import logging
import random
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Final, NamedTuple, TypeVar

from runfold.ledger import Ledger
from runfold.producers.adapters.registry import APIS
from runfold.projections.analytics.costs import PRICED
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.analytics.pricing import Prices, PricingContext
from runfold.projections.analytics.stored_prices import prices_in_force
from runfold.projections.views.models import RunView
from runfold.rollout.bundles import NO_FIXTURES, Bundle
from runfold.rollout.corpus import Corpus, ScriptedClients
from runfold.rollout.corpus.gates import GateBreach
from runfold.rollout.corpus.player import supported_request
from runfold.rollout.evaluation import store
from runfold.rollout.evaluation.budgets import Budget, Meter, Rate
from runfold.rollout.evaluation.decisions import Decision, check_layers
from runfold.rollout.evaluation.results import (
    BundleRole,
    Criteria,
    EvaluatedBundle,
    EvaluatedJudge,
    Evaluation,
    EvaluationError,
    EvaluationSettings,
    Spend,
    TrialResult,
)
from runfold.rollout.evaluation.staleness import policy_version
from runfold.rollout.judges import TRIES, Judges
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.drift import as_served
from runfold.rollout.targets import Clients, Target
from runfold.rollout.trials import Trial, TrialStopped, attempt_ids, run_trial
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import UnknownRunError
from runfold.runtime.spend.amounts import ASSUMED_OUTPUT_TOKENS
from runfold.schemas import Usage
from runfold.util.config_files import choices, digest
from runfold.util.file_lock import try_lock
from runfold.workflows.invocation import in_thread

logger: Final = logging.getLogger("runfold")

MOST_UNANSWERED: Final = 3
"""So many unanswered in a row on one bundle stop the evaluation. So many of one trial make it a failed task."""

MOST_RESTARTS: Final = 10
"""A trial that limits have stopped so often in one invocation stops the evaluation."""

MAX_TRIALS: Final = 10_000
MAX_CONCURRENCY: Final = 64

_SILENT: Final = ("timeout", "provider")
_Result = TypeVar("_Result")


class Progress(NamedTuple):
    evaluation_id: str
    done: int
    total: int
    spend: Spend
    result: TrialResult | None
    """None once, before the first trial that `evaluate` runs."""


class _Slot(NamedTuple):
    role: BundleRole
    fixture_id: str
    repeat: int


class TrialRunner:
    def __init__(
        self,
        ledger: Ledger,
        clients: Clients,
        manifest: Manifest,
        bundles: dict[BundleRole, Bundle],
        corpus: Corpus,
        evaluation: Evaluation,
        meter: Meter,
        concurrency: int,
    ) -> None:
        self._ledger, self._clients, self._manifest, self._bundles = ledger, clients, manifest, bundles
        self._fixtures, self._plan = {fixture.id: fixture for fixture in corpus.fixtures}, evaluation
        self._meter, self._concurrency = meter, concurrency
        self._judges, self._unanswered_by = Judges(ledger, manifest, clients, scripted=True), Counter[str]()
        self._results = {_Slot(each.role, each.trial.fixture_id, each.repeat): each for each in evaluation.results}
        self._answering = {each.role for each in evaluation.results if not each.trial.error}
        self._output_limits = dict.fromkeys(bundles, ASSUMED_OUTPUT_TOKENS) if meter.budget != Budget() else {}
        """A call without a limit has no worst case, so under a budget it gets this one, which grows as needed."""
        self._width = 1
        """It grows with each answer and falls back with each failure, so that an outage or a bad key costs little."""

    def run(self, progress: Callable[[Progress], object]) -> str | None:
        """Runs the trials that have no final result. Returns why it could not finish, or None."""
        plan, in_a_row = self._plan, Counter[BundleRole]()
        done, spend = plan.done, plan.spend

        def note(result: TrialResult) -> None:
            nonlocal done, spend
            if result.trial.stopped_by and result.spend + result.interrupted == Spend():
                return
            store.save_result(self._ledger, plan, result)
            if earlier := self._results.get(slot := _Slot(result.role, result.trial.fixture_id, result.repeat)):
                spend, done = spend - earlier.total_spend, done - earlier.is_final
            self._results[slot], done, spend = result, done + result.is_final, spend + result.total_spend
            progress(Progress(plan.id, done, plan.trials, spend, result))
            self._width = self._width + 1 if result.is_final else 1
            in_a_row[slot.role] = 0 if result.is_final else in_a_row[slot.role] + (not result.trial.stopped_by)
            if in_a_row[slot.role] >= MOST_UNANSWERED:
                self._meter.stop(self._unanswered() or "")

        progress(Progress(plan.id, done, plan.trials, spend, None))
        self._in_parallel((functools.partial(self._try, slot) for slot in self._open_slots()), note)
        if done < plan.trials:
            return self._meter.stopped or self._unanswered()
        unscored = sorted(filter(self._judges_left, self._results), key=lambda slot: len(self._results[slot].scores))
        self._in_parallel((functools.partial(self._score, slot) for slot in unscored), note)
        is_lacking = any(plan.model_copy(update={"results": list(self._results.values())}).lacking_scores())
        return (self._meter.stopped or "Run it again to ask the judges again.") if is_lacking else None

    def _judges_left(self, slot: _Slot) -> list[str]:
        return [name for name in self._plan.judges if self._plan.lacks_score(self._results[slot], name)]

    def _score(self, slot: _Slot) -> TrialResult:
        """Has the judges score a trial. One that has not answered about several trials in a row is asked no more."""
        result, twin = self._results[slot], self._results.get(slot._replace(role="baseline"))
        scores, ids = dict(result.scores), (result.trial.run_id, twin.trial.run_id if twin else None)
        with contextlib.suppress(TrialStopped), self._meter.calls():
            for name in (each for each in self._judges_left(slot) if self._unanswered_by[each] < MOST_UNANSWERED):
                for _ in range(TRIES):
                    scores[name] = given = self._judges.score(self._manifest.judges[name], *ids, again=True)
                    if given.is_final:
                        break
                self._unanswered_by[name] = self._unanswered_by[name] + 1 if given.error in _SILENT else 0
        runs = self._judges.runs_about(result.trial.run_id)
        return result.model_copy(update={"scores": scores, "judging": _spend_of(runs)})

    def _unanswered(self) -> str | None:
        if not (found := [each for each in self._results.values() if not (each.is_final or each.trial.stopped_by)]):
            return None
        target = self._bundles[found[-1].role].target_name
        return f"{len(found):,} got no answer. The last, from {target}: {found[-1].trial.error}. Run it again."

    def _in_parallel(self, jobs: Iterable[Callable[[], _Result]], on_result: Callable[[_Result], None]) -> None:
        """Starts the jobs in order until the meter has stopped, and calls `on_result` on this thread."""
        waiting, running = iter(jobs), set[Future[_Result]]()
        try:
            while True:
                wanted = len(running) + 1
                has_room = wanted <= min(self._width, self._concurrency) and self._meter.has_room_for(wanted)
                if (has_room or not running) and not self._meter.stopped and (job := next(waiting, None)):
                    running.add(in_thread(job))
                elif not running:
                    return
                else:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    for each in ended:
                        on_result(each.result())
        except BaseException as error:
            self._meter.stop("It was interrupted.", halt=True)
            if running and isinstance(error, KeyboardInterrupt):
                logger.warning("Waiting for the calls in flight, which are paid for. Press Ctrl-C again to leave them.")
            wait(running)
            raise

    def _open_slots(self) -> list[_Slot]:
        """Returns the trials that are left.

        The two bundles take turns on each fixture, in a seeded order, so that neither has the quieter hour.
        """
        rng, slots, tried = random.Random(self._plan.seed), [], self._results
        for repeat in range(1, self._plan.repeats + 1):
            for fixture_id in rng.sample(list(self._fixtures), len(self._fixtures)):
                roles = rng.sample(list(self._bundles), len(self._bundles))
                slots += [_Slot(role, fixture_id, repeat) for role in roles]
        still_open = (slot for slot in slots if slot not in tried or not tried[slot].is_final)
        return sorted(still_open, key=lambda slot: tried[slot].unanswered if slot in tried else 0)

    def _try(self, slot: _Slot) -> TrialResult:
        trial = self._trial(slot, run_id := f"{self._plan.id}-{slot.fixture_id}-{slot.role[0]}{slot.repeat}")
        attempts: list[RunView] = []
        with contextlib.suppress(UnknownRunError):
            for attempt_id in attempt_ids(run_id):
                attempts.append(self._ledger.wait(attempt_id))
        judged = [each for each in attempts if each.verdict]
        unanswered = len(judged) - (trial.error is None)
        if not trial.error:
            self._answering.add(slot.role)
        gives_up = unanswered >= MOST_UNANSWERED and slot.role in self._answering and not trial.stopped_by
        return TrialResult(
            role=slot.role,
            repeat=slot.repeat,
            trial=_without_content(trial, attempts[-1]),
            is_final=not trial.error or bool(trial.breaches) or gives_up,
            unanswered=unanswered,
            spend=_spend_of(judged),
            interrupted=_spend_of([each for each in attempts if not each.verdict]),
            hosts=sorted({call.host for call in attempts[-1].calls if call.host}),
        )

    def _trial(self, slot: _Slot, run_id: str) -> Trial:
        """Runs the trial, and starts it afresh if a 429 or our own output limit has stopped it."""
        bundle, labels = self._bundles[slot.role], {"evaluation": self._plan.id, "evaluation.role": slot.role}
        given = self._ledger, self._clients, self._manifest, bundle, self._fixtures[slot.fixture_id]
        for _ in range(MOST_RESTARTS):
            limit = self._output_limits.get(slot.role)
            with self._meter.calls(bundle.target_name):
                trial = run_trial(*given, run_id=run_id, labels=labels, output_limit=limit)
            if trial.stopped_by in (None, "evaluation"):
                return trial
            self._width = 1
            if limit and trial.stopped_by == "output_limit":
                self._output_limits[slot.role] = max(self._output_limits[slot.role], 2 * limit)
        self._meter.stop(f"{bundle.target_name} stopped {run_id} {MOST_RESTARTS} times ({trial.stopped_by}).")
        return trial


def _spend_of(runs: list[RunView]) -> Spend:
    unpriced = [call for run in runs for call in run.calls if call.cost.status != PRICED]
    return Spend(
        usd=sum(run.cost.usd or 0 for run in runs),
        tokens=sum((run.input_tokens or 0) + (run.output_tokens or 0) for run in runs),
        unpriced_calls=len(unpriced),
        uncounted_calls=sum(call.usage.certainty != "final" for call in unpriced),
    )


def _without_content(trial: Trial, run: RunView) -> Trial:
    """Returns the trial without what may quote a model, a tool or a provider.

    That stays in the run, because results are kept for ever.
    """
    breaches = [GateBreach(gate=gate) for gate in dict.fromkeys(each.gate for each in trial.breaches)]
    error = trial.stopped_by and f"stopped by the {trial.stopped_by.replace('_', ' ')}"
    if trial.error and not error:
        last = run.calls[-1]
        error = f"{last.reason or last.state}{f' (HTTP {last.http_status})' if last.http_status else ''}"
    return trial.model_copy(update={"breaches": breaches, "shortfalls": [], "error": error})


def evaluate(
    ledger: Ledger,
    manifest: Manifest,
    candidate: Bundle,
    baseline: Bundle | None,
    corpus: Corpus,
    *,
    clients: Clients | None = None,
    decision: Decision | None = None,
    repeats: int = 1,
    seed: int = 0,
    criteria: Criteria | None = None,
    budget: Budget | None = None,
    concurrency: int = 4,
    rates: Mapping[str, Rate] | None = None,
    fresh: bool = False,
    progress: Callable[[Progress], object] = lambda progress: None,
    actor: str = "runfold-eval",
) -> Evaluation:
    """Evaluates the candidate.

    It resumes the latest evaluation if that is unfinished and has equal settings, unless `fresh`.

    Without `decision`, the workflow's decision.toml is read if more than one layer changes. `rates` are by the names
    of targets. They and `concurrency` may differ when an evaluation is resumed.
    """
    clients, budget, rates = clients or Clients(ledger), budget or Budget(), rates or {}
    candidate = as_served(ledger, candidate, scripted=isinstance(clients, ScriptedClients))
    baseline = baseline and as_served(ledger, baseline, scripted=isinstance(clients, ScriptedClients))
    bundles: dict[BundleRole, Bundle] = {"candidate": candidate, **({"baseline": baseline} if baseline else {})}
    changed, exception = candidate.changed_from(baseline) if baseline else [], None
    if baseline and len(changed) > 1:
        exception = check_layers(candidate, baseline, decision or Decision.found(manifest))
    settings = EvaluationSettings(
        workflow=manifest.workflow,
        candidate=EvaluatedBundle.of(candidate),
        baseline=EvaluatedBundle.of(baseline) if baseline else None,
        changed_layers=changed,
        corpus_version=corpus.version,
        fixtures=Counter(fixture.kind.value for fixture in corpus.fixtures),
        labelled_by=corpus.labelled_by,
        repeats=repeats,
        seed=seed,
        criteria=criteria or Criteria(),
        adapter_revision=APIS[candidate.target.api].revision,
        policy_version=policy_version(ledger, manifest.workflow),
        retention_version=manifest.retention_version,
        is_rehearsal=isinstance(clients, ScriptedClients),
        judges=EvaluatedJudge.among(manifest.judges, has_baseline=bool(baseline)),
    )
    prices = prices_in_force(runtime_of(ledger).database, load_prices(ledger.settings.prices))
    _check_runnable(settings, bundles, corpus, clients)
    Judges(ledger, manifest, clients).check()
    targets = [manifest.target(judge.target) for judge in manifest.judges.values() if judge.target]
    _check_limits(manifest, [*targets, *(each.target for each in bundles.values())], prices, budget, concurrency, rates)
    with _exclusive(ledger, settings):
        evaluation = None if fresh else _unfinished(ledger, settings)
        evaluation = evaluation or Evaluation(
            **dict(settings),
            id=f"ev-{secrets.token_hex(5)}",
            actor=actor,
            exception=str(exception) if exception else None,
            breached_before={
                each.id: each.failed_gates
                for each in store.evaluations(ledger, manifest.workflow)
                if each.failed_gates and _subject(each) == _subject(settings)
            },
            runfold_version=version("runfold"),
            price_version=prices.version,
            started_at=datetime.now(UTC),
        )
        store.save_plan(ledger, evaluation.model_copy(update={"stopped": None}))
        meter = Meter(evaluation, manifest, budget, rates, prices, runtime_of(ledger).spend.totals)
        stopped = TrialRunner(ledger, clients, manifest, bundles, corpus, evaluation, meter, concurrency).run(progress)
        end = {"stopped": stopped, "finished_at": None if stopped else datetime.now(UTC)}
        store.save_plan(ledger, evaluation.model_copy(update=end))
    return store.evaluation_named(ledger, evaluation.id)


def _check_runnable(
    settings: EvaluationSettings, bundles: dict[BundleRole, Bundle], corpus: Corpus, clients: Clients
) -> None:
    """Raises for all that would stop the evaluation halfway, before anything is paid."""
    candidate = bundles["candidate"]
    if not 0 < settings.trials <= MAX_TRIALS:
        raise EvaluationError(f"That makes {settings.trials:,} trials, and an evaluation has from 1 to {MAX_TRIALS:,}.")
    if candidate.fixtures not in (corpus.version, NO_FIXTURES):
        raise EvaluationError(
            f"The bundle {candidate.name} names the fixtures {candidate.fixtures}, and the corpus is {corpus.version}. "
            f'Restore that corpus, or set fixtures = "{corpus.version}" in a new bundle.'
        )
    for bundle in bundles.values():
        for fixture in corpus.fixtures:
            supported_request(bundle, fixture)
        clients.method(bundle.target)


def _check_limits(
    manifest: Manifest,
    targets: Iterable[Target],
    prices: Prices,
    budget: Budget,
    concurrency: int,
    rates: Mapping[str, Rate],
) -> None:
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise EvaluationError(f"The concurrency is from 1 to {MAX_CONCURRENCY}, not {concurrency}.")
    for name in rates.keys() - manifest.targets.keys():
        raise EvaluationError(f"A rate is for the target {name!r:.80}. {choices(name, manifest.targets)}")
    usage = Usage(certainty="final", input_tokens=1, output_tokens=1)
    for target in targets if budget.usd is not None else ():
        context = PricingContext(target.provider, target.model, datetime.now(UTC))
        if prices.parts(usage, context)[0].cost.status != PRICED:
            raise EvaluationError(
                f"The model {target.model} has no price, so a budget in dollars cannot be kept. "
                "Give it one in the file RUNFOLD_PRICES, or set a budget in tokens."
            )


@contextlib.contextmanager
def _exclusive(ledger: Ledger, settings: EvaluationSettings) -> Iterator[None]:
    """Locks the evaluation.

    A second process would take the first one's open trial for an interrupted one. A kill frees the lock.
    """
    with try_lock(ledger.settings.dir / f"evaluation-{digest(_subject(settings))}.lock") as is_ours:
        if not is_ours:
            raise EvaluationError(f"{settings.candidate.name} is being evaluated already. Wait for that to end.")
        yield


def _subject(settings: EvaluationSettings) -> tuple[str, str, bool]:
    return settings.workflow, settings.candidate.version, settings.is_rehearsal


def _unfinished(ledger: Ledger, settings: EvaluationSettings) -> Evaluation | None:
    for plan in store.plans(ledger):
        if _subject(plan) == _subject(settings):
            is_alike = all(getattr(plan, name) == value for name, value in settings)
            return store.evaluation_named(ledger, plan.id) if is_alike and not plan.finished_at else None
    return None
