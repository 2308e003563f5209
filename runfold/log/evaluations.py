"""The evaluations log: trials' results and reviews. It is a log of controls that only readers of evaluations load."""

from collections import defaultdict
from typing import Final

from runfold.log.control import Controls
from runfold.schemas import Control

TRIAL: Final = "evaluation_trial"
REVIEW: Final = "evaluation_review"

_MOVED: Final = "/@"
_READ_WITHIN_S: Final = 300.0
"""The first reading may have to move years of trials. A log that cannot be read fails sooner."""


def moved_name(control: Control) -> str:
    """Returns the name of a copy from the control topic. It is its own, so that a late copy replaces nothing newer."""
    return f"{control.name}{_MOVED}{control.at}"


def by_evaluation(log: Controls, kind: str) -> defaultdict[str, list[Control]]:
    """Returns the current records of a kind, sorted by name, by the evaluation's id that begins the name."""
    log.sync(timeout=_READ_WITHIN_S, retries=False)
    in_order = sorted(log.list(kind), key=lambda each: (_MOVED not in each.name, each.at))
    found = defaultdict(list)
    for name, control in sorted({each.name.partition(_MOVED)[0]: each for each in in_order}.items()):
        found[name.partition("/")[0]].append(control)
    return found
