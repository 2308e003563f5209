"""Works out the status of each tool use. What settles a use may come later, and from another stream."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Final

from runfold.projections.fold.facts import StreamFacts, TimedFact
from runfold.projections.fold.order import Point, Timeline, start_of
from runfold.projections.fold.standing import Verdicts
from runfold.schemas import Access, Approval, Attempt, Closing, Kind, Receipt, ToolStatus, Use
from runfold.schemas.kinds import KindRole, kinds_with
from runfold.schemas.vocabulary import NO_EFFECT

SETTLING_KINDS: Final = kinds_with(KindRole.SETTLEMENT)

_UNSETTLED: Final = (ToolStatus.IN_DOUBT, ToolStatus.UNCONFIRMED, ToolStatus.RUNNING)
_NOTHING_RAN: Final = ("provider", Receipt.ABSENT)
"""The whole reply to a request that let a third party write shows that none did. The request itself went well."""
_DISOWNED: Final = ("operator", Receipt.ABSENT)
_A_VERDICT_ACCEPTS: Final = (ToolStatus.REFUSED, ToolStatus.FAILED, ToolStatus.APPROVED, ToolStatus.APPROVAL_EXPIRED)
_ONCE_DECIDED: Final[dict[str, str]] = {
    "granted": ToolStatus.APPROVED,
    "expired": ToolStatus.APPROVAL_EXPIRED,
    "denied": ToolStatus.REFUSED,
}
"""The status of a use that waited. An approval takes these states in this order only, so no clock has a say."""

CallName = tuple[str | None, str | None]
"""An operation or a tool with a digest, or None with a model's request."""


class ToolUse:
    """One use of a tool: a stream that begins with a proposal."""

    def __init__(self, stream: StreamFacts, proposal: Use, *, is_dead: bool) -> None:
        self.stream, self.proposal = stream, proposal
        self.closing: Closing | None = None
        self.approval: Approval | None = None
        self.attempts: set[int] = set()
        """The numbers of the attempts that it made, and of those of others that it met."""
        self.intents: set[int] = set()
        """The numbers of the attempts that it made."""
        for fact in stream.facts:
            if fact.kind == Kind.TOOL_CLOSED:
                self.closing, self.approval = fact.detail.closing, fact.detail.approval or self.approval
            elif fact.detail.approval is not None:
                self.approval = fact.detail.approval
            elif fact.detail.attempt is not None:
                self.attempts.add(fact.detail.attempt.number)
                if fact.kind == Kind.TOOL_INTENDED:
                    self.intents.add(fact.detail.attempt.number)
                    if (spent := fact.detail.attempt.approval_id) is not None:
                        self.approval = Approval(id=spent, state="granted")
        self.approval_decisions: list[TimedFact] = []
        """The decisions on its approval, in the order they were made."""
        self.is_open = self.closing is None and not is_dead
        self.status: str = ToolStatus.RUNNING
        self.standing = True
        self.receipts: list[TimedFact] = []
        self.receipt: TimedFact | None = None
        """The receipt that holds for its last attempt."""
        self.from_record = False
        """Whether it succeeded by an effect that it did not send."""
        self.paid_amount = 0
        """The proposal's amount for each effect that it sent, so that a sum over all runs counts each once."""

    @property
    def is_unclaimed(self) -> bool:
        """Whether it stands for an ordinary run's request to an MCP server, which was sent without a claim."""
        return (self.proposal.tool, self.proposal.version) == ("hosted_request", "unclaimed")

    @property
    def names(self) -> list[CallName]:
        """What its call goes by in any code, whatever optional parameters that has, and whatever their defaults."""
        proposal = self.proposal
        if proposal.operation_id is None:
            return []
        scope = proposal.tool if proposal.access == Access.READ else proposal.operation_id  # A read's id is its digest.
        names: list[CallName] = [(scope, each) for each in (proposal.digest, *(proposal.short_digests or ()))]
        return [*names, (None, proposal.request)] if proposal.request else names

    @property
    def replaced_by(self) -> list[CallName]:
        """A later use with one of these `names` takes its place."""
        if self.status == ToolStatus.SUCCEEDED:
            return self.names[:1]
        has_waited = self.closing is not None and self.closing.how == ToolStatus.WAITING_FOR_APPROVAL
        return [name for name in self.names if has_waited or name[0] is not None]


class PastUses:
    """The retired tool uses of a run. Each may still replace another. See `History`."""

    def __init__(self) -> None:
        self.has_any = self.has_write = False
        self.requests: set[str | None] = set()
        """The models' requests that they took up."""
        self._by_operation: dict[str | None, dict[str, ToolUse]] = {}
        self._written_by: dict[str, dict[str, ToolUse]] = {}
        self._by_name: dict[CallName, dict[str, ToolUse]] = {}

    def add(self, use: ToolUse) -> None:
        proposal = use.proposal
        self.has_any, self.has_write = True, self.has_write or proposal.access != Access.READ
        self.requests.add(proposal.request)
        self._by_operation.setdefault(proposal.operation_id, {})[use.stream.id] = use
        for name in use.names:
            self._by_name.setdefault(name, {})[use.stream.id] = use
        if _has_written(use):
            self._written_by.setdefault(proposal.tool, {})[use.stream.id] = use

    def remove(self, use: ToolUse) -> None:
        del self._by_operation[use.proposal.operation_id][use.stream.id]
        self._written_by.get(use.proposal.tool, {}).pop(use.stream.id, None)
        for name in use.names:
            self._by_name[name].pop(use.stream.id, None)

    def of_operation(self, operation_id: str) -> list[ToolUse]:
        return list(self._by_operation.get(operation_id, {}).values())

    def like(self, use: ToolUse) -> Iterator[ToolUse]:
        """Yields those that would replace a use, if they came after it."""
        if use.proposal.operation_id is None:
            yield from reversed(self._written_by.get(use.proposal.tool, {}).values())
        for name in use.replaced_by:
            yield from reversed(self._by_name.get(name, {}).values())


def _has_written(use: ToolUse) -> bool:
    return use.status == ToolStatus.SUCCEEDED and use.proposal.access == Access.WRITE


class _Settlements:
    """What the whole run says of approvals and attempts."""

    def __init__(self, facts: list[TimedFact]) -> None:
        self._decisions: dict[str, dict[str, TimedFact]] = {}
        self.confirmed: set[tuple[str | None, str | None]] = set()
        self.receipts: dict[tuple[str | None, int], list[TimedFact]] = {}
        self._confirmations: dict[str | None, dict[int, Attempt]] = {}
        for timed in facts:
            detail = timed.fact.detail
            if detail.approval is not None:
                self._decisions.setdefault(detail.approval.id, {}).setdefault(detail.approval.state, timed)
            elif detail.attempt is not None and timed.fact.kind == Kind.TOOL_CONFIRMED:
                self.confirmed.add((detail.attempt.operation_id, detail.attempt.digest))
                self._confirmations.setdefault(detail.attempt.operation_id, {})[detail.attempt.number] = detail.attempt
            elif detail.attempt is not None:
                self.receipts.setdefault((detail.attempt.operation_id, detail.attempt.number), []).append(timed)

    def decisions(self, approval_id: str) -> list[TimedFact]:
        logged = self._decisions.get(approval_id, {})
        return [logged[state] for state in _ONCE_DECIDED if state in logged]

    def holding(self, operation_id: str | None, number: int) -> TimedFact | None:
        """Returns the latest receipt that says what came of an attempt."""
        receipts = self.receipts.get((operation_id, number), [])
        return next((each for each in reversed(receipts) if _decides(each)), None)

    def effects(self) -> set[tuple[str | None, int]]:
        """Returns the attempts that had an effect.

        Where several report the same one, as idempotent sends do, the last.
        """
        landed = {
            (name, number): each for name, logged in self._confirmations.items() for number, each in logged.items()
        }
        for key in self.receipts:
            if (receipt := self.holding(*key)) and (attempt := receipt.fact.detail.attempt):
                landed[key] = attempt
        last: dict[tuple[str | None, str | None], int] = {}
        for (operation_id, number), attempt in landed.items():
            if attempt.receipt not in NO_EFFECT:
                effect = operation_id, attempt.external_id
                last[effect] = max(number, last.get(effect, number))
        return {(operation_id, number) for (operation_id, _), number in last.items()}


def _decides(receipt: TimedFact) -> bool:
    """Returns whether a receipt says what came of its attempt. A person's report of a second effect does not."""
    attempt = receipt.fact.detail.attempt
    return attempt is not None and attempt.receipt in (Receipt.SUCCEEDED, *NO_EFFECT) and attempt.source != "report"


def _receipt_of(receipt: TimedFact | None) -> str | None:
    attempt = receipt.fact.detail.attempt if receipt else None
    return attempt.receipt if attempt else None


def settle_uses(
    uses: list[ToolUse], past: PastUses, settling: list[TimedFact], verdicts: Verdicts, timeline: Timeline
) -> list[str]:
    """Gives each use, in the order they began, its status and standing. Returns the operations in doubt."""
    known = _Settlements(settling)
    effects = known.effects()
    in_doubt: dict[str, None] = {}
    for use in uses:
        proposal = use.proposal
        if use.approval is not None and (decisions := known.decisions(use.approval.id)):
            use.approval, use.approval_decisions = decisions[-1].fact.detail.approval, decisions
        if proposal.access in (Access.READ, Access.HOSTED):
            facts = (fact for fact in use.stream.facts if fact.kind == Kind.TOOL_RECEIPT)
            use.receipts = [TimedFact(fact.at, use.stream.id, fact.seq, fact) for fact in facts]
            use.receipt = use.receipts[-1] if use.receipts else None
            use.status = _own_status(use)
            continue
        numbers = sorted(use.attempts)
        use.receipts = [each for number in numbers for each in known.receipts.get((proposal.operation_id, number), [])]
        holding = [known.holding(proposal.operation_id, number) for number in numbers]
        use.receipt = holding[-1] if holding else None
        is_confirmed = (proposal.operation_id, proposal.digest) in known.confirmed
        if None in holding and not is_confirmed:
            in_doubt[proposal.operation_id or ""] = None
        use.status = _write_status(use, [_receipt_of(each) for each in holding], is_confirmed=is_confirmed)
        sent = [number for number in use.intents if (proposal.operation_id, number) in effects]
        use.paid_amount = proposal.amount * len(sent)
        use.from_record = use.status == ToolStatus.SUCCEEDED and not sent and _receipt_of(use.receipt) not in NO_EFFECT
    _settle_standing(uses, past, verdicts, timeline)
    return list(in_doubt)


def duplicated_among(settling: list[TimedFact]) -> dict[str, list[str]]:
    """Returns the ids of the effects of each operation that had several, unless an operator has dealt with them all."""
    ids: dict[str, set[str]] = {}
    returned: dict[str, dict[int, str]] = {}
    dealt_with: dict[str, set[str]] = {}
    attempts = [each.fact.detail.attempt for each in settling if each.fact.detail.attempt]
    disowned = {(each.operation_id, each.number) for each in attempts if (each.source, each.receipt) == _DISOWNED}
    for each in attempts:
        (dealt_with if each.source == "operator" else ids).setdefault(each.operation_id, set()).update(each.duplicates)
        # The claims table names duplicates. These show one even if that table was lost in between.
        is_returned = (each.source, each.receipt) == ("executor", Receipt.SUCCEEDED)
        if is_returned and each.external_id and (each.operation_id, each.number) not in disowned:
            returned.setdefault(each.operation_id, {})[each.number] = each.external_id
    for operation_id, by_number in returned.items():
        if len(distinct := set(by_number.values())) > 1:
            ids[operation_id] |= distinct
    return {name: sorted(each) for name, each in ids.items() if not each <= dealt_with.get(name, set())}


def _own_status(use: ToolUse) -> str:
    """Returns the status that a use's own stream and approval give. An unknown status counts as failed."""
    if use.closing is None:
        return ToolStatus.RUNNING if use.is_open else ToolStatus.FAILED
    if use.closing.how == ToolStatus.WAITING_FOR_APPROVAL:
        return _ONCE_DECIDED.get(use.approval.state if use.approval else "", ToolStatus.WAITING_FOR_APPROVAL)
    return use.closing.how if use.closing.how in (ToolStatus.SUCCEEDED, ToolStatus.REFUSED) else ToolStatus.FAILED


def _write_status(use: ToolUse, receipts: list[str | None], *, is_confirmed: bool) -> str:
    """Returns the status of a write, which succeeds by a confirmation and never by its own word."""
    if use.is_open:
        return ToolStatus.RUNNING
    if use.receipt and (last := use.receipt.fact.detail.attempt) and (last.source, last.receipt) == _NOTHING_RAN:
        return ToolStatus.SUCCEEDED
    own = _own_status(use)
    if is_confirmed and (receipts or use.closing is None) and own != ToolStatus.REFUSED:
        return ToolStatus.SUCCEEDED
    if not is_confirmed and None in receipts:
        return ToolStatus.IN_DOUBT
    if not is_confirmed and Receipt.SUCCEEDED in receipts:
        return ToolStatus.UNCONFIRMED
    if own == ToolStatus.SUCCEEDED:
        return ToolStatus.UNCONFIRMED
    return own


def _deciding_points(use: ToolUse, timeline: Timeline) -> Iterator[Point]:
    """Yields what a verdict must follow to accept the use. It cannot accept what was decided after it.

    Only an approval's first decision counts: a grant that was accepted as unused stays so when it expires.
    """
    yield start_of(use.stream)
    closed = (fact for fact in use.stream.facts if fact.kind == Kind.TOOL_CLOSED)
    yield from (Point(use.stream, fact.at, fact.seq) for fact in closed)
    yield from map(timeline.point, filter(None, [*use.approval_decisions[:1], use.receipt]))


def _settle_standing(uses: list[ToolUse], past: PastUses, verdicts: Verdicts, timeline: Timeline) -> None:
    """Sets which uses still count.

    A later use of the same operation with the same arguments replaces an earlier one that left nothing open. So does
    one to which a deploy has given other defaults.
    """
    by_name: dict[CallName, list[ToolUse]] = {}
    written_by: dict[str, list[ToolUse]] = {}
    of_operation: dict[str | None, list[ToolUse]] = {}
    for use in reversed(uses):
        of_operation.setdefault(use.proposal.operation_id, []).append(use)
        for name in use.names:
            by_name.setdefault(name, []).append(use)
        if _has_written(use):
            written_by.setdefault(use.proposal.tool, []).append(use)
    for use in uses:
        proposal, start = use.proposal, start_of(use.stream)
        if use.status in _UNSETTLED:
            continue
        if proposal.operation_id is None:  # Its arguments were invalid, and the model may have mended them.
            others: Iterable[ToolUse] = written_by.get(proposal.tool, [])
        else:
            others = chain.from_iterable(by_name[name] for name in use.replaced_by)
        retired: Iterable[ToolUse] = (
            () if use.status == ToolStatus.SUCCEEDED else past.like(use)
        )  # No state rests on a success.
        if use.closing and use.closing.dropped and proposal.operation_id:  # Another model words it in its own way.
            others, retired = of_operation[proposal.operation_id], past.of_operation(proposal.operation_id)
        is_mere_read = proposal.access == Access.READ and use.status in (ToolStatus.REFUSED, ToolStatus.FAILED)
        # An ordinary run's request that turned out to have had no effect is judged as the model call that it is.
        use.standing = not (
            is_mere_read
            or (use.is_unclaimed and use.status == ToolStatus.FAILED)
            or (use.status in _A_VERDICT_ACCEPTS and all(map(verdicts.accept, _deciding_points(use, timeline))))
            or timeline.any_after((start_of(each.stream) for each in chain(others, retired) if each is not use), start)
        )
