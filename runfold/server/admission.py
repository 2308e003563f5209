"""Decides by its head alone whether a request is served: its size, its token, its rate, and how many are open."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator

from starlette.types import Scope

from runfold.producers.gateway import limits
from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.proxy import text_of
from runfold.server.access import Access, Caller


def head_too_large() -> GatewayError:
    most = f"{limits.MAX_HEAD_BYTES:,} bytes and {limits.MAX_HEADERS} fields"
    return GatewayError(431, "headers_too_large", f"A request's address and headers may have {most}.")


class Rate:
    """A token bucket that allows `burst` requests at once, and then `per_second`."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._at = float(burst), 0.0

    def allows(self, now: float) -> bool:
        self._left, self._at = min(self._burst, self._left + (now - self._at) * self._per_second), now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Admission:
    """Admits or refuses requests. Use it on one event loop.

    Bad tokens never lock out a good one, because behind a proxy all callers share an address.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._rates: dict[Caller, Rate] = {}
        self._bad_tokens = Rate(limits.BAD_TOKENS_PER_S, limits.BAD_TOKEN_BURST)
        self._open: Counter[Caller] = Counter()

    def check_head(self, scope: Scope) -> None:
        size = sum(len(name) + len(value) for name, value in scope["headers"])
        size += len(scope["raw_path"]) + len(scope["query_string"])
        if size > limits.MAX_HEAD_BYTES or len(scope["headers"]) > limits.MAX_HEADERS:
            raise head_too_large()

    def to_gateway(self, scope: Scope) -> contextlib.AbstractContextManager[Caller]:
        return self._serving(lambda: self._access.caller(text_of(scope["headers"]), scope["http_version"]))

    def to_api(self, scope: Scope, signed_in: Caller | None) -> contextlib.AbstractContextManager[Caller]:
        return self._serving(lambda: signed_in or self._access.token_holder(text_of(scope["headers"])))

    @contextlib.contextmanager
    def _serving(self, identify: Callable[[], Caller]) -> Iterator[Caller]:
        try:
            caller = identify()
        except GatewayError:
            if self._bad_tokens.allows(time.monotonic()):
                raise
            raise GatewayError(
                429, "rate_limit_exceeded", "Too many requests have come without a valid token."
            ) from None
        holder = Caller(caller.name, "") if caller.is_verified else caller  # One person, whatever tenant they name.
        self._check_load(holder)
        self._open[holder] += 1
        try:
            yield caller
        finally:
            self._open[holder] -= 1

    def _check_load(self, caller: Caller) -> None:
        rate = self._rates.setdefault(caller, Rate(limits.REQUESTS_PER_S, limits.REQUEST_BURST))
        if not rate.allows(time.monotonic()):
            cause = (
                f"A token may send {limits.REQUEST_BURST:,} requests at once, then {limits.REQUESTS_PER_S} a second."
            )
            raise GatewayError(429, "rate_limit_exceeded", cause)
        if self._open[caller] >= limits.MAX_OPEN_REQUESTS_PER_TOKEN:
            cause = f"A token may have {limits.MAX_OPEN_REQUESTS_PER_TOKEN:,} requests open."
            raise GatewayError(429, "rate_limit_exceeded", cause)
        if self._open.total() >= limits.MAX_OPEN_REQUESTS:
            raise GatewayError(
                503, "overloaded", f"The server has {limits.MAX_OPEN_REQUESTS:,} requests open. Try again."
            )
