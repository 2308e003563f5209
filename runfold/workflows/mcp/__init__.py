"""Guarded tools from an MCP server. Only `connection` imports the `mcp` package, and only `mcp_tools` imports that."""

from runfold.workflows.mcp.declarations import Check, Read, Write
from runfold.workflows.mcp.results import McpError
from runfold.workflows.mcp.tools import McpTool, McpTools, mcp_tools

__all__ = ["Check", "McpError", "McpTool", "McpTools", "Read", "Write", "mcp_tools"]
