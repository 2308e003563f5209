"""The bar that a candidate's traffic must meet."""

from pydantic import Field

from runfold.projections.views.models import View


class TrafficCriteria(View):
    """What each step with traffic must show. It is fixed at the start, before any result is known."""

    min_runs: int = Field(default=20, ge=1, le=1000)
    max_fault_percent: float = Field(default=5, ge=0, lt=100)
