"""Reads the result of a call, which is a CallToolResult as it was on the wire."""

import json
from collections.abc import Mapping
from typing import Any

from runfold.schemas import RunfoldError

Json = dict[str, Any]


class McpError(RunfoldError):
    """An MCP server gave an error, or no answer. That says nothing of whether a call had an effect."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        """That of a JSON-RPC error."""


class NotSentError(McpError):
    """The call did not leave this process."""


def text_in(result: Json) -> str:
    """Returns the result's text, with a line in place of each part that is none."""
    return "\n".join(map(_as_text, result.get("content", ())))


def _as_text(block: Json) -> str:
    inner = block.get("resource", block)
    if isinstance(text := inner.get("text"), str):
        return text
    said = ", ".join(str(inner[name]) for name in ("mimeType", "uri") if name in inner)
    return f"[{block.get('type')}, not shown: {said}]"


def value_in(result: Json) -> Any:
    """Returns the structured content, or else the text. Python's servers wrap what is no object in `result`."""
    if (structured := result.get("structuredContent")) is None:
        return text_in(result)
    return structured["result"] if isinstance(structured, dict) and structured.keys() == {"result"} else structured


def data_in(result: Json) -> Any:
    """Returns what `value_in` does, with text parsed if it is JSON. Several parts make a list, and none make None."""
    if result.get("structuredContent") is not None:
        return parsed(value_in(result))
    parts = [parsed(_as_text(block)) for block in result.get("content", ())]
    return parts if len(parts) > 1 else next(iter(parts), None)


def parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_result(value: Any) -> Json:
    """Returns a result from which `value_in` gives this value."""
    if isinstance(value, str):
        return {"content": [{"type": "text", "text": value}]}
    structured = value if isinstance(value, dict) else {"result": value}
    return {"content": [{"type": "text", "text": json.dumps(value)}], "structuredContent": structured}


def field_at(value: Any, path: str) -> Any:
    """Returns what a dotted path leads to, or raises LookupError. `*` stands for every item of a list."""
    if not path:
        return value
    name, _, rest = path.partition(".")
    if isinstance(value, list) and name == "*":
        return [field_at(each, rest) for each in value]
    if isinstance(value, list) and name.isdecimal():
        return field_at(value[int(name)], rest)
    if isinstance(value, Mapping):
        return field_at(value[name], rest)
    raise LookupError(name)
