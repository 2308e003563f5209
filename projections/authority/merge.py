"""Adds what the log says of one operation to the authority tables, in one transaction. No row moves backwards."""

import json
from typing import Any, Final

import sqlalchemy as sa

from runfold.projections.authority.logged_writes import LoggedApproval, LoggedAttempt, LoggedOperation, LoggedUse
from runfold.projections.store.authority_erasure import erase_forgotten_content
from runfold.projections.store.authority_tables import (
    approvals,
    askers,
    attempts,
    budgets,
    former_ids,
    joined_digests,
    operations,
    watchers,
)
from runfold.projections.store.clock import now_in
from runfold.projections.store.database import Database, storable
from runfold.projections.store.key_aliases import file_aliases
from runfold.schemas import Access, Kind, Receipt
from runfold.schemas.vocabulary import NO_EFFECT

DEFAULT_SETTLE_S: Final = 60.0
"""The time to settle for an intent that names none. It holds until the tool is next used."""

UNLOGGED: Final = "not in the log"
"""The policy version of an attempt of which only receipts were found. It has spent nothing from any budget."""

FINAL_STATES: Final = ("confirmed", "duplicated")

_OPEN_STATES: Final = ("running", "in_doubt")
_HOSTED_REQUEST: Final = "hosted_request"
_UNCLAIMED: Final = "unclaimed"
"""The version of an ordinary run's hosted request, which claims nothing and only logs its doubt."""

_LONGEST_REQUEST: Final = 600_000_000
"""Microseconds until the deadline of an intent that has none, which is that of a hosted request."""

_DAY: Final = 86_400_000_000
_OF_THE_SENDER: Final = dict.fromkeys(("boot", "monotonic_origin", "sender_offset", "process", "beats"))

Row = sa.Row[Any]


def merge(database: Database, logged: LoggedOperation, settle: float) -> bool:
    """Adds a logged operation to the tables, and returns whether they had lost anything."""
    with database.transaction(writes=True) as connection:
        has_changed = _Merge(database, connection, logged, int(settle * 1e6)).run()
        erase_forgotten_content(connection, {run_id for _, run_id in logged.watchers})
    return has_changed and not any(use.proposal.version == _UNCLAIMED for use in logged.uses)


class _Merge:
    """One merge. It takes its locks as a claim does: the operation, approvals, the run's budget, the tenant's."""

    def __init__(self, database: Database, connection: sa.Connection, logged: LoggedOperation, settle: int) -> None:
        self._database, self._db, self._logged, self._settle = database, connection, logged, settle
        self._this = operations.c.id == storable(logged.id)
        self._spent_approvals: set[str] = set()
        self._spending: list[tuple[str, int, int, int]] = []
        """A run's id, when it claimed, calls and money."""
        self._has_changed = False

    def run(self) -> bool:
        operation = self._operation()
        if operation is not None:
            self._advance(operation)
        for approval in sorted(self._logged.approvals.values(), key=lambda each: each.use.at):
            self._restore_approval(approval)
        for use in (*self._logged.uses, *(each.use for each in self._logged.approvals.values())):
            file_aliases(self._database, self._db, self._logged.id, use.proposal.tool, use.proposal.aliases)
        if self._spent_approvals:
            is_usable = approvals.c.id.in_(self._spent_approvals) & approvals.c.state.in_(["open", "granted"])
            self._db.execute(approvals.update().where(is_usable).values(state="spent"))
        for subject_id, run_id in sorted(self._logged.watchers):
            if operation is not None or subject_id != self._logged.id:
                self._insert(watchers, {"subject_id": subject_id, "run_id": run_id})
        if operation is not None:
            self._spend(operation.tenant)
        return self._has_changed

    def _insert(self, table: sa.Table, row: dict[str, Any]) -> bool:
        insert = self._database.insert(table).values(storable(row)).on_conflict_do_nothing()
        is_new = self._db.execute(insert.returning(*table.primary_key)).first() is not None
        self._has_changed |= is_new
        return is_new

    def _operation(self) -> Row | None:
        """Returns the operation's row, locked. One that was lost is inserted as it was before its first attempt."""
        if self._logged.uses:
            use = self._logged.uses[0]
            row = {"id": self._logged.id, "tenant": use.entry and use.entry.tenant, "tool": use.proposal.tool}
            row |= {"digest": use.proposal.digest or "", "state": "absent"}
            if self._insert(operations, row | dict.fromkeys(("attempt", "deadline", "settles_at", "updated_at"), 0)):
                self._record_former_id(use)
        return self._db.execute(operations.select().where(self._this).with_for_update()).first()

    def _record_former_id(self, use: LoggedUse) -> None:
        """Notes that the operation's key may be spelt otherwise now, which the tool's next use finds out."""
        if use.proposal.access == Access.WRITE and use.proposal.tool != _HOSTED_REQUEST:
            tenant = use.entry and use.entry.tenant
            self._insert(former_ids, {"operation_id": self._logged.id, "tool": use.proposal.tool, "tenant": tenant})

    def _advance(self, operation: Row) -> None:
        logged, rows = self._logged, self._attempts()
        is_live = operation.state == "running" and now_in(self._db) < operation.deadline
        if operation.tool == _HOSTED_REQUEST:
            # A reply in which no third party ran is logged as a success, and leaves the operation free.
            idle = {row.number for row in rows.values() if (row.receipt, row.source) == (Receipt.ABSENT, "executor")}
            idle |= {operation.attempt} if is_live else set()
            logged.reports = [each for each in logged.reports if each.attempt.number not in idle]
        if not logged.reports:
            return
        # Then the table gave out the number again, and the log speaks of another attempt.
        is_newer = operation.attempt in rows and logged.reports[-1].at < rows[operation.attempt].claimed_at
        is_protected = is_live or (is_newer and operation.state in _OPEN_STATES)
        is_news = False
        for number in sorted({each.attempt.number for each in logged.reports}):
            is_news |= self._restore_attempt(number, rows.get(number), is_protected and number == operation.attempt)
        confirmations = [each for each in logged.reports if each.kind == Kind.TOOL_CONFIRMED]
        by_operators = [each for each in confirmations if each.attempt.source == "operator"]
        confirmation = next(iter(by_operators[-1:] or confirmations), None)
        values: dict[str, Any] = {}
        if operation.state not in FINAL_STATES and (is_news or confirmation):
            values = self._state(operation, confirmation, is_protected=is_protected)
        values |= self._duplicates(operation, values.get("state", operation.state))
        if values.get("state", operation.state) in _OPEN_STATES:
            values |= self._times(operation, values.get("attempt", operation.attempt))
        if changes := {name: value for name, value in storable(values).items() if value != getattr(operation, name)}:
            changes["updated_at"] = max(operation.updated_at, logged.reports[-1].at)
            self._db.execute(operations.update().where(self._this).values(changes))
            self._has_changed = True

    def _attempts(self) -> dict[int, Row]:
        query = attempts.select().where(attempts.c.operation_id == storable(self._logged.id))
        return {row.number: row for row in self._db.execute(query)}

    def _restore_attempt(self, number: int, row: Row | None, is_protected: bool) -> bool:
        logged = self._logged
        intent, receipt = logged.intent(number), logged.receipt(number)
        values: dict[str, Any] = {}
        is_claim_new = intent is not None and (row is None or row.policy_version == UNLOGGED)
        if row is None or is_claim_new:
            first = intent or logged.about(number)[0]
            if (use := first.use or self._use_with(first.attempt.digest)) is None:
                return False
            values |= _claim(first, use)
        if receipt and (row is None or _supersedes(receipt, row, logged.about(number), is_protected=is_protected)):
            values |= {name: getattr(receipt.attempt, name) for name in ("receipt", "source", "error", "actor")}
            values |= {"external_id": receipt.attempt.external_id, "settled_at": receipt.at}
        if not values:
            return False
        identity = {"operation_id": logged.id, "number": number}
        if row is None:
            self._insert(attempts, identity | values)
        else:
            self._db.execute(attempts.update().filter_by(**storable(identity)).values(storable(values)))
        after: dict[str, Any] = (row._asdict() if row else {"receipt": None}) | values
        money = (0 if after["receipt"] in NO_EFFECT else after["amount"]) - (
            0 if row is None or row.receipt in NO_EFFECT else row.amount
        )
        self._spending.append((after["run_id"], after["claimed_at"], int(is_claim_new), money))
        if after["approval_id"] and (is_claim_new or after["receipt"] == Receipt.SUCCEEDED):
            self._spent_approvals.add(after["approval_id"])
        self._has_changed = True
        return True

    def _use_with(self, digest: str | None) -> LoggedUse | None:
        uses = [use for use in self._logged.uses if use.proposal.digest == digest] or self._logged.uses
        return next((use for use in uses if use.arguments), uses[0] if uses else None)

    def _state(self, operation: Row, confirmation: LoggedAttempt | None, *, is_protected: bool) -> dict[str, Any]:
        """Returns the operation's columns that follow from its attempts, as they are now."""
        rows = self._attempts()
        if not rows:
            return {}
        last = rows[max(rows)]
        disowned = [
            row.settled_at for row in rows.values() if (row.receipt, row.source) == (Receipt.ABSENT, "operator")
        ]
        successes = [row for row in rows.values() if row.receipt == Receipt.SUCCEEDED]
        landed = [row for row in successes if row is last or row.settled_at > max(disowned, default=0)]
        effect = confirmation.attempt if confirmation else max(landed, key=lambda row: row.number, default=None)
        if confirmation:
            state = "confirmed"
        elif last.receipt in (None, Receipt.IN_DOUBT):
            is_running = operation.state == "running" and (last.number, last.receipt) == (operation.attempt, None)
            state, effect = "running" if is_running else "in_doubt", None
        elif effect is not None:
            state = "unconfirmed"
        elif is_protected:
            state = "in_doubt"
        else:
            state = "absent"
        digest = (effect and effect.digest) or last.digest
        values: dict[str, Any] = {"state": state, "attempt": last.number, "digest": digest}
        if (last.number, state) != (operation.attempt, operation.state):
            values |= _OF_THE_SENDER | self._times(operation, last.number)
        is_same = digest == operation.digest
        use = self._use_with(digest)
        arguments = use.arguments if use and use.proposal.digest == digest else None
        if not is_same:
            values["seal"] = None
        values["arguments"] = (operation.arguments if is_same else None) or arguments
        if use and use.proposal.digest == digest and not (is_same and operation.short_digests):
            values["short_digests"] = joined_digests(digest, use.proposal.short_digests)
        if effect is None:
            return values | {"result": None, "external_id": None}
        receipts = [each for each in self._logged.reports if each.attempt.digest == digest and each.result]
        results = [each.result for each in receipts if each.attempt.external_id == effect.external_id]
        values["result"] = (operation.result if is_same else None) or next(iter(results), None)
        return values | {"external_id": effect.external_id or operation.external_id}

    def _times(self, operation: Row, number: int) -> dict[str, int]:
        """Returns an attempt's deadline and settling time. Those that the table set, by the database's clock, stay."""
        intent, reports = self._logged.intent(number), self._logged.about(number)
        if not reports:
            return {}
        deadline = (intent and intent.attempt.deadline) or reports[0].at + _LONGEST_REQUEST
        if intent is None and reports[-1].attempt.receipt != Receipt.IN_DOUBT:
            deadline = reports[0].at
        settle = 0 if operation.tool == _HOSTED_REQUEST else self._settle
        settles_at = (intent and intent.attempt.settles_at) or deadline + settle
        if number == operation.attempt and operation.deadline != deadline:
            return {}
        return {"deadline": max(deadline, operation.deadline), "settles_at": max(settles_at, operation.settles_at)}

    def _duplicates(self, operation: Row, state: str) -> dict[str, Any]:
        """Returns the changes for duplicate effects. Once the table has had them, only later news in the log counts."""
        named = {name for each in self._logged.reports for name in each.attempt.duplicates}
        known = set(json.loads(operation.duplicates or "[]"))
        if (ids := self._logged.duplicates()) and not known.issuperset(ids):
            return {"state": "duplicated", "duplicates": json.dumps(sorted(known.union(ids)))}
        if not ids and named and state in FINAL_STATES and named >= known:
            return {"state": "confirmed", "duplicates": json.dumps(sorted(named))}
        return {}

    def _restore_approval(self, logged: LoggedApproval) -> None:
        """Restores an approval's row.

        What spent a grant or took it back may be in a later batch, so whoever would spend it reads the log first.
        """
        use, this = logged.use, approvals.c.id == storable(logged.id)
        if self._db.scalar(sa.select(approvals.c.id).where(this)) is None:
            subject = {"operation_id": self._logged.id, "version": use.proposal.version, "digest": use.proposal.digest}
            subject = {name: value or "" for name, value in subject.items()}
            latest = self._db.scalar(sa.select(sa.func.max(approvals.c.ordinal)).filter_by(**storable(subject)))
            new: dict[str, Any] = {
                "id": logged.id,
                "tool": use.proposal.tool,
                "arguments": use.arguments,
                "short_digests": joined_digests(use.proposal.digest, use.proposal.short_digests),
                "run_id": use.run_id,
            }
            new |= {"tenant": use.entry and use.entry.tenant, "principal": use.entry and use.entry.principal}
            new |= {"state": "open", "ordinal": (latest or 0) + 1, "opened_at": use.at, "expires_at": logged.deadline}
            if self._insert(approvals, subject | new):
                self._record_former_id(use)
        if (row := self._db.execute(approvals.select().where(this).with_for_update()).first()) is None:
            return  # A rival has just opened another under that ordinal.
        is_spent = logged.was_used_by_read or logged.id in self._spent_approvals
        if values := _decided(row, logged, is_spent=is_spent):
            self._db.execute(approvals.update().where(this).values(storable(values)))
            self._has_changed = True
        for asker in logged.askers:
            if asker.entry and asker.entry.principal is not None:
                self._insert(
                    askers, {"approval_id": logged.id, "run_id": asker.run_id, "principal": asker.entry.principal}
                )

    def _spend(self, tenant: str | None) -> None:
        of_runs = [(f"run:{run_id}", *more) for run_id, _, *more in self._spending]
        of_days = [(f"day:{at // _DAY}:{tenant or ''}", *more) for _, at, *more in self._spending]
        for scope, calls, money in [*sorted(of_runs), *sorted(of_days)]:
            if calls or money:
                insert = self._database.insert(budgets).values(scope=scope, calls=calls, tokens=0, money=money)
                sums = {"calls": budgets.c.calls + calls, "money": budgets.c.money + money}
                self._db.execute(insert.on_conflict_do_update(index_elements=["scope"], set_=sums))


def _claim(first: LoggedAttempt, use: LoggedUse) -> dict[str, Any]:
    """Returns the columns of an attempt that its claim set."""
    is_intent = first.kind == Kind.TOOL_INTENDED
    return {
        "run_id": use.run_id,
        "digest": first.attempt.digest or use.proposal.digest or "",
        "version": use.proposal.version or "1",
        "principal": use.entry.principal if use.entry and is_intent else None,
        "policy_version": (use.policy_version or "none") if is_intent else UNLOGGED,
        "approval_id": first.attempt.approval_id,
        "amount": use.proposal.amount if is_intent else 0,
        "claimed_at": first.at,
    }


def _supersedes(receipt: LoggedAttempt, row: Row, reports: list[LoggedAttempt], *, is_protected: bool) -> bool:
    """Returns whether the log's receipt is later than the table's. In doubt, the one that shows an effect stays."""
    logged_receipt = receipt.attempt.receipt
    if logged_receipt == row.receipt or (is_protected and logged_receipt != Receipt.SUCCEEDED):
        return False
    if row.receipt in (None, Receipt.IN_DOUBT):
        return logged_receipt in (Receipt.SUCCEEDED, Receipt.IN_DOUBT) or not _was_sent_again(row, reports)
    if logged_receipt == Receipt.IN_DOUBT or receipt.is_relayed:
        return False
    earlier = [(each.attempt.receipt, each.attempt.source) for each in reports if each.at < receipt.at]
    follows = (row.receipt, row.source) in earlier
    if logged_receipt == Receipt.SUCCEEDED:
        return follows or row.source != "operator"
    return row.receipt == Receipt.SUCCEEDED and receipt.attempt.source == "operator" and receipt.at > row.settled_at


def _was_sent_again(row: Row, reports: list[LoggedAttempt]) -> bool:
    """Returns whether the log's intents are all of other runs than the table's claim, whose own is then yet to come."""
    senders = {each.use.run_id for each in reports if each.kind == Kind.TOOL_INTENDED and each.use}
    return bool(senders) and row.run_id not in senders


def _decided(row: Row, logged: LoggedApproval, *, is_spent: bool) -> dict[str, Any]:
    """Returns the columns of an approval's row that are older than the log."""
    if row.state == "denied":
        return {}
    firsts = {approval.state: (at, approval, reason) for at, approval, reason in reversed(logged.decisions)}
    values: dict[str, Any] = {}
    if row.actor is None and "granted" in firsts:
        at, grant, reason = firsts["granted"]
        values = {"actor": grant.actor, "decided_at": at, "expires_at": grant.expires_at or at, "reason": reason}
    state = "granted" if values and row.state == "open" else row.state
    if "denied" in firsts:
        at, denial, reason = firsts["denied"]
        granted = row._asdict() | values
        values |= {
            "granted_by": granted["actor"],
            "granted_at": granted["decided_at"],
            "grant_reason": granted["reason"],
        }
        return values | {"state": "denied", "actor": denial.actor, "decided_at": at, "reason": reason}
    if is_spent and state in ("open", "granted"):
        state = "spent"
    elif "expired" in firsts and (state == "granted" or (state == "open" and logged.deadline is not None)):
        state = "expired"
    return values | ({"state": state} if state != row.state else {})
