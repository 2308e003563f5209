"""A rollout that is attached to a ledger: it assigns every entry of its workflow, and moves runs between bundles."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import sqlalchemy as sa

from runfold.log.records import LogError
from runfold.producers.recording.entry import CallServing, OpenEntry, Restriction
from runfold.producers.recording.headers import RunHeaders
from runfold.producers.recording.turns import listener
from runfold.projections.store import tables
from runfold.projections.store.database import DatabaseError
from runfold.rollout.bundles import Bundle, ToolSchema, schemas_of
from runfold.rollout.stages.assignment import (
    CONTROL_AGE_S,
    FAULT_LABEL,
    Assigner,
    Assignment,
    MoveCause,
)
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.shadows import Shadows
from runfold.rollout.stages.state import BundleStoppedError, RolloutError
from runfold.rollout.stages.watcher import Watcher
from runfold.rollout.targets import Clients
from runfold.run import EntryOptions, Run, set_entry_options
from runfold.runtime.access import runtime_of
from runfold.schemas import Access, Detail, Kind
from runfold.schemas.names import TWIN_LABEL
from runfold.schemas.terms import terms_of
from runfold.util.config_files import digest
from runfold.workflows.authority.pins import Pin, is_blocked, pin_of, pinned, twin_id
from runfold.workflows.errors import WorkflowError
from runfold.workflows.hosted.requests import TOOL as HOSTED_REQUEST
from runfold.workflows.loop.conversation import Conversation

Tools = Sequence[Callable[..., Any]]

_CONTROL_WAIT_S: Final = 0.25
_RECENT_RUNS: Final = 1000
_RECENT_S: Final = 10.0


class Attachment:
    def __init__(
        self,
        rollout_log: RolloutLog,
        clients: Clients,
        assigner: Assigner,
        shadows: Shadows,
        watcher: Watcher,
        new_conversation: Callable[..., Any],
        new_calls: Callable[["Serving"], CallServing],
    ) -> None:
        assigner.check_shared()
        self.new_conversation, self.new_calls, self._watcher = new_conversation, new_calls, watcher
        self._written: tuple[float, set[str]] = -math.inf, set()
        self.log, self.clients, self.assigner, self.shadows = rollout_log, clients, assigner, shadows
        self.runtime, self._has_read = runtime_of(rollout_log.ledger), False

    def admit(self, run_id: str, key: str, tools: Tools, *, has_begun: bool, waits: bool) -> "Serving | None":
        """Assigns and pins the run. Without a fresh control log or the database, the stable bundle serves it."""
        is_fresh, assigner, own = self._sync(CONTROL_AGE_S), self.assigner, {"attached": digest(run_id)}
        if not assigner.releases():
            return None
        schemas = _schemas(tools)
        self._watcher.start(tools)

        def admits(bundle: Bundle) -> bool:
            return not schemas or assigner.drift.admits(bundle, schemas)

        stable = assigner.stable(run_id).model_copy(update=own)
        candidate = assigner.candidate(run_id, key, admits) if is_fresh else None
        if candidate and candidate.role == "read_only" and self._recent_writes() - {HOSTED_REQUEST, *schemas}:
            candidate = candidate.model_copy(update={"role": "shadow"})
        candidate = candidate and candidate.model_copy(update=own)
        shadow = candidate if candidate and candidate.role == "shadow" else None
        wanted = [stable] if candidate is None or shadow or has_begun else [candidate, stable]
        try:
            waits = waits or not self.runtime.settings.database_url
            held = self.runtime.look_up(lambda: self.held(run_id, wanted), waits=waits)
            if held and held.version != stable.version and held.role != "stable":
                held = held if admits(assigner.bundle(held.version)) else self.moved(run_id, held, "unsupported")
        except DatabaseError:
            return Serving(self, run_id, tools, stable, is_pinned=False)
        if held is None:
            return None
        return Serving(self, run_id, tools, held, shadow if held.version == stable.version else None)

    def _recent_writes(self) -> set[str]:
        """Returns the tools that the workflow's latest runs wrote with.

        One that the model is not offered is called by the application's own code. A read-only run would refuse that
        write, with nobody to do its work again, so such a workflow gets shadows instead.
        """
        runs, uses = tables.runs.c, tables.tool_uses.c
        latest = sa.select(runs.run_id).filter_by(workflow=self.log.workflow).order_by(runs.started_at.desc())
        query = sa.select(uses.tool).where(uses.run_id.in_(latest.limit(_RECENT_RUNS)), uses.access == Access.WRITE)

        def read() -> None:
            self.runtime.refresh()
            with self.runtime.database.reading() as db:
                self._written = time.monotonic(), self._written[1] | set(db.scalars(query.distinct()))

        if time.monotonic() - self._written[0] > _RECENT_S:
            with contextlib.suppress(DatabaseError):
                self.runtime.look_up(read, waits=not self.runtime.settings.database_url)
        return self._written[1]

    def held(self, run_id: str, wanted: list[Assignment]) -> Assignment | None:
        """Returns the run's assignment, or None if `serve` or another rollout has pinned it."""
        context = self.runtime.tool_context
        free = (each for each in wanted if not self.assigner.stop_reason(run_id, each))
        pins = (pinned(context, self.assigner.pin_with(run_id, each)) for each in free)
        pin = pin_of(context, run_id) or next(filter(None, pins), None)
        return self._going_on(pin) if pin else self.moved(run_id, wanted[-1], None)

    def _going_on(self, pin: Pin) -> Assignment | None:
        held = Assignment.model_validate_json(pin.terms) if pin.is_attached else None
        if held is None or pin.scope != self.log.scope(held.version) or held.role == "shadow":
            return None
        if held.version not in self.log.cached().bundles:
            self._sync(0)  # Another process is ahead of this one.
        return self.moved(pin.run_id, held, "stopped") if self.is_stopped(pin.run_id, held) else held

    def frees(self, pin: Pin) -> bool:
        with contextlib.suppress(RolloutError):
            return self._going_on(pin) is not None
        return False

    def is_stopped(self, run_id: str, held: Assignment) -> bool:
        """Returns whether its bundle is stopped. The database may know that before this process has read the log."""
        scope = self.log.scope(held.version)
        return bool(self.assigner.stop_reason(run_id, held)) or is_blocked(self.runtime.tool_context, scope)

    def moved(self, run_id: str, held: Assignment, cause: MoveCause | None) -> Assignment:
        """Pins the run and its children to the stable bundle, unless another process has moved them first."""
        self._sync(0)
        change = {"attached": held.attached, "moved": held.moved or cause, "moved_from": cause and held.version}
        wanted, pin_with = self.assigner.stable(run_id).model_copy(update=change), self.assigner.pin_with
        stop = self.assigner.stop_reason(run_id, wanted)
        if not stop and (pin := pinned(self.runtime.tool_context, pin_with(run_id, wanted), pin_with(run_id, held))):
            return Assignment.model_validate_json(pin.terms)
        stop = stop or "The stable bundle is blocked."
        raise BundleStoppedError(f"No run of {self.log.workflow} can go on.", stop, "Roll it back, or revive it.")

    def _sync(self, within: float) -> bool:
        """Returns whether the control log could be read. Once it has been, an entry hardly waits for it."""
        timeout = (_CONTROL_WAIT_S if within else CONTROL_AGE_S) if self._has_read else None
        with contextlib.suppress(LogError):
            self.runtime.controls.sync(within=within, timeout=timeout, retries=False)
            self._has_read = True
            return True
        return False


def _schemas(tools: Tools) -> Mapping[str, ToolSchema]:
    with contextlib.suppress(WorkflowError):  # An MCP server that is down fails only the calls that need it.
        return schemas_of(tools)
    return {}


class Serving:
    """The bundle that serves an entry, and its children of the same workflow."""

    def __init__(
        self,
        attachment: Attachment,
        run_id: str,
        tools: Tools,
        assignment: Assignment,
        shadow: Assignment | None = None,
        *,
        is_pinned: bool = True,
    ) -> None:
        self.attachment, self.clients, self.tools = attachment, attachment.clients, tools
        self.run_id, self._is_pinned, self._lock = run_id, is_pinned, threading.RLock()
        self.shadow = shadow
        """The assignment of its shadow, if it gets one."""
        self.was_asked = False
        """Whether its bundle's model has been called in this entry. Whoever sends a call sets it."""
        self.restriction = Restriction("", False, self._halted, before_write=self._before_write)
        self.calls = attachment.new_calls(self)
        self._take(assignment)

    def _take(self, assignment: Assignment) -> None:
        assigner, restriction = self.attachment.assigner, self.restriction
        bundle, pin = assigner.bundle(assignment.version), assigner.pin_with(self.run_id, assignment)
        restriction.labels = (
            assigner.drift.fit(bundle, each).labels if (each := _schemas(self.tools)) else bundle.labels
        )
        self.assignment, self.bundle = assignment, bundle
        restriction.scope, restriction.read_only = pin.scope, pin.read_only
        restriction.pin_terms = "" if assignment.role == "shadow" else pin.terms

    @property
    def labels(self) -> dict[str, str]:
        if not self._is_pinned:  # The run may have another bundle, whose labels must stay.
            return {}
        return self.assignment.labels | ({} if self.assignment.moved else dict(self.restriction.labels))

    def begin(self, entry: OpenEntry) -> None:
        self.entry = entry

    def serves(self, model: object) -> bool:
        """Returns whether a call that asks for this model is the bundle's to serve.

        One that the loop or a portable request sends is not: it has its bundle or its target already.
        """
        return listener.get() is None and bool(self.attachment.assigner.releases_of(model))

    def shares_client(self, model: object) -> bool:
        """Returns whether the bundle's upstream is that of the release whose model the application asks for."""
        upstreams = {each.target.upstream_name for each in self.attachment.assigner.releases_of(model)[:1]}
        return self.bundle.target.upstream_name in upstreams

    def conversation(self, *arguments: Any, **options: Any) -> tuple[Conversation, Callable[..., Any]]:
        conversation = self.attachment.new_conversation(self, *arguments, **options)
        return conversation, conversation.create

    @property
    def earlier_bundle(self) -> Bundle | None:
        """The bundle that the run has moved from."""
        version = self.assignment.moved_from
        return self.attachment.assigner.bundle(version) if version else None

    @property
    def bundles(self) -> list[Bundle]:
        """Those that may have made the conversation so far, the earlier first."""
        return [*filter(None, [self.earlier_bundle]), self.bundle]

    @property
    def hands_over(self) -> bool:
        """Whether it is a read-only canary, whose reply must not be used if it fails or wants a write."""
        return self.assignment.role == "read_only"

    @property
    def must_move(self) -> bool:
        """Whether `refresh` has anything to do, as far as this process knows. It answers from memory."""
        is_refused = self.hands_over and self.restriction.write_refused.is_set()
        return self.assignment.role != "shadow" and (is_refused or self._halted() is not None)

    def refresh(self) -> bool:
        """Moves the run if its bundle is stopped or it was refused a write, and returns whether it did."""
        with self._lock, contextlib.suppress(DatabaseError, RolloutError):  # It stays, and cannot write.
            if self.hands_over and self.restriction.write_refused.is_set():
                return self.move_to_stable("write")
            return self.attachment.is_stopped(self.run_id, self.assignment) and self.move_to_stable("stopped")
        return False

    def move_to_stable(self, cause: MoveCause) -> bool:
        """Moves the run to the stable bundle for good. Returns False for a shadow, or a run that is there already.

        It waits for the database. Should that fail, the pin moves before the entry's first write.
        """
        with self._lock:
            held, stable = self.assignment, self.attachment.assigner.stable(self.run_id)
            if held.role == "shadow" or (held.version == stable.version and not held.is_read_only):
                return False
            try:
                self._take(self.attachment.moved(self.run_id, held, cause))
            except DatabaseError:
                self._take(stable.model_copy(update={"attached": held.attached, "moved": cause}))
                self._is_pinned = False
            self.was_asked = False
            self.entry.append(Kind.LABELLED, Detail(labels=self.assignment.labels))
            return True

    def fault(self, cause: str) -> None:
        """Records a disagreement with the stable bundle. The cause holds no content."""
        self.entry.append(Kind.LABELLED, Detail(labels={FAULT_LABEL: cause}))

    def _halted(self) -> str | None:
        return self.attachment.assigner.stop_reason(self.run_id, self.assignment)

    def _before_write(self) -> None:
        """Lets through a write that no candidate has had a say in, and sees to the pin by which a kill stops it."""
        with self._lock, contextlib.suppress(DatabaseError, RolloutError):  # The write is then refused.
            if self.hands_over and not self.was_asked:
                self.move_to_stable("write")
            if not self._is_pinned:
                held = self.attachment.held(self.run_id, [self.assignment])
                if held and (held.version != self.assignment.version or held.is_read_only):
                    held = self.attachment.moved(self.run_id, held, self.assignment.moved or "unsupported")
                self._take(held or self.assignment)
                self._is_pinned = True
                self.entry.append(Kind.LABELLED, Detail(labels=self.labels))

    def shadow_run(self, output_tools: Sequence[str] = ()) -> Run | None:
        """Pins `ID~shadow` and returns an entry into it, or None if it is to have none. It waits for the database.

        It has the real run's terms, and neither its session nor its user. Enter it in work given to `Shadows`.
        """
        run_id, real, ledger = twin_id(self.run_id, "shadow"), self.entry.entry, self.attachment.log.ledger
        if self.shadow is None or self.attachment.assigner.pin(run_id, self.shadow) != self.shadow:
            return None
        run = ledger.run(
            real.workflow,
            run_id=run_id,
            tenant=real.tenant,
            labels={TWIN_LABEL: self.run_id},
            consequential=True,
            principal=real.principal,
            tools=self.tools,
            output_tools=[*real.output_tools, *output_tools],
        )
        serving = Serving(self.attachment, run_id, self.tools, self.shadow)
        set_entry_options(
            run, EntryOptions(headers=RunHeaders(terms=terms_of(real)), is_attached=False, serving=serving)
        )
        return run


def serving_of(entry: OpenEntry | None) -> Serving | None:
    return entry.serving if entry is not None and isinstance(entry.serving, Serving) else None
