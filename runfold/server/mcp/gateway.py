"""Serves /mcp/NAME over streamable HTTP. It keeps no session, so any replica can take any request."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Final

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runfold.ledger import Ledger
from runfold.producers.gateway import limits
from runfold.producers.gateway.bodies import BodyBudget, most_values, values_in
from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.proxy import text_of
from runfold.producers.gateway.threads import off_loop
from runfold.producers.recording.headers import RunHeaders
from runfold.runtime.access import runtime_of
from runfold.schemas.errors import UsageError
from runfold.schemas.names import InvalidNameError
from runfold.server.access import Access, Caller
from runfold.server.admission import Admission
from runfold.server.bodies import receiving, whole_body
from runfold.server.gateway import tenant_of
from runfold.server.mcp.calls import Requester, ToolCall, unusable
from runfold.server.mcp.recent_calls import RecentCalls
from runfold.server.mcp.results import definition_of
from runfold.settings import SettingsError
from runfold.workflows.errors import WorkflowError
from runfold.workflows.invocation import in_thread
from runfold.workflows.mcp import McpError, McpTools

_SCOPE_KEY: Final = "runfold.mcp"


@dataclass
class _Request:
    requester: Requester
    calls: list[asyncio.Future[types.CallToolResult]] = field(default_factory=list)


class _Endpoint:
    """One fronted server. It has handlers for tools only, so nothing else of the upstream can be reached."""

    def __init__(self, ledger: Ledger, name: str, tools: McpTools, recent: RecentCalls) -> None:
        self._ledger, self._name, self.tools, self._recent = ledger, name, tools, recent
        self._listing: asyncio.Future[list[types.Tool] | str] | None = None
        server: Server[Any] = Server(
            f"runfold/{name}",
            version=version("runfold"),
            on_list_tools=self._list,
            on_call_tool=self._call,
            get_tool_input_schema=lambda _: None,  # Only the body is read. Else each call would list the tools.
        )
        self.manager = StreamableHTTPSessionManager(
            server,
            stateless=True,
            json_response=True,
            json_cancel_on_disconnect=True,
            max_request_body_size=limits.MAX_MCP_BODY_BYTES,
        )

    def listing(self) -> asyncio.Future[list[types.Tool] | str]:
        """Lists the tools anew. All who ask meanwhile share the answer, so a server that hangs holds one thread."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.wrap_future(in_thread(self._definitions))
        return self._listing

    def _definitions(self) -> list[types.Tool] | str:
        try:
            self.tools.refresh()
        except (McpError, WorkflowError) as error:
            cause = unusable(self._name, error)
            if not all(each.listed for each in self.tools):  # Else a repeat may still be answered from the record.
                return cause
        return list(map(definition_of, self.tools))

    async def _list(
        self, context: ServerRequestContext[Any], params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        if isinstance(listed := await asyncio.shield(self.listing()), str):
            raise MCPError(types.INTERNAL_ERROR, listed)
        return types.ListToolsResult(tools=listed)

    async def _call(
        self, context: ServerRequestContext[Any, Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        """Runs the call. If the client leaves, what was sent is seen through, and nothing more is sent."""
        assert context.request is not None
        request: _Request = context.request.scope[_SCOPE_KEY]
        call = ToolCall(self._ledger, self._name, self.tools, request.requester, params, self._recent)
        request.calls.append(done := asyncio.wrap_future(in_thread(call.run)))
        try:
            return await asyncio.shield(done)
        except UsageError as error:
            raise MCPError(types.INVALID_REQUEST, f"runfold: {error}") from None
        finally:
            call.invoker.gone.set()


class McpGateway:
    def __init__(
        self, ledger: Ledger, servers: Mapping[str, McpTools], access: Access, admission: Admission, bodies: BodyBudget
    ) -> None:
        self._runtime, self._access, self._admission, self._bodies = runtime_of(ledger), access, admission, bodies
        self.names = list(servers)
        if any(tool.writes for each in servers.values() for tool in each) and not self._runtime.tool_context.is_shared:
            raise SettingsError(
                "The writes in RUNFOLD_MCP need the shared database on Kafka. Set RUNFOLD_DATABASE_URL."
            )
        recent = RecentCalls(self._runtime)
        self._endpoints = {name: _Endpoint(ledger, name, tools, recent) for name, tools in servers.items()}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Starts to connect to each server, and waits for none. At its end it stops those that it started."""
        async with contextlib.AsyncExitStack() as stack:
            for endpoint in self._endpoints.values():
                stack.push_async_callback(asyncio.to_thread, endpoint.tools.close)
                await stack.enter_async_context(endpoint.manager.run())
                endpoint.listing()
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._admission.check_head(scope)
            with self._admission.to_gateway(_with_bearer_as_token(scope)) as caller:
                await self._serve(caller, scope, receive, send)
        except GatewayError as refusal:
            await _refusal_response(refusal)(scope, receive, send)

    async def _serve(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers a request. It raises a `GatewayError` only before it has sent anything."""
        caller.require("write")
        name = scope["path"].removeprefix("/mcp/").removesuffix("/")
        if (endpoint := self._endpoints.get(name)) is None:
            raise GatewayError(404, "not_found", f"There is no MCP server {name!r:.80} in RUNFOLD_MCP.")
        try:
            headers = RunHeaders.of(text_of(scope["headers"]))
        except InvalidNameError as error:
            raise GatewayError(400, "invalid_header", str(error)) from None
        with self._bodies.reservation() as reservation:
            body = await whole_body(receive, limits.MAX_MCP_BODY_BYTES, reservation)
            await _check_values(body)
            tenant = await tenant_of(self._runtime, self._access, caller, headers)
            request = _Request(Requester(self._access.principal_of(caller), tenant, headers))
            await endpoint.manager.handle_request({**scope, _SCOPE_KEY: request}, receiving(body, receive), send)
            # A call whose client has left still counts among the open requests, and gets its grace at shutdown.
            await asyncio.gather(*request.calls, return_exceptions=True)


async def _check_values(body: bytes) -> None:
    most = limits.MAX_MCP_JSON_VALUES
    if most_values(body) > most and await off_loop(functools.partial(values_in, body, most)) > most:
        raise GatewayError(
            413, "request_too_large", f"A body may have {most:,} JSON values, with those in its strings."
        )


def _with_bearer_as_token(scope: Scope) -> Scope:
    """Returns the scope with a bearer token as its Runfold-Token. Many MCP clients can send no other."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if b"runfold-token" in headers or scheme.lower() != b"bearer":
        return scope
    return {**scope, "headers": [*scope["headers"], (b"runfold-token", token)]}


def _refusal_response(refusal: GatewayError) -> Response:
    error = {"code": types.INVALID_REQUEST, "message": f"runfold: {refusal}", "data": {"code": refusal.code}}
    body = json.dumps({"jsonrpc": "2.0", "id": None, "error": error})
    return Response(body, refusal.status, refusal.headers, "application/json")
