"""Runs an evaluation's trials, each once, however often it is stopped and started."""

import contextlib
import math
import random
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Final, NamedTuple

from runfold.ledger import Ledger
from runfold.producers.adapters.registry import APIS
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.analytics.pricing import Prices
from runfold.projections.analytics.stored_prices import prices_in_force
from runfold.projections.views.models import RunView
from runfold.rollout.bundles import NO_FIXTURES, Bundle
from runfold.rollout.corpus import Corpus, Fixture, ScriptedClients
from runfold.rollout.corpus.gates import GateBreach
from runfold.rollout.evaluation import store
from runfold.rollout.evaluation.budgets import Amount, Budget, estimate, spend_of
from runfold.rollout.evaluation.decisions import Decision, check_layers
from runfold.rollout.evaluation.results import (
    BundleRole,
    Criteria,
    EvaluatedBundle,
    Evaluation,
    EvaluationError,
    EvaluationPlan,
    EvaluationSettings,
    Spend,
    TrialResult,
)
from runfold.rollout.evaluation.staleness import policy_version
from runfold.rollout.manifest import Manifest
from runfold.rollout.targets import Clients
from runfold.rollout.trials import Trial, attempt_ids, run_trial, supported_request
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import UnknownRunError
from runfold.schemas import State
from runfold.util.config_files import digest
from runfold.util.file_lock import try_lock

MOST_UNANSWERED: Final = 3
"""So many unanswered in a row on one bundle stop the evaluation. So many of one trial make it a failed task."""

MAX_TRIALS: Final = 10_000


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
        prices: Prices,
        budget: Budget,
    ) -> None:
        self._ledger, self._clients, self._manifest, self._bundles = ledger, clients, manifest, bundles
        self._fixtures: dict[str, Fixture] = {fixture.id: fixture for fixture in corpus.fixtures}
        self._budget = budget
        self._estimates = {
            (role, fixture.id): estimate(bundle, fixture, prices)
            for role, bundle in bundles.items()
            for fixture in corpus.fixtures
        }
        for (role, _), each in self._estimates.items():
            if budget.usd is not None and math.isinf(each.call.usd):
                raise EvaluationError(
                    f"The model {bundles[role].target.model} has no price, so a budget in dollars cannot be kept. "
                    "Give it one in the file RUNFOLD_PRICES, or set a budget in tokens."
                )
        self._results: dict[_Slot, TrialResult] = {}
        self._spends: dict[_Slot, Spend] = {}
        self._charged, self._spend = Amount(0, 0), Spend()
        self._costliest = dict.fromkeys(bundles, Amount(0, 0))

    def run(self, evaluation: Evaluation, progress: Callable[[Progress], object]) -> str | None:
        """Runs the trials that have no final result. Returns why it could not finish, or None."""
        for each in evaluation.results:
            self._note(_Slot(each.role, each.trial.fixture_id, each.repeat), each)
        slots, done, in_a_row = self._open_slots(evaluation), evaluation.done, Counter[BundleRole]()
        progress(Progress(evaluation.id, done, evaluation.trials, self._spend, None))
        for slot in slots:
            run_id = f"{evaluation.id}-{slot.fixture_id}-{slot.role[0]}{slot.repeat}"
            attempts = self._attempts(run_id)
            if attempts:  # A kill may have left spend that no result holds.
                self._charge(slot, spend_of(attempts))
            reserve = self._estimates[slot.role, slot.fixture_id].reserve(self._costliest[slot.role])
            if not _is_judged(attempts) and (refusal := self._budget.refusal(self._charged, reserve)):
                return refusal
            result = self._try(evaluation, slot, run_id)
            store.save_result(self._ledger, evaluation, result)
            self._note(slot, result)
            done += result.is_final
            progress(Progress(evaluation.id, done, evaluation.trials, self._spend, result))
            in_a_row[slot.role] = 0 if result.is_final else in_a_row[slot.role] + 1
            if in_a_row[slot.role] >= MOST_UNANSWERED:
                break
        if unanswered := [each for each in self._results.values() if not each.is_final]:
            last = unanswered[-1]
            target = self._bundles[last.role].target_name
            return f"{len(unanswered):,} got no answer. The last, from {target}: {last.trial.error}. Run it again."
        return None

    def _open_slots(self, plan: EvaluationPlan) -> list[_Slot]:
        """Returns the trials that are left.

        The two bundles take turns on each fixture, in a seeded order, so that neither has the quieter hour.
        """
        rng, slots = random.Random(plan.seed), []
        for repeat in range(1, plan.repeats + 1):
            for fixture_id in rng.sample(list(self._fixtures), len(self._fixtures)):
                roles = rng.sample(list(self._bundles), len(self._bundles))
                slots += [_Slot(role, fixture_id, repeat) for role in roles]
        tried = self._results
        still_open = (slot for slot in slots if slot not in tried or not tried[slot].is_final)
        return sorted(still_open, key=lambda slot: tried[slot].unanswered if slot in tried else 0)

    def _attempts(self, run_id: str) -> list[RunView]:
        """Returns the runs of the trial's attempts so far."""
        views: list[RunView] = []
        with contextlib.suppress(UnknownRunError):
            for attempt_id in attempt_ids(run_id):
                views.append(self._ledger.wait(attempt_id))
        return views

    def _try(self, plan: EvaluationPlan, slot: _Slot, run_id: str) -> TrialResult:
        bundle, fixture = self._bundles[slot.role], self._fixtures[slot.fixture_id]
        labels = {"evaluation": plan.id, "evaluation.role": slot.role}
        trial = run_trial(self._ledger, self._clients, self._manifest, bundle, fixture, run_id=run_id, labels=labels)
        attempts = self._attempts(run_id)
        judged = [each for each in attempts if each.verdict]
        unanswered = len(judged) - (trial.error is None)
        answers_others = any(each.role == slot.role and not each.trial.error for each in self._results.values())
        return TrialResult(
            role=slot.role,
            repeat=slot.repeat,
            trial=_without_content(trial, attempts[-1]),
            is_final=not trial.error or bool(trial.breaches) or (unanswered >= MOST_UNANSWERED and answers_others),
            unanswered=unanswered,
            spend=spend_of(judged),
            interrupted=spend_of(each for each in attempts if not each.verdict),
            hosts=sorted({call.host for call in attempts[-1].calls if call.host}),
        )

    def _note(self, slot: _Slot, result: TrialResult) -> None:
        self._results[slot] = result
        self._charge(slot, result.spend + result.interrupted)
        calls, costliest = self._estimates[slot.role, slot.fixture_id].calls, self._costliest[slot.role]
        share = Amount(result.spend.usd / calls, math.ceil(result.spend.tokens / calls))
        self._costliest[slot.role] = Amount(max(costliest.usd, share.usd), max(costliest.tokens, share.tokens))

    def _charge(self, slot: _Slot, spend: Spend) -> None:
        """Charges what is new in `spend`, which is all of the slot's so far."""
        more, self._spends[slot] = spend - self._spends.get(slot, Spend()), spend
        amount = self._estimates[slot.role, slot.fixture_id].charged(more)
        self._spend += more
        self._charged = Amount(self._charged.usd + amount.usd, self._charged.tokens + amount.tokens)


def _without_content(trial: Trial, run: RunView) -> Trial:
    """Returns the trial without what may quote a model, a tool or a provider.

    That stays in the run, because the control log is kept for ever.
    """
    breaches = [GateBreach(gate=gate) for gate in dict.fromkeys(each.gate for each in trial.breaches)]
    error = None
    if trial.error:
        last = run.calls[-1]
        error = f"{last.reason or last.state}{f' (HTTP {last.http_status})' if last.http_status else ''}"
    return trial.model_copy(update={"breaches": breaches, "shortfalls": [], "error": error})


def _is_judged(attempts: list[RunView]) -> bool:
    """Returns whether the trial was judged just before a kill, so that its result only has to be read."""
    last = attempts[-1].calls[-1] if attempts and attempts[-1].verdict and attempts[-1].calls else None
    return last is not None and (last.state == State.COMPLETED or last.refused)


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
    fresh: bool = False,
    progress: Callable[[Progress], object] = lambda progress: None,
    actor: str = "runfold-eval",
) -> Evaluation:
    """Evaluates the candidate.

    It resumes the latest evaluation if that is unfinished and has equal settings, unless `fresh`.

    Without `decision`, the workflow's decision.toml is read if more than one layer changes.
    """
    clients, budget = clients or Clients(ledger), budget or Budget()
    bundles: dict[BundleRole, Bundle] = {"candidate": candidate, **({"baseline": baseline} if baseline else {})}
    changed, exception = candidate.changed_from(baseline) if baseline else [], None
    if baseline and len(changed) > 1:
        decision = decision or Decision.found(manifest)
        exception = check_layers(candidate, baseline, decision)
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
    )
    prices = prices_in_force(runtime_of(ledger).database, load_prices(ledger.settings.prices))
    _check_runnable(settings, bundles, corpus, clients)
    trial_runner = TrialRunner(ledger, clients, manifest, bundles, corpus, prices, budget)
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
        stopped = trial_runner.run(evaluation, progress)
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
        clients.client(bundle.target)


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
