"""The application's side of a rollout: serves its work in a run on the right bundle, with any shadow or handover."""

import contextlib
import functools
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypedDict, TypeVar, Unpack, cast

import anyio

from runfold.producers.recording.entry import Restriction
from runfold.rollout import portable
from runfold.rollout.bundles import Bundle, schemas_of
from runfold.rollout.stages.assignment import REDO, Assigner, Assignment, RunRole
from runfold.rollout.stages.attached import Attachment
from runfold.rollout.stages.calls import BundleCalls
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.served_loop import ServedConversation
from runfold.rollout.stages.shadows import Shadows, suppress_failure
from runfold.rollout.stages.state import ROLLED_BACK, BundleStoppedError, RolloutError
from runfold.rollout.stages.watcher import Watcher
from runfold.rollout.targets import Clients
from runfold.run import EntryOptions, Run, entry_options_of, set_entry_options
from runfold.runtime.access import runtime_of
from runfold.schemas.names import TWIN_LABEL, checked_name
from runfold.settings import Capture
from runfold.workflows.authority.pins import twin_id
from runfold.workflows.loop.driver import DEFAULT_MAX_TURNS

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.workflows import HostedPolicy

Value = TypeVar("Value")
Tools = Iterable[Callable[..., Any]]


class RunOptions(TypedDict, total=False):
    """The options of `Ledger.run`, and `key`."""

    run_id: str | None
    key: str | None
    """Runs with one key get one bundle, such as a customer's. By default the run's id."""
    tenant: str | None
    session: str | None
    user: str | None
    labels: Mapping[str, object] | None
    consequential: bool
    """True by default."""
    capture: Capture | None
    principal: str | None
    tools: Tools | Callable[[Bundle], Tools]
    """Where two bundles differ in them, a function that is given the bundle."""
    hosted: "HostedPolicy | None"
    takes_over: bool
    starts_over: bool
    output_tools: str | Iterable[str]
    credential: str | None
    job_timeout: float | None
    may_cancel: Iterable[str]
    approval_timeout: float | None
    spend_cap: float | None


@dataclass(frozen=True)
class Session:
    """A run that has been entered, and its bundle."""

    ledger: "Ledger"
    run: Run
    clients: Clients
    bundle: Bundle
    assignment: Assignment
    handed_over_from: str | None = None
    """The read-only run whose work this one does again."""

    @property
    def role(self) -> RunRole:
        return self.assignment.role

    @property
    def capabilities(self) -> tuple[str, ...]:
        """The capabilities that were enabled beside the bundle's own."""
        return self.assignment.capabilities

    def request(self, messages: Any = None) -> portable.Request:
        return self.bundle.request(() if messages is None else messages, capabilities=self.capabilities)

    def converse(self, messages: Any = None, **options: Any) -> portable.Outcome:
        """Runs the tool loop. Without messages it resumes the run."""
        return portable.converse(self.run, self.clients, self.bundle.target, self._opening(messages), **options)

    async def aconverse(self, messages: Any = None, **options: Any) -> portable.Outcome:
        request = await anyio.to_thread.run_sync(self._opening, messages)
        return await portable.aconverse(self.run, self.clients, self.bundle.target, request, **options)

    def _opening(self, messages: Any) -> portable.Request:
        """Returns the first request.

        A resumed read-only run hands over what the user had said, and none of the candidate's last answer.
        """
        if messages is None and self.handed_over_from is not None:
            messages = list(portable.recorded(self.ledger, self.handed_over_from).messages)
            while messages and not _is_the_users(messages[-1]):
                messages.pop()
        return self.request(messages)


def _is_the_users(message: portable.Message) -> bool:
    return message.role == "user" and not any(isinstance(part, portable.ToolOutput) for part in message.parts)


@dataclass(frozen=True)
class Served(Generic[Value]):
    value: Value
    """What the work returned."""
    run_id: str
    """The run that did it: the one that was named, unless a read-only canary handed over."""
    bundle: Bundle
    role: RunRole


class _ServeRequest(NamedTuple):
    """One call of the application's, in a form that several runs can share."""

    run_id: str
    key: str
    options: dict[str, Any]

    def tools_for(self, bundle: Bundle) -> Tools:
        tools = self.options.get("tools", ())
        return tuple(tools(bundle) if callable(tools) else tools)


class RolloutApplication:
    watcher: Watcher

    def __init__(self, rollout_log: RolloutLog, clients: Clients, assigner: Assigner) -> None:
        self._log, self._clients, self._assigner = rollout_log, clients, assigner
        self._shadows = Shadows(runtime_of(rollout_log.ledger))

    def attach(self) -> Self:
        """Serves every run of the workflow that this ledger enters from now on, by `Ledger.run` or a handler."""
        attachment = Attachment(
            self._log, self._clients, self._assigner, self._shadows, self.watcher, ServedConversation, BundleCalls
        )
        if attachment.runtime.attached.setdefault(self._log.workflow, attachment) is not attachment:
            raise RolloutError(f"A rollout of {self._log.workflow} is attached to this ledger already.")
        self.watcher.start()
        return self

    def converse(
        self, messages: Any = None, *, max_turns: int = DEFAULT_MAX_TURNS, **options: Unpack[RunOptions]
    ) -> Served[portable.Outcome]:
        """Runs the tool loop in a run on the right bundle. Without messages it resumes the run `run_id`."""
        said = _shareable(messages)
        return self.serve(lambda session: session.converse(said, max_turns=max_turns), **options)

    async def aconverse(
        self, messages: Any = None, *, max_turns: int = DEFAULT_MAX_TURNS, **options: Unpack[RunOptions]
    ) -> Served[portable.Outcome]:
        said = _shareable(messages)
        return await self.aserve(lambda session: session.aconverse(said, max_turns=max_turns), **options)

    def serve(self, work: Callable[[Session], Value], **options: Unpack[RunOptions]) -> Served[Value]:
        """Calls `work` in a run on the right bundle. It is called once more for a shadow, or for a handover, so every
        effect that it has must go through a guarded tool."""
        session, shadow = self._assign(request := _serve_request(options))
        if shadow:
            self._shadows.spawn(lambda: self._work(work, shadow()))
        if session.role != "read_only":
            return self._work(work, session)
        with suppress_failure():
            if _may_answer(session, served := self._work(work, session)):
                return served
        return self._work(work, self._successor(request, session))

    async def aserve(self, work: Callable[[Session], Awaitable[Value]], **options: Unpack[RunOptions]) -> Served[Value]:
        """Does what `serve` does, for async work. A shadow is a task on the running asyncio loop."""
        session, shadow = await anyio.to_thread.run_sync(self._assign, request := _serve_request(options))

        async def shadow_work(make: Callable[[], Session]) -> None:
            await self._awork(work, await anyio.to_thread.run_sync(make))

        if shadow:
            self._shadows.aspawn(functools.partial(shadow_work, shadow))
        if session.role != "read_only":
            return await self._awork(work, session)
        with suppress_failure():
            if _may_answer(session, served := await self._awork(work, session)):
                return served
        return await self._awork(work, await anyio.to_thread.run_sync(self._successor, request, session))

    def wait_for_shadows(self, timeout: float = 60) -> bool:
        """Waits for the shadows of sync work, and returns whether all have ended."""
        return self._shadows.wait(timeout)

    async def await_shadows(self, timeout: float = 60) -> bool:
        """Waits for the shadows of async work on this loop, and returns whether all have ended."""
        return await self._shadows.await_(timeout)

    def _assign(self, request: _ServeRequest) -> tuple[Session, Callable[[], Session] | None]:
        """Returns the run's session, and what makes its shadow's if it gets one."""

        def admits(bundle: Bundle) -> bool:
            return self._assigner.drift.admits(bundle, schemas_of(request.tools_for(bundle)))

        run_id, assignment, shadow = self._assigner.assign(request.run_id, request.key, admits)
        return self._session(request, run_id, assignment), functools.partial(
            self._shadow, request, shadow
        ) if shadow else None

    def _successor(self, request: _ServeRequest, earlier: Session) -> Session:
        """Returns the session that takes a read-only run's work over.

        The read-only run had no effect, so the stable bundle can do the work from its start.
        """
        run_id = earlier.run.run_id
        session = self._session(request, twin_id(run_id, "stable"), self._assigner.successor(run_id))
        return replace(session, handed_over_from=run_id)

    def _shadow(self, request: _ServeRequest, assignment: Assignment) -> Session:
        if self._assigner.pin(run_id := twin_id(request.run_id, "shadow"), assignment) != assignment:
            raise RolloutError("The shadow's bundle is stopped, or its run has another.")
        return self._session(request._replace(options=request.options | {"session": None}), run_id, assignment)

    def _work(self, work: Callable[[Session], Value], session: Session) -> Served[Value]:
        with session.run as run, self._shadows.watching(run, session.role):
            served = Served(work(session), run.run_id, session.bundle, session.role)
            if self._is_rolled_back(session):
                _cancel_rolled_back(session)
            return served

    async def _awork(self, work: Callable[[Session], Awaitable[Value]], session: Session) -> Served[Value]:
        async with session.run as run:
            with self._shadows.watching(run, session.role):
                served = Served(await work(session), run.run_id, session.bundle, session.role)
            if self._is_rolled_back(session):
                await anyio.to_thread.run_sync(_cancel_rolled_back, session)
            return served

    def _is_rolled_back(self, session: Session) -> bool:
        with contextlib.suppress(RolloutError):  # The work is done, and nothing says that it was in vain.
            return self._log.cached().stopped.get(session.assignment.version) == ROLLED_BACK
        return False

    def _session(self, request: _ServeRequest, run_id: str, assignment: Assignment) -> Session:
        ledger, version, options = self._log.ledger, assignment.version, dict(request.options)
        options["tools"] = tools = request.tools_for(self._assigner.bundle(version))
        bundle, labels = self._assigner.drift.fit(self._assigner.bundle(version), schemas_of(tools))
        twin = {TWIN_LABEL: request.run_id} if run_id != request.run_id else {}
        options["labels"] = {**options["labels"], **labels, **assignment.labels, **twin}
        options["consequential"] |= assignment.is_read_only  # So that every entry looks for its pin.
        run = ledger.run(self._log.workflow, run_id=run_id, **options)
        halted = functools.partial(self._assigner.stop_reason, run_id, assignment)
        restriction = Restriction(self._log.scope(version), assignment.is_read_only, halted, labels)
        self.watcher.start(run.tools)
        set_entry_options(run, EntryOptions(restriction=restriction))
        return Session(ledger, run, self._clients, bundle, assignment)


def _serve_request(given: RunOptions) -> _ServeRequest:
    options: dict[str, Any] = {**given, "consequential": bool(given.get("consequential", True))}
    run_id, key = options.pop("run_id", None), options.pop("key", None)
    run_id = uuid.uuid4().hex if run_id is None else checked_name("run id", run_id)
    for name in options.keys() & {"tools", "output_tools", "may_cancel"}:
        if hasattr(options[name], "contract"):
            raise RolloutError(f"tools is a list, as in [{options[name].__name__}].")
        options[name] = options[name] if callable(options[name]) else _shareable(options[name])
    return _ServeRequest(
        run_id, run_id if key is None else str(key), options | {"labels": dict(options.get("labels") or {})}
    )


def _shareable(given: Any) -> Any:
    """Returns a tuple in place of an iterator or a list.

    An iterator would be spent by the first run to read it, and a list could change under a shadow.
    """
    return tuple(given) if isinstance(given, Iterator | Sequence) and not isinstance(given, str) else given


def _cancel_rolled_back(session: Session) -> None:
    """Cancels the run, and raises.

    A rollback cannot cancel a run that it does not see yet, nor keep the answer of one from the application.
    """
    session.run.cancel("Its bundle was rolled back.", actor="runfold")
    raise BundleStoppedError(
        f"The run {session.run.run_id!r} is cancelled.",
        f"The bundle {session.bundle.name} was rolled back meanwhile.",
        REDO,
    )


def _may_answer(session: Session, served: Served[Any]) -> bool:
    """Returns whether a read-only run wanted no effect, and met no error of the provider's."""
    has_failed = isinstance(served.value, portable.Outcome | portable.Reply) and served.value.error is not None
    return not (has_failed or cast(Restriction, entry_options_of(session.run).restriction).write_refused.is_set())
