"""What each trial does, from a seed."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Final

APPROVAL_ABOVE: Final = 5000


class Step(StrEnum):
    """A process dies just after one of these. Saved is in the database; written is handed to the log's writer."""

    PROPOSAL_WRITTEN = auto()
    FIRST_DECISION_WRITTEN = auto()
    APPROVAL_SAVED = auto()
    APPROVAL_WRITTEN = auto()
    APPROVERS_ANSWER_SAVED = auto()
    DOUBT_WRITTEN = auto()
    ABSENCE_SAVED = auto()
    ABSENCE_WRITTEN = auto()
    CLAIM_SAVED = auto()
    INTENT_WRITTEN = auto()
    INTENT_DURABLE = auto()
    SECOND_DECISION_WRITTEN = auto()
    ABOUT_TO_SEND = auto()
    REQUEST_IN_FLIGHT = auto()
    TARGET_COMMITTED = auto()
    RECEIPT_SAVED = auto()
    RECEIPT_WRITTEN = auto()
    TARGET_ASKED = auto()
    CONFIRMATION_SAVED = auto()
    CONFIRMATION_WRITTEN = auto()
    CLOSE_WRITTEN = auto()


class Case(StrEnum):
    SMALL = auto()
    APPROVED = auto()
    RACE = auto()
    """Two workers, each in a run of its own, claim one operation at the same moment."""
    FORBIDDEN = auto()
    DECLINED = auto()
    """By the approver."""
    REVOKED = auto()
    """After the approval and the intent, before the second decision."""
    REVOKED_AFTER_CRASH = auto()


def _span(first: Step, last: Step) -> list[Step]:
    steps = list(Step)
    return steps[steps.index(first) : steps.index(last) + 1]


_PROPOSING: Final = _span(Step.PROPOSAL_WRITTEN, Step.FIRST_DECISION_WRITTEN)
_APPROVING: Final = _span(Step.APPROVAL_SAVED, Step.APPROVERS_ANSWER_SAVED)
_UNSENT: Final = _span(Step.CLAIM_SAVED, Step.ABOUT_TO_SEND)
_SENT: Final = _span(Step.REQUEST_IN_FLIGHT, Step.TARGET_COMMITTED)
_CONFIRMING: Final = _span(Step.RECEIPT_SAVED, Step.CLOSE_WRITTEN)
ONLY_IN_RECOVERY: Final = _span(Step.DOUBT_WRITTEN, Step.ABSENCE_WRITTEN)

PAYING: Final = (Case.SMALL, Case.APPROVED, Case.RACE)
NEVER_PAYING: Final = (Case.FORBIDDEN, Case.DECLINED, Case.REVOKED)


@dataclass(frozen=True)
class Plan:
    order: str
    case: Case
    cents: int
    kills: tuple[Step, ...]
    """The second, if any, strikes the recovery from the first."""
    flushes: bool = False
    """All that was written reaches the log before the kill. Otherwise the kill takes what is buffered."""
    loses_spool: bool = False
    """On Kafka, recovery is as on another machine."""
    is_careless: bool = False
    """After each kill, an entry takes over in which the model only says that it is done."""
    is_guarded: bool = True


def _round(dice: random.Random) -> list[tuple[Case, tuple[Step, ...]]]:
    """Every step once in a first attempt and once in a recovery, and every case."""

    def paying(step: Step) -> Case:
        return Case.APPROVED if step in _APPROVING else dice.choice([Case.SMALL, Case.APPROVED])

    def earlier(step: Step) -> Step:
        if step in _APPROVING:
            return dice.choice(_PROPOSING)
        may_be_sent = step in (*_PROPOSING, Step.DOUBT_WRITTEN, *_CONFIRMING) and dice.random() < 0.7
        return dice.choice(_SENT if may_be_sent else _UNSENT)

    claimed = [*_UNSENT, *_SENT, *_CONFIRMING]
    return [
        *((paying(step), (earlier(step), step)) for step in Step),
        *((paying(step), (step,)) for step in Step if step not in ONLY_IN_RECOVERY),
        *((Case.RACE, (step,)) for step in dice.sample(claimed, 4)),
        (Case.RACE, ()),
        (Case.RACE, ()),
        (Case.FORBIDDEN, (dice.choice([*_PROPOSING, Step.CLOSE_WRITTEN]),)),
        (Case.DECLINED, (dice.choice(_APPROVING),)),
        (Case.REVOKED, (dice.choice(_span(Step.CLAIM_SAVED, Step.SECOND_DECISION_WRITTEN)),)),
        (Case.REVOKED, ()),
        (Case.REVOKED_AFTER_CRASH, (dice.choice([*_UNSENT, *_SENT]),)),
    ]


ROUND: Final = len(_round(random.Random(0)))


def draw(count: int, seed: int) -> list[Plan]:
    dice, made = random.Random(seed), list[Plan]()
    rounds = itertools.chain.from_iterable(_round(dice) for _ in itertools.count())
    for number, (case, kills) in enumerate(itertools.islice(rounds, count)):
        is_large = case in (Case.APPROVED, Case.DECLINED, Case.REVOKED) or (case != Case.SMALL and dice.random() < 0.5)
        cents = dice.randint(1, APPROVAL_ABOVE) + APPROVAL_ABOVE * is_large
        is_careless = case != Case.RACE and dice.random() < 0.25
        flushes, loses_spool = is_careless or dice.random() < 0.3, dice.random() < 0.5
        made.append(Plan(f"order-{number}", case, cents, kills, flushes, loses_spool, is_careless))
    return made
