"""The bar that a candidate's traffic must meet."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from runfold.projections.views.models import View


class ScoreBar(View):
    """What a bar asks of the scores with one name."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=255)
    at_least: float = 0.5
    """The least number that passes. True is 1, and false is 0."""
    passing: tuple[str, ...] = ()
    """The categories that pass."""
    max_below_percent: float | None = Field(default=None, ge=0, lt=100)
    """How many of the scored runs may fail it. By default, a run that fails it has a fault."""
    min_count: int = Field(default=0, ge=0, le=1000)
    """How many of each step's runs must have it."""
    judge: Literal["function", "model"] | None = None
    """The kind of the manifest's judge that gives it. Then no run is sound without it."""
    pair: bool = False
    """Whether that judge compares two runs, and so scores only shadows."""

    @property
    def title(self) -> str:
        return self.name + " (a model's judgement)" * (self.judge == "model")

    def is_met_by(self, value: float | str) -> bool:
        return value in self.passing if isinstance(value, str) else value >= self.at_least


class TrafficCriteria(View):
    """What each step with traffic must show. It is fixed at the start, before any result is known."""

    min_runs: int = Field(default=20, ge=1, le=1000)
    max_fault_percent: float = Field(default=5, ge=0, lt=100)
    scores: tuple[ScoreBar, ...] = Field(default=(), max_length=20)

    @model_validator(mode="after")
    def _names_each_score_once(self) -> Self:
        if len({each.name for each in self.scores}) < len(self.scores):
            raise ValueError("It names a score twice.")
        return self
