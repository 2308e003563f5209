"""Claims, approvals, budgets and blocks, in SQL. Each method is one transaction.

An operation moves like this, and only from `absent` can it be claimed:

    (new), absent --claim--> running --> in_doubt --> unconfirmed --> confirmed <--> duplicated
                                 `----------`--> absent
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.projections.store.authority_tables import (
    approvals,
    attempts,
    blocks,
    budgets,
    joined_digests,
    operations,
    pins,
    watchers,
)
from runfold.projections.store.clock import now_in
from runfold.projections.store.database import Database, DatabaseError, storable
from runfold.projections.store.key_aliases import file_aliases
from runfold.schemas import Attempt, Receipt
from runfold.workflows.authority.deadlines import Deadlines, clock_readings
from runfold.workflows.authority.denials import digests_of, later_denial
from runfold.workflows.policy import Spent

Row = sa.Row[Any]

_DAY: Final = 86_400_000_000


class Phase(StrEnum):
    RUNNING = "running"
    IN_DOUBT = "in_doubt"
    UNCONFIRMED = "unconfirmed"
    CONFIRMED = "confirmed"
    DUPLICATED = "duplicated"
    ABSENT = "absent"


HAS_HAPPENED: Final = (Phase.CONFIRMED, Phase.DUPLICATED)


class ClaimRefusal(NamedTuple):
    code: str
    message: str


READ_ONLY: Final = ClaimRefusal("read_only", "The run is read-only, so it causes no effect.")


@dataclass(frozen=True, kw_only=True)
class OperationRequest:
    """A use of a tool, as the tables know it."""

    operation_id: str
    tool: str
    version: str
    digest: str
    writes: bool
    amount: int
    run_id: str
    workflow: str
    tenant: str | None
    principal: str | None
    key: str | None
    arguments: str | None
    """Like `key`, only as far as the run's capture level and the redaction hook let it be stored."""
    seal: str | None = None
    """Shows whether `arguments` are whole: see `signatures.are_whole`."""
    short_digests: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    enclosing_run_ids: tuple[str, ...] = ()
    """The runs that it is used inside. Cancelling one of them stops it too."""

    @property
    def scopes(self) -> list[str]:
        runs = [f"run:{run_id}" for run_id in (self.run_id, *self.enclosing_run_ids)]
        return [*runs, f"tenant:{self.tenant}", f"workflow:{self.workflow}", f"tool:{self.tool}"]


@dataclass(frozen=True)
class AuthorityState:
    now: int
    block: str | None
    operation: Row | None
    approval: Row | None
    """The latest for this operation, version and digest, or a refusal of this call that holds for the run."""
    watched: set[str]
    """Which of those two this run has met."""
    run: Spent
    tenant_today: Spent


@dataclass(frozen=True)
class Claim:
    number: int
    run: Spent
    """What all earlier claims have spent. Judging by this, no two executors can share the last of a budget."""
    tenant_today: Spent


class _Overtaken(Exception):
    """Rolls a claim back."""


class Authority:
    """Decides, by the tables, who may send which operation."""

    def __init__(self, database: Database, restore_claims: Callable[[], bool] = lambda: False) -> None:
        self.database, self._restore_claims = database, restore_claims
        self._losses: int | None = None
        """The database's count of lost files, when a write first relied on its claims."""

    def _restore_if_lost(self) -> None:
        """Restores the claims of a lost database file.

        Call it outside any transaction. The log gives a new file the claims back, unless it was lost too.
        """
        inodes = self.database.inodes
        if self._losses is not None and (self._losses != inodes.losses or inodes.have_changed()):
            with self.database.transaction():
                losses = inodes.losses
            if self._restore_claims():
                self._losses = losses

    def _check_claims(self) -> None:
        """Raises DatabaseError if the file was replaced.

        Call it inside a transaction. A new file knows nothing of the writes that this process has made or is making.
        """
        if self._losses is None:
            self._losses = self.database.inodes.losses
        elif self._losses != self.database.inodes.losses:
            raise DatabaseError(
                f"The database {self.database} was deleted or replaced, and its claims with it, so a write could "
                "happen twice. Check the recent writes, restore the file if you can, and open a new ledger."
            )

    @contextlib.contextmanager
    def transaction(self, *, writes: bool = False, synced: bool = True) -> Iterator[tuple[sa.Connection, int]]:
        """Yields a connection inside a transaction, and the database's time in microseconds."""
        self._restore_if_lost()
        with self.database.transaction(writes=writes, synced=writes and synced) as connection:
            yield connection, now_in(connection)

    def read_state(self, subject: OperationRequest) -> AuthorityState:
        """Returns all that bears on a use of a tool. `claim` succeeds only while that still holds."""
        with self.transaction() as (db, now):
            if subject.writes:
                self._check_claims()
            approval = _latest_approval(db, subject)
            met = watchers.c.subject_id.in_([subject.operation_id, approval.id if approval else ""])
            scopes = _budget_scopes(subject.run_id, subject.tenant, now)
            rows = db.execute(budgets.select().where(budgets.c.scope.in_(scopes)))
            spent = {row.scope: Spent(row.calls, row.tokens, row.money) for row in rows}
            return AuthorityState(
                now,
                _block(db, subject),
                db.execute(operations.select().where(operations.c.id == subject.operation_id)).first(),
                approval,
                set(db.scalars(sa.select(watchers.c.subject_id).where(met, watchers.c.run_id == subject.run_id))),
                *(spent.get(scope, Spent()) for scope in scopes),
            )

    def claim(
        self,
        subject: OperationRequest,
        seen: AuthorityState,
        approval_id: str | None,
        policy_version: str,
        timeout: float,
        settle: float,
        sender: str | None = None,
    ) -> Claim | None:
        """Checks blocks, spends approval and budget, and claims. Returns None if the state is no longer `seen`."""
        number = seen.operation.attempt + 1 if seen.operation else 1
        try:
            with self.transaction(writes=True, synced=subject.writes) as (db, now):
                if _block(db, subject):
                    raise _Overtaken
                if subject.writes:
                    self._check_claims()
                    self._take(db, subject, number, now, now + int(timeout * 1e6), int(settle * 1e6), sender)
                    facts = {name: getattr(subject, name) for name in ("operation_id", "run_id", "digest", "version")}
                    facts |= {"principal": subject.principal, "amount": subject.amount, "claimed_at": now}
                    facts |= {"number": number, "approval_id": approval_id, "policy_version": policy_version}
                    db.execute(attempts.insert(), storable(facts))
                    self.watch_in(db, subject.operation_id, subject.run_id)
                if approval_id and not _spend_approval(db, approval_id, now):
                    raise _Overtaken
                run, tenant = _budget_scopes(subject.run_id, subject.tenant, now)
                run_before = self._spend(db, run, Spent(calls=1, money=subject.amount))
                if not subject.writes:
                    return Claim(number, run_before, seen.tenant_today)
                return Claim(number, run_before, self._spend(db, tenant, Spent(calls=1, money=subject.amount)))
        except _Overtaken:
            return None

    def _take(
        self,
        db: sa.Connection,
        subject: OperationRequest,
        number: int,
        now: int,
        deadline: int,
        settle: int,
        sender: str | None,
    ) -> None:
        values = {"state": Phase.RUNNING, "attempt": number, "digest": subject.digest, "updated_at": now}
        values |= {"arguments": subject.arguments, "seal": subject.seal, "result": None, "external_id": None}
        values |= {"deadline": deadline, "settles_at": deadline + settle, "process": sender, "beats": 0}
        values |= {"short_digests": joined_digests(subject.digest, subject.short_digests)}
        values |= clock_readings(now)
        identity = {"id": subject.operation_id, "tenant": subject.tenant, "tool": subject.tool, "key": subject.key}
        is_free = (operations.c.state == Phase.ABSENT) & (operations.c.attempt == number - 1)
        take = self.database.insert(operations).values(storable(identity | values))
        take = take.on_conflict_do_update(index_elements=["id"], set_=storable(values), where=is_free)
        if db.execute(take.returning(operations.c.id)).first() is None:
            raise _Overtaken
        file_aliases(self.database, db, subject.operation_id, subject.tool, subject.aliases)

    def _spend(self, db: sa.Connection, scope: str, more: Spent) -> Spent:
        """Returns what had been spent before."""
        insert = self.database.insert(budgets).values(scope=scope, **vars(more))
        sums = {name: budgets.c[name] + insert.excluded[name] for name in vars(more)}
        row = db.execute(insert.on_conflict_do_update(index_elements=["scope"], set_=sums).returning(budgets)).one()
        return Spent(row.calls - more.calls, row.tokens - more.tokens, row.money - more.money)

    def add_tokens(self, run_id: str, tokens: int) -> None:
        with self.transaction(writes=True, synced=False) as (db, _):
            self._spend(db, f"run:{run_id}", Spent(tokens=tokens))

    def extend(self, operation_id: str, number: int, seconds: float) -> None:
        """Lets an attempt that is still being sent land for that much longer."""
        this = (operations.c.id == operation_id) & (operations.c.attempt == number)
        with self.transaction(writes=True, synced=False) as (db, now):
            if row := db.execute(operations.select().where(this).with_for_update()).first():
                settles_at = max(row.settles_at, Deadlines(row, now).now + int(seconds * 1e6))
                db.execute(operations.update().where(this).values(settles_at=settles_at, beats=(row.beats or 0) + 1))

    def record(
        self, attempt: Attempt, result: str | None = None, *, is_final: bool = False, is_idempotent: bool = False
    ) -> bool:
        with self.transaction(writes=True) as (db, now):
            return self.record_in(db, now, attempt, result, is_final=is_final, is_idempotent=is_idempotent)

    def record_in(
        self,
        db: sa.Connection,
        now: int,
        attempt: Attempt,
        result: str | None = None,
        *,
        is_final: bool = False,
        is_idempotent: bool = False,
    ) -> bool:
        """Takes a receipt, unless the attempt has been settled meanwhile. A success is taken however late it is, and
        gets its `duplicates` set if it shows a further effect.

        An attempt without effect gives back its money, and its approval too unless the failure `is_final`.
        """
        self._check_claims()
        this = operations.c.id == attempt.operation_id
        operation = db.execute(operations.select().where(this).with_for_update()).first()
        tried = (attempts.c.operation_id == attempt.operation_id) & (attempts.c.number == attempt.number)
        if operation is None or (before := db.execute(attempts.select().where(tried)).first()) is None:
            raise DatabaseError(f"The database {self.database} no longer has the claim on {attempt.operation_id}.")
        is_open = operation.attempt == attempt.number and operation.state in (Phase.RUNNING, Phase.IN_DOUBT)
        is_unconfirmed = operation.attempt == attempt.number and operation.state == Phase.UNCONFIRMED
        changes: dict[str, Any] = {"updated_at": now}
        outcome = {name: getattr(attempt, name) for name in ("receipt", "source", "external_id", "error", "actor")}
        if attempt.receipt == Receipt.SUCCEEDED:
            if is_open or is_unconfirmed or operation.state == Phase.ABSENT:
                changes |= {"state": Phase.UNCONFIRMED, "digest": before.digest}
                changes |= {"result": result or operation.result}
                changes |= {"external_id": attempt.external_id or operation.external_id}
            if before.receipt not in (None, Receipt.IN_DOUBT, Receipt.SUCCEEDED):
                self._repay(db, operation, before, -before.amount, is_spent=True)
            if duplicates := _duplicates(db, operation, attempt, is_idempotent=is_idempotent):
                attempt.duplicates = duplicates
                changes |= {"state": Phase.DUPLICATED, "duplicates": json.dumps(duplicates)}
                if before.receipt == Receipt.SUCCEEDED:  # The attempt keeps its own effect.
                    outcome = {}
                    changes |= {"result": operation.result, "external_id": operation.external_id}
        elif not (is_open or (is_unconfirmed and attempt.source == "operator")):
            return False
        elif attempt.receipt == Receipt.IN_DOUBT:
            changes["state"] = Phase.IN_DOUBT
        else:
            changes |= {"state": Phase.ABSENT, "result": None, "external_id": None}
            if attempt.source != "operator" and (landed := _landed_during(db, before)):
                changes |= {"state": Phase.UNCONFIRMED, "digest": landed.digest, "external_id": landed.external_id}
            self._repay(db, operation, before, before.amount, is_spent=is_final)
        db.execute(operations.update().where(this).values(storable(changes)))
        db.execute(attempts.update().where(tried).values(storable(outcome | {"settled_at": now})))
        return True

    def _repay(self, db: sa.Connection, operation: Row, attempt: Row, money: int, *, is_spent: bool) -> None:
        if attempt.approval_id:
            _set_spent(db, attempt.approval_id, is_spent=is_spent)
        for scope in _budget_scopes(attempt.run_id, operation.tenant, attempt.claimed_at) if money else ():
            self._spend(db, scope, Spent(money=-money))

    def confirm(self, operation_id: str, number: int) -> bool:
        with self.transaction(writes=True) as (db, now):
            return self.confirm_in(db, now, operation_id, number)

    def confirm_in(self, db: sa.Connection, now: int, operation_id: str, number: int) -> bool:
        """Confirms an attempt inside a transaction, and returns whether the operation is confirmed now."""
        this = (operations.c.id == operation_id) & (operations.c.attempt == number)
        sent = operations.c.state.in_([Phase.UNCONFIRMED, Phase.CONFIRMED])
        return bool(
            db.execute(operations.update().where(this, sent).values(state=Phase.CONFIRMED, updated_at=now)).rowcount
        )

    def under_another_id(self, subject: OperationRequest, *, is_keyed_by_name: bool) -> str | None:
        """Returns the id of the same write, where its run has lost or changed its tenant, or its tool has changed its
        key.

        A key that a function picks may hold more than the arguments, so equal arguments then prove nothing.
        """
        column = operations.c
        is_suspect: sa.ColumnElement[bool] = column.tenant.is_distinct_from(subject.tenant)
        if subject.tenant is not None:
            is_suspect &= column.id.in_(sa.select(watchers.c.subject_id).filter_by(run_id=subject.run_id))
        if is_keyed_by_name:
            is_suspect |= column.tenant.is_not_distinct_from(subject.tenant)
        same = (
            sa.select(column.id)
            .filter_by(tool=subject.tool)
            .where(column.digest.in_([subject.digest, *subject.short_digests]))
        )
        same = same.where(column.state != Phase.ABSENT, column.id != subject.operation_id, is_suspect)
        with self.transaction() as (db, _):
            found: str | None = db.scalar(same.limit(1))
            return found

    def operation(self, operation_id: str) -> tuple[int, Row | None]:
        """Returns the database's time, and the operation's row if it has one."""
        with self.transaction() as (db, now):
            if self._losses is not None:
                self._check_claims()
            return now, db.execute(operations.select().where(operations.c.id == storable(operation_id))).first()

    def latest_unconfirmed(self, tool: str, tenant: str | None) -> Row | None:
        same = operations.select().filter_by(state=Phase.UNCONFIRMED, tool=tool, tenant=tenant)
        with self.transaction() as (db, _):
            return db.execute(same.order_by(operations.c.updated_at.desc()).limit(1)).first()

    def attempts_at(self, operation_id: str) -> Sequence[Row]:
        with self.transaction() as (db, _):
            query = attempts.select().where(attempts.c.operation_id == operation_id).order_by(attempts.c.number)
            return db.execute(query).all()

    def watch(self, subject_id: str, run_id: str) -> None:
        with self.transaction(writes=True) as (db, _):
            self.watch_in(db, subject_id, run_id)

    def watch_in(self, db: sa.Connection, subject_id: str, run_id: str) -> None:
        row = {"subject_id": subject_id, "run_id": run_id}
        db.execute(self.database.insert(watchers).on_conflict_do_nothing(), row)

    def watchers_of(self, subject_id: str) -> list[str]:
        with self.transaction() as (db, _):
            return list(db.scalars(sa.select(watchers.c.run_id).where(watchers.c.subject_id == subject_id)))

    def operations_of(self, run_id: str) -> Sequence[Row]:
        met = sa.select(watchers.c.subject_id).where(watchers.c.run_id == run_id)
        with self.transaction() as (db, _):
            return db.execute(operations.select().where(operations.c.id.in_(met)).order_by(operations.c.id)).all()

    def block_on(self, subject: OperationRequest) -> str | None:
        with self.transaction() as (db, _):
            if subject.writes:
                self._check_claims()
            return _block(db, subject)

    def block(self, scope: str, cause: str) -> None:
        """Sets a block.

        No tool runs in `run:ID`, `tenant:NAME`, `workflow:NAME` or `tool:NAME` while it has a block.
        """
        with self.transaction(writes=True) as (db, now):
            row = {"scope": scope, "cause": cause, "blocked_at": now}
            db.execute(self.database.insert(blocks).on_conflict_do_nothing(), storable(row))

    def unblock(self, scope: str, cause: str) -> None:
        with self.transaction(writes=True) as (db, _):
            db.execute(blocks.delete().where(blocks.c.scope == scope, blocks.c.cause == cause))


def _latest_approval(db: sa.Connection, subject: OperationRequest) -> Row | None:
    """Returns the latest approval, or else a refusal that the run has met, which no later grant to another run lifts.

    One that nobody decided on in time is a refusal too. No deploy lifts one, by another version or other defaults.
    """
    is_same = (approvals.c.version == subject.version) & (approvals.c.digest == subject.digest)
    met = sa.select(watchers.c.run_id).filter_by(subject_id=approvals.c.id, run_id=subject.run_id).exists()
    is_unanswered = (approvals.c.state == "expired") & approvals.c.decided_at.is_(None)
    holds = ((approvals.c.state == "denied") | is_unanswered) & met
    query = approvals.select().filter_by(operation_id=subject.operation_id).where(is_same | holds)
    latest_first = sa.case((holds, approvals.c.opened_at), else_=0).desc(), approvals.c.ordinal.desc()
    rows, digests = db.execute(query.order_by(*latest_first)).all(), {subject.digest, *subject.short_digests}
    return next((row for row in rows if digests & digests_of(row)), None)


def _spend_approval(db: sa.Connection, approval_id: str, now: int) -> bool:
    usable = (approvals.c.id == approval_id) & (approvals.c.state == "granted") & (approvals.c.expires_at > now)
    is_spent = db.execute(approvals.update().where(usable).values(state="spent")).rowcount
    return bool(is_spent) and later_denial(db, approval_id) is None


def _set_spent(db: sa.Connection, approval_id: str, *, is_spent: bool) -> None:
    """Gives a grant back after an attempt without effect, or takes it again after a late success."""
    before = approvals.c.state.in_(["granted", "expired"] if is_spent else ["spent"])
    update = approvals.update().where(approvals.c.id == approval_id, before)
    db.execute(update.values(state="spent" if is_spent else "granted"))


def _duplicates(db: sa.Connection, operation: Row, receipt: Attempt, *, is_idempotent: bool) -> list[str]:
    """Returns the ids of all the operation's effects, if this success shows one more than was known."""
    if receipt.source == "operator":
        return []
    others = db.execute(attempts.select().filter_by(operation_id=operation.id, receipt=Receipt.SUCCEEDED)).all()
    ids: set[str] = set(filter(None, [receipt.external_id, *(each.external_id for each in others)]))
    returned = {each.number for each in others if each.source == "executor"} | {receipt.number}
    if not ids and receipt.source == "executor" and not is_idempotent:  # Results without an id are told by attempt.
        ids = {f"attempt {number}" for number in returned}
    known = set(json.loads(operation.duplicates or "[]"))
    return sorted(ids | known) if len(ids | known) > 1 and not ids <= known else []


def _landed_during(db: sa.Connection, attempt: Row) -> Row | None:
    """Returns an earlier attempt whose success was reported only after this one had been claimed."""
    earlier = attempts.select().filter_by(operation_id=attempt.operation_id, receipt=Receipt.SUCCEEDED)
    return db.execute(earlier.where(attempts.c.settled_at >= attempt.claimed_at)).first()


def _block(db: sa.Connection, subject: OperationRequest) -> str | None:
    scopes = subject.scopes
    if subject.writes and (pin := db.execute(pins.select().filter_by(run_id=subject.run_id)).first()):
        if pin.read_only:
            return READ_ONLY.message
        scopes.append(pin.scope)
    row = db.execute(blocks.select().where(blocks.c.scope.in_(scopes)).limit(1)).first()
    return f"{row.scope} is blocked: {row.cause}." if row else None


def _budget_scopes(run_id: str, tenant: str | None, now: int) -> tuple[str, str]:
    return f"run:{run_id}", f"day:{now // _DAY}:{tenant or ''}"
