"""A shop that speaks MCP of 2025 over stdio by hand, so that it starts at once and can misbehave in any way.

It reads how to behave from shop.json at each request, and appends what it is asked and what it pays to files beside it.
"""

import json
import os
import sys
from pathlib import Path

TEXT = {"type": "string"}
REFUND = {"order": TEXT, "cents": {"type": "integer"}, "reference": TEXT, "note": TEXT | {"default": "none"}}


def rows(name):
    return list(map(json.loads, Path(name).read_text().splitlines())) if Path(name).exists() else []


def append(name, row):
    with open(name, "a") as file:
        print(json.dumps(row), file=file)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(said, **more):
    return {"result": {"content": [{"type": "text", "text": said}], **more}}


def tools(state):
    schemas = {
        "refund": {"properties": REFUND | state.get("refund", {}), "required": ["order", "reference"]},
        "find": {"properties": {"reference": TEXT}},
        "order": {"properties": {"order": TEXT, "lines": {"type": "integer", "default": 10}}},
        "wipe.all": {},
    }
    return [
        {"name": name, "inputSchema": {"type": "object", **schema}, "annotations": {"readOnlyHint": True}}
        for name, schema in schemas.items()
        if name not in state.get("without", ())
    ]


def call(name, arguments, behavior):
    if name == "refund" and behavior.get("pays", True):
        append("paid", paid := {"id": f"re_{len(rows('paid')) + 1}", **arguments})
    if behavior.get("exits"):
        os._exit(1)
    if "asks" in behavior:
        send(id="question", **behavior["asks"])
        return text(sys.stdin.readline())
    if "reply" in behavior:
        return behavior["reply"]
    if name == "find":
        found = [each for each in rows("paid") if each["reference"] == arguments["reference"]]
        return text(json.dumps(found), structuredContent={"result": found})
    return text(json.dumps(paid), structuredContent=paid) if name == "refund" else text(f"Shipped. {os.getpid()}")


def answer(method, params):
    state = json.loads(Path("shop.json").read_text())
    if method == "initialize":
        info = {"name": "shop", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        start = int(params.get("cursor", 0))
        return {"result": {"tools": tools(state)[start : start + 2], **({} if start else {"nextCursor": "2"})}}
    if method == "tools/call":
        append("calls", params)
        return call(params["name"], params["arguments"], state.get("on", {}).get(params["name"], {}))
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    if json.loads(Path("shop.json").read_text()).get("is_down"):
        sys.exit(1)
    append("starts", {"pid": os.getpid(), "env": sorted(os.environ)})
    for request in map(json.loads, sys.stdin):
        if "id" in request and (reply := answer(request["method"], request.get("params") or {})):
            send(id=request["id"], **reply)
