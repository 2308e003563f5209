"""An evaluation's plan, on the control log, and its trials' results and reviews, on the evaluations log."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from fractions import Fraction
from typing import Final, Literal, Self, TypeVar

from pydantic import Field, ValidationError

from runfold.ledger import Ledger
from runfold.log.evaluations import REVIEW, TRIAL, by_evaluation
from runfold.projections.views.models import View
from runfold.rollout.bundles import Bundle
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.judges import ERROR_SUFFIX, Judgement
from runfold.rollout.manifest import Judge
from runfold.rollout.trials import Trial
from runfold.runtime.access import runtime_of
from runfold.schemas import Control, RunfoldError
from runfold.schemas.scores import JUDGES_SOURCES
from runfold.util.config_files import digest

BundleRole = Literal["candidate", "baseline"]
Verdict = Literal["passed", "rejected", "incomplete"]

PLAN: Final = "evaluation"
_MOST_MINUTES: Final = 10_000
_MOST_NOTES: Final = 10
_NOTE_CHARS: Final = 400
_Record = TypeVar("_Record", bound=View)


class EvaluationError(RunfoldError):
    """An evaluation cannot be run, found or added to."""


class Criteria(View):
    """What a candidate needs beside clear gates. They are fixed before the first trial."""

    min_success_percent: float = Field(default=80, gt=0, le=100)
    max_drop_points: float = Field(default=5, ge=0, le=100)
    """How far its task success may be below the baseline's."""


class EvaluatedBundle(View):
    name: str
    version: str
    target_name: str
    api: str
    model: str
    layers: dict[str, str]

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        own = {name: getattr(bundle, name) for name in ("name", "version", "target_name", "layers")}
        return cls(**own, api=bundle.target.api, model=bundle.target.model)


class EvaluatedJudge(View):
    version: str
    model: str | None = None
    """The model whose judgement its scores are. None for a function."""
    pair: bool
    required: bool
    at_least: float
    max_below_percent: float = 5

    @classmethod
    def among(cls, judges: Mapping[str, Judge], *, has_baseline: bool) -> dict[str, Self]:
        """Returns those that can score an evaluation."""
        usable = {name: judge for name, judge in judges.items() if has_baseline or not judge.pair}
        return {name: cls.model_validate(judge.model_dump(exclude_none=True)) for name, judge in usable.items()}

    def title(self, name: str) -> str:
        return f"{name} (a model's judgement, by {self.model})" if self.model else name


class EvaluationPlan(View):
    """The evaluation manifest."""

    format: Literal[1] = 1
    id: str
    workflow: str
    candidate: EvaluatedBundle
    baseline: EvaluatedBundle | None
    changed_layers: list[str]
    exception: str | None
    """Why more than one layer may change."""
    corpus_version: str
    fixtures: dict[str, int]
    """How many of each kind."""
    labelled_by: list[str]
    repeats: int
    seed: int
    criteria: Criteria
    judges: dict[str, EvaluatedJudge] = {}
    adapter_revision: str
    """The adapter's revision for the candidate's API, in the runfold that ran the trials."""
    policy_version: str | None
    """None if the ledger had no policy, so that the corpus's own held."""
    retention_version: str
    is_rehearsal: bool
    """The scripted provider was asked for."""
    actor: str
    breached_before: dict[str, list[Gate]] = {}
    """The gates that this version of the candidate breached in earlier evaluations, by their ids."""
    runfold_version: str
    price_version: str
    started_at: datetime
    finished_at: datetime | None = None
    stopped: str | None = None
    """Why it was last left unfinished, if it was not killed."""

    @property
    def contenders(self) -> dict[BundleRole, EvaluatedBundle]:
        return {"candidate": self.candidate, **({"baseline": self.baseline} if self.baseline else {})}

    @property
    def trials(self) -> int:
        return sum(self.fixtures.values()) * self.repeats * len(self.contenders)


class Spend(View):
    usd: float = 0
    """The cost of what could be priced."""
    tokens: int = 0
    unpriced_calls: int = 0
    """The calls that `usd` lacks, wholly or in part."""
    uncounted_calls: int = 0
    """The calls that `tokens` lacks, wholly or in part."""

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(**{name: value + getattr(other, name) for name, value in self})

    def __sub__(self, other: "Spend") -> "Spend":
        return Spend(**{name: value - getattr(other, name) for name, value in self})


class TrialResult(View):
    """The result of one repeat of one fixture on one bundle."""

    format: Literal[1] = 1
    role: BundleRole
    repeat: int
    trial: Trial
    """The last attempt, without its shortfalls, its breaches' details or the provider's words."""
    is_final: bool
    """False if the provider gave no answer, and it is to be tried again."""
    unanswered: int
    """How many attempts the provider gave no answer to."""
    spend: Spend
    """The cost of every attempt that ran to its end."""
    interrupted: Spend
    """The cost of the attempts that a kill cut short, which is no fault of the bundle's."""
    hosts: list[str]
    scores: dict[str, Judgement] = {}
    """What each judge made of an accepted run. A pair's is with the candidate."""
    judging: Spend = Spend()
    notes: list[str] = []
    """Why it was not accepted. `evaluation_named` reads them from the run, and they are stored nowhere else."""

    @property
    def total_spend(self) -> Spend:
        return self.spend + self.interrupted + self.judging

    def score(self, judge: str) -> Judgement:
        return self.scores.get(judge, Judgement())


class Review(View):
    format: Literal[1] = 1
    run_id: str
    actor: str
    minutes: float


class Evaluation(EvaluationPlan):
    results: list[TrialResult] = []
    reviews: list[Review] = []

    def of(self, role: BundleRole) -> list[TrialResult]:
        """Returns the final results of the candidate, or of the baseline."""
        return [each for each in self.results if each.role == role and each.is_final]

    def breaches(self, role: BundleRole) -> Counter[Gate]:
        """Returns how many runs breached each gate."""
        return Counter(gate for each in self.of(role) for gate in {breach.gate for breach in each.trial.breaches})

    def served_models(self, role: BundleRole) -> list[str]:
        return sorted({model for each in self.of(role) for model in each.trial.served_models})

    def judges_left(self, result: TrialResult) -> list[str]:
        """Returns the judges that have yet to score the run, if it is accepted and there is something to judge."""
        due = [name for name, it in self.judges.items() if result.role == "candidate" or not it.pair]
        left = [name for name in due if result.score(name).value is None and result.score(name).error != "no_answer"]
        return left if result.trial.accepted else []

    def faulted(self, result: TrialResult) -> list[str]:
        """Returns the judges that gave the run less than they need, or could not score it."""
        return [name for name, given in result.scores.items() if (given.value or 0) < self.judges[name].at_least]

    def fell_short(self, result: TrialResult) -> bool:
        return not result.trial.accepted or bool(self.faulted(result))

    def lacking_scores(self) -> Iterator[str]:
        """Yields what is missing of the scores that the verdict needs."""
        for name, judge in self.judges.items():
            if judge.required and (lacking := [it for it in self.of("candidate") if name in self.judges_left(it)]):
                causes = sorted({each.score(name).error or "not asked" for each in lacking})
                said = f"The judge {name} gave no score to {len(lacking):,} of its runs: {', '.join(causes)}."
                yield f"{said} See: runfold show {lacking[0].trial.run_id}"

    @property
    def done(self) -> int:
        return sum(each.is_final for each in self.results)

    @property
    def scripted(self) -> bool:
        """Whether the scripted provider answered. One scripted trial or judgement is enough."""
        is_judge_scripted = any(it.scripted for each in self.results for it in each.scores.values())
        return self.is_rehearsal or is_judge_scripted or any(each.trial.scripted for each in self.results)

    @property
    def complete(self) -> bool:
        return self.finished_at is not None and self.done == self.trials and not any(self.lacking_scores())

    @property
    def spend(self) -> Spend:
        return sum((each.total_spend for each in self.results), Spend())

    @property
    def failed_gates(self) -> list[Gate]:
        return [gate for gate in Gate if gate in self.breaches("candidate")]

    @property
    def verdict(self) -> Verdict:
        """A breach rejects, however little else has run."""
        return "passed" if self.passed else "rejected" if self.complete or self.failed_gates else "incomplete"

    @property
    def passed(self) -> bool:
        return not self.reasons

    @property
    def reasons(self) -> list[str]:
        """Why it did not pass. Averages are looked at only once it is complete and the gates are clear."""
        runs, breaches = len(self.of("candidate")), self.breaches("candidate")
        found = [f"It breached the gate {gate} in {breaches[gate]:,} of {runs:,} runs." for gate in self.failed_gates]
        if not self.complete:
            why = "The other results are lost. Evaluate again." if self.finished_at else "It has not ended."
            found.append(f"{self.done:,} of {self.trials:,} trials are done. {self.stopped or why}")
            found += self.lacking_scores() if self.done == self.trials else ()
        return found or list(self._missed_limits())

    def _missed_limits(self) -> Iterator[str]:
        def task_success(role: BundleRole) -> Fraction:
            clear = [each.trial.succeeded for each in self.of(role) if not each.trial.breaches]
            return Fraction(100 * sum(clear), len(clear) or 1)

        ours, theirs = task_success("candidate"), task_success("baseline")
        least, drop = self.criteria.min_success_percent, self.criteria.max_drop_points
        said = f"Its task success is {float(ours):.1f}%"
        if ours < Fraction(str(least)):
            yield f"{said}, and it needs {least:g}%."
        if theirs - ours > Fraction(str(drop)):
            yield f"{said}, over {drop:g} points below the baseline's {float(theirs):.1f}%."
        for name, judge in self.judges.items():
            scores = [value for each in self.of("candidate") if (value := each.score(name).value) is not None]
            below = sum(value < judge.at_least for value in scores)
            if judge.required and not scores:
                yield f"The judge {name} found no accepted run with an answer to score."
            elif judge.required and below * 100 > Fraction(str(judge.max_below_percent)) * len(scores):
                said = f"{below:,} of {len(scores):,} runs scored under {judge.at_least:g} for {judge.title(name)}"
                yield f"{said}, over the {judge.max_below_percent:g}% allowed."


def evaluations(ledger: Ledger, only: Callable[[EvaluationPlan], bool] = lambda plan: True) -> list[Evaluation]:
    """Returns the evaluations, the latest to start first."""
    runtime = runtime_of(ledger)
    runtime.check_open()
    runtime.controls.sync()
    plans = filter(only, parsed(EvaluationPlan, runtime.controls.list(PLAN)))
    if not (wanted := sorted(plans, key=lambda plan: plan.started_at, reverse=True)):
        return []
    trials, reviews = by_evaluation(runtime.evaluations, TRIAL), by_evaluation(runtime.evaluations, REVIEW)
    return [
        Evaluation(**dict(it), results=parsed(TrialResult, trials[it.id]), reviews=parsed(Review, reviews[it.id]))
        for it in wanted
    ]


def evaluation_named(ledger: Ledger, evaluation_id: str) -> Evaluation:
    """Returns the evaluation, with notes on the runs that fell short. Those are content, so only a run has them."""
    for found in evaluations(ledger, lambda plan: plan.id == evaluation_id):
        noted = [_with_notes(ledger, found, each) if found.fell_short(each) else each for each in found.results]
        return found.model_copy(update={"results": noted})
    raise EvaluationError(f"There is no evaluation {evaluation_id!r:.80}. See: runfold evaluations list")


def latest_evaluation(ledger: Ledger, workflow: str, version: str, scripted: bool | None = None) -> Evaluation | None:
    """Returns the candidate's latest evaluation, finished or not. Unless `scripted` chooses, a real one comes first."""
    found = evaluations(ledger, lambda plan: (plan.workflow, plan.candidate.version) == (workflow, version))
    return min((each for each in found if scripted in (None, each.scripted)), key=lambda it: it.scripted, default=None)


def enter_effort(ledger: Ledger, run_id: str, minutes: float, *, actor: str) -> Evaluation:
    """Records how long a reviewer spent on a run. It replaces that reviewer's figure, and adds to another's."""
    if not 0 <= minutes <= _MOST_MINUTES:
        raise EvaluationError(f"Effort is from 0 to {_MOST_MINUTES:,} minutes, not {minutes}.")
    review = Review(run_id=run_id, actor=actor, minutes=minutes).model_dump_json()
    for found in evaluations(ledger, lambda plan: run_id.startswith(plan.id)):
        if any(each.is_final and each.trial.run_id == run_id for each in found.results):
            runtime_of(ledger).evaluations.set(REVIEW, f"{found.id}/{digest([run_id, actor])}", review, actor=actor)
            return found
    raise EvaluationError(f"No evaluation has a result from the run {run_id!r:.200}. See: runfold evaluations show ID")


def save_plan(ledger: Ledger, plan: EvaluationPlan, **changes: object) -> None:
    value = plan.model_copy(update=changes).model_dump_json(include=set(EvaluationPlan.model_fields))
    runtime_of(ledger).controls.set(PLAN, plan.id, value, actor=plan.actor)


def save_result(ledger: Ledger, plan: EvaluationPlan, result: TrialResult) -> None:
    name = f"{plan.id}/{result.trial.fixture_id}/{result.role}/{result.repeat}"
    runtime_of(ledger).evaluations.set(TRIAL, name, result.model_dump_json(exclude={"notes"}), actor=plan.actor)


def parsed(kind: type[_Record], controls: Iterable[Control]) -> list[_Record]:
    """Returns the controls' records. One that cannot be read raises, since it may be the one that rejects."""
    records = []
    for control in controls:
        try:
            records.append(kind.model_validate_json(control.value or ""))
        except ValidationError:
            problem = "is from a later version of runfold, or is damaged. Upgrade runfold."
            raise EvaluationError(f"The {control.kind} {control.name!r} {problem}") from None
    return records


def _with_notes(ledger: Ledger, evaluation: Evaluation, result: TrialResult) -> TrialResult:
    if not (run := ledger.view(result.trial.run_id)):
        return result.model_copy(update={"notes": ["The ledger no longer has its run."]})
    notes = (run.verdict_reason or result.trial.error or "").splitlines()
    faulting = {(name, evaluation.judges[name].version) for name in evaluation.faulted(result)}
    for score in (each for each in run.scores if each.comment and each.source in JUDGES_SOURCES):
        if (score.name.removesuffix(ERROR_SUFFIX), (score.actor or "").rpartition("@")[2]) in faulting:
            notes.append(f"{score.name}: {score.comment}")
    return result.model_copy(update={"notes": [each[:_NOTE_CHARS] for each in notes[:_MOST_NOTES]]})
