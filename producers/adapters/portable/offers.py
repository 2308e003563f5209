"""Sets a model's request for a function against the body that it answers: what that offers, and has had done."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, Final

from runfold.producers.adapters.pieces import TOOL, USER, json_value, pieces_of
from runfold.producers.adapters.portable.settings import capability_of
from runfold.producers.adapters.registry import APIS
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json, dig, objects

_HOLD_TOOLS: Final = ("prompt", "cachedContent", "cached_content", "agent", "thread")
"""Each names something at the provider that may offer tools of its own."""
_GROUPS: Final = ("tools", "functions", "function_declarations", "functionDeclarations")
_CALL_IDS: Final = ("call_id", "tool_call_id", "tool_use_id", "id", "name")
_SAYS_ERROR: Final = re.compile(r"\W*\w*(error|exception|failed)\b", re.IGNORECASE)


def may_offer_tools(body: Json) -> bool:
    return any(map(body.get, (*_GROUPS, *_HOLD_TOOLS)))


def may_offer(body: Json, name: str) -> bool:
    """Returns False only if the body shows all the tools that the model has, and none has this name."""
    tools = (tool for holder in (body, *objects(body.get("input"))) for tool in _tools_in(holder))
    names = {str(dig(tool.get(str(tool.get("type")), tool), "name")) for tool in tools if not capability_of(tool)}
    return any(map(body.get, _HOLD_TOOLS)) or name in names or str(None) in names


def _tools_in(holder: Json) -> Iterator[Json]:
    for tool in (each for group in _GROUPS for each in objects(holder.get(group))):
        yield from list(_tools_in(tool)) or [tool]


def fits(schema: Any, arguments: Any) -> bool:
    """Returns False only if the schema can be applied, and the arguments depart from it."""
    from runfold.producers.adapters.output_schema.validation import UncheckableSchemaError, mismatch

    with contextlib.suppress(UncheckableSchemaError):
        return mismatch(schema, dump(arguments), is_google=False) is None
    return True


def has_result(api: str, body: Json, name: str, arguments: Any) -> bool:
    """Returns whether the model has had a result of this very call since the user last spoke, other than an error."""
    same, found = list[Any](), False
    for role, kind, value, source in pieces_of(body, APIS[api].input_fields):
        if role == USER:
            same, found = [], False
        elif kind == "call" and value == [name, arguments or {}]:
            same.append(_id_of(source))
        elif role == TOOL and _id_of(source) in same:
            same.remove(_id_of(source))
            found |= not _is_error(source)
    return found


def _id_of(part: Any) -> Any:
    """Gemini may give only the tool's name."""
    return next(filter(None, (dig(part, each) for each in _CALL_IDS)), None)


def _is_error(part: Any) -> bool:
    said = next(filter(None, (dig(part, each) for each in ("content", "output", "result", "response"))), None)
    said = json_value(next((each["text"] for each in objects(said) if "text" in each), said))
    return bool(dig(part, "is_error") or dig(said, "error") or (isinstance(said, str) and _SAYS_ERROR.match(said)))
