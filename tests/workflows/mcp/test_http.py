"""The official server over streamable HTTP, in the protocol of 2026 and with the sessions of 2025."""

import asyncio
import contextlib
import logging
import socket
import threading

import pytest
import uvicorn
from mcp.server import MCPServer
from starlette.responses import Response

from runfold.workflows import McpError, mcp_tools
from tests.workflows.mcp.conftest import REFUND

TOKEN = "open-sesame-1234"


@contextlib.contextmanager
def serving(paid, port=0, *, has_sessions=False, answers=None):
    shop = MCPServer("shop")

    @shop.tool()
    def refund(order: str, cents: int, reference: str) -> dict[str, str]:
        paid.append({"id": f"re_{order}", "reference": reference, "by": TOKEN})
        return paid[-1]

    @shop.tool()
    def find(reference: str) -> dict[str, str] | None:
        return next((each for each in paid if each["reference"] == reference), None)

    inner = shop.streamable_http_app()

    async def app(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), inner
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
            answer = Response(status_code=401)
        elif has_sessions and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=400)
        elif scope.get("path") == "/moved":
            answer = Response(status_code=307, headers={"location": "/mcp"})
        elif answers and headers.get(b"mcp-name") == b"refund":
            await inner(scope, receive, lambda _: asyncio.sleep(0))
            answer = Response(status_code=answers.pop(), headers={"location": "/mcp", "retry-after": "0"})
        await answer(scope, receive, send)

    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, timeout_keep_alive=600, timeout_graceful_shutdown=0.1)
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(autouse=True)
def root_logger_as_it_was(monkeypatch):
    """An MCPServer configures it."""
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)


def tools_at(port, token=TOKEN, path="/mcp"):
    headers = {"Authorization": f"Bearer {token}"}
    return contextlib.closing(mcp_tools(f"http://127.0.0.1:{port}{path}", headers=headers, writes={"refund": REFUND}))


@pytest.mark.parametrize("has_sessions", [False, True])
def test_writes_go_on_through_a_restart(ledger, has_sessions):
    paid = []
    with contextlib.ExitStack() as stack, ledger.run("support"):
        with serving(paid, has_sessions=has_sessions) as port:
            refund = stack.enter_context(tools_at(port))["refund"]
            first = refund(order="1", cents=900)
        assert refund(order="1", cents=900) == first
        assert refund.use({"order": "2", "cents": 900}).error == "unavailable"
        with serving(paid, port, has_sessions=has_sessions):
            refund(order="2", cents=900)
        with serving(paid, port, has_sessions=has_sessions):
            refund(order="3", cents=900)

    assert [each["id"] for each in paid] == ["re_1", "re_2", "re_3"]
    assert TOKEN not in repr(first)


def test_no_status_has_a_write_sent_again_and_a_server_that_has_moved_is_reached(ledger):
    paid, answers, statuses = [], [], [307, 308, 302, 401, 404, 429, 503]
    with serving(paid, answers=answers) as port, tools_at(port, path="/moved") as tools, ledger.run("support"):
        for status in statuses:
            answers.append(status)
            tools["refund"](order=str(status), cents=900)

    assert ([each["id"] for each in paid], answers) == ([f"re_{each}" for each in statuses], [])


def test_a_refused_credential_is_named_by_its_status_and_not_quoted():
    with serving([]) as port, tools_at(port, "wrong-token-1234") as tools, pytest.raises(McpError) as raised:
        tools.refresh()

    assert str(raised.value) == f"Cannot list the tools of the MCP server 127.0.0.1:{port}. It answered HTTP 401."
