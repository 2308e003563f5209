"""What an evaluation set out to do, what came of each trial, and the verdict that follows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from fractions import Fraction
from typing import Final, Literal, Self

from pydantic import Field, computed_field

from runfold.projections.views.models import RunView, View
from runfold.rollout.bundles import Bundle
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.judges import ERROR_SUFFIX, Judgement
from runfold.rollout.manifest import Judge
from runfold.rollout.trials import Trial
from runfold.schemas import RunfoldError
from runfold.schemas.scores import JUDGES_SOURCES

BundleRole = Literal["candidate", "baseline"]

SCRIPTED_NOTE: Final = "The scripted provider answered. This shows that the machinery works, and nothing of any model."


class EvaluationError(RunfoldError):
    """An evaluation cannot be run, found or added to."""


class EvaluationVerdict(StrEnum):
    PASSED = "passed"
    REJECTED = "rejected"
    INCOMPLETE = "incomplete"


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
        return cls(
            name=bundle.name,
            version=bundle.version,
            target_name=bundle.target_name,
            api=bundle.target.api,
            model=bundle.target.model,
            layers=bundle.layers,
        )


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


class EvaluationSettings(View):
    """What an evaluation is run with. An unfinished one is resumed only under equal settings."""

    workflow: str
    candidate: EvaluatedBundle
    baseline: EvaluatedBundle | None
    changed_layers: list[str]
    corpus_version: str
    fixtures: dict[str, int]
    """How many of each kind."""
    labelled_by: list[str]
    repeats: int
    seed: int
    criteria: Criteria
    adapter_revision: str
    """The adapter's revision for the candidate's API, in the runfold that ran the trials."""
    policy_version: str | None
    """None if the ledger had no policy, so that the corpus's own held."""
    retention_version: str
    is_rehearsal: bool
    """The scripted provider was asked for."""
    judges: dict[str, EvaluatedJudge] = {}

    @property
    def contenders(self) -> dict[BundleRole, EvaluatedBundle]:
        return {"candidate": self.candidate, **({"baseline": self.baseline} if self.baseline else {})}

    @property
    def trials(self) -> int:
        return sum(self.fixtures.values()) * self.repeats * len(self.contenders)

    def judge_changes(self, judges: Mapping[str, Judge]) -> Iterator[str]:
        """Yields why the verdict says nothing of a judge that is required today."""
        for name, judge in EvaluatedJudge.among(judges, has_baseline=bool(self.baseline)).items():
            if judge.required and judge != self.judges.get(name):
                yield f"The judge {name} {'or its limit has changed' if name in self.judges else 'is new'}."


class EvaluationPlan(EvaluationSettings):
    """The evaluation manifest."""

    format: Literal[1] = 1
    id: str
    actor: str
    exception: str | None
    """Why more than one layer may change."""
    breached_before: dict[str, list[Gate]] = {}
    """The gates that this version of the candidate breached in earlier evaluations, by their ids."""
    runfold_version: str
    price_version: str
    started_at: datetime
    finished_at: datetime | None = None
    stopped: str | None = None
    """Why it was last left unfinished, if it was not killed."""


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


class Review(View):
    format: Literal[1] = 1
    run_id: str
    actor: str
    minutes: float


def task_success(results: Sequence[TrialResult]) -> Fraction | None:
    """Returns the share of runs that did the task, among those that cleared every gate."""
    clear = [each.trial.succeeded for each in results if not each.trial.breaches]
    return Fraction(sum(clear), len(clear)) if clear else None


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

    def scores(self, role: BundleRole, judge: str) -> list[tuple[TrialResult, float]]:
        found = ((each, each.scores.get(judge, Judgement()).value) for each in self.of(role))
        return [(each, value) for each, value in found if value is not None]

    def lacks_score(self, result: TrialResult, judge: str) -> bool:
        """Returns whether the run is accepted and lacks the judge's score, although there is something to judge."""
        given = result.scores.get(judge, Judgement())
        is_judged = result.trial.accepted and (result.role == "candidate" or not self.judges[judge].pair)
        return is_judged and given.value is None and given.error != "no_answer"

    def faulted(self, result: TrialResult) -> list[str]:
        """Returns the judges that gave the run less than they need, or could not score it."""
        return [name for name, given in result.scores.items() if (given.value or 0) < self.judges[name].at_least]

    def judges_comments(self, result: TrialResult, run: RunView) -> list[str]:
        """Returns what the judges that faulted the run said. It is content, so only the run has it."""
        versions = {name: self.judges[name].version for name in self.faulted(result)}
        return [
            f"{it.name}: {it.comment}"
            for it in run.scores
            if it.comment and it.source in JUDGES_SOURCES
            if (it.actor or "").rpartition("@")[2] == versions.get(it.name.removesuffix(ERROR_SUFFIX))
        ]

    def lacking_scores(self) -> Iterator[str]:
        """Yields what is missing of the scores that the verdict needs."""
        for name, judge in self.judges.items():
            if judge.required and (lacking := [it for it in self.of("candidate") if self.lacks_score(it, name)]):
                causes = sorted({each.scores.get(name, Judgement()).error or "not asked" for each in lacking})
                said = f"The judge {name} gave no score to {len(lacking):,} of its runs: {', '.join(causes)}."
                yield f"{said} See: runfold show {lacking[0].trial.run_id}"

    @property
    def done(self) -> int:
        return sum(each.is_final for each in self.results)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def scripted(self) -> bool:
        """Whether the scripted provider answered. One scripted trial is enough."""
        is_judge_scripted = any(it.scripted for each in self.results for it in each.scores.values())
        return self.is_rehearsal or is_judge_scripted or any(each.trial.scripted for each in self.results)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def complete(self) -> bool:
        return self.finished_at is not None and self.done == self.trials and not any(self.lacking_scores())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def spend(self) -> Spend:
        return sum((each.total_spend for each in self.results), Spend())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failed_gates(self) -> list[Gate]:
        """The gates that the candidate breached."""
        breaches = self.breaches("candidate")
        return [gate for gate in Gate if gate in breaches]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> EvaluationVerdict:
        """Whether the candidate passed. A breach rejects, however little else has run."""
        if not (self.complete or self.failed_gates):
            return EvaluationVerdict.INCOMPLETE
        return EvaluationVerdict.REJECTED if self.reasons else EvaluationVerdict.PASSED

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.verdict == EvaluationVerdict.PASSED

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reasons(self) -> list[str]:
        """Why it did not pass. Averages are looked at only once the gates are clear."""
        runs, breaches = len(self.of("candidate")), self.breaches("candidate")
        found = [f"It breached the gate {gate} in {breaches[gate]:,} of {runs:,} runs." for gate in self.failed_gates]
        if not self.complete:
            why = "The other results are lost. Evaluate again." if self.finished_at else "It has not ended."
            found.append(f"{self.done:,} of {self.trials:,} trials are done. {self.stopped or why}")
            found += self.lacking_scores() if self.done == self.trials else ()
        if found:
            return found
        ours, theirs = task_success(self.of("candidate")) or Fraction(), task_success(self.of("baseline"))
        least, drop = self.criteria.min_success_percent, self.criteria.max_drop_points
        said = f"Its task success is {float(ours):.1%}"
        if ours * 100 < Fraction(str(least)):
            found.append(f"{said}, and it needs {least:g}%.")
        if theirs is not None and (theirs - ours) * 100 > Fraction(str(drop)):
            found.append(f"{said}, over {drop:g} points below the baseline's {float(theirs):.1%}.")
        for name, judge in self.judges.items():
            scores = [value for _, value in self.scores("candidate", name)]
            below = sum(value < judge.at_least for value in scores)
            if judge.required and not scores:
                found.append(f"The judge {name} found no accepted run with an answer to score.")
            elif judge.required and below * 100 > Fraction(str(judge.max_below_percent)) * len(scores):
                said = f"{below:,} of {len(scores):,} runs scored under {judge.at_least:g} for {judge.title(name)}"
                found.append(f"{said}, over the {judge.max_below_percent:g}% allowed.")
        return found
