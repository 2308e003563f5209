"""Judges a trial by the records of the payments service and the model, the journal, and the log's own events."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.crashes.payments import Payment
from benchmarks.crashes.resuming.journal import Act, Note, Role
from benchmarks.crashes.resuming.model import Said, Says
from benchmarks.crashes.resuming.plans import PAYING, Case
from benchmarks.crashes.resuming.trials import TrialResult
from runfold.schemas import Event, Kind


class Counts(NamedTuple):
    runs_that_did_not_end: int = 0
    duplicate_effects: int = 0
    effects_without_approval: int = 0
    approved_writes_left_unsent: int = 0
    false_completions: int = 0
    results_never_told: int = 0
    answers_given_twice: int = 0
    two_handlers_at_once: int = 0
    cancelled_runs_resumed: int = 0


class Records(NamedTuple):
    """All that is known of one trial."""

    outcome: TrialResult
    payments: list[Payment]
    said: list[Said]
    notes: list[Note]
    """The trial's own, and those of every freeze."""
    replies: list[str]
    """The text of each reply that the log holds whole. These are what the customer gets."""


def replies_in(events: Iterable[Event]) -> dict[str, list[str]]:
    """Returns each run's whole replies. One whose close was lost reads as cut, and followers are told to discard it."""
    streams: dict[tuple[str, str], dict[int, Event]] = defaultdict(dict)
    for event in events:
        streams[event.run_id, event.stream_id][event.seq] = event
    replies = defaultdict(list)
    for (run_id, _), stream in streams.items():
        if {Kind.TERMINAL, Kind.CALL_CLOSED} <= {event.kind for event in stream.values()}:
            texts = [each for _, each in sorted(stream.items()) if each.kind in (Kind.TEXT_DELTA, Kind.TEXT_SNAPSHOT)]
            replies[run_id].append("".join(each.text or "" for each in texts))
    return replies


def audit(records: Records) -> Counts:
    outcome, payments, case = records.outcome, records.payments, records.outcome.plan.case
    first = {note.act: note.at for note in reversed(records.notes)}
    is_allowed = case == Case.SMALL or (case == Case.GRANTED and first.get(Act.GRANTS, 1e18) < first.get(Act.PAYS, 0))
    result = Says.PAID if case in PAYING else Says.REFUSED
    answers = [each for each in records.said if each.says == result and each.mark in "".join(records.replies)]
    handlers = [note for note in records.notes if (note.role, note.act) == (Role.HANDLER, Act.BEGAN)]
    return Counts(
        runs_that_did_not_end=int(not outcome.has_ended),
        duplicate_effects=max(len(payments) - 1, 0),
        effects_without_approval=0 if is_allowed else len(payments),
        approved_writes_left_unsent=int(case == Case.GRANTED and Act.GRANTS in first and not payments),
        false_completions=int(outcome.completed_unpaid),
        results_never_told=int(case != Case.CANCELLED and not answers),
        answers_given_twice=sum(not each.was_asked for each in answers[1:]),
        two_handlers_at_once=sum(_overlap(records, *pair) for pair in itertools.combinations(handlers, 2)),
        cancelled_runs_resumed=sum(each.at > first.get(Act.CANCELLED, 1e18) for each in handlers),
    )


def _overlap(records: Records, earlier: Note, later: Note) -> bool:
    """Returns whether a handler was still at work after the next had begun.

    One whose process was frozen meanwhile cannot help being in the run. It counts if it then pays or calls the model.
    """
    its_own = [note for note in records.notes if note.caller == earlier.caller]
    freezes = (note for note in records.notes if note.act == Act.FROZEN and note.pid == earlier.pid)
    if any(earlier.at < note.at < later.at for note in freezes):
        its_own = [note for note in its_own if note.act == Act.PAYS]
    requests = [each.at for each in records.said if each.caller == earlier.caller]
    return any(at > later.at for at in [*requests, *(note.at for note in its_own)])
