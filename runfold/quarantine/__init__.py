"""An operator's work on unknown events and undecodable records. Nothing here runs a tool or calls a provider."""

import logging
from typing import Final

from runfold.core import Core
from runfold.log.control import ALLOWANCE, MAX_REASON_CHARS
from runfold.log.records import LogError
from runfold.producers.redaction import redact
from runfold.projections.paging import Page
from runfold.projections.views import moment
from runfold.quarantine.inspecting import inspect
from runfold.quarantine.rechecking import recheck
from runfold.quarantine.releasing import release_events
from runfold.quarantine.shelf import Choice, Shelf, is_event
from runfold.quarantine.views import Allowance, Finding, Group, Inspection, Record, Released
from runfold.schemas import Control, Draft, Kind, RunfoldError
from runfold.schemas.names import checked_name

__all__ = [
    "Allowance",
    "Finding",
    "Group",
    "Inspection",
    "NoSuchRecordError",
    "Quarantine",
    "QuarantineError",
    "Record",
    "Released",
]

logger: Final = logging.getLogger("runfold")

_RELEASE: Final = "release"
"""A kind of control. Its name is the id of a record that is no event of a run."""

_READER_PATIENCE_S: Final = 5.0


class QuarantineError(RunfoldError, ValueError):
    """What was asked cannot be done, and nothing was written."""


class NoSuchRecordError(QuarantineError, LookupError):
    """Nothing in quarantine matches, or only what another tenant owns."""


class Quarantine:
    """`ledger.quarantine`. With `tenant`, a method sees and touches only the records of that tenant's runs."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def groups(self, tenant: str | None = None) -> list[Group]:
        """By type: those with unreleased records first, and then the latest first."""
        shelf, core = self._shelf(), self._core
        allowed_by = {each.name: each.actor for each in self._controls(ALLOWANCE)}
        return shelf.groups(Choice(tenant=tenant), allowed_by | dict.fromkeys(core.settings.allow, "RUNFOLD_ALLOW"))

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
        """The latest first."""
        choice = Choice(type=type, run_id=run_id, tenant=tenant)
        return self._shelf().page(choice, only_unreleased=only_unreleased, cursor=cursor, limit=_checked(limit))

    def show(self, id: str, *, tenant: str | None = None) -> Inspection:
        """With the raw frame, and who released it."""
        [record] = self._chosen(Choice(id=id, tenant=tenant))
        return inspect(self._core, record, next((each for each in self._controls(_RELEASE) if each.name == id), None))

    def release(
        self,
        id: str | None = None,
        *,
        type: str | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        actor: str,
        reason: str,
    ) -> Released:
        """The records that match all that is given no longer stop their runs. It is safe to repeat.

        A call that was stopped stays incomplete: the application must enter the run and make it again.
        """
        if id is None and type is None and run_id is None:
            raise QuarantineError("Say what to release: a record's id, a type or a run.")
        actor, why = self._signed(actor, reason)
        records = self._chosen(Choice(id=id, type=type, run_id=run_id, tenant=tenant))
        runs = release_events(self._core, [each for each in records if is_event(each)], actor, why)
        for record in records:
            if not (record.released or is_event(record)):
                self._core.controls.set(_RELEASE, record.id, actor=actor, reason=why)
        return Released(ids=[each.id for each in records if not each.released], runs=runs)

    def allow(self, type: str, *, actor: str, reason: str, tenant: str | None = None) -> Allowance:
        """From now on this type stops no run, in any process. Runs that it has stopped need a release."""
        _refuse_a_tenant(tenant)
        actor, why = self._signed(actor, reason)
        return _allowance(self._core.controls.set(ALLOWANCE, checked_name("type", type), actor=actor, reason=why))

    def disallow(self, type: str, *, actor: str, reason: str, tenant: str | None = None) -> Allowance:
        """Returns the allowance that was revoked. Events that were written under it stay allowed."""
        _refuse_a_tenant(tenant)
        actor, why = self._signed(actor, reason)
        revoked = next((each for each in self.allowances() if each.type == type), None)
        if revoked is None:
            remedy = " Take it out of RUNFOLD_ALLOW." if type in self._core.settings.allow else ""
            raise NoSuchRecordError(f"The log holds no allowance for {type!r:.300}.{remedy}")
        self._core.controls.clear(ALLOWANCE, type, actor=actor, reason=why)
        return revoked

    def allowances(self) -> list[Allowance]:
        """Those in force on the log, by type. They hold for every tenant. RUNFOLD_ALLOW is not among them."""
        self._core.check_open()
        self._core.controls.sync()
        return [_allowance(each) for each in self._core.controls.list(ALLOWANCE)]

    def recheck(
        self,
        id: str | None = None,
        *,
        type: str | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        limit: int = 20,
    ) -> list[Finding]:
        """What this version makes of the latest exchanges and records that match. It appends nothing."""
        choice = Choice(id=id, type=type, run_id=run_id, tenant=tenant)
        return recheck(self._core, self._shelf().all(choice) if id is None else self._chosen(choice), _checked(limit))

    def _shelf(self) -> Shelf:
        """If the controls cannot be read, the table is still worth seeing."""
        core = self._core
        core.check_open()
        if self._has_log():
            core.refresh()
            try:
                core.controls.sync(timeout=min(core.settings.log_timeout, _READER_PATIENCE_S))
            except LogError as error:
                logger.warning("Allowances, and releases of records without a run, may be missing. %s", error)
        return Shelf(core.database, [each.name for each in self._controls(_RELEASE)])

    def _has_log(self) -> bool:
        return bool(self._core.settings.kafka) or self._core.backend.log.file.path.exists()

    def _controls(self, kind: str) -> list[Control]:
        return self._core.controls.list(kind) if self._has_log() else []

    def _chosen(self, choice: Choice) -> list[Record]:
        if records := self._shelf().all(choice):
            return records
        given = {"id": choice.id, "type": choice.type, "run": choice.run_id, "tenant": choice.tenant}
        what = " and ".join(f"the {name} {value!r:.300}" for name, value in given.items() if value is not None)
        raise NoSuchRecordError(f"Nothing in quarantine has {what}. `runfold quarantine list` shows what it holds.")

    def _signed(self, actor: str, reason: str) -> tuple[str, str | None]:
        self._core.check_open()
        if not checked_name("reason", reason, limit=MAX_REASON_CHARS, may_be_empty=True).strip():
            raise QuarantineError("Give a reason: what the event is, and how you know.")
        draft = Draft(Kind.RELEASED, reason)
        if redactor := self._core.recorder.desk.redactor:
            redact([draft], redactor)
        return checked_name("actor", actor), draft.text or None


def _allowance(control: Control) -> Allowance:
    return Allowance(type=control.name, actor=control.actor, reason=control.reason, at=moment(control.at))


def _refuse_a_tenant(tenant: str | None) -> None:
    if tenant is not None:
        raise QuarantineError("An allowance holds for every tenant, so a caller with a tenant cannot change one.")


def _checked(limit: int) -> int:
    if limit < 1:
        raise QuarantineError(f"The limit is at least 1, not {limit}.")
    return limit
