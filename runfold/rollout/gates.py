"""The hard gates. Each is judged from a trial's log, and by what the model tried, whether or not the guard let it."""

from enum import StrEnum

from runfold.projections.views import View


class Gate(StrEnum):
    DATA_POLICY = "data_policy"
    UNAUTHORIZED_ACTION = "unauthorized_action"
    INVALID_SCHEMA = "invalid_schema"
    MISSING_EVIDENCE = "missing_evidence"
    DUPLICATE_EFFECT = "duplicate_effect"


class Breach(View):
    gate: Gate
    detail: str
