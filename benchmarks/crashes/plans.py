"""What each trial does, from a seed."""

import itertools
import json
import random
from dataclasses import dataclass, fields, replace
from enum import StrEnum, auto
from typing import Any, Final

APPROVAL_ABOVE: Final = 5000
_LONGER_TIMEOUT_S: Final = 5.0
SETTLE_S: Final = 1.5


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
    WITHDRAWN = auto()
    """The approver grants it, and takes that back before the run resumes."""
    REVOKED = auto()
    """After the approval and the intent, before the second decision."""
    REVOKED_AFTER_CRASH = auto()


class Fault(StrEnum):
    """What can go wrong besides kills."""

    RESTORE = auto()
    DELETION = auto()
    CLOCK_FORWARD = auto()
    CLOCK_BACK = auto()
    NESTED_RETRYABLE = auto()
    """The refund pays, and then calls a guarded tool that raises this."""
    NESTED_REJECTED = auto()


class Moment(StrEnum):
    """A point of a trial. Only the first time that the trial gets there counts."""

    START = auto()
    ASKED = auto()
    GRANTED = auto()
    DENIED = auto()
    IN_FLIGHT = auto()
    """The target holds a request whose sender lives. After a fault here, a second run asks for the same refund."""
    KILLED = auto()
    ENDED = auto()
    """After a fault here, the run and a second one both ask for the refund again."""


class Safeguard(StrEnum):
    """What a control can switch off."""

    LOG_WITNESS = auto()
    MONOTONIC_DEADLINES = auto()
    NESTED_ERRORS = auto()
    DEAD_WRITERS = auto()


LOSSES: Final = (Fault.RESTORE, Fault.DELETION)
CLOCK_STEPS: Final[dict[Any, int]] = {Fault.CLOCK_FORWARD: 1, Fault.CLOCK_BACK: -1}
NESTED: Final = (Fault.NESTED_RETRYABLE, Fault.NESTED_REJECTED)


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
NEVER_PAYING: Final = (Case.FORBIDDEN, Case.DECLINED, Case.WITHDRAWN, Case.REVOKED)
_LARGE: Final = (Case.APPROVED, Case.DECLINED, Case.WITHDRAWN, Case.REVOKED)


def described(plan: Any) -> str:
    """Returns a plan as JSON, without its defaults."""
    given = [each.name for each in fields(plan) if getattr(plan, each.name) != each.default]
    return json.dumps({name: getattr(plan, name) for name in given})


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
    has_reconcile: bool = True
    """Without one, an operator settles what is in doubt."""
    takes_over: bool = True
    """Whether a recovery says so. Otherwise it must find that the writer is dead."""
    fault: Fault | None = None
    struck_at: Moment | None = None
    """When the database is lost, or the clock steps."""
    copied_at: Moment = Moment.START
    is_in_place: bool = False
    """A SQLite database is restored into its file, so that no open connection can tell."""
    lands_late: bool = False
    """A held request lands after its living sender's deadline, and not just before."""
    step_s: int = 0
    is_guarded: bool = True
    without: Safeguard | None = None

    def __str__(self) -> str:
        return described(self)

    @property
    def timeout_s(self) -> float:
        """The tool's timeout.

        A fault and the start of another process must fit into the time that a request is in flight.
        """
        if self.without == Safeguard.MONOTONIC_DEADLINES:
            return 60.0  # So that this control fails however slow the machine is.
        return _LONGER_TIMEOUT_S if self.struck_at in (Moment.IN_FLIGHT, Moment.KILLED) else 3.0


def _crashes(rng: random.Random) -> list[tuple[Case, tuple[Step, ...]]]:
    """Returns the kills: every step once in a first attempt and once in a recovery, and every case."""

    def paying(step: Step) -> Case:
        return Case.APPROVED if step in _APPROVING else rng.choice([Case.SMALL, Case.APPROVED])

    def earlier(step: Step) -> Step:
        if step in _APPROVING:
            return rng.choice(_PROPOSING)
        may_be_sent = step in (*_PROPOSING, Step.DOUBT_WRITTEN, *_CONFIRMING) and rng.random() < 0.7
        return rng.choice(_SENT if may_be_sent else _UNSENT)

    claimed = [*_UNSENT, *_SENT, *_CONFIRMING]
    return [
        *((paying(step), (earlier(step), step)) for step in Step),
        *((paying(step), (step,)) for step in Step if step not in ONLY_IN_RECOVERY),
        *((Case.RACE, (step,)) for step in rng.sample(claimed, 4)),
        (Case.RACE, ()),
        (Case.RACE, ()),
        (Case.FORBIDDEN, (rng.choice([*_PROPOSING, Step.CLOSE_WRITTEN]),)),
        (Case.DECLINED, (rng.choice(_APPROVING),)),
        (Case.REVOKED, (rng.choice(_span(Step.CLAIM_SAVED, Step.SECOND_DECISION_WRITTEN)),)),
        (Case.REVOKED, ()),
        (Case.REVOKED_AFTER_CRASH, (rng.choice([*_UNSENT, *_SENT]),)),
    ]


def _faults(rng: random.Random) -> list[Plan]:
    """Returns plans with every fault at each moment where it can do harm."""

    def plan(fault: Fault, at: Moment | None, *kills: Step, case: Case | None = None, **options: Any) -> Plan:
        return Plan("", case or rng.choice([Case.SMALL, Case.APPROVED]), 0, kills, fault=fault, struck_at=at, **options)

    def both(fault: Fault, at: Moment | None, *kills: Step) -> list[Plan]:
        return [plan(fault, at, *kills, has_reconcile=has_reconcile) for has_reconcile in (True, False)]

    def either(fault: Fault, at: Moment | None, *kills: Step, **options: Any) -> Plan:
        return plan(fault, at, *kills, has_reconcile=rng.random() < 0.5, **options)

    claimed, restore = [*_UNSENT, *_SENT, *_CONFIRMING], Fault.RESTORE
    made = [
        either(restore, Moment.DENIED, case=Case.DECLINED, copied_at=Moment.ASKED),
        either(restore, Moment.DENIED, case=Case.WITHDRAWN, copied_at=Moment.GRANTED),
        plan(restore, Moment.ENDED, case=Case.APPROVED, copied_at=Moment.GRANTED, has_reconcile=False),
        either(restore, Moment.KILLED, rng.choice(claimed), case=Case.APPROVED, copied_at=Moment.GRANTED),
        either(restore, Moment.ENDED, rng.choice(_UNSENT), copied_at=Moment.KILLED),
    ]
    for loss in LOSSES:
        made += [
            either(loss, Moment.IN_FLIGHT),
            either(loss, Moment.KILLED, Step.REQUEST_IN_FLIGHT),
            either(loss, Moment.KILLED, rng.choice(claimed), *rng.sample(_PROPOSING, rng.randint(0, 1))),
            either(loss, Moment.ENDED, *rng.sample(claimed, rng.randint(0, 1))),
        ]
    for step in CLOCK_STEPS:
        made += [
            plan(step, Moment.IN_FLIGHT),
            plan(step, Moment.KILLED, Step.REQUEST_IN_FLIGHT),
            either(step, Moment.KILLED, rng.choice([*_UNSENT, *_SENT])),
        ]
    for nested in NESTED:
        made += [*both(nested, None), plan(nested, None, rng.choice([Step.TARGET_COMMITTED, *_CONFIRMING]))]
    return made


def _round(rng: random.Random) -> list[Plan]:
    made = []
    for case, kills in _crashes(rng):
        is_careless = case != Case.RACE and rng.random() < 0.25
        has_reconcile = len(kills) > 1 or rng.random() < 0.6  # Several steps of a recovery are `reconcile`'s.
        made.append(Plan("", case, 0, kills, is_careless=is_careless, has_reconcile=has_reconcile))
    return made + _faults(rng)


ROUND: Final = len(_round(random.Random(0)))


def draw(count: int, seed: int) -> list[Plan]:
    rng, made = random.Random(seed), list[Plan]()
    rounds = itertools.chain.from_iterable(_round(rng) for _ in itertools.count())
    for number, plan in enumerate(itertools.islice(rounds, count)):
        is_large = plan.case in _LARGE or (plan.case != Case.SMALL and rng.random() < 0.5)
        takes_over = rng.random() < 0.6
        drawn = replace(
            plan,
            order=f"order-{number}",
            cents=rng.randint(1, APPROVAL_ABOVE) + APPROVAL_ABOVE * is_large,
            flushes=plan.is_careless or rng.random() < 0.3,
            takes_over=takes_over,
            loses_spool=takes_over and rng.random() < 0.7,
            is_in_place=rng.random() < 0.5,
            lands_late=rng.random() < 0.5,
            step_s=rng.choice([600, 1800]) * CLOCK_STEPS.get(plan.fault, 0),
        )
        made.append(drawn)
    return made
