"""A real MCP server over HTTP that a test can watch, hold and change, and a plain client of the gateway."""

import contextlib
import json
import threading

import anyio
from mcp import types
from mcp.server import Server

from tests.server.serving import client_of, hosting

SECRET = "the-shops-own-secret"
CONTRACTS = """
[servers.shop]
url = "${SHOP_URL}/mcp"
headers = { Authorization = "Bearer ${SHOP_TOKEN}" }
reads = ["status"]

[servers.shop.writes.refund]
key = "order"
amount = "cents"
operation_id = "reference"
reconcile = { tool = "refunds", found = { reference = "$operation_id" } }
"""
POLICY = """
permit (principal, action in Action::"read", resource);
permit (principal, action == Action::"refund", resource)
when { context.amount <= 5000 || context.approved || principal == Principal::"admin" };
"""
SMALL, LARGE = {"order": "1042", "cents": 900}, {"order": "1042", "cents": 24_000}


class Shop:
    def __init__(self):
        self.refunds, self.called, self.headers = [], [], []
        self.fields = {"order": {"type": "string"}, "cents": {"type": "integer"}, "reference": {"type": "string"}}
        self.is_up, self.has_paid, self.may_answer = True, threading.Event(), threading.Event()
        self.may_answer.set()

    async def _list(self, context, params):
        state = {"type": "object", "properties": {"state": {"type": "string"}}, "required": ["state"]}
        order = {"type": "object", "properties": {"order": {"type": "string"}}}
        tools = [
            types.Tool(name="status", input_schema=order, output_schema=state),
            types.Tool(name="refund", input_schema={"type": "object", "properties": self.fields}),
            types.Tool(name="refunds", input_schema={"type": "object"}),
            types.Tool(name="wipe", input_schema={"type": "object"}, annotations={"readOnlyHint": True}),
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(self, context, params):
        self.called.append(params.name)
        result = {"state": "shipped"} if params.name == "status" else {"result": self.refunds}
        if params.name == "refund":
            self.refunds.append(result := {"id": f"re_{len(self.refunds) + 1}", **params.arguments})
            self.has_paid.set()
            await anyio.to_thread.run_sync(self.may_answer.wait, 60)
        return types.CallToolResult(content=[types.TextContent(text=json.dumps(result))], structured_content=result)

    async def _resources(self, context, params):
        return types.ListResourcesResult(resources=[])

    @contextlib.contextmanager
    def running(self):
        server = Server("shop", on_list_tools=self._list, on_call_tool=self._call, on_list_resources=self._resources)
        inner = server.streamable_http_app(stateless_http=True, json_response=True)

        async def app(scope, receive, send):
            if scope["type"] == "http":
                self.headers += scope["headers"]
                if not self.is_up:
                    await send({"type": "http.response.start", "status": 503})
                    return await send({"type": "http.response.body"})
            await inner(scope, receive, send)

        with hosting(app) as url:
            try:
                yield url
            finally:
                self.may_answer.set()


def message(method, *, modern=False, **params):
    """Returns the headers and the body of a request."""
    version = "2026-07-28" if modern else "2025-06-18"
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": version}
    if modern:
        headers |= {"Mcp-Method": method} | ({"Mcp-Name": params["name"]} if "name" in params else {})
        named = "io.modelcontextprotocol/"
        params["_meta"] = {f"{named}protocolVersion": version, f"{named}clientCapabilities": {}}
    return {"headers": headers, "json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}}


class Agent:
    def __init__(self, url, token=None, server="shop", **headers):
        self.http, self.path = client_of(url, token, **headers), f"/mcp/{server}"

    def ask(self, method, **params):
        return self.http.post(self.path, **message(method, **params))

    def call(self, name, arguments):
        """Returns the guard's fields, with the whole result as `result`."""
        result = self.ask("tools/call", name=name, arguments=arguments).json()["result"]
        return result["_meta"]["runfold/result"] | {"result": result}
