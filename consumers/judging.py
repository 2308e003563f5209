"""Folds one run's share of a batch, and works out which of its rows and its state have changed."""

from typing import Final

from msgspec import structs

from runfold.consumers.cache import CachedRun
from runfold.consumers.decoder import RunEvents
from runfold.projections.fold.facts import Increment, RunFacts, StreamFacts
from runfold.projections.fold.outline import outline_of
from runfold.projections.fold.retirement import Retirement, can_retire
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.resumption_hints import may_hold_cause, may_leave_untold
from runfold.projections.store.writer import Batch, PartitionBatch
from runfold.schemas import RunSnapshot, State

RETIRE_EVERY: Final = 6
"""Ended streams are looked for after this many new ones. A run with fewer is always judged whole."""


def fold_run(
    batch: Batch, part: PartitionBatch, cached: CachedRun, run_events: RunEvents, gap: StreamFacts | None
) -> RunSnapshot:
    """Folds one run's events, adds what changed to the batch, and returns the run's snapshot.

    `gap` stands for the events that the run lost when it was pruned.
    """
    run, before, run_rows = cached.run, cached.snapshot, cached.run_rows
    base_revision = run.revision
    if gap is not None:
        run.add(gap)
    increment = run.apply(run_events.events, run_events.offsets)
    only_deltas = gap is None and increment.only_deltas and run_rows.are_open(increment.content.keys())
    if gap is not None:
        increment.base_revision, increment.facts = base_revision, [gap, *increment.facts]
    if quarantine_copies := run_events.quarantine_copies:
        identities = ((stream.id, fact.seq) for stream in increment.facts for fact in stream.facts)
        part.quarantined += [copy for identity in identities if (copy := quarantine_copies.get(identity))]
    if increment.facts:
        part.increments.append(increment)
    if cached.retirement and not cached.retirement.admits(run, increment.facts):
        _revive(cached)
    if only_deltas and before is not None and before.state == State.IN_PROGRESS:
        _add_outline(run, increment, run_events, before, before)
        return before
    status = _status_of(cached)
    snapshot = cached.snapshot = status.snapshot()
    _add_outline(run, increment, run_events, before, snapshot)
    cached.expects_more = snapshot.state == State.IN_PROGRESS or bool(status.evidence.unfinished())
    if increment.facts:
        batch.objects += (changed := cached.objects.update(run.run_id, status.evidence.calls))
        earlier, totals = run_rows.totals, run_rows.update(status, snapshot, batch.analytics)
        if before is None or changed or totals != earlier or _is_news(snapshot, before):
            part.snapshots.append((snapshot, totals, status.expires_at()))
        is_worth_a_look = may_hold_cause(increment.facts) or may_leave_untold(status.evidence, snapshot, before)
        if snapshot.workflow is not None and is_worth_a_look:
            batch.hints[run.run_id] = snapshot.workflow, snapshot.updated_at
        if len(run.streams) >= max(cached.retires_at, RETIRE_EVERY):
            _retire(cached, status)
    return snapshot


def _add_outline(
    run: RunFacts, increment: Increment, read: RunEvents, before: RunSnapshot | None, after: RunSnapshot
) -> None:
    if increment.facts:
        increment.outline = outline_of(run, increment, read.events, before, after, is_filtered=bool(read.filtered))


def _status_of(cached: CachedRun) -> RunStatus:
    if cached.retirement:
        status = RunStatus(cached.run, cached.closed, cached.retirement.history)
        if cached.retirement.holds(status.evidence):
            return status
        _revive(cached)
    return RunStatus(cached.run, cached.closed)


def _retire(cached: CachedRun, status: RunStatus) -> None:
    """Takes the streams that can no longer bear on the state out of later judgements. Their rows are up to date."""
    evidence = status.evidence
    if not can_retire(evidence):
        return
    retirement = cached.retirement = cached.retirement or Retirement(evidence)
    calls, uses, spans = retirement.retire(evidence)
    cached.run_rows.retire(calls, uses, spans)
    cached.objects.retire(calls, among=evidence.calls)
    # Looking costs as much as what is active, so it is done less often where much stays so.
    cached.retires_at = len(cached.run.streams) + max(RETIRE_EVERY, len(retirement.history.active or ()) // 4)


def _revive(cached: CachedRun) -> None:
    """Has the whole run judged again."""
    cached.retirement, cached.retires_at = None, len(cached.run.streams) + RETIRE_EVERY
    cached.run_rows.revive()
    cached.objects.revive()


def _is_news(snapshot: RunSnapshot, before: RunSnapshot) -> bool:
    """Returns whether a snapshot is worth saving. More deltas in a run that is in progress are not."""
    if snapshot.state != State.IN_PROGRESS:
        return True
    return structs.replace(before, revision=snapshot.revision, updated_at=snapshot.updated_at) != snapshot
