"""What a probe works with: it sends through the SDK, and reads the result from the ledger."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from runfold import schemas
from runfold.producers.adapters.registry import APIS, portable_form
from runfold.producers.adapters.wire.shapes import dig
from runfold.producers.providers import JobRoutes
from runfold.projections.views.models import CallView
from runfold.rollout import portable
from runfold.rollout.portable import Capability, ErrorKind, Reply, Request
from runfold.rollout.portable.options import merged, used_by
from runfold.rollout.portable.renderer import options_of
from runfold.rollout.targets import Clients, Target
from runfold.rollout.verifying.records import Status
from runfold.runtime.access import runtime_of
from runfold.schemas import Reason, RunfoldError, State

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.run import Run

MAX_OUTPUT_TOKENS: Final = 2048
"""Room for a model that reasons before its one word."""

_THINKING_BUDGETS: Final = ("thinking.budget_tokens", "config.thinking_config.thinking_budget")
_REFUSALS: Final = (ErrorKind.INVALID_REQUEST, ErrorKind.NOT_FOUND)
_REFUSING_STATUSES: Final = (400, 404, 405, 422, 501)
_ANSWERED: Final = (Reason.TOOL_REQUESTED, Reason.BACKGROUND, Reason.INVALID_OUTPUT, Reason.INVALID_ARGUMENTS)


class ProbeFailure(Exception):
    """Ends a probe that will not show its capability."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise ProbeFailure(Status.UNPROVEN, otherwise)


class ProbeEvidence(NamedTuple):
    detail: str
    value: Any = None


def echo(word: str) -> str:
    return f"The codeword is {word}. Reply with the codeword alone."


def says(call: CallView, word: str, otherwise: str = "The reply lacks the codeword.") -> CallView:
    expect(word in call.text.lower(), otherwise)
    return call


class ProbeContext:
    def __init__(
        self,
        ledger: "Ledger",
        clients: Clients,
        target: Target,
        run: "Run",
        timeout: float,
        *,
        is_baseline: bool,
        is_agent: bool,
    ) -> None:
        self._ledger, self._clients, self._run = ledger, clients, run
        self.target, self.timeout, self._is_baseline = target, timeout, is_baseline
        self._is_agent, self.deadline = is_agent, time.monotonic() + timeout
        self.reply: Reply | None = None

    def request(self, messages: Any, capabilities: Iterable[Capability] = (), **fields: Any) -> Request:
        """Returns a request that makes room for the target's own options, as the workflow's requests must.

        An output limit among them is lowered to the probes' own, which leaves room for a budget of thinking.
        """
        self.check_time()
        form, options = portable_form(self.target.api), options_of(Request(), self.target)
        named = {*capabilities, *used_by(form, options) - {Capability.BACKGROUND, Capability.MANAGED_AGENTS}}
        limit = MAX_OUTPUT_TOKENS + max(0, *(dig(options, *path.split(".")) or 0 for path in _THINKING_BUDGETS))
        lowered: Any = {}
        for path in (path.split(".") for path, field in form.reserved.items() if field == "max_output_tokens"):
            if own := dig(options, *path):
                lowered = merged(
                    lowered, functools.reduce(lambda inner, key: {key: inner}, path[::-1], min(own, limit))
                )
        if self._is_agent:
            named.add(Capability.MANAGED_AGENTS)
        elif not lowered:
            fields["max_output_tokens"] = limit
        return Request(messages=messages, capabilities=frozenset(named), options={self.target.api: lowered}, **fields)

    def check_time(self, text: str = "") -> None:
        """Raises once the probe's time is over. As a stream's `on_text`, it closes the stream then."""
        if time.monotonic() > self.deadline:
            raise ProbeFailure(Status.INCONCLUSIVE, f"The probe had not ended after {self.timeout:g} s.")

    def ask(self, messages: Any, *, stream: bool = False, **fields: Any) -> CallView:
        """Sends a request, and returns the recorded call. Raises `ProbeFailure` unless the provider answered."""
        request = self.request(messages, **fields)
        self.reply = reply = portable.send(
            self._run, self._clients, self.target, request, stream=stream, on_text=self.check_time
        )
        if error := reply.error:
            # A key that lacks a permission is the account's answer, once a plain request has gone through.
            is_refusal = error.kind in _REFUSALS or (error.kind == ErrorKind.PERMISSION and not self._is_baseline)
            said = f"{error.kind}{f' ({error.status})' if error.status else ''}: {error.message:.300}"
            raise ProbeFailure(Status.UNSUPPORTED if is_refusal else Status.INCONCLUSIVE, said)
        return self.answered()

    def sent(self, call: CallView) -> schemas.Request:
        """Returns the record of the call's request."""
        return next(detail.request for detail in self._details_of(call) if detail.request)

    def content_type(self, call: CallView) -> str:
        """Returns the content type of the call's reply."""
        replies = (detail.reply for detail in self._details_of(call) if detail.reply)
        return next((reply.headers.get("content-type", "") for reply in replies), "")

    def _details_of(self, call: CallView) -> list[schemas.Detail]:
        return [fact.detail for fact in runtime_of(self._ledger).reader(self._run.run_id).run.streams[call.id].facts]

    def latest(self) -> CallView:
        calls = self._ledger.wait(self._run.run_id, self._ledger.settings.log_timeout).calls
        if not calls:
            raise ProbeFailure(Status.INCONCLUSIVE, "The ledger saw no call. Tap the client that was given.")
        return calls[-1]

    def answered(self) -> CallView:
        call = self.latest()
        if call.state != State.COMPLETED and call.reason not in _ANSWERED:
            raise ProbeFailure(Status.INCONCLUSIVE, f"The call ended {call.state} ({call.reason}).")
        return call

    def job_routes(self) -> JobRoutes:
        """Returns how the target's stored replies are fetched. Raises `UnsupportedError` if they cannot be."""
        if (jobs := APIS[self.target.api].jobs) is None:
            raise portable.UnsupportedError([f"{self.target.api} cannot fetch a reply by its id."])
        return jobs

    @contextlib.contextmanager
    def stored_replies(self) -> Iterator[Any]:
        """Yields the SDK's resource for stored replies. What it raises is judged by its HTTP status."""
        client, jobs = self._clients.client(self.target), self.job_routes()
        try:
            yield getattr(client, jobs.collection)
        except (ProbeFailure, RunfoldError, TimeoutError):
            raise
        except Exception as error:
            status = getattr(error, "status_code", None) or getattr(error, "code", None)
            verdict = Status.UNSUPPORTED if status in _REFUSING_STATUSES else Status.INCONCLUSIVE
            said = f"The provider answered {status}." if isinstance(status, int) else f"{type(error).__name__}."
            raise ProbeFailure(verdict, said) from error
