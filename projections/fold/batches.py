"""Works out how a batch ended, from the accounts of its results that its run holds.

A batch is one call of its run, and its items are calls of child runs. An account has counts and sums of digests, so
what the fold keeps of a batch does not grow with its items.
"""

import copy
from itertools import chain

from runfold.projections.fold.calls import Call, ExchangeState
from runfold.projections.fold.order import Point, Timeline, start_of
from runfold.projections.fold.standing import PastCalls
from runfold.schemas import Outcome, Purpose, Reason, State
from runfold.schemas.batches import BatchProgress
from runfold.schemas.vocabulary import BAD_STATES, BATCH_APIS


def is_batch(call: Call) -> bool:
    return call.request.api in BATCH_APIS


def progress_of(call: Call) -> BatchProgress:
    progress = BatchProgress()
    for exchange in call.exchanges:
        _read(progress, exchange)
    return progress


def _read(progress: BatchProgress, exchange: ExchangeState) -> None:
    for fact in exchange.stream.facts:
        if (batch := fact.detail.batch) and fact.detail.request:
            progress.asked = batch
        elif batch:
            progress.add(batch)


def decide_batch(call: Call) -> None:
    """Gives a batch its outcome. No one exchange says it, since different readers may each fetch a part."""
    progress, reached = BatchProgress(), None
    for place, exchange in enumerate(call.exchanges):
        if exchange.stream.has_gap or exchange.closing is None:
            continue
        _read(progress, exchange)
        if (ended := progress.outcome()) is None:
            continue
        outcome = Outcome(state=ended[0], reason=ended[1], provider_status=progress.latest.status)
        if ended != reached or _has_results(exchange):
            call.exchanges[place] = ender = copy.copy(exchange)  # The original may be cached.
            ender.end_job(outcome)
            if ended != reached:
                call.deciding, reached = ender, ended


def _has_results(exchange: ExchangeState) -> bool:
    return any(fact.detail.batch and fact.detail.batch.results for fact in exchange.stream.facts)


def settle_retries(calls: list[Call], past: PastCalls, timeline: Timeline) -> None:
    """Ends the standing of each batch whose undone items, and no others, a later batch has taken up.

    One with an item that asks for a tool then waits, until a call follows that is no such retry.
    """
    if len(batches := list(filter(is_batch, calls))) < 2:
        return
    progresses = [(call, progress_of(call)) for call in batches]
    by_ids: dict[str | None, list[Call]] = {}
    for call, progress in progresses:
        if call.request.purpose == Purpose.CREATE and call.object_id:
            by_ids.setdefault(progress.ids, []).append(call)
    spent: set[int] = set()
    waiting: list[Call] = []
    for call, progress in progresses:
        if call.standing and call.outcome.state in BAD_STATES and (undone := progress.undone_ids):
            later = (each for each in by_ids.get(undone, ()) if id(each) not in spent)
            if retry := next((each for each in later if timeline.is_after(each.start, _seen_ended(call))), None):
                spent.add(id(retry))
                call.standing = False
                if any(each.waiting for each in progress.results.values()):
                    waiting.append(call)
    retried = {call.input_digest for call in batches if id(call) in spent}
    for call in waiting:
        _wait_for_tool(call)
        end = call.end or _seen_ended(call)
        starts = (each.start for each in reversed(calls) if each.may_replace(call) and each.input_digest not in retried)
        call.standing = not timeline.any_after(chain(starts, past.starts(end, timeline)), end)


def _wait_for_tool(call: Call) -> None:
    place, status = call.exchanges.index(call.deciding), call.outcome.provider_status
    call.exchanges[place] = call.deciding = copy.copy(call.deciding)  # The original may be cached.
    call.deciding.end_job(Outcome(state=State.WAITING_FOR_TOOL, reason=Reason.TOOL_REQUESTED, provider_status=status))


def _seen_ended(call: Call) -> Point:
    """Returns when the provider was first seen to have ended the batch."""
    for exchange in call.exchanges:
        if any(fact.detail.batch and fact.detail.batch.ending for fact in exchange.stream.facts):
            return start_of(exchange.stream)
    return start_of(call.deciding.stream)
