"""A support chat with an MCP server and a refund that waits for approval."""
