"""An entry into a run, as the application holds it."""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast, get_args

import anyio
from msgspec import structs

from runfold.log.local import liveness
from runfold.log.records import RunKey
from runfold.ops.runs import Verdict, cancel_in_entry, give_verdict_in_entry
from runfold.ops.scores import draft_of, give_score_in_entry
from runfold.producers.context.current import current_entry, restricting
from runfold.producers.ingest.replies import ingest
from runfold.producers.recording.entry import EntryServing, OpenEntry, Restriction
from runfold.producers.recording.headers import Origin, RunHeaders
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import ToolRequestView
from runfold.runtime.attachment import Attachment
from runfold.runtime.known_runs import KnownRun
from runfold.runtime.order import known_before, log_name, origin_of, place_inside
from runfold.runtime.runtime import Runtime
from runfold.schemas import Detail, Entry, Kind, Order, Terms
from runfold.schemas.causes import Cause
from runfold.schemas.errors import Suspension, UsageError
from runfold.schemas.names import checked_labels, checked_name
from runfold.schemas.scores import Value
from runfold.schemas.terms import allows_content, checked_cap, lowest, strictest, terms_of
from runfold.settings import Capture

if TYPE_CHECKING:
    from runfold.workflows.guard import Guard
    from runfold.workflows.hosted.policy import HostedPolicy
    from runfold.workflows.invocation import Invoker
    from runfold.workflows.results import ToolResult


def _only_suspends(error: BaseException | None, run_id: str) -> bool:
    """Returns whether the error only says that this run waits.

    Frameworks raise an error of their own `from` a tool's, so its cause counts too. A child's wait does not count: it
    is not in its parent's log, so the parent would read completed.
    """
    if isinstance(error, BaseExceptionGroup):
        suspends = [_only_suspends(each, run_id) for each in error.exceptions]  # Each must be marked.
        return all(suspends)
    suspension = error if error is None or isinstance(error, Suspension) else error.__cause__
    if not isinstance(suspension, Suspension):
        return False
    suspension._waiting_run_id = suspension._waiting_run_id or run_id
    return suspension._waiting_run_id == run_id


@dataclass(frozen=True)
class Resumption:
    """What a resuming process says of a handler's entry."""

    causes: tuple[Cause, ...]
    ancestors: tuple[str, ...]
    """The runs that the run was begun inside, the outermost first."""
    check_lease: Callable[[], None]
    is_replaced: Callable[[], bool]
    """Whether it has lost its lease, and another process's handler has taken its place."""


@dataclass(frozen=True)
class EntryOptions:
    """What the gateway, the middleware and a rollout say of an entry. An application cannot give these."""

    headers: RunHeaders = field(default_factory=RunHeaders)
    """The request's Runfold-* headers, whose terms the entry inherits."""
    origin: Origin | None = None
    """The entry that sent the request."""
    is_proxied: bool = False
    """Whether the gateway makes the entry."""
    resumption: Resumption | None = None
    is_attached: bool = True
    """Whether a rollout that is attached to the workflow assigns the entry."""
    serving: EntryServing | None = None
    """Set by a rollout that has pinned the run already."""


class Run:
    """One entry into a run. `Ledger.run` makes it, for one `with` or `async with`."""

    def __init__(
        self,
        runtime: Runtime,
        workflow: str,
        *,
        run_id: str | None,
        tenant: str | None,
        labels: Mapping[str, object] | None,
        consequential: bool,
        capture: Capture | None,
        principal: str | None,
        tools: Iterable[Callable[..., Any]],
        hosted: "HostedPolicy | None",
        takes_over: bool,
        starts_over: bool,
        output_tools: str | Iterable[str],
        session: str | None = None,
        user: str | None = None,
        credential: str | None = None,
        job_timeout: float | None = None,
        may_cancel: Iterable[str] = (),
        approval_timeout: float | None = None,
        spend_cap: float | None = None,
        wait_for_handler: Callable[[Runtime, str], None] | None = None,
    ) -> None:
        if capture not in (None, *get_args(Capture)):
            raise UsageError(f"capture is 'full' or 'metadata', not {capture!r:.50}.")
        self.run_id = uuid.uuid4().hex if run_id is None else checked_name("run id", run_id)
        self._runtime, self._may_exist = runtime, run_id is not None
        self._workflow = checked_name("workflow", workflow)
        self._tenant = None if tenant is None else checked_name("tenant", tenant)
        self._session = None if session is None else checked_name("session", session)
        self._user = None if user is None else checked_name("user", user)
        self._labels = checked_labels(labels or {})
        self._consequential, self._capture = bool(consequential), capture
        self._principal = None if principal is None else checked_name("principal", principal)
        self._hosted, self._takes_over = hosted, bool(takes_over or starts_over)
        self._starts_over = bool(starts_over)
        names = [output_tools] if isinstance(output_tools, str) else output_tools
        self._output_tools = [checked_name("output tool", name) for name in names]
        if job_timeout is not None and not 0.001 <= job_timeout <= 366 * 86400:
            raise UsageError(f"job_timeout is in seconds, above 0 and up to a year, not {job_timeout!r:.50}.")
        if approval_timeout is not None and not 0.001 <= approval_timeout <= 366 * 86400:
            raise UsageError(f"approval_timeout is in seconds, above 0 and up to a year, not {approval_timeout!r:.50}.")
        self._approval_timeout_ms = round(approval_timeout * 1000) if approval_timeout else None
        self._spend_cap = None if spend_cap is None else checked_cap("spend_cap", spend_cap)
        self._wait_for_handler = wait_for_handler
        """Set if a handler may be in the run, and this entry is no part of its work."""
        if credential is not None and not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,30}", credential):
            raise UsageError("credential is the name of an upstream in settings, such as 'openai', and never a key.")
        self._credential, self._job_timeout_ms = credential, job_timeout and round(job_timeout * 1000)
        actors = [may_cancel] if isinstance(may_cancel, str) else may_cancel
        self._may_cancel = [checked_name("actor", actor) for actor in actors]
        self._entry: OpenEntry | None = None
        self._outer: OpenEntry | None = None
        self._options = EntryOptions()
        self._serving: EntryServing | None = None
        """Set if this entry was assigned a bundle of its own, and has not merely inherited one."""
        self._adds_terms = False
        """Whether it states a tenant or terms that other processes have yet to learn."""
        self.tools = tuple(tools)
        if self.tools:
            from runfold.workflows.guard import check_tools

            check_tools(runtime.tool_context, self.tools)

    def __enter__(self) -> Self:
        entry = self._open(*self._prepare(*self._attachment()))
        try:
            if self._needs_readying(entry):
                self._make_ready()
        except BaseException as error:
            self._runtime.recorder.leave(entry, error)
            raise
        return self

    async def __aenter__(self) -> Self:
        attachment, key = self._attachment()
        if self._may_exist or attachment:
            entry = self._open(*await anyio.to_thread.run_sync(self._prepare, attachment, key))
        else:
            entry = self._open(*self._read_history())
        try:
            if self._needs_readying(entry):
                await anyio.to_thread.run_sync(self._make_ready, abandon_on_cancel=True)
        except BaseException as error:
            self._runtime.recorder.leave(entry, error)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave(error)
        self._commit()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave(error)
        if not isinstance(error, GeneratorExit):  # A coroutine that is being closed may not wait.
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._commit)

    def _commit(self) -> None:
        if self._serving and self._serving.restriction.write_refused.is_set():
            self._serving.refresh()
        self._runtime.commit()
        if self._runtime.spend.has_unstored:  # The run's next entry may be in another process.
            with contextlib.suppress(DatabaseError):
                self._runtime.look_up(self._runtime.spend.store)

    def _leave(self, error: BaseException | None) -> None:
        entry = self._entered
        entry.is_suspended = _only_suspends(error, self.run_id)
        if error is not None and entry.was_capped and self._outer is not None:
            self._outer.was_capped = True
        if error is not None and (resumption := self._options.resumption) and resumption.is_replaced():
            error, entry.is_suspended = None, False  # Or it would fail the run that its successor has finished.
        self._runtime.recorder.leave(entry, None if entry.is_suspended else error)

    def _needs_readying(self, entry: OpenEntry) -> bool:
        is_guarded = entry.entry.consequential or entry.restrictions or self._options.resumption
        return bool(is_guarded or self._adds_terms or self._wait_for_handler or entry.spend_cap is not None)

    def _make_ready(self) -> None:
        if self._entered.spend_cap is not None:
            with contextlib.suppress(DatabaseError):  # Its first call tries again, or is refused.
                self._runtime.look_up(lambda: self._runtime.spend.store_cap(self._entered))
        if self._wait_for_handler is not None:
            self._wait_for_handler(self._runtime, self.run_id)
        if self._entered.entry.consequential:
            self._make_durable()
        elif self._options.resumption:  # Should it die, the log must show that it began.
            self._runtime.make_durable(f"Resuming the run {self.run_id!r}")
        elif self._adds_terms:  # Its id may reach another process before the next commit.
            self._runtime.commit()
        is_guarded = self._entered.entry.consequential or self._entered.restrictions or self._options.resumption
        if is_guarded and not self._serving and (self._may_exist or self._entered.restrictions):
            from runfold.workflows.authority.pins import bind

            bind(self._runtime.tool_context, self._entered, is_new=not self._may_exist)

    def _make_durable(self) -> None:
        self._runtime.make_durable(f"Entering the consequential run {self.run_id!r}")
        if self._may_exist and self._entered.stopped_by is None:  # Or a loop that tries again would undo a stop.
            from runfold.workflows.context import earlier_stop

            self._entered.stopped_by = self._runtime.stop_of(self.run_id) or earlier_stop(
                self._runtime.tool_context, self.run_id
            )

    def _attachment(self) -> tuple[Attachment | None, str | None]:
        """Returns the rollout that assigns this entry, and the key that the runs around it give.

        None assigns an entry that names its bundle, as a trial does, nor one that is bound by the run around it.
        """
        attachment = self._runtime.attached.get(self._workflow)
        if attachment is None or "bundle.version" in self._labels or self._serving or not self._options.is_attached:
            return None, None
        if (outer := current_entry()) is None:
            return attachment, None
        is_same_work = outer.owner.run_id == self.run_id or outer.entry.workflow == self._workflow
        if outer.trial_context or outer.is_read_only or (is_same_work and outer.restrictions):
            return None, None
        return attachment, outer.entry.user or outer.entry.session

    def _prepare(self, attachment: Attachment | None, outer_key: str | None) -> tuple[KnownRun, Order]:
        known, order = self._read_history()
        if attachment is not None and known.owner.workflow in (None, self._workflow):
            key = self._user or known.user or self._session or known.session or outer_key or self.run_id
            waits = self._consequential or known.owner.consequential or self._options.resumption is not None
            self._serving = attachment.admit(
                self.run_id, key, self.tools, has_begun=bool(known.owner.workflow), waits=waits
            )
        return known, order

    def _read_history(self) -> tuple[KnownRun, Order]:
        """Returns what is known of the run's earlier entries, and this entry's place after them and its verdicts."""
        runtime, order, known = self._runtime, Order(clock=""), KnownRun(RunKey(self.run_id))
        if self._may_exist:
            waits = self._consequential or self._options.resumption is not None
            known = runtime.known_runs.get(self.run_id, waits=waits, with_order=True)
            order = known_before(runtime, self.run_id, known.seen)
        if self._options.origin and self._options.origin.log == log_name(runtime):
            place_inside(order, self._options.origin)
        order.process = liveness.announce(runtime.settings.dir)
        return known, order

    def _terms(
        self, earlier: KnownRun, enclosing: Entry, hosted: "HostedPolicy | None", around: list[OpenEntry]
    ) -> Terms:
        inherited, recorder_context = terms_of(enclosing), self._runtime.recorder.recorder_context
        own = Terms(
            metadata_only=self._capture == "metadata" if self._capture else inherited.metadata_only,
            redacted=inherited.redacted or recorder_context.redactor is not None,
            hosted=inherited.hosted if self._hosted is None else {},
        )
        stated = [self._spend_cap, earlier.spend_cap, *(each.spend_cap for each in around)]
        own.spend_cap = lowest(*stated)
        if own.spend_cap is None and not (self._options.resumption and self._options.headers.terms.spend_cap):
            own.spend_cap = self._runtime.settings.run_cap
        if hosted is not None and not own.hosted:
            from runfold.workflows.hosted.terms import rules_of

            own.hosted = {hosted.version: rules_of(hosted)}
        return strictest([own, earlier.terms or Terms(), self._options.headers.terms])

    def _open(self, earlier: KnownRun, order: Order) -> OpenEntry:
        known = earlier.owner
        self._runtime.check_open()
        if self._entry is not None:
            raise UsageError("Each use of a run needs its own ledger.run(...). Give it the same run_id to enter again.")
        recorder = self._runtime.recorder
        outer = self._outer = recorder.outer()
        enclosing = outer.entry if outer else recorder.defaults()
        tenant = self._tenant or enclosing.tenant
        if tenant and known.tenant and tenant != known.tenant:
            raise UsageError(f"The run {self.run_id!r} belongs to another tenant than {tenant!r}.")
        parent = outer if outer and outer.owner.run_id != self.run_id else None
        hosted = self._hosted or cast("HostedPolicy | None", outer.hosted if outer else None)
        # Neither another ledger, nor a thread that outlives its run, is a way out of a cap.
        around = list(filter(None, [outer, current_entry(), restricting(recorder.recorder_context)]))
        terms = self._terms(earlier, enclosing, hosted, around)
        if terms.hosted:
            hosted = self._runtime.tool_context.job_policies.of_run(self.run_id, terms.hosted, hosted)
        kin = enclosing if enclosing.tenant in (None, tenant) else recorder.template  # Ids are their tenant's own.
        innermost = current_entry()  # Another ledger is no way out of a restriction.
        own = self._serving.restriction if self._serving else None
        restrictions = (*(innermost.restrictions if innermost else ()), *filter(None, [own]))
        if self._options.headers.read_only:
            restrictions += (Restriction(f"run:{self.run_id}", read_only=True),)
        resumption = self._options.resumption
        ancestors = resumption.ancestors if resumption else ()
        entry = structs.replace(
            recorder.template,
            workflow=self._workflow,
            tenant=tenant or known.tenant,
            consequential=self._consequential or known.consequential or enclosing.consequential,
            parent_run_id=parent.owner.run_id if parent else next(reversed(ancestors), None),
            capture="full"
            if allows_content(terms, has_hook=recorder.recorder_context.redactor is not None)
            else "metadata",
            terms=terms,
            session=self._session or kin.session or earlier.session,
            user=self._user or kin.user or earlier.user,
            principal=self._principal or enclosing.principal,
            takes_over=self._takes_over,
            proxied=self._options.is_proxied,
            starts_over=self._starts_over,
            output_tools=self._output_tools,
            credential=self._credential or enclosing.credential,
            job_timeout_ms=int(self._job_timeout_ms or enclosing.job_timeout_ms),
            may_cancel=self._may_cancel or enclosing.may_cancel,
            causes=list(map(str, self.causes)),
            read_only=any(each.read_only and not each.pin_terms for each in restrictions),  # An attached run may move.
            approval_timeout_ms=self._approval_timeout_ms or enclosing.approval_timeout_ms,
        )
        is_inside = outer is not None and self.run_id in (outer.owner.run_id, *outer.enclosing_run_ids)
        if known.workflow is None or is_inside or self._options.origin:
            self._wait_for_handler = None
        self._adds_terms = entry.tenant != known.tenant or terms != (earlier.terms or Terms())
        if parent:
            parent.append(Kind.CHILD_STARTED, Detail(child_run_id=self.run_id))
        if outer and not parent:
            place_inside(order, origin_of(outer))

        def place(opened: OpenEntry) -> None:
            opened.order = structs.replace(order, clock=opened.clock.id)

        labels = self._labels | dict(self._serving.labels if self._serving else {})
        self._entry = recorder.open(self.run_id, entry, labels, before=place)
        is_same_work = outer is not None and (not parent or outer.entry.workflow == self._workflow)
        self._entry.serving = self._serving or (outer.serving if outer and is_same_work else None)
        if self._serving:
            self._serving.begin(self._entry)
        self._entry.hosted = hosted
        self._entry.stopped_by = outer.stopped_by if outer else None
        self._entry.enclosing_run_ids = ancestors
        self._entry.check_lease = resumption.check_lease if resumption else outer.check_lease if outer else None
        if outer:
            self._entry.enclosing_run_ids = outer.enclosing_run_ids + ((outer.owner.run_id,) if parent else ())
        self._entry.restrictions = restrictions
        self._entry.capped_by = tuple(each for each in dict.fromkeys(around) if each.spend_cap is not None)
        recorder.make_current(self._entry)
        return self._entry

    @property
    def _entered(self) -> OpenEntry:
        if self._entry is None:
            raise UsageError("The run has not been entered. Use it as `with ledger.run(...) as run`.")
        return self._entry

    @property
    def causes(self) -> tuple[Cause, ...]:
        """Why the handler was called, the oldest first, each with a `kind` and an `id`. Empty in any other entry."""
        return self._options.resumption.causes if self._options.resumption else ()

    def headers(self) -> dict[str, str]:
        """Returns headers for a request to another service or to the gateway, whose calls then belong to this run."""
        entry, log = self._entered.entry, log_name(self._runtime)
        origin = origin_of(self._entered, log) if log else None
        if origin and self._entered.closed:  # Whoever asks now knows how it ended, and hands on new work.
            origin = origin._replace(within=origin.within[:-1])
        self._runtime.commit()  # What they name must outlive a crash of this process.
        terms, read_only = terms_of(entry), self._entered.is_read_only
        run_headers = RunHeaders(
            self.run_id,
            entry.workflow,
            entry.tenant,
            {},
            entry.consequential,
            origin,
            terms,
            read_only,
            entry.session,
            entry.user,
        )
        return run_headers.headers()

    def label(self, labels: Mapping[str, object] | None = None, /, **more: object) -> None:
        """Adds labels to the run. A later value replaces an earlier one."""
        detail = Detail(labels=checked_labels({**(labels or {}), **more}))
        self._runtime.check_open()
        self._entered.append(Kind.LABELLED, detail)

    def verdict(self, value: Verdict, reason: str | None = None, *, actor: str | None = None) -> None:
        """Records the domain's judgement. `accepted` makes up for the calls so far, and for earlier rejections."""
        give_verdict_in_entry(self._runtime, self._entered, value, reason, actor=actor)

    def score(self, name: str, value: Value, *, comment: str | None = None, actor: str | None = None) -> None:
        """Scores the run, as `Ledger.score` does, without waiting for the log."""
        give_score_in_entry(self._runtime, self._entered, draft_of(name, value, comment, actor))

    def cancel(self, reason: str | None = None, *, actor: str | None = None) -> None:
        """Marks the run cancelled, for good. It interrupts nothing, and no further tool runs in it."""
        cancel_in_entry(self._runtime, self._entered, actor=actor, reason=reason)

    def ingest(self, body: bytes | Iterable[bytes], *, api: str | None = None, status: int = 200) -> None:
        """Records a saved reply body, SSE or JSON, as a call. Without `api`, the API is detected from the body."""
        self._runtime.check_open()
        ingest(self._runtime.recorder, self._entered, body, api, status)

    def tool_requests(self) -> list[ToolRequestView]:
        """Returns what the run's latest model call asks the application to run.

        An entry that resumes the run and has made no call of its own reads them from the ledger.
        """
        from runfold.workflows.tool_requests import latest

        return latest(self._runtime.tool_context, self._entered)

    def execute(self, request: ToolRequestView) -> "ToolResult":
        """Runs a recorded request, if its contract and the policy allow. A refusal or a failure is a result too."""
        return self._guard().execute(request)

    async def aexecute(self, request: ToolRequestView) -> "ToolResult":
        """Does what `execute` does, without blocking the event loop."""
        from runfold.workflows.invocation import off_loop

        return await off_loop(lambda invoker: self._guard(invoker).execute(request))

    def approval_requests(self) -> list[ToolRequestView]:
        """Returns the calls to third parties that the provider wants approved in the run's latest model call."""
        from runfold.workflows.tool_requests import latest

        return latest(self._runtime.tool_context, self._entered, Kind.APPROVAL_REQUEST)

    def approve(self, request: ToolRequestView) -> "ToolResult":
        """Puts one of `approval_requests` to the policy. Say yes to the provider only if the result is no error."""
        return self._guard().approve(request)

    async def aapprove(self, request: ToolRequestView) -> "ToolResult":
        """Does what `approve` does, without blocking the event loop."""
        from runfold.workflows.invocation import off_loop

        return await off_loop(lambda invoker: self._guard(invoker).approve(request))

    def reconcile(self) -> dict[str, str]:
        """Looks up every write that the run has met, and sends none. Returns each operation's state by its id."""
        return self._guard().reconcile()

    async def areconcile(self) -> dict[str, str]:
        """Does what `reconcile` does, without blocking the event loop."""
        from runfold.workflows.invocation import off_loop

        return await off_loop(lambda invoker: self._guard(invoker).reconcile())

    def compensate(self, operation_id: str) -> "ToolResult":
        """Undoes a confirmed operation by its contract's compensation: a new write, with its own authorization."""
        return self._guard().compensate(operation_id)

    async def acompensate(self, operation_id: str) -> "ToolResult":
        """Does what `compensate` does, without blocking the event loop."""
        from runfold.workflows.invocation import off_loop

        return await off_loop(lambda invoker: self._guard(invoker).compensate(operation_id))

    def _guard(self, invoker: "Invoker | None" = None) -> "Guard":
        from runfold.workflows.guard import Guard
        from runfold.workflows.invocation import Invoker

        self._runtime.check_open()
        return Guard(self._entered, self.tools, invoker or Invoker())


# The package's own layers reach into a run only through these. They are not part of the documented API.


def set_entry_options(run: Run, options: EntryOptions) -> None:
    """Sets the options, which take effect when the run is entered."""
    run._options, run._serving = options, options.serving


def entry_options_of(run: Run) -> EntryOptions:
    return run._options


def open_entry_of(run: Run) -> OpenEntry:
    """Returns the entry that records the run's calls. Raises UsageError if the run has not been entered."""
    return run._entered


def was_capped(run: Run) -> bool:
    """Returns whether a spend cap has refused a request of this entry, or of a run inside it."""
    return run._entry is not None and run._entry.was_capped


def may_have_earlier_entries(run: Run) -> bool:
    """Returns whether the caller chose the run's id. A generated id is always new."""
    return run._may_exist
