"""The browser's side of signing in: the routes under /auth/, the cookies, and who a request's credentials stand for."""

import re
import secrets
import time
from collections.abc import Mapping
from typing import Final
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import anyio
from starlette.requests import Request, cookie_parser
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import Scope

from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.proxy import text_of
from runfold.projections.store.database import DatabaseError
from runfold.runtime.runtime import Runtime
from runfold.server import pages
from runfold.server.access import Caller
from runfold.server.admission import Rate
from runfold.server.errors import http_error
from runfold.server.oidc.config import OidcConfig, is_protected
from runfold.server.oidc.people import caller_of
from runfold.server.oidc.provider import Attempt, Provider
from runfold.server.oidc.sessions import Sessions
from runfold.settings import SettingsError

ATTEMPT_S: Final = 600
MAX_ADDRESS_CHARS: Final = 3500
"""Of the address to return to, once escaped. A browser drops a cookie of more than 4,096 bytes."""

_OUR_COOKIE: Final = re.compile(rb"\s*(?:__Host-)?runfold-(?:session|attempt-)")
_COOKIES: Final = "runfold.cookies"
_SIGN_INS_PER_S, _SIGN_IN_BURST = 20, 200


class SignIn:
    def __init__(self, runtime: Runtime, config: OidcConfig) -> None:
        self._base, secret = runtime.settings.console_url, runtime.settings.oidc_client_secret
        if not is_protected(self._base):
            raise SettingsError("RUNFOLD_CONSOLE_URL: with RUNFOLD_OIDC it is https, unless it is on loopback.")
        if runtime.settings.kafka and runtime.database.is_sqlite:
            raise SettingsError("On Kafka, RUNFOLD_OIDC needs the shared database. Set RUNFOLD_DATABASE_URL.")
        self._config, self._sessions = config, Sessions(runtime.database, config)
        self.provider = Provider(config, secret.get_secret_value() if secret else None, f"{self._base}/auth/callback")
        self.url = f"{self._base}/auth/sign-in"
        self._is_secure = urlsplit(self._base).scheme == "https"
        self._prefix = "__Host-runfold-" if self._is_secure else "runfold-"  # No sibling domain can set a __Host-.
        self._exchanges = Rate(_SIGN_INS_PER_S, _SIGN_IN_BURST)

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/auth/sign-in", self._begin, include_in_schema=False),
            Route("/auth/callback", self._finish, include_in_schema=False),
            Route("/auth/sign-out", self._sign_out, methods=["POST"], include_in_schema=False),
        ]

    async def screened(self, scope: Scope) -> Scope:
        """Returns the scope without runfold's cookies and the issuer's tokens, so that nothing can pass them on.

        A bearer token for runfold becomes the Runfold-Token, which is never forwarded or recorded. A token that the
        same issuer made for a model provider has another audience, and stays.
        """
        ours: list[bytes] = []
        kept, bearer = [], None
        for name, value in scope["headers"]:
            token = value.rpartition(b" ")[2]
            if name == b"cookie":
                cookies = value.split(b";")
                ours += filter(_OUR_COOKIE.match, cookies)
                if others := b";".join(each for each in cookies if not _OUR_COOKIE.match(each)).strip():
                    kept.append((name, others))
            elif name == b"runfold-token" or not self.provider.is_for_us(token.decode("latin-1")):
                kept.append((name, value))
            elif name == b"authorization":
                bearer = token
        if bearer and all(name != b"runfold-token" for name, _ in kept):
            kept.append((b"runfold-token", bearer))
        await self.provider.fetch_key_of(text_of(kept).get("runfold-token", "").strip())
        pairs = scope["query_string"].split(b"&")
        query = [each for each in pairs if not self.provider.is_for_us(each.partition(b"=")[2].decode("latin-1"))]
        found = cookie_parser(b";".join(ours).decode("latin-1"))
        return {**scope, "headers": kept, "query_string": b"&".join(query), _COOKIES: found}

    async def session_holder(self, scope: Scope) -> Caller | None:
        """Returns the caller of a screened request that has a session's cookie and no token."""
        headers, secret = text_of(scope["headers"]), self._cookie(scope, "session")
        if secret is None or "runfold-token" in headers:
            return None
        _check_is_from_console(headers)
        try:
            person = await anyio.to_thread.run_sync(self._sessions.find, secret)
        except DatabaseError as error:
            raise http_error(error) from error
        if person is None:
            raise GatewayError(401, "unauthorized", "The session has ended. Sign in again.")
        return caller_of(self._config, person, headers)

    async def _begin(self, request: Request) -> Response:
        address = _console_address(request.query_params.get("next", ""))
        attempt = Attempt(secrets.token_urlsafe(16), secrets.token_urlsafe(16), secrets.token_urlsafe(48))
        try:
            url = await self.provider.authorization_url(attempt, asks_again="again" in request.query_params)
        except GatewayError as refusal:
            return self._refused(refusal, address)
        response, kept = RedirectResponse(url, 303), f"{attempt.nonce}:{attempt.verifier}:{quote(address, safe='')}"
        self._set_cookie(response, f"attempt-{attempt.state}", kept, ATTEMPT_S)  # One for each tab.
        return response

    async def _finish(self, request: Request) -> Response:
        answer = dict(parse_qsl(request.url.query))
        state = answer.get("state", "")
        kept = (self._cookie(request.scope, f"attempt-{state}") or "").split(":")
        if len(kept) != 3 or not all(kept[:2]) or not re.fullmatch(r"[\w-]+", state, re.ASCII):
            cause = f"This browser began no such sign-in in the last {ATTEMPT_S // 60} minutes, or it keeps no cookies."
            return self._refused(GatewayError(400, "invalid_request", cause), "")
        address = _console_address(unquote(kept[2]))
        try:
            secret = await self._new_session(Attempt(state, kept[0], kept[1]), answer)
            if earlier := self._cookie(request.scope, "session"):
                await anyio.to_thread.run_sync(self._sessions.close, earlier)
        except (GatewayError, DatabaseError) as error:
            response = self._refused(http_error(error), address)
        else:
            response = RedirectResponse(f"{self._base}/console/{address}", 303)
            self._set_cookie(response, "session", secret, int(self._config.session))
        self._set_cookie(response, f"attempt-{state}", "", 0)
        return response

    async def _new_session(self, attempt: Attempt, answer: Mapping[str, str]) -> str:
        if "code" not in answer:
            cause = f"{answer.get('error', 'it sent no code'):.100}. {answer.get('error_description', ''):.500}"
            raise GatewayError(401, "unauthorized", f"The provider refused: {cause}")
        if not self._exchanges.allows(time.monotonic()):
            raise GatewayError(429, "rate_limit_exceeded", "Too many people are signing in. Try again.")
        person = await self.provider.redeem(attempt, answer["code"], answer.get("iss"))
        if not any(each.may("read") for each in caller_of(self._config, person, {}).choices):
            raise GatewayError(403, "no_role", f"{person.name} is a writer. The console is for readers and operators.")
        return await anyio.to_thread.run_sync(self._sessions.open, person)

    async def _sign_out(self, request: Request) -> Response:
        _check_is_from_console(request.headers)
        if secret := self._cookie(request.scope, "session"):
            await anyio.to_thread.run_sync(self._sessions.close, secret)
        response = Response(status_code=204)
        self._set_cookie(response, "session", "", 0)
        return response

    def _refused(self, refusal: GatewayError, address: str) -> Response:
        """The way out of a 403 is another account, so the provider is then told to ask who it is."""
        values = {"next": address} | ({"again": "1"} if refusal.status == 403 else {})
        return pages.not_signed_in(refusal.status, str(refusal), f"{self.url}?{urlencode(values)}")

    def _cookie(self, scope: Scope, name: str) -> str | None:
        cookies: dict[str, str] = scope[_COOKIES]
        return cookies.get(self._prefix + name)

    def _set_cookie(self, response: Response, name: str, value: str, seconds: int) -> None:
        """Lax, because the provider's redirect comes from another site."""
        response.set_cookie(self._prefix + name, value, seconds, secure=self._is_secure, httponly=True, samesite="lax")


def _check_is_from_console(headers: Mapping[str, str]) -> None:
    """Another origin can set the header only after a preflight, which the server never answers."""
    if "runfold-console" not in headers or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise GatewayError(
            403,
            "forbidden",
            "A session holds only for the console's own requests, which have the header Runfold-Console.",
        )


def _console_address(asked: str) -> str:
    """Returns one of the console's pages and its query, so that signing in leads nowhere else."""
    page, mark, query = asked.partition("?")
    if page not in pages.PAGES:
        return ""
    address = page + mark + quote(query, safe="%&=+*:/,@", errors="replace")
    return address if len(quote(address, safe="")) <= MAX_ADDRESS_CHARS else page
