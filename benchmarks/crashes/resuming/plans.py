"""What each trial with resuming processes does, from a seed."""

import itertools
import random
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, Final

from benchmarks.crashes.plans import APPROVAL_ABOVE, Step, described
from runfold.schemas import Api


class Place(StrEnum):
    """A point of an entry that is no step of a write."""

    ENTERED = auto()
    MID_REPLY = auto()
    """Half of the model's text has been read, or none of a reply that is not streamed."""
    LOOP_RETURNED = auto()
    LEFT = auto()
    """The entry has closed. A handler's lease is still held."""


Point = Step | Place


class Case(StrEnum):
    SMALL = auto()
    """It needs no approval, so only the death of its first writer calls the handler."""
    GRANTED = auto()
    DENIED = auto()
    UNDECIDED = auto()
    """Its approval passes its deadline."""
    CANCELLED = auto()
    """While it waits. Its approval is granted afterwards."""


class Control(StrEnum):
    """What a control does wrong."""

    NO_RESUMERS = auto()
    UNGUARDED = auto()


PAYING: Final = (Case.SMALL, Case.GRANTED)
APIS: Final = (
    Api.OPENAI_RESPONSES,
    Api.OPENAI_CHAT,
    Api.ANTHROPIC_MESSAGES,
    Api.GEMINI_INTERACTIONS,
    Api.GEMINI_GENERATE_CONTENT,
)
_WITH_JOBS: Final = (Api.OPENAI_RESPONSES, Api.GEMINI_INTERACTIONS)

_ASKING: Final[list[Point]] = [
    Place.MID_REPLY,
    Step.PROPOSAL_WRITTEN,
    Step.APPROVAL_SAVED,
    Step.APPROVAL_WRITTEN,
    Place.LOOP_RETURNED,
]
_UNSENT: Final[list[Point]] = [Step.CLAIM_SAVED, Step.INTENT_DURABLE, Step.ABOUT_TO_SEND]
_SENT: Final[list[Point]] = [Step.REQUEST_IN_FLIGHT, Step.TARGET_COMMITTED]
_CONFIRMING: Final[list[Point]] = [Step.RECEIPT_SAVED, Step.CONFIRMATION_SAVED, Step.CLOSE_WRITTEN]
_ANSWERING: Final[list[Point]] = [Place.MID_REPLY, Place.LOOP_RETURNED, Place.LEFT]
_HANDLING: Final[list[Point]] = [Place.ENTERED, Step.PROPOSAL_WRITTEN, *_UNSENT, *_SENT, *_CONFIRMING, *_ANSWERING]


@dataclass(frozen=True)
class Plan:
    order: str
    """Also the run's id, and the model's name."""
    case: Case
    cents: int = 9000
    api: Api = Api.OPENAI_RESPONSES
    streams: bool = False
    background: bool = False
    writer_kill: Point | None = None
    handler_kills: tuple[Point, ...] = ()
    """Each strikes the first handler that gets there after the kill before it."""
    freeze: Point | None = None
    """The handler's process stops there until its lease has lapsed, and then goes on."""
    flushes: bool = False
    """All that was written reaches the log before a kill. Otherwise the kill takes what is buffered."""
    loses_spool: bool = False
    """On Kafka, the first writer's machine never comes back."""
    decider_dies: bool = False
    """The approver and the operator die between the database and the log, and do not repeat themselves."""
    has_outage: bool = False
    """Both resuming processes are killed before the decision, and stay down for a while."""
    has_reconcile: bool = True
    """Without one, an operator settles what is in doubt."""
    news_before: bool = False
    """The customer writes "Any news?" before the decision."""
    news_at: Point | None = None
    """The customer writes that while the handler is here."""

    def __str__(self) -> str:
        return described(self)


def _round(rng: random.Random) -> list[Plan]:
    """Returns plans with a kill of a handler at every point, and every other event alone and with a kill."""

    def plan(case: Case, *handler_kills: Point, **options: Any) -> Plan:
        return Plan("", case, handler_kills=handler_kills, **options)

    def one(*groups: list[Point]) -> Point:
        return rng.choice([point for group in groups for point in group])

    def maybe(*groups: list[Point]) -> list[Point]:
        return [one(*groups)] if rng.random() < 0.6 else []

    granted, telling = Case.GRANTED, [Place.ENTERED, *_ANSWERING]
    made = [
        *(plan(granted, point, news_before=rng.random() < 0.3) for point in _HANDLING),
        plan(granted, one(_UNSENT, _SENT), one(_CONFIRMING, _ANSWERING)),
        plan(granted, *maybe(_HANDLING), writer_kill=one(_ASKING)),
        plan(Case.SMALL, *maybe(telling), writer_kill=one(_UNSENT, _SENT)),
        plan(Case.SMALL, *maybe(telling), writer_kill=one([Place.MID_REPLY, Place.LOOP_RETURNED], _CONFIRMING)),
        plan(granted, *maybe(_HANDLING), decider_dies=True),
        plan(granted, *maybe(_HANDLING), has_outage=True, decider_dies=rng.random() < 0.5),
        plan(granted, one(_UNSENT), has_reconcile=False, decider_dies=rng.random() < 0.5),
        plan(granted, one(_SENT), *maybe(_ANSWERING), has_reconcile=False, decider_dies=rng.random() < 0.5),
        plan(granted, freeze=one([Place.ENTERED, Place.MID_REPLY], _UNSENT, _SENT, _CONFIRMING)),
        plan(granted, *maybe(_HANDLING), news_before=True),
        plan(granted, news_at=one([Place.ENTERED, Step.TARGET_COMMITTED, Place.MID_REPLY])),
        plan(granted, *maybe(_SENT, [Place.LOOP_RETURNED]), background=True),
        plan(Case.DENIED, *maybe(telling), decider_dies=rng.random() < 0.5, news_before=rng.random() < 0.5),
        plan(Case.UNDECIDED, *maybe(telling)),
        plan(Case.CANCELLED),
    ]
    rng.shuffle(made)
    return made


ROUND: Final = len(_round(random.Random(0)))


def draw(count: int, seed: int) -> list[Plan]:
    rng = random.Random(seed)
    rounds = itertools.chain.from_iterable(_round(rng) for _ in itertools.count())
    return [
        replace(
            plan,
            order=f"order-{number}",
            cents=rng.randint(1, APPROVAL_ABOVE) + APPROVAL_ABOVE * (plan.case != Case.SMALL),
            api=rng.choice(_WITH_JOBS if plan.background else APIS),
            streams=rng.random() < 0.6 and not plan.background,
            flushes=rng.random() < 0.4,
            loses_spool=rng.random() < 0.5,
        )
        for number, plan in enumerate(itertools.islice(rounds, count))
    ]
