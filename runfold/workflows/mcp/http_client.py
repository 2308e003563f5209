"""The HTTP client of an MCP session. The `mcp` package follows a redirect by sending the same body again."""

import json
from typing import Any

import httpx2
from mcp.types import INVALID_REQUEST


class SingleSendClient(httpx2.AsyncClient):
    """Sends a tool call once, to where the request before it was answered. Other requests may be redirected."""

    _endpoint: httpx2.URL | None = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        method = json.loads(await request.aread()).get("method") if request.method == "POST" else None
        if method == "tools/call" and self._endpoint:
            request.url = self._endpoint
        response = await super().send(request, **options)
        if method and response.is_success:
            self._endpoint = request.url
        if method != "tools/call" or not response.is_redirect:
            return response
        await response.aclose()
        error = {"code": INVALID_REQUEST, "message": f"It answered HTTP {response.status_code}, which is not followed"}
        return httpx2.Response(502, json={"jsonrpc": "2.0", "id": None, "error": error}, request=request)
