"""One ASGI application for all that the server does."""

import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Final

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from runfold import sse, webhooks
from runfold.ledger import Ledger
from runfold.ops.lag import LagGauge
from runfold.producers.gateway.errors import GatewayError, provider_at
from runfold.producers.gateway.proxy import text_of
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import Runtime
from runfold.schemas import RunfoldError
from runfold.server import api, pages
from runfold.server.access import Access, Caller
from runfold.server.admission import Admission
from runfold.server.bodies import receiving, whole_body
from runfold.server.errors import error_response, handle_error
from runfold.server.gateway import Gateway
from runfold.server.rollouts import Rollouts
from runfold.settings import SettingsError
from runfold.upstreams import Upstreams

if TYPE_CHECKING:
    from runfold.rollout import Rollout
    from runfold.server.mcp.gateway import McpGateway
    from runfold.server.oidc.sign_in import SignIn

MAX_API_BODY_BYTES: Final = 65_536


class Server:
    """Sends each request to the gateway or the MCP gateway, or else to the API, the console and the webhooks.

    The gateway is plain ASGI in front of the rest, so that no framework stands between it and its bytes.
    """

    def __init__(
        self, ledger: Ledger, upstreams: Upstreams, access: Access, rollouts: Sequence["Rollout"] = ()
    ) -> None:
        runtime = runtime_of(ledger)
        self._access, self._sign_in = access, _sign_in_of(runtime)
        if self._sign_in:
            access.trust(self._sign_in.provider)
        if access.has_tenants and runtime.settings.kafka and runtime.database.is_sqlite:
            raise SettingsError("Tokens with a tenant need the shared database on Kafka. Set RUNFOLD_DATABASE_URL.")
        self._runtime, self._admission = runtime, Admission(access)
        self._gateway = Gateway(ledger, upstreams, access, shares_calls=runtime.settings.mcp is not None)
        self.mcp: McpGateway | None = None
        if runtime.settings.mcp is not None:  # A server without it does not pay for importing the `mcp` package.
            from runfold.server.mcp import config, gateway

            if "mcp" in upstreams:
                raise SettingsError("RUNFOLD_UPSTREAM_MCP_URL: with RUNFOLD_MCP, the name is taken. Choose another.")
            servers = config.load_servers(runtime.settings.mcp)
            self.mcp = gateway.McpGateway(ledger, servers, access, self._admission, self._gateway.connections.bodies)
            config.check_against_servers(runtime.settings.mcp, servers)
        self._app = FastAPI(
            title="runfold",
            version=version("runfold"),
            lifespan=self._lifespan,
            openapi_url="/api/openapi.json",
            docs_url=None,
            redoc_url=None,
            exception_handlers=dict.fromkeys((RunfoldError, RequestValidationError, HTTPException), handle_error),
        )
        self._app.state.runtime, self._app.state.upstreams = runtime, upstreams
        self._app.state.rollouts = Rollouts(ledger, [rollout.attach() for rollout in rollouts])
        self._app.state.lag_gauge = LagGauge(runtime)
        self._app.add_api_route("/healthz", self._health, include_in_schema=False)
        self._app.router.routes.extend(api.router.routes)  # `include_router` would build each route anew.
        self._app.router.routes.extend(pages.routes(self._sign_in.url if self._sign_in else None))
        self._app.router.routes.extend(self._sign_in.routes() if self._sign_in else ())
        self._app.mount("/webhooks", webhooks.receiver(runtime))  # Signatures stand in for tokens there.

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        async with self.mcp.running() if self.mcp else contextlib.nullcontext():
            yield
        await self._gateway.connections.close()

    async def _health(self) -> Response:
        """Reports whether the local log can be written. The spool covers outages of Kafka and the database."""
        is_well = self._runtime.writer.error is None
        return Response("ok\n" if is_well else "The local log cannot be written.\n", 200 if is_well else 503)

    async def _session_holder(self, scope: Scope) -> Caller | None:
        return await self._sign_in.session_holder(scope) if self._sign_in else None

    async def _check_again(self, scope: Scope) -> None:
        """Raises a `GatewayError` if the credentials of a request that is still open have lapsed."""
        if await self._session_holder(scope) is None:
            self._access.token_holder(text_of(scope["headers"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._sign_in and scope["type"] != "lifespan":
            scope = await self._sign_in.screened(scope)
        if scope["type"] == "websocket" and (target := self._gateway.upstream_of(scope)):
            await self._gateway.serve_socket(target, self._admission, scope, receive, send)
            return
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if self.mcp and scope["path"].startswith("/mcp/"):
            await self.mcp(scope, receive, _with_security_headers(send))
            return
        is_reply = scope["path"] == "/reply"
        upstream = None if is_reply else self._gateway.upstream_of(scope)
        send = send if upstream or is_reply else _with_security_headers(send)
        with contextlib.ExitStack() as stack:
            try:
                self._admission.check_head(scope)
                if upstream:
                    stack.enter_context(self._admission.to_gateway(scope))
                elif scope["path"].startswith("/api/") and scope["path"] != "/api/docs":
                    caller = stack.enter_context(self._admission.to_api(scope, await self._session_holder(scope)))
                    check_again = functools.partial(self._check_again, scope)
                    scope["state"] = {**scope.get("state", {}), "caller": caller, "check_again": check_again}
                    receive = await _with_whole_body(scope, receive)
            except GatewayError as refusal:
                body = refusal.body(provider_at(scope["raw_path"]))
                provider_response = Response(body, refusal.status, refusal.headers, "application/json")
                await (provider_response if upstream else error_response(refusal))(scope, receive, send)
                return
            if upstream:
                await self._gateway.serve(upstream, scope, receive, send)
            elif is_reply:  # A reply token stands in for the server's own there.
                await sse.serve_reply(self._runtime, scope, receive, send)
            else:
                await self._app(scope, receive, send)


def _sign_in_of(runtime: Runtime) -> "SignIn | None":
    if runtime.settings.oidc is None:  # A server without it does not pay for importing Authlib.
        return None
    from runfold.server.oidc import config, sign_in

    return sign_in.SignIn(runtime, config.load_config(runtime.settings.oidc))


async def _with_whole_body(scope: Scope, receive: Receive) -> Receive:
    headers = text_of(scope["headers"])
    size = headers.get("content-length", "0")
    if "transfer-encoding" in headers or not size.isdecimal() or int(size) > MAX_API_BODY_BYTES:
        raise GatewayError(
            413, "request_too_large", f"A body needs a Content-Length of at most {MAX_API_BODY_BYTES:,}."
        )
    return receiving(await whole_body(receive, MAX_API_BODY_BYTES), receive)


def _with_security_headers(send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [(name.encode(), value.encode()) for name, value in pages.SECURITY_HEADERS.items()]
            message = {**message, "headers": [*message.get("headers", ()), *headers]}
        await send(message)

    return send_with_headers
