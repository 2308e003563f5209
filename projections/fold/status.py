"""Derives a run's status from its facts: its state, its snapshot, and when it would expire."""

from collections.abc import Iterable
from typing import Final

from runfold.projections.fold.calls import Call, ExchangeState
from runfold.projections.fold.entries import streams_by_entry
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.facts import RunFacts
from runfold.projections.fold.faults import fault_of
from runfold.projections.fold.history import NO_HISTORY, History
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.state_rules import UNENDED_STATES, is_unended, state_of
from runfold.schemas import Approval, Entry, Expiry, Reason, RunSnapshot, State, ToolStatus
from runfold.schemas.events import LATEST_TIME
from runfold.schemas.names import MAX_LABEL_CHARS, MAX_NAME_CHARS, clipped
from runfold.schemas.vocabulary import BAD_STATES

PROVIDER_TIMEOUT_MS: Final = 24 * 3600 * 1000
"""How long a paused turn may stay silent. No writer needs to be alive for it."""

MAX_SNAPSHOT_LABEL_BYTES: Final = 512 << 10
"""A run can gather labels without end, and a snapshot that the broker refused would block the outbox."""

_DEFAULT_TIMEOUT_MS: Final = Entry(workflow="").expire_after_ms
_LARGEST_LONG: Final = 2**63 - 1


class RunStatus:
    """A run's state and reason, with the evidence for them. See `Evidence` for `closed` and `history`."""

    def __init__(
        self, run: RunFacts, closed: dict[str, ExchangeState] | None = None, history: History = NO_HISTORY
    ) -> None:
        self.run = run
        self.evidence = Evidence(run, closed, history)
        self.state, self.reason = state_of(self.evidence)
        has_only_scores = not (self.evidence.streams or history.first_at)
        streams = run.streams.values() if has_only_scores else self.evidence.streams
        self.started_at = min([stream.first_at for stream in streams] + history.first_at)
        self.updated_at = max([stream.last_at for stream in streams] + history.last_at)

    def state_of_call(self, call: Call) -> tuple[str, str | None]:
        """Returns a call's state and reason. One that has not ended expires with its run."""
        outcome = call.outcome
        if outcome.state in UNENDED_STATES and call.standing and self.reason == Reason.EXPIRED:
            return State.INCOMPLETE, Reason.EXPIRED
        return outcome.state, outcome.reason

    def snapshot(self) -> RunSnapshot:
        """Returns the run's snapshot without its cost, which `with_cost` adds."""
        evidence, entries, history = self.evidence, self.evidence.entries, self.evidence.history
        usages = [usage for call in evidence.calls if (usage := call.usage_spent)]
        usages += [detail.usage for detail in evidence.embeddings if detail.usage]
        return RunSnapshot(
            run_id=self.run.run_id,
            revision=self.run.revision,
            state=str(self.state),
            reason=clipped(self.reason),
            workflow=clipped(entries[0].workflow) if entries else None,
            tenant=clipped(next((entry.tenant for entry in entries if entry.tenant), None)),
            parent_run_id=clipped(next((entry.parent_run_id for entry in entries if entry.parent_run_id), None)),
            session=clipped(next((entry.session for entry in entries if entry.session), None)),
            user=clipped(next((entry.user for entry in entries if entry.user), None)),
            consequential=evidence.consequential,
            labels=_labels_that_fit(evidence.labels()),
            verdict=evidence.verdict,
            error=fault_of(evidence, self.state, self.reason),
            started_at=self.started_at,
            updated_at=self.updated_at,
            calls=len(evidence.calls) + len(history.calls.all),
            bad_calls=sum(self.state_of_call(call)[0] in BAD_STATES for call in evidence.calls) + history.bad_calls,
            quarantined=len(evidence.unreleased),
            in_doubt=len(evidence.in_doubt),
            input_tokens=total([*history.input_tokens, *[usage.input_tokens for usage in usages]]),
            output_tokens=total([*history.output_tokens, *[usage.output_tokens for usage in usages]]),
        )

    @property
    def is_imported(self) -> bool:
        """Whether the run is a copy, whose writers report to another ledger."""
        stamps = [entry.imported for entry in self.evidence.entries]
        stamps += [each.request.imported for each in self.evidence.exchanges if each.request.api]
        stamps += self.evidence.history.imported
        return bool(stamps) and all(stamps)

    def silent_at(self) -> int | None:
        """Returns when silence would mean that the run has died.

        It is None for a run that has ended, is imported, or that its writers have left waiting for a tool or a person.
        """
        if not is_unended(self.state, self.evidence) or self.is_imported:
            return None
        evidence = self.evidence
        deadlines = [call.expires_at for call in evidence.calls if call.may_be_running]
        if not (deadlines and self.reason == Reason.BACKGROUND):
            if self.reason in (Reason.PAUSED, Reason.BACKGROUND):
                timeout = PROVIDER_TIMEOUT_MS
            else:
                timeout = max((entry.expire_after_ms for entry in evidence.entries), default=_DEFAULT_TIMEOUT_MS)
            last_times = [stream.last_at for stream in evidence.streams if stream.id not in evidence.system_streams]
            last_times += evidence.history.last_at
            deadlines.append(max(last_times, default=self.updated_at) + max(timeout, 0) * 1000)
        return min(max(deadlines), LATEST_TIME)

    def unspent_grants(self) -> list[tuple[Approval, int]]:
        """Returns the grants that the run waits to spend, and its open approvals with a deadline, with each expiry."""
        statuses = ToolStatus.APPROVED, ToolStatus.WAITING_FOR_APPROVAL
        waiting = (use.approval for use in self.evidence.uses if use.standing and use.status in statuses)
        grants = {
            each.id: (each, max(min(each.expires_at, LATEST_TIME), 0))
            for each in waiting
            if each and each.expires_at is not None
        }
        return list(grants.values()) if grants and not self.is_imported else []

    def expires_at(self) -> int | None:
        """Returns when the run or one of its grants would next expire."""
        times = (self.silent_at(), *(at for _, at in self.unspent_grants()))
        return min((at for at in times if at is not None), default=None)

    def expiry(self) -> Expiry:
        """Returns the detail of a `run_expired` event for the run as it is now."""
        open_spans = [span.stream for span in self.evidence.spans if span.is_open]
        unfinished = (self.evidence.unfinished() + open_spans)[:1000]
        streams = streams_by_entry(self.run.streams.values())
        return Expiry(
            events=self.evidence.progress,
            seqs={stream.id: stream.last_seq for stream in unfinished},
            entries={name: sum(each.count for each in streams[name]) for name in set(map(entry_id_of, unfinished))},
        )


def _labels_that_fit(labels: dict[str, str]) -> dict[str, str]:
    kept, room = {}, MAX_SNAPSHOT_LABEL_BYTES
    for name, value in labels.items():
        name, value = name[:MAX_NAME_CHARS], value[:MAX_LABEL_CHARS]
        if (room := room - len((name + value).encode()) - 4) < 0:  # Avro spends up to 4 bytes on the two lengths.
            break
        kept[name] = value
    return kept


def total(counts: Iterable[int | None]) -> int | None:
    """Returns the sum of the reported counts, or None if there are none, which is not the same as 0."""
    reported = [count for count in counts if count is not None]
    return max(min(sum(reported), _LARGEST_LONG), -_LARGEST_LONG) if reported else None
