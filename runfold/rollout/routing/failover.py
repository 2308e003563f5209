"""Takes one request through the ranked targets. It sends nothing itself, so the sync and async routers share it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from runfold.producers.context.current import current_entry
from runfold.producers.recording.failover import FailoverContext, failing_over
from runfold.producers.recording.request import SanitizedRequest
from runfold.projections.views.models import RunView
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import ErrorKind, Outcome, Reply, Request
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.loop import with_tools_of
from runfold.rollout.routing.affinity import reasons_to_stay
from runfold.rollout.routing.ranking import HELD_BY_PROVIDER, NoRouteError, route
from runfold.rollout.targets import Clients, Target, TargetError
from runfold.run import Run, may_have_earlier_entries
from runfold.runtime.access import runtime_of
from runfold.schemas import Reason, RunfoldError, State
from runfold.schemas.errors import UsageError
from runfold.schemas.names import MAX_LABEL_CHARS
from runfold.workflows import CannotResumeError
from runfold.workflows.guard import contracts_of
from runfold.workflows.hosted.policy import hosted_policy_of
from runfold.workflows.loop.reading import OnText

if TYPE_CHECKING:
    from runfold.ledger import Ledger

logger: Final = logging.getLogger("runfold")

TARGET: Final = "route.target"
LEFT: Final = "route.left"
STAYED: Final = "route.stayed"

_NO_OTHER: Final = "No other target can take the request."
_CUTS: Final = (Reason.CONNECTION_LOST, Reason.STREAM_CUT, Reason.GAP)
_OF_THE_REQUEST: Final = (ErrorKind.INVALID_REQUEST, ErrorKind.TOO_LONG)


class Failover:
    """The state of one routed request. `plan` and `move_on` may wait for the ledger."""

    def __init__(
        self,
        ledger: "Ledger",
        manifest: Manifest,
        clients: Clients,
        run: Run,
        request: Request,
        *,
        only: str | None,
        stream: bool = False,
        with_tools: bool = False,
        is_async: bool = False,
    ) -> None:
        entry = current_entry()
        if entry is None or entry.closed or entry.owner.run_id != run.run_id:
            raise UsageError("Call the router directly inside the `with ledger.run(...)` that gave this run.")
        self._ledger, self._manifest, self._clients, self._run, self.entry = ledger, manifest, clients, run, entry
        self._only, self._stream, self._is_async = only, stream, is_async
        self.request, self.name = with_tools_of(run, request) if with_tools else request, ""
        self._left: dict[str, str] = {}
        self._sent: dict[str, SanitizedRequest] = {}
        self._context = FailoverContext(entry, None)
        self._replaces: str | None = None
        self._has_emitted_text = False

    def plan(self, previous: str | None) -> None:
        """Chooses the first target.

        A run keeps the target that it has used. Starting on another is a failover too, and as strictly judged.
        """
        ranked, rejected = self._route(self.request)
        previous = previous or self._previous()
        if previous in ranked and self._has_client(previous, rejected):
            self.name = previous
            return
        if previous and ranked and (reasons := self._reasons_to_stay(self._view())):
            why = rejected.get(previous, ["It is not the target that was asked for, or has left the manifest."])
            raise NoRouteError(f"The run cannot leave {previous}. {' '.join(reasons)}", {previous: why})
        if previous and ranked and not self.request.messages:
            history = self._history(self._view())
            moved = history.resumed(self.request)
            ranked, rejected = self._route(moved)
            if moved.messages[-1].role == "user" or moved.messages[-1].tool_calls:
                self.request, self._replaces = moved, history.replaced_by(self.request)
        if not (name := next((name for name in ranked if self._has_client(name, rejected)), None)):
            raise NoRouteError(f"No target can take this request of {self._manifest.workflow}.", rejected)
        if self.request.continues and len({self._account(each) for each in ranked}) > 1:
            raise NoRouteError(f"Any of {', '.join(ranked)} may hold the conversation. Say which with target=.", {})
        self.name = name

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Target]:
        self._run.label({TARGET: self.name})
        with failing_over(self.entry, self._replaces) as self._context:
            yield self._manifest.targets[self.name]

    def watch_text(self, on_text: OnText | None) -> OnText | None:
        def emit(text: str) -> None:
            self._has_emitted_text = True
            if on_text:
                on_text(text)

        return on_text and emit

    def outage_in(self, result: Reply | Outcome) -> str | None:
        """Returns the outage that the result shows, if any.

        A refusal, a bad output and a wrong request are answers. Asking elsewhere would be shopping around.
        """
        if not self._context.sent or self._context.sent[-1][1].reason == Reason.SPEND_CAP:
            return None
        if result.error is not None:
            return None if result.error.kind in _OF_THE_REQUEST else str(result.error.kind)
        return result.reason if result.reason in _CUTS else None

    def move_on(self, outage: str) -> bool:
        """Chooses the next target after a failed attempt, and returns whether there is one.

        If there is none, a label of the run says why.
        """
        self._sent |= {turn.stream_id: sanitized for sanitized, turn in self._context.sent}
        self._left[self.name] = outage
        try:
            name, reasons = self._next()
        except CannotResumeError as error:
            name, reasons = None, [str(error)]
        except (RunfoldError, TimeoutError) as error:
            name, reasons = None, [f"The ledger cannot show that nothing has happened. {error}"]
        if name is None:
            said = " ".join(reasons)[:MAX_LABEL_CHARS].encode(errors="replace").decode().replace("\0", "")
            self._run.label({STAYED: said})
            return False
        logger.warning("The run %r fails over from %s (%s) to %s.", self._run.run_id, self.name, outage, name)
        self._run.label({LEFT: ", ".join(f"{each} ({why})" for each, why in self._left.items())[:MAX_LABEL_CHARS]})
        self.name, self._replaces = name, self._context.sent[-1][1].stream_id
        return True

    def _next(self) -> tuple[str | None, list[str]]:
        """Returns a target, or why there is none."""
        if self._only is not None:
            return None, ["The request names its target."]
        if not self._others():
            return None, [_NO_OTHER]
        view = self._view()
        reasons = [f"The request needs {each}." for each in sorted(self.request.capabilities & HELD_BY_PROVIDER)]
        if view.state == State.CANCELLED or view.reason == Reason.UNKNOWN_EVENT or self.entry.stopped_by:
            reasons.append("The run has been stopped.")
        if self._has_emitted_text:
            reasons.append("Part of the reply has reached the application.")
        if reasons := reasons + self._reasons_to_stay(view):
            return None, reasons
        if not self.request.messages or self.request.messages[-1].tool_calls:  # The ledger has more than the request.
            history = self._history(view)
            if lost := history.lost_by(self.request):
                return None, lost
            self.request = history.resumed(self.request)
        if not (others := self._others()):
            return None, [_NO_OTHER]
        return next((name for name in others if self._has_client(name, {})), None), ["No other target has a key."]

    def _others(self) -> list[str]:
        ranked, _ = self._route(self.request)
        return [name for name in ranked if name not in self._left]

    def _route(self, request: Request) -> tuple[list[str], dict[str, list[str]]]:
        """Returns the ranked targets, and the rejected ones."""
        found = route(self._ledger, self._manifest, request, clients=self._clients, stream=self._stream)
        if self._only is None:
            return found.ranked, dict(found.rejected)
        self._manifest.target(self._only)
        return ([self._only], {}) if self._only in found.ranked else ([], {self._only: found.rejected[self._only]})

    def _history(self, view: RunView) -> RunHistory:
        """Returns the run's conversation.

        A target is judged by the conversation that it would get, and is sent no other account's signatures.
        """
        return RunHistory(runtime_of(self._ledger).tool_context, view)

    def _reasons_to_stay(self, view: RunView) -> list[str]:
        is_required = self._manifest.required.state_owner == "provider"
        required = ["The workflow requires the provider to hold its state."] if is_required else []
        accounted_for = {*contracts_of(self._run.tools), *self.entry.entry.output_tools}
        return required + reasons_to_stay(self._ledger, view, self._sent, hosted_policy_of(self.entry), accounted_for)

    def _previous(self) -> str | None:
        """Returns the target that the run has used.

        Only a run that can have effects, or that resumes, waits for the fold. Others take what is there.
        """
        if not (may_have_earlier_entries(self._run) or self.entry.turns):
            return None
        waits = self.entry.entry.consequential or self._run.tools or not self.request.messages or self.request.continues
        view = self._view() if waits else self._ledger.view(self._run.run_id)
        if view is None or not view.calls:
            return None
        named = {(each.api.value, each.model): name for name, each in reversed(self._manifest.targets.items())}
        used = (named.get((call.api or "", call.requested_model or "")) for call in reversed(view.calls))
        return view.labels.get(TARGET) or next(filter(None, used), None)

    def _view(self) -> RunView:
        return self._ledger.wait(self._run.run_id, self._ledger.settings.log_timeout)

    def _account(self, name: str) -> tuple[str | None, ...]:
        target = self._manifest.targets[name]
        return target.upstream_name, target.account, target.region

    def _has_client(self, name: str, rejected: dict[str, list[str]]) -> bool:
        try:
            self._clients.client(self._manifest.targets[name], is_async=self._is_async)
        except TargetError as error:
            logger.warning("The target %s is passed over. %s", name, error)
            rejected[name] = [str(error)]
            return False
        return True
