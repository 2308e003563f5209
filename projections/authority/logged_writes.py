"""What the log says of each operation, gathered from the facts of the runs that met it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from msgspec import structs

from runfold.projections.fold.content import Content, Piece, whole_texts
from runfold.projections.fold.facts import Fact, RunFacts, StreamFacts, TimedFact
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.tools import duplicated_among
from runfold.schemas import Access, Approval, Attempt, Detail, Entry, Kind, Receipt, Use
from runfold.schemas.vocabulary import NO_EFFECT

TRIAL_PREFIX: Final = "eval:"
"""Begins the workflow and the tenant of a rollout's trial, whose claims were made in a database of its own."""


@dataclass(frozen=True)
class LoggedUse:
    run_id: str
    at: int
    entry: Entry | None
    """None if the log no longer has it."""
    proposal: Use
    arguments: str | None
    policy_version: str | None


class LoggedAttempt(NamedTuple):
    """An intent, a receipt or a confirmation."""

    at: int
    kind: str
    attempt: Attempt
    use: LoggedUse | None
    """None if it was written to a run outside any tool use."""
    result: str | None

    @property
    def is_relayed(self) -> bool:
        """Whether it only repeats the operation's state under the latest attempt's number, whichever attempt caused
        that.
        """
        return self.kind == Kind.TOOL_CONFIRMED or self.attempt.source == "earlier"


@dataclass
class LoggedApproval:
    id: str
    use: LoggedUse
    """The first use that asked for it."""
    decisions: list[tuple[int, Approval, str | None]] = field(default_factory=list)
    """Each decision with its time and its reason."""
    askers: list[LoggedUse] = field(default_factory=list)
    deadline: int | None = None
    was_used_by_read: bool = False
    """A read has no intent to name the grant that it spent."""


@dataclass
class LoggedOperation:
    id: str
    uses: list[LoggedUse] = field(default_factory=list)
    reports: list[LoggedAttempt] = field(default_factory=list)
    """Its intents, receipts and confirmations, in order of time."""
    approvals: dict[str, LoggedApproval] = field(default_factory=dict)
    watchers: set[tuple[str, str]] = field(default_factory=set)
    """The id of the operation or of an approval, with that of a run that met it."""

    def about(self, number: int) -> list[LoggedAttempt]:
        return [each for each in self.reports if each.attempt.number == number]

    def intent(self, number: int) -> LoggedAttempt | None:
        return next((each for each in reversed(self.about(number)) if each.kind == Kind.TOOL_INTENDED), None)

    def receipt(self, number: int) -> LoggedAttempt | None:
        """Returns the receipt that holds for an attempt. Only an operator takes back a success."""
        reports = self.about(number)
        if holding := _holding(each for each in reports if not each.is_relayed):
            return holding
        if any(each.attempt.receipt == Receipt.SUCCEEDED and not each.is_relayed for each in self.reports):
            reports = [each for each in reports if each.attempt.receipt != Receipt.SUCCEEDED]
        return _holding(reports) or next((each for each in reports if each.attempt.receipt), None)

    def duplicates(self) -> list[str]:
        """Returns the ids of its effects, if it had several and no operator has dealt with them."""
        facts = [
            Fact(0, each.kind, each.at, Detail(attempt=each.attempt))
            for each in self.reports
            if each.kind != Kind.TOOL_INTENDED
        ]
        return duplicated_among([TimedFact(fact.at, "", 0, fact) for fact in facts]).get(self.id, [])


def _holding(reports: Iterable[LoggedAttempt]) -> LoggedAttempt | None:
    holding: LoggedAttempt | None = None
    intents = 0
    for report in reports:
        receipt, has_landed = (
            report.attempt.receipt,
            holding is not None and holding.attempt.receipt == Receipt.SUCCEEDED,
        )
        if report.kind == Kind.TOOL_INTENDED:
            intents += 1
            if intents > 1 and not has_landed:  # A database that had lost the number gave it out again.
                holding = None
        elif receipt == Receipt.SUCCEEDED or (
            receipt in NO_EFFECT and (report.attempt.source == "operator" or not has_landed)
        ):
            holding = report
    return holding


def entry_of(run: RunFacts, stream: StreamFacts) -> Entry | None:
    opening = run.streams.get(entry_id_of(stream))
    return opening.facts[0].detail.entry if opening and opening.facts else None


def proposal_in(stream: StreamFacts) -> Use | None:
    return stream.facts[0].detail.use if stream.facts else None


def is_trial(entry: Entry | None) -> bool:
    return entry is not None and all((name or "").startswith(TRIAL_PREFIX) for name in (entry.workflow, entry.tenant))


def is_imported(run: RunFacts, stream: StreamFacts) -> bool:
    """Returns whether a stream is a copy. One that belongs to no entry is a copy if all the run's entries are."""
    own = entry_of(run, stream)
    entries = [own] if own else _entries(run)
    return bool(entries) and all(entry.imported for entry in entries)


def _entries(run: RunFacts) -> list[Entry]:
    return [entry for each in run.streams.values() if each.facts and (entry := each.facts[0].detail.entry)]


def operations_in(runs: Iterable[tuple[RunFacts, Content | None]]) -> dict[str, LoggedOperation]:
    """Returns the operations that have an attempt or an approval, by id.

    Imported runs are skipped, because another ledger made their writes. A run that was forgotten has None for its
    content, and gives no principal either.
    """
    operations: dict[str, LoggedOperation] = {}
    decisions: list[tuple[int, Approval, str | None]] = []
    for run, stream, use, texts in _streams(runs):
        is_write = use is None or use.proposal.access == Access.WRITE
        approval: LoggedApproval | None = None
        for fact in stream.facts:
            attempt, decided = fact.detail.attempt, fact.detail.approval
            if decided and decided.state != "open":
                decisions.append(
                    (fact.at, decided, texts.get(fact.seq) if fact.kind == Kind.APPROVAL_DECIDED else None)
                )
            approval_id = decided.id if decided else attempt and attempt.approval_id
            if approval_id and use and (name := use.proposal.operation_id):
                operation = operations.setdefault(name, LoggedOperation(name))
                approval = operation.approvals.setdefault(approval_id, LoggedApproval(approval_id, use))
                approval.use = min(approval.use, use, key=lambda each: each.at)
                approval.askers += [use] if fact.kind == Kind.APPROVAL_OPENED else []
                if decided and fact.kind == Kind.APPROVAL_OPENED:
                    approval.deadline = decided.expires_at
                operation.watchers.add((approval_id, run.run_id))
            if attempt and is_write:
                operation = operations.setdefault(attempt.operation_id, LoggedOperation(attempt.operation_id))
                result = texts.get(fact.seq) if use and _holds_result(fact, attempt) else None
                operation.reports.append(LoggedAttempt(fact.at, fact.kind, attempt, use, result))
                operation.uses += [use] if use and use not in operation.uses[-1:] else []
                operation.watchers.add((operation.id, run.run_id))
        if approval and not is_write and any(fact.detail.attempt for fact in stream.facts):
            approval.was_used_by_read = True
    approvals = {name: each for operation in operations.values() for name, each in operation.approvals.items()}
    for decision in sorted(decisions, key=lambda each: each[0]):
        if approval := approvals.get(decision[1].id):
            approval.decisions.append(decision)
    for operation in operations.values():
        operation.reports.sort(key=lambda each: each.at)
        operation.uses.sort(key=lambda each: each.at)
    return operations


def _holds_result(fact: Fact, attempt: Attempt) -> bool:
    is_whole = not (attempt.error or fact.detail.redacted)
    return is_whole and fact.kind == Kind.TOOL_RECEIPT and attempt.receipt == Receipt.SUCCEEDED


def _streams(
    runs: Iterable[tuple[RunFacts, Content | None]],
) -> Iterator[tuple[RunFacts, StreamFacts, LoggedUse | None, dict[int, str]]]:
    for run, content in runs:
        for stream in run.streams.values():
            if not any(fact.detail.attempt or fact.detail.approval for fact in stream.facts) or is_imported(
                run, stream
            ):
                continue
            texts, use = _texts(stream, content.get(stream.id, []) if content else []), None
            if proposal := proposal_in(stream):
                first = stream.facts[0]
                version = next(
                    (each.detail.decision.policy_version for each in stream.facts if each.detail.decision), None
                )
                if (entry := entry_of(run, stream)) and content is None:
                    entry = structs.replace(entry, principal=None)
                use = LoggedUse(run.run_id, first.at, entry, proposal, texts.get(first.seq), version)
            elif not stream.holds(0) and (
                attempt := next(filter(None, (m.detail.attempt for m in stream.facts)), None)
            ):
                # The log has lost the proposal, and what is left still shows the write.
                proposal = Use(tool="unknown", access=Access.WRITE, operation_id=attempt.operation_id)
                use = LoggedUse(run.run_id, stream.first_at, entry_of(run, stream), proposal, None, None)
            yield run, stream, use, texts


def _texts(stream: StreamFacts, pieces: list[Piece]) -> dict[int, str]:
    """Returns a stream's texts by seq, except those that lack one of their parts."""
    by_seq = {piece[0]: piece for piece in pieces}
    cut = {
        fact.seq for fact in stream.facts if any(fact.seq - back - 1 not in by_seq for back in range(fact.detail.parts))
    }
    return {seq: text for seq, _, text in whole_texts(by_seq.values()) if text and seq not in cut}
