"""The ledger: record runs, and read them back."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Final, Literal, Self, TypeVar, Unpack, overload

from runfold.handlers.handler import DEFAULT_TRIES, Handler
from runfold.handlers.turns import wait_for_handler
from runfold.log.feeds import FeedOptions, Topic
from runfold.ops.runs import Verdict, cancel, current_view, give_verdict
from runfold.ops.scores import draft_of, give_score
from runfold.ops.tenancy import no_such_run
from runfold.producers.privacy.redaction import Redactor
from runfold.producers.tap import sockets
from runfold.producers.tap.boto import tap_client
from runfold.producers.tap.instrumentation import Instrumentation
from runfold.producers.tap.network import NETWORK_OPTIONS, Network
from runfold.producers.tap.playback import PlaybackTransport, address_in_base_urls
from runfold.producers.tap.sdk_clients import sdk_client
from runfold.producers.tap.transport import Tap, Transport
from runfold.projections.views.filters import RunFilter
from runfold.projections.views.models import QuarantineView, RunSummary, RunView
from runfold.run import Run
from runfold.runtime.live.subscription import RunSubscription, subscribe_to_run
from runfold.runtime.runtime import Remaining, Runtime, logger
from runfold.runtime.subscription import Names, Subscription, subscribe
from runfold.schemas import Event, RunSnapshot
from runfold.schemas.errors import UsageError
from runfold.schemas.names import checked_name
from runfold.schemas.scores import Value
from runfold.settings import Capture, Settings
from runfold.span import Function, Span

if TYPE_CHECKING:
    from google.genai.types import HttpOptions

    from runfold.conversation.models import Turn
    from runfold.handlers.resuming import Resuming
    from runfold.ops.forget import ForgetReport
    from runfold.producers.webhooks.receiver import Receiver
    from runfold.quarantine import Quarantine
    from runfold.webhooks import Webhooks
    from runfold.workflows.authority.approvals import Approvals
    from runfold.workflows.authority.operations import Operations
    from runfold.workflows.hosted.policy import HostedPolicy
    from runfold.workflows.policy import Policy

_HandlerFunction = TypeVar("_HandlerFunction", bound=Callable[[Run], object])

_with_handlers: Final[dict["Ledger", None]] = {}
"""The open ledgers that have a handler, for `runfold resume`."""

_Client = TypeVar("_Client")


class Ledger:
    """Records runs and reads them back. Make one for the process: threads, tasks and forked children may share it.

    Keyword arguments are settings, and outrank the RUNFOLD_* variables. `redact` is given each text of a prompt,
    a reply or an error before it is written, and returns what may be kept. `policy` says which tools may run: a Cedar
    file, or an object with `decide`.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        redact: Redactor | None = None,
        policy: "Policy | str | os.PathLike[str] | None" = None,
        **overrides: Any,
    ) -> None:
        if isinstance(policy, str | os.PathLike):
            overrides["policy"], policy = policy, None
        if settings is None or overrides:
            settings = Settings.load(**(dict(settings or {}) | overrides))
        address = settings.replay or address_in_base_urls()
        playback = PlaybackTransport(address, redact) if address else None
        if playback:
            # Nothing of the real ledger is opened, so nothing can be written to it.
            aside = {"replay": playback.url, "dir": playback.dir, "kafka": None, "database_url": None}
            settings = settings.model_copy(update=aside)
            logger.warning(
                "Playing back the run %r: no provider is called, no tool runs, and nothing is kept.", playback.run_id
            )
        self.settings = settings
        self._instrumentation: Instrumentation | None = None
        self._runtime = Runtime(settings, redact, policy, playback)
        self._webhooks: Webhooks | None = None
        self._handlers: dict[str, Handler] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(
        self,
        workflow: str,
        *,
        run_id: str | None = None,
        tenant: str | None = None,
        session: str | None = None,
        user: str | None = None,
        labels: Mapping[str, object] | None = None,
        consequential: bool = False,
        capture: Capture | None = None,
        principal: str | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        hosted: "HostedPolicy | None" = None,
        takes_over: bool = False,
        starts_over: bool = False,
        output_tools: str | Iterable[str] = (),
        credential: str | None = None,
        job_timeout: float | None = None,
        may_cancel: Iterable[str] = (),
        approval_timeout: float | None = None,
        spend_cap: float | None = None,
    ) -> Run:
        """Returns an entry into a run, for `with` or `async with`. The calls made inside it belong to the run.

        The same id enters the run again, and inherits its tenant, `consequential`, `capture`, `hosted` and that it is
        redacted, which only ever tighten. A run with another id inside it is its child, and inherits those and
        `principal`.

        `session` groups runs into one conversation, and `user` names the end user. Children and later entries inherit
        both. If entries disagree, the run has those of the first.

        Tools run on the authority of `principal`, and `run.execute` chooses among `tools`. `hosted` limits the
        tools that providers run. With `takes_over`, earlier entries that are still open are dead, as after a crash.
        `starts_over` says that too, and that this entry does their work again, as a queue's retry does.
        `output_tools` names the tools that nobody runs, because a request for one is the model's structured answer.

        Its background jobs are followed with the key of the upstream named `credential`, for `job_timeout` seconds.
        If `may_cancel` names actors, no other may cancel those jobs.

        An approval that it opens expires if nobody has decided on it within `approval_timeout` seconds.

        Once the run and its children have spent `spend_cap` US dollars, their model calls are refused. A later entry
        can only lower it.
        """
        return Run(
            self._runtime,
            workflow,
            run_id=run_id,
            tenant=tenant,
            session=session,
            user=user,
            labels=labels,
            consequential=consequential,
            capture=capture,
            principal=principal,
            tools=tools,
            hosted=hosted,
            takes_over=takes_over,
            starts_over=starts_over,
            output_tools=output_tools,
            credential=credential,
            job_timeout=job_timeout,
            may_cancel=may_cancel,
            approval_timeout=approval_timeout,
            spend_cap=spend_cap,
            wait_for_handler=wait_for_handler if isinstance(workflow, str) and workflow in self._handlers else None,
        )

    def handler(
        self, workflow: str, *, tools: Iterable[Callable[..., Any]] = (), tries: int = DEFAULT_TRIES
    ) -> Callable[[_HandlerFunction], _HandlerFunction]:
        """Returns a decorator for the one function, sync or async, that goes on with the workflow's runs.

        A process inside `resuming` calls it with the run, entered again with its terms and these `tools`, when an
        approval is decided or expires, a write is settled or due for reconciling, a background job ends, or the run's
        writer has died. After `tries` calls that get no further, the run waits for an operator.
        """
        from runfold.workflows.guard import check_tools

        if callable(workflow):
            raise UsageError("Name the workflow: @ledger.handler('refunds').")

        def register(function: _HandlerFunction) -> _HandlerFunction:
            self._runtime.check_open()
            handler = Handler(workflow, function, tools, tries)
            check_tools(self._runtime.tool_context, handler.tools)
            if self._handlers.setdefault(handler.workflow, handler) is not handler:
                raise UsageError(f"The workflow {workflow!r} has a handler already.")
            _with_handlers[self] = None
            return function

        return register

    def resuming(self, *, concurrency: int = 16) -> "Resuming":
        """Returns a context in which this process calls its handlers, up to `concurrency` at once.

        With `async with`, async handlers run on the caller's event loop. Leaving it waits for the handlers at work.
        """
        from runfold.handlers.resuming import Resuming

        return Resuming(self._runtime, self._handlers, concurrency)

    @overload
    def span(self, name: str | None = None, *, input: object = None) -> Span: ...

    @overload
    def span(self, name: Function, /) -> Function: ...

    def span(self, name: str | Function | None = None, *, input: object = None) -> Span | Function:
        """Returns a span around your own code, for `with` or `async with`. Set its `output` to the result.

        As a decorator, it records each call's arguments and result, by default under the function's name. A span
        belongs to the run that is current when it begins. Outside any run it does nothing, and it never raises.
        """
        if callable(name) or isinstance(name, classmethod):
            return Span(self._runtime.recorder, None, None)(name)
        return Span(self._runtime.recorder, name, input)

    def following(self) -> AbstractContextManager[None]:
        """Returns a context in which this process follows background jobs, with the keys in RUNFOLD_*_API_KEY."""
        from runfold.consumers.jobs import following, keyed_upstreams

        self._runtime.check_open()
        return following(self._runtime, keyed_upstreams())

    def transport(self, inner: Transport | None = None) -> Tap:
        """Returns the tap, for sync and async. Without `inner` it connects as the SDKs do, proxy variables included."""
        sockets.install()
        return Tap(self._runtime.recorder, inner or Network())

    def http_client(self, **options: Any) -> Any:
        """Returns a recording `http_client` for `OpenAI` and `Anthropic`. It takes httpx2.Client's arguments.

        The client is of httpx2 or of httpx, as the installed SDKs need.
        """
        return sdk_client(self._tapped(options), is_async=False)

    def async_http_client(self, **options: Any) -> Any:
        """Returns a recording `http_client` for `AsyncOpenAI` and `AsyncAnthropic`."""
        return sdk_client(self._tapped(options), is_async=True)

    def genai_options(self, **options: Any) -> "HttpOptions":
        """Returns recording `http_options` for `genai.Client`, sync and async. It takes HttpOptions' arguments."""
        from google.genai.types import HttpOptions

        if options.keys() & {"httpx_client", "httpx_async_client", "aiohttp_client"}:
            raise UsageError("A ready client would bypass the tap. Give its options as client_args instead.")
        tapped = {name: self._tapped(options.get(name) or {}) for name in ("client_args", "async_client_args")}
        return HttpOptions.model_validate(options | tapped)

    def boto_client(self, client: _Client) -> _Client:
        """Makes one `bedrock-runtime` client of boto3 or aiobotocore record its calls, and returns it."""
        if not tap_client(client, self._runtime.recorder):
            raise UsageError(f"boto_client takes a bedrock-runtime client, not a {type(client).__name__}.")
        return client

    def instrument(self) -> Instrumentation:
        """Taps every client of the three SDKs and of boto in this process, until `.undo()` on the result or `close`."""
        self._runtime.check_open()
        self._instrumentation = Instrumentation.of(self._runtime.recorder)
        return self._instrumentation

    def _tapped(self, options: dict[str, Any]) -> dict[str, Any]:
        network = {name: value for name, value in options.items() if name in NETWORK_OPTIONS}
        if options.get("transport") and network:
            raise UsageError(f"Beside a transport, give {', '.join(network)} to that transport.")
        rest = {name: value for name, value in options.items() if name not in network}
        return rest | {"transport": self.transport(options.get("transport") or Network(**network))}

    def webhooks(self) -> "Receiver":
        """Returns an ASGI app for /openai, /anthropic and /gemini. Until `close`, deliveries are joined to runs."""
        from runfold.webhooks import Webhooks

        self._runtime.check_open()
        self._webhooks = self._webhooks or Webhooks(self._runtime, joins=True)
        return self._webhooks.receiver()

    def verdict(self, run_id: str, value: Verdict, reason: str | None = None, *, actor: str | None = None) -> None:
        """Records the domain's judgement of a run, at any later time and from any process. The latest verdict holds.

        It raises LogError if the local log does not take it.
        """
        give_verdict(self._runtime, run_id, value, reason, actor=actor)

    def score(
        self, run_id: str, name: str, value: Value, *, comment: str | None = None, actor: str | None = None
    ) -> None:
        """Scores a run with a number, a boolean or a category, at any time and from any process. No state changes.

        It replaces the same actor's earlier score of that name. It raises LogError if the local log does not take it.
        """
        give_score(self._runtime, run_id, draft_of(name, value, comment, actor))

    def cancel(self, run_id: str, reason: str | None = None, *, actor: str | None = None) -> None:
        """Marks a run cancelled, for good. It interrupts nothing, and no further tool runs in it.

        It sends nothing to a provider. `runfold cancel` cancels a run's background jobs there.
        """
        cancel(self._runtime, run_id, actor=actor, reason=reason)

    def forget(
        self,
        run_id: str | None = None,
        *,
        tenant: str | None = None,
        user: str | None = None,
        no_tenant: bool = False,
        actor: str,
        reason: str,
        dry_run: bool = False,
    ) -> "ForgetReport":
        """Forgets a run with its children, or a user's or a tenant's runs, here and at the providers, for good.

        If several tenants have a `user` of that id, name the `tenant`, or with `no_tenant` the runs that have none.
        """
        from runfold.ops.forget import forget

        self._runtime.check_open()
        return forget(
            self._runtime,
            run_id,
            tenant=tenant,
            user=user,
            no_tenant=no_tenant,
            actor=actor,
            reason=reason,
            dry_run=dry_run,
        )

    def view(self, run_id: str) -> RunView | None:
        """Returns the run as the projections have it now, or None. On Kafka that may lag: see `wait`."""
        return current_view(self._runtime, run_id)

    def conversation(self, run_id: str) -> "list[Turn]":
        """Returns what was said in the run, each turn once, as far as it has been folded. On Kafka `wait` first.

        It raises a LookupError if there is no such run.
        """
        from runfold.conversation.reading import turns_of

        if self._runtime.summary(checked_name("run id", run_id)) is None:
            raise no_such_run(run_id)
        return list(turns_of(self._runtime, [run_id]))

    def wait(self, run_id: str, timeout: float = 30) -> RunView:
        """Returns the run once all that this ledger has appended to it is folded. It need not have ended."""
        return self._runtime.wait(checked_name("run id", run_id), timeout)

    def runs(self, *, limit: int = 50, **wanted: Unpack[RunFilter]) -> list[RunSummary]:
        """Returns the runs that match all that is given, the latest to start first.

        The filters include `state`, `reason`, `workflow`, `tenant`, `session`, `user`, `labels`, `model`, `release`,
        `since`, `until` and `score`, as in `score="helpful=false"`.
        """
        self._runtime.refresh()
        return self._runtime.queries.runs(limit=limit, **wanted)

    def quarantined(self, *, run_id: str | None = None, limit: int = 50) -> list[QuarantineView]:
        """Returns unknown events and unreadable records, the latest first."""
        self._runtime.refresh()
        return self._runtime.queries.quarantined(run_id=run_id, limit=limit)

    @overload
    def subscribe(
        self,
        topic: Literal["events"],
        *,
        run_id: str,
        after: str | None = None,
        from_start: bool = True,
        follow: bool = True,
        kind: Names = None,
        workflow: Names = None,
        tenant: Names = None,
    ) -> RunSubscription: ...

    @overload
    def subscribe(
        self,
        topic: Literal["events"],
        *,
        group: str | None = None,
        from_start: bool = True,
        follow: bool = True,
        kind: Names = None,
        workflow: Names = None,
        tenant: Names = None,
    ) -> Subscription[Event]: ...

    @overload
    def subscribe(
        self,
        topic: Literal["runs"],
        *,
        group: str | None = None,
        from_start: bool = True,
        follow: bool = True,
        state: Names = None,
        workflow: Names = None,
        tenant: Names = None,
    ) -> Subscription[RunSnapshot]: ...

    def subscribe(
        self,
        topic: Topic,
        *,
        run_id: str | None = None,
        after: str | None = None,
        group: str | None = None,
        from_start: bool = True,
        follow: bool = True,
        kind: Names = None,
        state: Names = None,
        workflow: Names = None,
        tenant: Names = None,
    ) -> Subscription[Any] | RunSubscription:
        """Returns events or snapshots of runs, for `with` and `for`, or `async with` and `async for`.

        The members of a `group` share the items, each at least once, and go on where the group left off. Otherwise it
        begins at the start of the log, or without `from_start` when it is entered. Without `follow` it ends once it
        has all that the log held then. A filter is a name or several, and an item must match every filter given.

        With `run_id` it gives that run's events, each once, and ends when the run has. It goes on from `after`, which
        is an earlier subscription's `position`.
        """
        wanted = FeedOptions(topic, group, bool(from_start), bool(follow))
        filters = {"kind": kind, "state": state, "workflow": workflow, "tenant": tenant}
        if run_id is not None:
            return subscribe_to_run(self._runtime, run_id, after, wanted, **filters)
        if after is not None:
            raise UsageError("`after` is a position in one run, so it needs `run_id`. A `group` keeps its own place.")
        return subscribe(self._runtime, wanted, **filters)

    def reply_token(self, run_id: str, *, tenant: str | None = None, expires_in: float = 900) -> str:
        """Returns a token with which a browser may follow the run's replies for `expires_in` seconds, and no more.

        It holds only for the run's tenant. Give `tenant` if the run has one and may not have begun.
        """
        self._runtime.check_open()
        self._runtime.commit()  # Or a run that was just entered again would still read as ended.
        known = self._runtime.known_runs.get(checked_name("run id", run_id), waits=True).owner.tenant
        if tenant is not None and known not in (None, checked_name("tenant", tenant)):
            raise UsageError(f"The run {run_id!r} is not the tenant {tenant!r}'s.")
        return self._runtime.reply_tokens.mint(run_id, tenant or known, expires_in)

    @property
    def quarantine(self) -> "Quarantine":
        """Groups, shows, releases and allows unknown events."""
        from runfold.quarantine import Quarantine

        return Quarantine(self._runtime)

    @property
    def approvals(self) -> "Approvals":
        """Lists, grants and denies what tools wait for."""
        from runfold.workflows.authority.approvals import Approvals

        return Approvals(self._runtime.tool_context)

    @property
    def operations(self) -> "Operations":
        """Lists and settles writes that are in doubt."""
        from runfold.workflows.authority.operations import Operations

        return Operations(self._runtime.tool_context)

    def flush(self, timeout: float = 30) -> Remaining:
        """Waits until the log of record has all that was recorded so far, and returns what it still lacks."""
        return self._runtime.flush(timeout)

    def close(self) -> Remaining:
        """Ends what is still open, and flushes for up to `log_timeout`. Exit and SIGTERM do this too."""
        _with_handlers.pop(self, None)
        if self._webhooks:
            self._webhooks.close()
        if self._instrumentation is not None:
            self._instrumentation.undo()
        return self._runtime.close()


def ledgers_with_handlers() -> list[tuple[Ledger, Runtime, list[str]]]:
    """Returns each open ledger that has a handler, with its runtime and those workflows. It is not documented API."""
    return [(ledger, ledger._runtime, sorted(ledger._handlers)) for ledger in _with_handlers]
