"""The shop's MCP server. It knows nothing of runfold, and pays as often as it is asked to."""

import sqlite3
from contextlib import closing
from typing import Any, Final

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

ORDERS: Final = {"1041": ("Green tea", 1_900), "1042": ("Cast-iron teapot", 24_000)}

server = MCPServer("shop", log_level="WARNING")


def query(sql: str, *values: object) -> list[dict[str, Any]]:
    with closing(sqlite3.connect("shop.db", isolation_level=None)) as db:
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE IF NOT EXISTS refunds (id INTEGER PRIMARY KEY, reference, order_id, cents)")
        return [dict(row) for row in db.execute(sql, values)]


@server.tool()
def get_order(order: str) -> dict[str, Any]:
    """Look up an order's item and its price in cents."""
    if order not in ORDERS:
        raise ToolError("There is no such order.")
    return {"order": order, "item": ORDERS[order][0], "cents": ORDERS[order][1]}


@server.tool()
def refund(order: str, cents: int, reference: str) -> dict[str, Any]:
    """Refund an order."""
    if order not in ORDERS or not 0 < cents <= ORDERS[order][1]:
        raise ToolError("Declined: no such order has that much to refund.")
    return query("INSERT INTO refunds VALUES (NULL, ?, ?, ?) RETURNING *", reference, order, cents)[0]


@server.tool()
def find_refunds(order: str) -> list[dict[str, Any]]:
    """List an order's refunds."""
    return query("SELECT * FROM refunds WHERE order_id = ?", order)


if __name__ == "__main__":
    server.run()
