"""Stands in for the model, so that the chat runs without a key. It goes by keywords."""

import json
import re
from typing import Any

from runfold.testing import Reply, Request, ToolCall


def respond(request: Request) -> Reply:
    items: list[dict[str, Any]] = request.json["input"]
    question = next(str(item["content"]) for item in reversed(items) if item.get("role") == "user").lower()
    results = [_parsed(item["output"]) for item in items if item.get("type") == "function_call_output"]
    if items[-1].get("role") != "user":
        return _after_tool(results[-1], question)
    if order := re.search(r"\d{4}", question):
        return Reply(tool_calls=[ToolCall("get_order", {"order": order[0]})])
    if results and results[-1].get("status") == "waiting_for_approval":
        return _saying("Your refund still waits for a colleague's approval. I will write here as soon as I know.")
    return _saying("I can look up or refund an order. Try: Please refund order 1042.")


def _after_tool(result: dict[str, Any], question: str) -> Reply:
    if "reference" in result:
        return _saying(f"Good news: {result['cents'] / 100:.2f} for order {result['order_id']} is on its way back.")
    if "item" not in result:
        return _saying(f"I am sorry, that did not go through. {result.get('message', '')}")
    if "refund" not in question:
        return _saying(f"Order {result['order']} is {result['item']}, for {result['cents'] / 100:.2f}.")
    call = ToolCall("refund", {"order": result["order"], "cents": result["cents"]})
    return _saying("I am asking for your refund. Above 50.00, a colleague has to approve it.", call)


def _parsed(output: str) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(output)
    return result


def _saying(text: str, *calls: ToolCall) -> Reply:
    return Reply(re.findall(r"\S+\s*", text.strip()), tool_calls=calls, delay=0.1)
