"""`Rollout`, which adds the application's side to the operator's: it attaches, or does a request's work in its runs."""

import contextlib
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, Self, TypeVar, cast

import anyio

from runfold.ledger import Ledger
from runfold.rollout import portable
from runfold.rollout.bundles import Bundle, schemas_of
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.admin import RolloutAdmin
from runfold.rollout.stages.assignment import CONTROL_AGE_S, Assigner, Assignment, PlaybackAssigner, RunRole
from runfold.rollout.stages.attached import Attachment, Serving
from runfold.rollout.stages.calls import BundleCalls
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.served_loop import ServedConversation
from runfold.rollout.stages.state import ROLLED_BACK, BundleStoppedError, RolloutError
from runfold.rollout.stages.watcher import Watcher
from runfold.rollout.targets import Clients
from runfold.run import Run, entry_options_of
from runfold.schemas.names import checked_name
from runfold.util.config_files import file_at, read_field
from runfold.workflows.authority.pins import twin_id
from runfold.workflows.loop.driver import DEFAULT_MAX_TURNS

Value = TypeVar("Value")

_REDO: Final = "Do its work in a new run: no guarded tool repeats a write."


@dataclass(frozen=True)
class Served(Generic[Value]):
    value: Value
    """What the work returned."""
    run_id: str
    """The run that did it: the one that was named, unless a read-only canary handed over."""
    bundle: Bundle
    role: RunRole


class Session:
    """A run and its bundle. It is `handed_over_from` the read-only run whose work it does again."""

    def __init__(self, run: Run, handed_over_from: str | None = None) -> None:
        self._serving = serving = cast(Serving, entry_options_of(run).serving)
        self.run, self.bundle, self.clients, self.role = run, serving.fitted, serving.clients, serving.assignment.role
        self._handed_over_from, self._log = handed_over_from, serving.attachment.log

    def request(self, messages: Any = None) -> portable.Request:
        capabilities = self._serving.assignment.capabilities
        return self.bundle.request(() if messages is None else messages, capabilities=capabilities)

    def converse(self, messages: Any = None, **options: Any) -> portable.Outcome:
        """Runs the tool loop. Without messages it resumes the run."""
        return portable.converse(self.run, self.clients, self.bundle.target, self._opening(messages), **options)

    async def aconverse(self, messages: Any = None, **options: Any) -> portable.Outcome:
        request = await anyio.to_thread.run_sync(self._opening, messages)
        return await portable.aconverse(self.run, self.clients, self.bundle.target, request, **options)

    def _opening(self, messages: Any) -> portable.Request:
        """A resumed read-only run hands over what the user had said, and none of the candidate's last answer."""
        if messages is None and self._handed_over_from is not None:
            messages = list(portable.recorded(self._log.ledger, self._handed_over_from).messages)
            while messages and not _is_the_users(messages[-1]):
                messages.pop()
        return self.request(messages)

    def _served(self, value: Value) -> Served[Value]:
        """Returns the work's result, or cancels the run and raises if its bundle has been rolled back.

        A rollback cannot cancel a run that it does not see yet, nor keep the answer of one from the application.
        """
        stopped: Mapping[str, str] = {}
        with contextlib.suppress(RolloutError):  # The work is done, and nothing says that it was in vain.
            stopped = self._log.cached().stopped
        if stopped.get(self._serving.assignment.version) == ROLLED_BACK:
            self.run.cancel("Its bundle was rolled back.", actor="runfold")
            cause = f"The bundle {self.bundle.name} was rolled back meanwhile."
            raise BundleStoppedError(f"The run {self.run.run_id!r} is cancelled.", cause, _REDO)
        return Served(value, self.run.run_id, self.bundle, self.role)

    def _may_answer(self, value: object) -> bool:
        """Returns whether a read-only run wanted no effect, and met no error of the provider's."""
        has_failed = isinstance(value, portable.Outcome | portable.Reply) and value.error is not None
        return not (has_failed or self._serving.restriction.write_refused.is_set())


def _is_the_users(message: portable.Message) -> bool:
    return message.role == "user" and not any(isinstance(part, portable.ToolOutput) for part in message.parts)


class _Request:
    """Making one assigns and pins its run. That fails closed: it needs the database and a fresh control log."""

    def __init__(self, attachment: Attachment, given: Mapping[str, Any]) -> None:
        options = {name: _shareable(value) for name, value in given.items()}
        self._attachment, self._options, assigner = attachment, options, attachment.assigner
        run_id, key = options.pop("run_id", None), options.pop("key", None)
        self._run_id = run_id = uuid.uuid4().hex if run_id is None else checked_name("run id", run_id)
        if hasattr(options.get("tools"), "contract"):
            raise RolloutError(f"tools is a list, as in [{options['tools'].__name__}].")
        options["labels"] = dict(options.get("labels") or {})

        assigner.log.current(within=CONTROL_AGE_S)
        held, wanted = assigner.held(run_id), None
        if (held is None or held.is_read_only) and (successor := assigner.held(twin_id(run_id, "stable"))):
            run_id, held = twin_id(run_id, "stable"), successor  # It may outlive the first, which is pruned sooner.
        if held is None:
            wanted = assigner.candidate(run_id, run_id if key is None else str(key))
            has_begun = wanted and attachment.runtime.owner(run_id).workflow  # Before the rollout, or beside it.
            if wanted and (has_begun or not assigner.admits(wanted, schemas_of(self._options_for(wanted)["tools"]))):
                wanted = None
            held = assigner.assign(run_id, wanted)
        elif stop := assigner.log.current().stopped.get(held.version):
            remedy = _REDO if stop == ROLLED_BACK else "Revive it, or roll it back."
            raise BundleStoppedError(f"The run {run_id!r} cannot go on. {assigner.stop_reason(run_id, held)}", remedy)
        self._shadow = wanted if wanted and (wanted.role, held.role) == ("shadow", "stable") else None
        self.session = Session(attachment.run(run_id, held, self._run_id, **self._options_for(held)))

    def _options_for(self, assignment: Assignment) -> dict[str, Any]:
        if callable(tools := self._options.get("tools", ())):
            tools = tools(self._attachment.assigner.bundle(assignment.version))
        return self._options | {"tools": tools}

    def start_shadow(self, work: Callable[[Session], object], *, is_async: bool) -> None:
        if shadow := self._shadow:
            options = self._options_for(shadow)
            self._attachment.start_shadow(self._run_id, shadow, lambda run: work(Session(run)), is_async, **options)

    def successor(self) -> Session:
        """The read-only run had no effect, so the stable bundle can do its work from the start."""
        run_id, held = self._run_id, self._attachment.assigner.successor(self._run_id)
        return Session(self._attachment.run(twin_id(run_id, "stable"), held, run_id, **self._options_for(held)), run_id)


def _shareable(given: Any) -> Any:
    """An iterator would be spent by the first run to read it, and a list could change under a shadow."""
    return tuple(given) if isinstance(given, Iterator | Sequence) and not isinstance(given, str) else given


class Rollout(RolloutAdmin):
    """A workflow's rollout. Make one for each workflow in a process: threads and tasks may share it.

    Bundles come from the log. So to serve, flag, kill or roll back, only the `workflow`'s name is needed of the folder.
    `scripted` selects a rehearsal: a rollout apart from the real one, and the only kind that takes scripted evidence.
    With `watch`, a process that serves it also has its runs judged, and rolls a bad candidate back.
    """

    def __init__(
        self,
        ledger: Ledger,
        folder: str | os.PathLike[str] = ".",
        *,
        workflow: str | None = None,
        clients: Clients | None = None,
        scripted: bool = False,
        watch: bool = True,
    ) -> None:
        self._path = file_at(os.path.abspath(folder), "manifest.toml")
        self.workflow = checked_name("workflow", read_field(self._path, "workflow") if workflow is None else workflow)
        rollout_log = RolloutLog(ledger, self.workflow, scripted=bool(scripted))
        clients = clients or Clients(ledger)
        playback = rollout_log.runtime.recorder.playback
        assigner = PlaybackAssigner(rollout_log, playback, self._read_manifest) if playback else Assigner(rollout_log)
        self.watcher = Watcher(rollout_log, self._read_manifest, clients, is_on=watch)
        self._attachment = Attachment(assigner, clients, self.watcher, BundleCalls, ServedConversation)
        self.wait_for_shadows, self.await_shadows = self._attachment.shadows.wait, self._attachment.shadows.await_
        super().__init__(rollout_log, clients, self._read_manifest)

    def _read_manifest(self) -> Manifest:
        """It is read anew for each action, so that a changed requirement counts at once."""
        manifest = Manifest.load(self._path)
        if manifest.workflow != self.workflow:
            raise RolloutError(f"{manifest.path} is of the workflow {manifest.workflow!r}, not {self.workflow!r}.")
        return manifest

    def _shared(self) -> Attachment:
        if not self._attachment.runtime.tool_context.is_shared:
            raise RolloutError("With RUNFOLD_KAFKA, a rollout needs PostgreSQL in RUNFOLD_DATABASE_URL.")
        return self._attachment

    def attach(self) -> Self:
        """Serves every run of the workflow that this ledger enters from now on, by `Ledger.run` or a handler."""
        if self.workflow in (attached := self._shared().runtime.attached):
            raise RolloutError(f"A rollout of {self.workflow} is attached to this ledger already.")
        attached[self.workflow] = self._attachment
        self._attachment.assigner.sync(CONTROL_AGE_S)
        self._attachment.ready_clients(wait=60)
        self.watcher.start()
        return self

    def converse(
        self, messages: Any = None, *, max_turns: int = DEFAULT_MAX_TURNS, **options: Any
    ) -> Served[portable.Outcome]:
        """Runs the tool loop in a run on the right bundle. Without messages it resumes the run `run_id`."""
        said = _shareable(messages)
        return self.serve(lambda session: session.converse(said, max_turns=max_turns), **options)

    async def aconverse(
        self, messages: Any = None, *, max_turns: int = DEFAULT_MAX_TURNS, **options: Any
    ) -> Served[portable.Outcome]:
        said = _shareable(messages)
        return await self.aserve(lambda session: session.aconverse(said, max_turns=max_turns), **options)

    def serve(self, work: Callable[[Session], Value], **options: Any) -> Served[Value]:
        """Calls `work` in a run on the right bundle. It is called once more for a shadow, or for a handover, so every
        effect that it has must go through a guarded tool.

        The options are those of `Ledger.run`, but the run is consequential by default, and `tools` may be a function
        that is given the bundle. Runs with one `key`, such as a customer's, get one bundle. By default it is their id.
        """

        def served_in(session: Session) -> Served[Value]:
            with session.run:
                return session._served(work(session))

        request = _Request(self._shared(), options)
        request.start_shadow(work, is_async=False)
        if (session := request.session).role != "read_only":
            return served_in(session)
        with contextlib.suppress(Exception):  # The ledger has its failure.
            if session._may_answer((served := served_in(session)).value):
                return served
        return served_in(request.successor())

    async def aserve(self, work: Callable[[Session], Awaitable[Value]], **options: Any) -> Served[Value]:
        """Does what `serve` does, for async work. A shadow is a task on the running asyncio loop."""

        async def served_in(session: Session) -> Served[Value]:
            async with session.run:
                return await anyio.to_thread.run_sync(session._served, await work(session))

        request = await anyio.to_thread.run_sync(_Request, self._shared(), options)
        request.start_shadow(work, is_async=True)
        if (session := request.session).role != "read_only":
            return await served_in(session)
        with contextlib.suppress(Exception):
            if session._may_answer((served := await served_in(session)).value):
                return served
        return await served_in(await anyio.to_thread.run_sync(request.successor))
