"""Serves the entries of a workflow's runs with their bundles, and moves attached runs between bundles."""

import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Self, TypeVar

import sqlalchemy as sa

from runfold.producers.context import current, spans
from runfold.producers.recording.entry import CallServing, OpenEntry, Restriction
from runfold.producers.recording.headers import RunHeaders
from runfold.producers.recording.turns import listener
from runfold.projections.store import tables
from runfold.projections.store.database import DatabaseError
from runfold.rollout.bundles import Bundle, ToolSchema, schemas_of
from runfold.rollout.portable import UnsupportedError
from runfold.rollout.stages.assignment import CONTROL_AGE_S, Assigner, Assignment, ForeignRunError, MoveCause
from runfold.rollout.stages.shadows import Shadows
from runfold.rollout.stages.state import RolloutError
from runfold.rollout.stages.watcher import Watcher
from runfold.rollout.targets import Clients, TargetError
from runfold.run import EntryOptions, Run, set_entry_options
from runfold.schemas import Access, Detail, Kind
from runfold.schemas.names import TWIN_LABEL
from runfold.schemas.terms import terms_of
from runfold.util.config_files import digest
from runfold.workflows.authority.pins import MOVED_LABEL, Pin, twin_id
from runfold.workflows.errors import WorkflowError
from runfold.workflows.hosted.requests import TOOL as HOSTED_REQUEST
from runfold.workflows.invocation import in_thread

Tools = Sequence[Callable[..., Any]]
Built = TypeVar("Built")

_RECENT_RUNS: Final = 1000
_RECENT_S: Final = 10.0

logger: Final = logging.getLogger("runfold")


@dataclass
class Attachment:
    """What the runs of a rollout share in a process. Once attached, the ledger has it admit every entry."""

    assigner: Assigner
    clients: Clients
    watcher: Watcher
    new_calls: Callable[["Serving"], CallServing]
    new_conversation: Callable[..., Any]

    def __post_init__(self) -> None:
        self.log, self.runtime = self.assigner.log, self.assigner.log.runtime
        self.shadows, self._readied = Shadows(self.runtime), set[str]()
        self._written, self._written_at = set[str](), -math.inf

    def ready_clients(self, wait: float = 0) -> None:
        """Makes the clients of later bundles in the background, so that no user waits for another SDK's import."""
        with contextlib.suppress(RolloutError, RuntimeError):
            state = self.log.cached()
            for version in {each.version for each in (*state.releases[1:], state.candidate) if each} - self._readied:
                self._readied.add(version)
                target = self.assigner.bundle(version).target
                concurrent.futures.wait([in_thread(functools.partial(self.clients.method, target))], wait)

    def admit(self, run_id: str, key: str, tools: Tools, *, has_begun: bool, waits: bool) -> "Serving | None":
        """Assigns and pins the run. Without a fresh control log or the database, the stable bundle serves it."""
        assigner, attached = self.assigner, digest(run_id)
        is_fresh = assigner.sync(CONTROL_AGE_S)
        if not assigner.releases():
            return None
        self.ready_clients()
        schemas = (serving := Serving(self, run_id, tools)).schemas

        def assigned() -> Assignment:
            held, wanted = assigner.held(run_id), None if has_begun else candidate
            return self._going_on(run_id, held) if held else assigner.assign(run_id, wanted, attached)

        stable, candidate = assigner.stable(run_id).but(attached=attached), assigner.candidate(run_id, key)
        is_admitted = candidate and is_fresh and (not schemas or assigner.admits(candidate, schemas))
        candidate = candidate.but(attached=attached) if candidate and is_admitted else None
        if candidate and candidate.role == "read_only" and self._recent_writes() - {HOSTED_REQUEST, *schemas}:
            candidate = candidate.but(role="shadow")
        try:
            held = self.runtime.look_up(assigned, waits=waits or not self.runtime.settings.database_url)
            if held.version != stable.version and schemas and not assigner.admits(held, schemas):
                held = assigner.move(run_id, held, "unsupported")
        except ForeignRunError:
            return None
        except DatabaseError:
            held, candidate, serving.is_pinned = stable, None, False
        if candidate and candidate.role == "shadow" and held.version == stable.version:
            serving.shadow = candidate
        return serving.take(held)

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
                self._written, self._written_at = self._written | set(db.scalars(query.distinct())), time.monotonic()

        if time.monotonic() - self._written_at > _RECENT_S:
            with contextlib.suppress(DatabaseError):
                self.runtime.look_up(read, waits=not self.runtime.settings.database_url)
        return self._written

    def _going_on(self, run_id: str, held: Assignment | None) -> Assignment:
        if held is None or not held.attached or held.role == "shadow":
            raise ForeignRunError("The run is not attached.")
        return self.assigner.move(run_id, held, "stopped") if self.assigner.is_stopped(run_id, held) else held

    def frees(self, pin: Pin) -> bool:
        with contextlib.suppress(RolloutError):
            return bool(self._going_on(pin.run_id, self.assigner.assignment_in(pin)))
        return False

    def run(self, run_id: str, assignment: Assignment, named_id: str, /, **options: Any) -> Run:
        """Returns an entry into a run that is pinned already: the one that the application named, or its twin."""
        headers = options.pop("headers", RunHeaders())
        options["consequential"] = assignment.is_read_only or options.get("consequential", True)
        options["labels"] = {**options.get("labels", {}), **({} if run_id == named_id else {TWIN_LABEL: named_id})}
        run = self.log.ledger.run(self.log.workflow, run_id=run_id, **options)
        set_entry_options(run, EntryOptions(headers, serving=Serving(self, run_id, run.tools).take(assignment)))
        return run

    def start_shadow(
        self, real_id: str, shadow: Assignment, work: Callable[[Run], Any], is_async: bool, /, **options: Any
    ) -> None:
        """Does `work` in `ID~shadow`, which is in no session."""

        def make() -> Run:
            if self.assigner.pin(run_id := twin_id(real_id, "shadow"), shadow) != shadow:
                raise RolloutError("The shadow's bundle is stopped, or its run has another.")
            return self.run(run_id, shadow, real_id, **options | {"session": None})

        self.shadows.start(make, work, is_async=is_async)


class Serving:
    """The bundle that serves an entry, and its children of the same workflow. It has none until `take`."""

    shadow: Assignment | None = None

    def __init__(self, attachment: Attachment, run_id: str, tools: Tools) -> None:
        self.attachment, self.assigner, self.clients = attachment, attachment.assigner, attachment.clients
        self.run_id, self.tools, self.calls = run_id, tools, attachment.new_calls(self)
        self.conversation = functools.partial(attachment.new_conversation, self)
        self.is_pinned, self._was_asked, self._lock = True, False, threading.RLock()
        self.restriction = Restriction("", False, self._halted, before_write=self._before_write)
        self.schemas: dict[str, ToolSchema] = {}
        with contextlib.suppress(WorkflowError):  # An MCP server that is down fails only the calls that need it.
            self.schemas = schemas_of(tools)

    def take(self, assignment: Assignment) -> Self:
        restriction, pin = self.restriction, self.assigner.pin_with(self.run_id, assignment)
        self.fitted = bundle = self.assigner.bundle(assignment.version)
        """The bundle with the run's tools."""
        if self.schemas or not (self.tools or assignment.attached):
            self.fitted, restriction.labels, _ = self.assigner.drift.fit(bundle, self.schemas)
        else:
            restriction.labels = bundle.labels
        self.bundle = bundle.model_copy(update={"capabilities": (*bundle.capabilities, *assignment.capabilities)})
        self.assignment, self._can_move = assignment, bool(assignment.attached) and assignment.role != "shadow"
        self.hands_over = self._can_move and assignment.is_read_only
        """Whether it is a read-only canary, whose reply must not be used if it fails or wants a write."""
        restriction.scope, restriction.read_only = pin.scope, pin.read_only
        restriction.pin_terms, restriction.stopped_at = pin.terms if self._can_move else "", assignment.stopped_at
        self.attachment.watcher.start(self.tools)
        return self

    @property
    def labels(self) -> dict[str, str]:
        if not self.is_pinned:  # The run may have another bundle, whose labels must stay.
            return {}
        return self.assignment.labels | ({} if self.assignment.moved else dict(self.restriction.labels))

    def begin(self, entry: OpenEntry) -> None:
        self.entry = entry

    def label(self, labels: dict[str, str]) -> None:
        if labels:
            self.entry.append(Kind.LABELLED, Detail(labels=labels))

    def serves(self, model: object) -> bool:
        """One that the loop or a portable request sends is not served: it has its bundle or its target already."""
        return bool(self.assignment.attached and listener.get() is None and self.assigner.release_for(model))

    @property
    def bundles(self) -> list[Bundle]:
        """Those that may have made the conversation so far, the earlier first."""
        earlier = self.assignment.moved_from
        return [self.assigner.bundle(earlier), self.bundle] if earlier else [self.bundle]

    @property
    def keeps_reasoning(self) -> bool:
        """Whether signed reasoning so far still holds. It is bound to its account and its instructions."""
        shadowed = [self.assigner.stable(self.run_id).version] if self.assignment.role == "shadow" else []
        bundles = [*self.bundles, *map(self.assigner.bundle, shadowed)]
        same_api = (each for each in bundles if each.target.api == self.bundle.target.api)  # Else it is not carried.
        return len({(each.target.upstream_name, each.instructions_for("\0")) for each in same_api}) == 1

    def prepare(self, build: Callable[[], Built]) -> Built | None:
        """Returns the call that `build` makes under the run's bundle, which moves if it is stopped or cannot serve it.

        Returns None if not even the stable bundle can. A shadow raises instead.
        """
        if self._halted() or self.restriction.write_refused.is_set():
            self.refresh()
        try:
            built = build()
        except (UnsupportedError, TargetError) as error:
            logger.warning("The bundle %s cannot serve a call of %r. %s", self.bundle.name, self.run_id, error)
            if self.move_to_stable("unsupported"):
                return self.prepare(build)
            self.label({MOVED_LABEL: "unsupported"})
            if self.assignment.role == "shadow":
                raise
            return None
        self._was_asked = True
        return built

    def refresh(self) -> bool:
        """Moves the run if its bundle is stopped or it was refused a write, and returns whether it did."""
        with self._lock, contextlib.suppress(DatabaseError, RolloutError):  # It stays, and cannot write.
            if self.hands_over and self.restriction.write_refused.is_set():
                return self.move_to_stable("write")
            is_stopped = self._can_move and self.assigner.is_stopped(self.run_id, self.assignment)
            return is_stopped and self.move_to_stable("stopped")
        return False

    def move_to_stable(self, cause: MoveCause) -> bool:
        """Moves an attached run to the stable bundle for good. Returns False for a shadow, or a run that is there.

        It waits for the database. Should that fail, the pin moves before the entry's first write.
        """
        with self._lock:
            held, stable = self.assignment, self.assigner.stable(self.run_id)
            if not self._can_move or (held.version == stable.version and not held.is_read_only):
                return False
            try:
                self.take(self.assigner.move(self.run_id, held, cause))
            except DatabaseError:
                self.take(stable.but(attached=held.attached, moved=cause))
                self.is_pinned = False
            self.label(self.assignment.labels)
            return True

    def _halted(self) -> str | None:
        return self.assigner.stop_reason(self.run_id, self.assignment)

    def _before_write(self) -> None:
        """Lets through a write that no candidate has had a say in, and sees to the pin by which a kill stops it."""
        with self._lock, contextlib.suppress(DatabaseError, RolloutError):  # The write is then refused.
            if self.hands_over and not self._was_asked:
                self.move_to_stable("write")
            if not self.is_pinned:
                held = self.assigner.assign(self.run_id, own := self.assignment, own.attached)
                if held.attached and (held.version != own.version or held.is_read_only):
                    held = self.assigner.move(self.run_id, held, own.moved or "unsupported")
                self.take(held)
                self.is_pinned = True
                self.label(self.labels)

    def start_shadow(self, work: Callable[[Run], Any], outputs: Sequence[str] = (), *, is_async: bool) -> None:
        """Does `work` in an attached run's shadow, which has the real run's terms, and is no child of it."""
        real, start = self.entry.entry, self.attachment.start_shadow
        own = {"tenant": real.tenant, "principal": real.principal, "headers": RunHeaders(terms=terms_of(real))}
        options = own | {"tools": self.tools, "output_tools": [*real.output_tools, *outputs]}
        outside: dict[Any, object] = {listener: None, current.links: (), spans.scopes: ()}
        current.run_with(outside, start, self.run_id, self.shadow, work, is_async, **options)
