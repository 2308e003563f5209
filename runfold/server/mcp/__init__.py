"""The MCP gateway: guarded tools at /mcp/NAME."""
