"""The bar that a candidate's traffic must meet."""

from typing import Literal

from pydantic import ConfigDict, Field

from runfold.projections.views.models import View
from runfold.schemas.scores import ScoreSource


class ScoreBar(View):
    """What a bar asks of the scores with one name."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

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
    actor: str | None = None
    """That judge and its version, as its scores name them."""
    pair: bool = False
    """Whether that judge compares two runs, and so scores only shadows."""

    @property
    def title(self) -> str:
        return self.name + " (a model's judgement)" * (self.judge == "model")

    def applies(self, *, to_shadow: bool) -> bool:
        """Returns whether a run can get it. No user sees a shadow, and only a shadow has a pair."""
        return self.judge is not None if to_shadow else not self.pair

    def is_given_by(self, actor: str | None, source: str) -> bool:
        """Returns whether such a score counts. An application can take a judge's name, and cannot take its source."""
        return not self.judge or (actor == self.actor and source in (self.judge, ScoreSource.SCRIPTED))

    def is_met_by(self, value: float | str) -> bool:
        return value in self.passing if isinstance(value, str) else value >= self.at_least


class TrafficCriteria(View):
    """What each step with traffic must show. It is fixed at the start, before any result is known."""

    min_runs: int = Field(default=20, ge=1, le=1000)
    max_fault_percent: float = Field(default=5, ge=0, lt=100)
    scores: tuple[ScoreBar, ...] = ()
