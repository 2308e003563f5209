"""An operator's work on unknown events and undecodable records. Nothing here runs a tool or calls a provider."""

import logging
from typing import Any, Final

from runfold.log.control import MAX_REASON_CHARS
from runfold.log.records import LogError
from runfold.ops.quarantine.allowances import AllowanceChange, Decision, decisions_in
from runfold.ops.quarantine.errors import NoSuchRecordError, QuarantineError
from runfold.ops.quarantine.inspection import inspect
from runfold.ops.quarantine.recheck import recheck
from runfold.ops.quarantine.release import release_events
from runfold.ops.quarantine.revisions import shown_at
from runfold.ops.quarantine.store import QuarantineStore, RecordFilter, is_event
from runfold.ops.quarantine.views import Allowance, Finding, Group, Inspection, Record, Released, Revocation
from runfold.producers.privacy.redaction import redacted_reason
from runfold.projections.views.pagination import Page
from runfold.runtime.runtime import Runtime
from runfold.schemas import Control
from runfold.schemas.names import checked_name

logger: Final = logging.getLogger("runfold")

_RELEASE: Final = "release"
"""A kind of control. Its name is the id of a record that is no event of a run."""

_READER_TIMEOUT_S: Final = 5.0


class Quarantine:
    """What `ledger.quarantine` returns. With `tenant`, a method sees and touches only that tenant's records."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def groups(self, tenant: str | None = None) -> list[Group]:
        """Returns the records grouped by type: groups with unreleased records first, and then the latest first."""
        store = self._store()
        decisions = decisions_in(self._runtime.controls) if self._has_log() else {}

        def allowance_of(type: str) -> dict[str, Any]:
            latest = decisions.get(type)
            allowance = latest if isinstance(latest, Allowance) else None
            allowed_by = "RUNFOLD_ALLOW" if type in self._runtime.settings.allow else allowance and allowance.actor
            return {"allowed_by": allowed_by, "allowance": allowance, "revocation": None if allowance else latest}

        return store.groups(RecordFilter(tenant=tenant), allowance_of)

    def records(
        self,
        type: str | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
        *,
        only_unreleased: bool = False,
    ) -> Page[Record]:
        """Returns a page of the matching records, the latest first."""
        selection = RecordFilter(type=type, run_id=run_id, tenant=tenant)
        return self._store().page(selection, only_unreleased=only_unreleased, cursor=cursor, limit=_checked(limit))

    def show(self, id: str, *, tenant: str | None = None) -> Inspection:
        """Returns one record with its raw frame, and who released it."""
        [record] = self._matching(RecordFilter(id=id, tenant=tenant))
        return inspect(
            self._runtime, record, next((each for each in self._controls(_RELEASE) if each.name == id), None)
        )

    def release(
        self,
        id: str | None = None,
        *,
        type: str | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        actor: str,
        reason: str,
        revision: str | None = None,
    ) -> Released:
        """Releases the records that match all that is given, so they no longer stop their runs. It is safe to repeat.

        With the `revision` of a group, records that have arrived since that group was read stay held.
        A call that was stopped stays incomplete: the application must enter the run and make it again.
        """
        if id is None and type is None and run_id is None:
            raise QuarantineError("Say what to release: a record's id, a type or a run.")
        actor, why = self._actor_and_reason(actor, reason)
        matching = self._matching(RecordFilter(id=id, type=type, run_id=run_id, tenant=tenant))
        records = matching if revision is None else shown_at(revision, matching)
        unseen = sum(not each.released for each in matching) - sum(not each.released for each in records)
        runs = release_events(self._runtime, [each for each in records if is_event(each)], actor, why)
        for record in records:
            if not (record.released or is_event(record)):
                self._runtime.controls.set(_RELEASE, record.id, actor=actor, reason=why)
        return Released(ids=[each.id for each in records if not each.released], runs=runs, arrived_since=unseen)

    def allow(
        self, type: str, *, actor: str, reason: str, tenant: str | None = None, revision: str | None = None
    ) -> Allowance:
        """Allows a type, which then stops no run in any process. Runs that it has stopped need a release.

        It is refused if another operator allows the type, or if anyone has decided on it since `revision`: that of
        the revocation that you saw, or "0" if you saw none.
        """
        return self._change(type, actor, reason, tenant, revision).allow()

    def disallow(
        self, type: str, *, actor: str, reason: str, tenant: str | None = None, revision: str | None = None
    ) -> Allowance:
        """Revokes an allowance and returns it. Events that were written under it stay allowed.

        With `revision`, it revokes that allowance and no later one.
        """
        remedy = " Take it out of RUNFOLD_ALLOW." if type in self._runtime.settings.allow else ""
        return self._change(type, actor, reason, tenant, revision).revoke(remedy)

    def _change(self, type: str, actor: str, reason: str, tenant: str | None, revision: str | None) -> AllowanceChange:
        if tenant is not None:
            raise QuarantineError("An allowance holds for every tenant, so a caller with a tenant cannot change one.")
        return AllowanceChange(
            self._runtime.controls, checked_name("type", type), *self._actor_and_reason(actor, reason), revision
        )

    def allowances(self) -> list[Allowance]:
        """Returns the allowances in force, by type. They hold for every tenant. RUNFOLD_ALLOW is not among them."""
        return [each for each in self._decisions() if isinstance(each, Allowance)]

    def revocations(self) -> list[Revocation]:
        """Returns the revocation of each type that was allowed and is no longer, by type."""
        return [each for each in self._decisions() if isinstance(each, Revocation)]

    def _decisions(self) -> list[Decision]:
        self._runtime.check_open()
        self._runtime.controls.sync()
        return list(decisions_in(self._runtime.controls).values())

    def recheck(
        self,
        id: str | None = None,
        *,
        type: str | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        limit: int = 20,
    ) -> list[Finding]:
        """Returns what this version makes of the latest exchanges and records that match. It appends nothing."""
        selection = RecordFilter(id=id, type=type, run_id=run_id, tenant=tenant)
        return recheck(
            self._runtime, self._store().all(selection) if id is None else self._matching(selection), _checked(limit)
        )

    def _store(self) -> QuarantineStore:
        """Returns the store. If the controls cannot be read it only warns, as the table is still worth seeing."""
        runtime = self._runtime
        runtime.check_open()
        if self._has_log():
            runtime.refresh()
            try:
                runtime.controls.sync(timeout=min(runtime.settings.log_timeout, _READER_TIMEOUT_S), retries=False)
            except LogError as error:
                logger.warning("Allowances, and releases of records without a run, may be missing. %s", error)
        return QuarantineStore(runtime.database, [each.name for each in self._controls(_RELEASE)])

    def _has_log(self) -> bool:
        return bool(self._runtime.settings.kafka) or self._runtime.backend.log.file.path.exists()

    def _controls(self, kind: str) -> list[Control]:
        return self._runtime.controls.list(kind) if self._has_log() else []

    def _matching(self, selection: RecordFilter) -> list[Record]:
        """Returns the matching records. Raises NoSuchRecordError if there are none."""
        if records := self._store().all(selection):
            return records
        given = {"id": selection.id, "type": selection.type, "run": selection.run_id, "tenant": selection.tenant}
        what = " and ".join(f"the {name} {value!r:.300}" for name, value in given.items() if value is not None)
        raise NoSuchRecordError(f"Nothing in quarantine has {what}. `runfold quarantine list` shows what it holds.")

    def _actor_and_reason(self, actor: str, reason: str) -> tuple[str, str | None]:
        """Returns the checked actor and the redacted reason."""
        self._runtime.check_open()
        if not checked_name("reason", reason, limit=MAX_REASON_CHARS, may_be_empty=True).strip():
            raise QuarantineError("Give a reason: what the event is, and how you know.")
        return checked_name("actor", actor), redacted_reason(reason, self._runtime.redactor)


def _checked(limit: int) -> int:
    if limit < 1:
        raise QuarantineError(f"The limit is at least 1, not {limit}.")
    return limit
