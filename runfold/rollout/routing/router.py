"""Sends a request to the best target, and to the next while nothing ties the run to the one that it has used.

What the log cannot rule out counts as having happened.
"""

import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Final, TypeVar
from weakref import WeakKeyDictionary

from anyio.to_thread import run_sync

from runfold.ledger import Ledger
from runfold.producers import adapters
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.failover import failing_over
from runfold.producers.recording.offered_tools import OfferedTool, approvals_in, common_name, offers_in
from runfold.producers.recording.request import SanitizedRequest
from runfold.projections.views.models import CallView, RunView
from runfold.replay.playback.recording import parsed
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import ErrorKind, Outcome, Reply, Request, aconverse, asend, converse, send
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.loop import with_tools_of
from runfold.rollout.portable.request import HELD_BY_PROVIDER
from runfold.rollout.routing.ranking import NoRouteError, Routing, route
from runfold.rollout.targets import Clients, Target, TargetError
from runfold.run import Run, may_have_earlier_entries, open_entry_of
from runfold.runtime.access import runtime_of
from runfold.schemas import Access, Kind, Reason, RunfoldError, State, ToolStatus
from runfold.schemas.names import MAX_LABEL_CHARS
from runfold.workflows import CannotResumeError
from runfold.workflows.guard import contracts_of
from runfold.workflows.hosted.policy import HostedPolicy, hosted_policy_of, only_reads
from runfold.workflows.hosted.provider_approvals import APPROVAL_TOOL
from runfold.workflows.recorded_run import WAITING

logger: Final = logging.getLogger("runfold")

_TARGET: Final = "route.target"
_CUTS: Final = (Reason.CONNECTION_LOST, Reason.STREAM_CUT, Reason.GAP)
_OF_THE_REQUEST: Final = (ErrorKind.INVALID_REQUEST, ErrorKind.TOO_LONG)
_Result = TypeVar("_Result", Reply, Outcome)
_WHOLE: Final = (State.COMPLETED, *WAITING)
_TURNED_AWAY: Final = frozenset(range(400, 500)) - {408, 424, 499}
_MOST_RUNS: Final = 100


class Router:
    """Serves a whole process. Its methods are `portable`'s, without the clients and the target.

    They raise `NoRouteError` if no target may be asked, and return the last target's failure if no other may be.
    With `target=`, that one is checked and no other is tried.
    """

    def __init__(self, ledger: Ledger, manifest: Manifest, clients: Clients | None = None) -> None:
        self._ledger, self._manifest, self._clients = ledger, manifest, clients or Clients(ledger)
        self._used: WeakKeyDictionary[OpenEntry, str] = WeakKeyDictionary()

    def route(self, request: Request | None = None, *, stream: bool = False) -> Routing:
        return route(self._ledger, self._manifest, request, clients=self._clients, stream=stream)

    def send(self, run: Run, request: Request, **options: Any) -> Reply:
        return _Failover(self, run, request, options).ask(send)

    async def asend(self, run: Run, request: Request, **options: Any) -> Reply:
        return await _Failover(self, run, request, options).aask(asend)

    def converse(self, run: Run, request: Request, **options: Any) -> Outcome:
        """After a failover the conversation begins again from `request`, so read tools may run again."""
        return _Failover(self, run, with_tools_of(run, request), options).ask(converse)

    async def aconverse(self, run: Run, request: Request, **options: Any) -> Outcome:
        return await _Failover(self, run, with_tools_of(run, request), options).aask(aconverse)


class _Failover:
    """Takes one request through the ranked targets. `_plan` and `_move_on` may wait for the ledger."""

    def __init__(self, router: Router, run: Run, request: Request, options: dict[str, Any]) -> None:
        self._router, self._manifest, self._runtime = router, router._manifest, runtime_of(run)
        self._run, self._entry, self._request = run, open_entry_of(run), request
        self._options, self._only = options, options.pop("target", None)
        self._name, self._is_async, self._has_emitted_text = "", False, False
        self._replaces: str | None = None
        self._rejected: dict[str, list[str]] = {}
        self._left: dict[str, str] = {}
        self._sent: dict[str, SanitizedRequest] = {}
        if self._only is not None:
            self._manifest.target(self._only)
        if on_text := options.get("on_text"):

            def emit(text: str) -> object:
                self._has_emitted_text = True
                return on_text(text)

            options["on_text"] = emit

    def ask(self, function: Callable[..., _Result]) -> _Result:
        self._name = self._plan()
        while True:
            with self._attempt() as target:
                result = function(self._run, self._router._clients, target, self._request, **self._options)
            if (outage := self._outage_in(result)) is None or not self._move_on(outage):
                return result

    async def aask(self, function: Callable[..., Awaitable[_Result]]) -> _Result:
        self._is_async = True
        self._name = await run_sync(self._plan)
        while True:
            with self._attempt() as target:
                result = await function(self._run, self._router._clients, target, self._request, **self._options)
            if (outage := self._outage_in(result)) is None or not await run_sync(self._move_on, outage):
                return result

    def _plan(self) -> str:
        """Returns the first target. A run keeps the one that it has used: starting on another is a failover too."""
        ranked, previous = self._ranked(self._request), self._router._used.get(self._entry) or self._previous()
        if previous in ranked and self._has_client(previous):
            return previous
        if previous and ranked:
            view = self._runtime.view(self._run.run_id)
            if reasons := reasons_to_stay(self._run, view, self._manifest, self._sent):
                unlisted = ["It is not the target that was asked for, or has left the manifest."]
                why = {previous: self._rejected.get(previous, unlisted)}
                raise NoRouteError(f"The run cannot leave {previous}. {' '.join(reasons)}", why)
            if not self._request.messages:  # A target is judged by what it would get, which has no other's signatures.
                history = RunHistory(self._runtime.tool_context, view)
                ranked = self._ranked(moved := history.resumed(self._request))
                if moved.messages[-1].role == "user" or moved.messages[-1].tool_calls:
                    self._request, self._replaces = moved, history.replaced_by(self._request)
        if not (name := next(filter(self._has_client, ranked), None)):
            raise NoRouteError(f"No target can take this request of {self._manifest.workflow}.", self._rejected)
        accounts = {(each.upstream_name, each.account, each.region) for each in map(self._manifest.target, ranked)}
        if self._request.continues and len(accounts) > 1:
            raise NoRouteError(f"Any of {', '.join(ranked)} may hold the conversation. Say which with target=.")
        return name

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[Target]:
        self._router._used[self._entry] = self._name
        self._run.label({_TARGET: self._name})
        with failing_over(self._entry, self._replaces) as self._context:
            yield self._manifest.target(self._name)

    def _outage_in(self, result: Reply | Outcome) -> str | None:
        """A refusal, a bad output and a wrong request are answers. Asking elsewhere would be shopping around."""
        if not self._context.sent or self._context.sent[-1][1].reason == Reason.SPEND_CAP:
            return None
        if result.error is not None:
            return None if result.error.kind in _OF_THE_REQUEST else str(result.error.kind)
        return result.reason if result.reason in _CUTS else None

    def _move_on(self, outage: str) -> bool:
        """Chooses the next target, and returns whether there is one. If not, a label of the run says why."""
        self._sent |= {turn.stream_id: sanitized for sanitized, turn in self._context.sent}
        self._left[self._name] = outage
        try:
            name = self._next()
        except (RunfoldError, TimeoutError) as error:
            is_judged = isinstance(error, NoRouteError | CannotResumeError)
            why = str(error) if is_judged else f"The ledger cannot show that nothing has happened. {error}"
            self._run.label({"route.stayed": why[:MAX_LABEL_CHARS].encode(errors="replace").decode().replace("\0", "")})
            return False
        logger.warning("The run %r fails over from %s (%s) to %s.", self._run.run_id, self._name, outage, name)
        left = ", ".join(f"{each} ({cause})" for each, cause in self._left.items())
        self._run.label({"route.left": left[:MAX_LABEL_CHARS]})
        self._name, self._replaces = name, self._context.sent[-1][1].stream_id
        return True

    def _next(self) -> str:
        if self._only is not None:
            raise NoRouteError("The request names its target.")
        request = self._request
        if ranked := self._ranked(request):
            view = self._runtime.view(self._run.run_id)
            reasons = [f"The request needs {each}." for each in sorted(request.capabilities & HELD_BY_PROVIDER)]
            if view.state == State.CANCELLED or view.reason == Reason.UNKNOWN_EVENT or self._entry.stopped_by:
                reasons.append("The run has been stopped.")
            if self._has_emitted_text:
                reasons.append("Part of the reply has reached the application.")
            reasons += reasons_to_stay(self._run, view, self._manifest, self._sent)
            if not reasons and (not request.messages or request.messages[-1].tool_calls):  # The ledger has more.
                history = RunHistory(self._runtime.tool_context, view)
                reasons, self._request = history.lost_by(request), history.resumed(request)
                ranked = self._ranked(self._request)
            if reasons:
                raise NoRouteError(" ".join(reasons))
        if name := next(filter(self._has_client, ranked), None):
            return name
        raise NoRouteError("No other target has a key." if ranked else "No other target can take the request.")

    def _ranked(self, request: Request) -> list[str]:
        """Returns the targets that may still be asked, and notes why others are rejected."""
        found = self._router.route(request, stream=self._options.get("stream", False))
        self._rejected = {name: why for name, why in found.rejected.items() if self._only in (None, name)}
        return [name for name in found.ranked if self._only in (None, name) and name not in self._left]

    def _previous(self) -> str | None:
        """Returns the target that the run has used. Only one that can have effects, or resumes, waits for the fold."""
        run, request = self._run, self._request
        if not (may_have_earlier_entries(run) or self._entry.turns):
            return None
        waits = self._entry.entry.consequential or run.tools or not request.messages or request.continues
        view = self._runtime.view(run.run_id) if waits else self._router._ledger.view(run.run_id)
        if view is None or not view.calls:
            return None
        named = {(each.api.value, each.model): name for name, each in reversed(self._manifest.targets.items())}
        used = (named.get((call.api or "", call.requested_model or "")) for call in reversed(view.calls))
        return view.labels.get(_TARGET) or next(filter(None, used), None)

    def _has_client(self, name: str) -> bool:
        try:
            self._router._clients.client(self._manifest.target(name), is_async=self._is_async)
        except TargetError as error:
            logger.warning("The target %s is passed over. %s", name, error)
            self._rejected[name] = [str(error)]
        return name not in self._rejected


def reasons_to_stay(run: Run, whole: RunView, manifest: Manifest, sent: Mapping[str, SanitizedRequest]) -> list[str]:
    """Returns why, by all its entries and children. `sent` holds requests by call id, as the log may keep no bodies."""
    reasons, waiting, seen = [], [whole], {run.run_id}
    if manifest.required.state_owner == "provider":
        reasons.append("The workflow requires the provider to hold its state.")
    while waiting:
        view = waiting.pop()
        found = [*_application_reasons(run, view), *_provider_reasons(run, view, sent)]
        reasons += found if view is whole else [f"In the child run {view.run_id}: {reason}" for reason in found]
        children = set(view.child_run_ids) - seen
        if len(seen := seen | children) > _MOST_RUNS:
            return [*reasons, f"The run has over {_MOST_RUNS} child runs, which are not looked through."]
        waiting += map(runtime_of(run).view, sorted(children))
    return list(dict.fromkeys(reasons))


def _application_reasons(run: Run, view: RunView) -> Iterator[str]:
    for use in (each for each in view.tools if each.access == Access.WRITE or each.tool == APPROVAL_TOOL):
        if use.status in (ToolStatus.WAITING_FOR_APPROVAL, ToolStatus.APPROVED):
            yield f"The write {use.tool} has an approval that belongs to this conversation."
        elif use.status not in (ToolStatus.REFUSED, ToolStatus.FAILED):
            yield f"The write {use.tool} may have happened ({use.status})."
        elif use.standing:
            yield f"The write {use.tool} is {use.status}, which no other target can make good."
    for other in view.other_requests:
        path = (other.path or "").partition("?")[0]
        is_read = other.method in ("GET", "HEAD") or other.purpose == "embed"
        if not (is_read or adapters.route(other.method, path, "").harmless):
            yield f"{other.method} {path:.200} may have changed something."
    known = {*contracts_of(run.tools), *open_entry_of(run).entry.output_tools, *(use.tool for use in view.tools)}
    for asked in (each for call in view.calls if call.state in _WHOLE for each in call.tool_requests):
        if asked.name not in known:
            yield f"The model asked for {asked.name}, which is no tool of the run's and may have had an effect."


def _provider_reasons(run: Run, view: RunView, sent: Mapping[str, SanitizedRequest]) -> Iterator[str]:
    reader, hosted = runtime_of(run).reader(view.run_id), hosted_policy_of(open_entry_of(run))
    starts = dict(reader.facts(Kind.CALL_STARTED))
    requests = {name: fact.detail.request for name, fact in starts.items() if fact.detail.request}
    # An earlier failover has judged the call that it left, and the SDK's tries before it, while it had their bodies.
    left = (each.replaces for each in requests.values() if each.replaces in requests)
    judged_until = {requests[name].fingerprint: starts[name].at for name in left if name}
    unjudged = {}
    for call in view.calls:
        request = requests.get(call.id)
        if request and request.state_owner == "provider":
            yield "The provider holds the conversation."
        elif request and request.background and call.http_status not in _TURNED_AWAY:
            yield "A background job may have begun at the provider."
        elif request is None or starts[call.id].at > judged_until.get(request.fingerprint, 0):
            unjudged[call.id] = call
    in_hand = [(name, each.json) for name, each in sent.items() if name in unjudged]
    logged = ((each.stream_id, parsed(each.raw or b"")) for each in reader.requests(unjudged.keys() - sent.keys()))
    for name, body in itertools.chain(in_hand, logged):
        if (judged := unjudged.pop(name, None)) and judged.http_status not in _TURNED_AWAY:
            yield from _hosted_tool_reasons(judged, body, hosted)
    yield from (f"The call {name} has left the log, so what it could do is not known." for name in unjudged)


def _hosted_tool_reasons(call: CallView, body: Any, hosted: HostedPolicy | None) -> Iterator[str]:
    offers = offers_in(call.api, body)
    read_only = {f"mcp:{each.server}" for each in offers if each.tool == "mcp" and only_reads(each, hosted)}
    writers = [each for each in offers if not only_reads(each, hosted) and (not each.asks_first or approvals_in(body))]
    for ran in call.hosted_tool_calls:
        name = common_name(ran.name)
        is_harmless = only_reads(OfferedTool(name), None) and all(each.tool != name for each in writers)
        if not ((ran.executor == "provider" and is_harmless) or ran.authority in read_only):
            yield f"The provider ran {ran.name}, which may have had an effect."
    is_whole = call.state in _WHOLE or call.reason == Reason.PAUSED
    if body is None and not is_whole:
        yield f"The call {call.id} has no whole reply, and the log does not hold which tools it offered."
    for offer in writers:
        if not is_whole or offer.tool == "agent":  # A whole reply shows all that ran, unless an agent ran it.
            yield f"A request offered {offer.server or offer.tool}, which may have had an effect."
