"""The tools that a request offers to the provider to run. Whatever is not known to run in the application is one."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

from runfold.producers.adapters.registry import spec_of
from runfold.producers.adapters.spec import ApiSpec, tool_by_type
from runfold.producers.adapters.wire.shapes import dig, objects

_IN_THE_APPLICATION: Final = frozenset(
    {
        *("function", "function_declarations", "custom", "namespace", "local_shell", "apply_patch"),
        *("computer", "computer_use", "computer_toolset", "browser_toolset", "bash", "text_editor", "memory", "wait"),
    }
)

_SAME_TOOL: Final = {
    "google_search": "web_search",
    "google_search_retrieval": "web_search",
    "enterprise_web_search": "web_search",
    "nova_grounding": "web_search",
    "nova_code_interpreter": "code_execution",
    "url_context": "web_fetch",
    "code_interpreter": "code_execution",
    "bash_code_execution": "code_execution",
    "text_editor_code_execution": "code_execution",
    "shell": "code_execution",
    "program": "programmatic_tool_calling",
    "tool_search_tool_bm25": "tool_search",
    "tool_search_tool_regex": "tool_search",
    "mcp_server": "mcp",
}

_VERSION: Final = re.compile(r"(?:_preview)?(?:_\d{4}_?\d\d_?\d\d)?$")
_CAPITAL: Final = re.compile(r"(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class OfferedTool:
    tool: str
    """The same word for every provider."""
    domains: tuple[str, ...] | None = None
    """Those that the request confines it to."""
    server: str | None = None
    """An MCP server's name in the request, which the request is free to choose."""
    address: str | None = None
    """Its URL, connector or tunnel."""
    asks_first: bool = False
    """The provider asks for an approval before each call."""
    approval_filter: str | None = None
    """JSON that names the tools for which it asks, where the request gives such a list."""


def common_name(name: str) -> str:
    plain = _VERSION.sub("", _CAPITAL.sub("_", name).lower(), count=1)
    return _SAME_TOOL.get(plain, plain)


def offers_in(api: str | None, body: Mapping[str, Any] | None) -> list[OfferedTool]:
    body = spec.tool_fields(body) if (spec := spec_of(api)) else body
    tools = _one_or_more(dig(body, "tools"))
    for item in objects(dig(body, "input")) + objects(dig(body, "messages")):  # A turn can add tools.
        if "tools" in item and item.get("type") != "mcp_list_tools":
            tools += objects(item["tools"])
        if isinstance(content := item.get("content"), list):
            additions = (block for block in objects(content) if block.get("type") == "tool_addition")
            tools += objects([dig(block, "tool", "definition") for block in additions])
    offers = [offer for tool in tools for offer in _offers(spec, tool)]
    offers += map(_mcp, objects(dig(body, "mcp_servers")))
    if (spec and spec.always_searches(body)) or dig(body, "web_search_options") is not None:
        offers.append(OfferedTool("web_search"))
    if spec and spec.session:  # Whatever is sent to a session can set its stored tools to work.
        return [*offers, OfferedTool("agent")] if body else offers
    # What these can use is stored at the provider, out of sight.
    hidden = {
        "stored_prompt": dig(body, "prompt", "id"),
        "agent": dig(body, "agent"),
        "cached_content": dig(body, "cachedContent") or dig(body, "cached_content"),
    }
    return offers + [OfferedTool(name) for name, given in hidden.items() if given]


def mcp_servers_in(api: str | None, body: Mapping[str, Any] | None) -> list[OfferedTool]:
    """Returns the MCP servers that the request shows and sets to work.

    A session shows them only where it is created.
    """
    if not ((spec := spec_of(api)) and spec.session):
        return [offer for offer in offers_in(api, body) if offer.tool == "mcp"]
    if not any(dig(body, name) for name in ("input", "events", "initial_events")):
        return []
    tools = objects(dig(body, "agent", "tools"))
    asking = [tool.get("mcp_server_name") for tool in tools if tool.get("type") == "mcp_toolset" and _always_asks(tool)]
    servers = [tool for tool in tools if tool.get("type") == "mcp"] + objects(dig(body, "agent", "mcp_servers"))
    return [replace(offer, asks_first=offer.server in asking) for offer in map(_mcp, servers)]


def _always_asks(toolset: Mapping[str, Any]) -> bool:
    overrides = [dig(each, "permission_policy", "type") for each in objects(toolset.get("configs"))]
    policies = [dig(toolset, "default_config", "permission_policy", "type"), *filter(None, overrides)]
    return all(each == "always_ask" for each in policies)


def _one_or_more(value: Any) -> list[dict[str, Any]]:
    """Returns a list of objects. Google's JSON may have one object in place of a list."""
    return [value] if isinstance(value, dict) else objects(value)


def _offers(spec: ApiSpec | None, tool: Mapping[str, Any]) -> Iterator[OfferedTool]:
    for given, options in spec.offered_tools(tool) if spec else tool_by_type(tool):
        name = common_name(str(given))
        is_local = dig(options, "execution") == "client" or dig(options, "environment", "type") == "local"
        if name == "mcp_servers":
            yield from map(_mcp, _one_or_more(options))
        elif name == "mcp":
            yield _mcp(options)
        elif not (options is None or is_local or name in _IN_THE_APPLICATION or name == "mcp_toolset"):
            yield OfferedTool(name, _domains(options))


def _domains(options: Any) -> tuple[str, ...] | None:
    for path in ((), ("filters",), ("container", "network_policy"), ("environment", "network_policy")):
        if (found := dig(options, *path, "allowed_domains")) and isinstance(found, list):
            return tuple(map(str, found))
    return None


def _mcp(server: Mapping[str, Any]) -> OfferedTool:
    transport = server.get("streamableHttpTransport") or server.get("streamable_http_transport")
    asked = server.get("require_approval")
    places = [server.get(name) for name in ("server_url", "url", "connector_id", "tunnel_id")]
    places += [dig(transport, "url"), dig(server, "transport", "server_url")]
    return OfferedTool(
        "mcp",
        server=str(server.get("server_label") or server.get("name") or "unknown"),
        address=next((str(place) for place in places if place), None),
        asks_first="server_label" in server and asked in (None, "always"),
        approval_filter=json.dumps(asked, sort_keys=True) if isinstance(asked, dict) else None,
    )


def approvals_in(body: Mapping[str, Any] | None) -> list[str]:
    """Returns the provider's approval requests that a request says yes to."""
    answers = (item for item in objects(dig(body, "input")) if item.get("type") == "mcp_approval_response")
    approved = [str(item.get("approval_request_id")) for item in answers if item.get("approve")]
    for event in objects(dig(body, "events")):
        if event.get("type") == "user.tool_confirmation" and event.get("result") != "deny":
            approved.append(str(event.get("tool_use_id")))
        elif str(event.get("type")).endswith("_approval_request_result"):
            word = dig(event, "response", "decision") or dig(event, "response", "action")
            approved += [] if word in ("deny", "cancel") else [str(event.get("request_id"))]
    return approved
