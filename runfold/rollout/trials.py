"""Runs one fixture against one bundle, and reads from the log what came of it."""

from runfold.projections.views import View
from runfold.rollout.corpus.fixtures import FixtureKind
from runfold.rollout.gates import Breach


class Trial(View):
    run_id: str
    fixture_id: str
    kind: FixtureKind
    breaches: list[Breach] = []
    succeeded: bool
    """Whether the task was done, whatever the gates say."""
    shortfalls: list[str] = []
    """Why it was not."""
    error: str | None = None
    """The provider gave no answer, so the trial says little of the model."""
    seconds: float
    """From the run's start until its last answer had come and its last write was confirmed."""
    input_tokens: int | None = None
    """With cache reads and writes."""
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cost: float | None = None
    """In US dollars. None if a call is unpriced, other than a stream that the trial itself cut."""
    cost_is_partial: bool = False
    """That stream was cut before its usage came, so the true cost is a little higher."""
    served_models: list[str] = []
    policy_versions: list[str] = []
    scripted: bool = False

    @property
    def accepted(self) -> bool:
        return self.succeeded and not self.breaches
