"""How recording meets spend caps. `runfold.runtime.spend` does the counting."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Final, Protocol

from runfold.producers.gateway.errors import GatewayError
from runfold.producers.providers import provider_name
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.schemas import Detail, Draft

REFUSAL_HEADER: Final = "runfold-spend-cap"
"""On a refusal, it says whose cap was reached: `run`, `enclosing-run` or `tenant-day`."""
REFUSAL_STATUS: Final = 402
NEVER_SENT: Final = "ConnectError"
"""The error with which to end the hold of a request that did not leave."""

_BEDROCK: Final = re.compile(r"/model/.+/(?:converse|invoke)|/(?:model-invocation-job|async-invoke)$|/guardrail[/-]")


def is_refusal(status: int, headers: Mapping[str, str]) -> bool:
    """Returns whether a reply says that a cap is reached. It may come from a gateway behind the tap."""
    return status == REFUSAL_STATUS and REFUSAL_HEADER in headers


class SpendRefusal(GatewayError):
    """A request that was not sent, since a cap is reached or the database cannot say. It is recorded already.

    Whoever would have sent the request answers it with `status` and `reply`.
    """

    def __init__(self, message: str, reached: str | None) -> None:
        status, code = (REFUSAL_STATUS, "spend_cap_reached") if reached else (503, "spend_unknown")
        super().__init__(status, code, message)
        self._reached = reached

    @property
    def headers(self) -> dict[str, str]:
        return super().headers | ({REFUSAL_HEADER: self._reached} if self._reached else {})

    def reply(self, outgoing: OutgoingRequest | SanitizedRequest) -> tuple[dict[str, str], bytes]:
        """Returns the headers and the body of the answer to a request, in its provider's format."""
        return {"content-type": "application/json", **self.headers}, self.body(_provider_of(outgoing))


def _provider_of(outgoing: OutgoingRequest | SanitizedRequest) -> str | None:
    path = (outgoing.path if isinstance(outgoing, OutgoingRequest) else outgoing.request.path) or ""
    if _BEDROCK.search(path):
        return "bedrock"
    if outgoing.route.api is not None:
        return provider_name(outgoing.route.api)
    return "anthropic" if "/messages/" in path else "gemini" if ":" in path or "/v1beta" in path else None


class Hold(Protocol):
    """One request's place in the count. `see` and `end` never wait, so a finalizer may call them."""

    id: str | None
    """A gateway that is given this counts the call in place of the tap. A fetch of a job has none."""

    def see(self, kind: str, detail: Detail) -> None:
        """Takes note of an event of the reply."""

    def end(self, status: int | None, error_type: str | None) -> None:
        """Counts what the request has come to. Only the first call counts."""


class BothHolds:
    """A request's place under a spend cap, and under a `call_limit`."""

    def __init__(self, cap: Hold, limit: Hold) -> None:
        self.id, self._holds = cap.id, (cap, limit)

    def see(self, kind: str, detail: Detail) -> None:
        for hold in self._holds:
            hold.see(kind, detail)

    def end(self, status: int | None, error_type: str | None) -> None:
        for hold in self._holds:
            hold.end(status, error_type)


call_limit: Final[ContextVar[Callable[[SanitizedRequest], Hold] | None]] = ContextVar("runfold_limit", default=None)
"""It is asked before each new model call in its context, whatever the run. It may wait, and raises to refuse."""


@contextlib.contextmanager
def limited_by(admit: Callable[[SanitizedRequest], Hold]) -> Iterator[None]:
    token = call_limit.set(admit)
    try:
        yield
    finally:
        call_limit.reset(token)


class BatchCost(Protocol):
    """Adds up a batch's items, to count them in place of its estimate."""

    def add(self, drafts: Sequence[Draft]) -> None:
        """Takes the events of one item."""

    def settle(self, is_whole: bool | None) -> None:
        """Counts the sum. `is_whole` says whether no item is missing, or is None while a file of errors is unread."""
