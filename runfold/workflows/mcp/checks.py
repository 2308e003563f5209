"""Judges a check's result. An effect needs proof, and so does its absence, since that lets a write be sent."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runfold.workflows.arguments.canonical_json import text_of
from runfold.workflows.contracts import Operation
from runfold.workflows.mcp.declarations import OPERATION_ID, WHOLE_TEXT, Check
from runfold.workflows.mcp.results import Json, McpError, data_in, field_at, text_in


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("$") and not value.startswith("$$")


def arguments_named(template: Any) -> Iterator[str]:
    """Yields the write's arguments that a template refers to."""
    if isinstance(template, dict | list):
        for each in template.values() if isinstance(template, dict) else template:
            yield from arguments_named(each)
    elif _is_reference(template) and template != OPERATION_ID:
        yield template[1:].partition(".")[0]


def filled(template: Any, operation: Operation) -> Any:
    """Returns a template with the operation's values. Raises LookupError for an argument that it was not given."""
    if isinstance(template, dict):
        return {name: filled(each, operation) for name, each in template.items()}
    if isinstance(template, list):
        return [filled(each, operation) for each in template]
    if _is_reference(template):
        return operation.id if template == OPERATION_ID else field_at(vars(operation.arguments), template[1:])
    return template.removeprefix("$") if isinstance(template, str) else template


def effect_in(result: Json, check: Check, operation: Operation) -> Json | None:
    """Returns the record of the operation's effect, or None if there is none. Raises McpError if it shows neither."""
    text = text_in(result)
    says_absent = isinstance(check.absent, str) and check.absent in text
    if result.get("isError"):
        if says_absent:
            return None
        raise McpError(f"{check.tool} gave an error: {text[:500]}")

    def compared(record: Any, wanted: Json, test: Callable[[Any, Any], bool]) -> dict[str, bool | None]:
        """Returns for each field whether it has the wanted value, or None if the record lacks it."""
        fields: dict[str, bool | None] = dict.fromkeys(wanted)
        for path, each in filled(wanted, operation).items():
            with contextlib.suppress(LookupError):
                fields[path] = test(text if path == WHOLE_TEXT else field_at(record, path), each)
        return fields

    data = data_in(result)
    if isinstance(check.absent, dict) and all(compared(data, check.absent, _equals).values()):
        return None
    records = _records(data, check) if check.found.keys() != {WHOLE_TEXT} else [{}]
    comparisons = [compared(record, check.found, _contains if check.contains else _equals) for record in records or ()]
    for record, fields in zip(records or (), comparisons, strict=True):
        if all(fields.values()):
            return record if isinstance(record, dict) and record else {"found_by": check.tool}
    if records is not None and all(_is_another(fields, check) for fields in comparisons):
        return None
    if says_absent and not any(any(fields.values()) for fields in comparisons):  # Else the words are a record's own.
        return None
    raise McpError(f"The result of {check.tool} shows neither the effect nor its absence. See the check's `absent`.")


def _records(data: Any, check: Check) -> list[Any] | None:
    try:
        held = field_at(data, check.at)
    except LookupError:
        return None
    return held if isinstance(held, list) else [] if held in (None, {}) else [held]


def _contains(value: Any, wanted: Any) -> bool:
    """Returns whether a text holds a text, or each of a list of them. To hold an empty one shows nothing."""
    parts = list(map(text_of, wanted if isinstance(wanted, list) else [wanted]))
    return bool(parts) and isinstance(value, str) and all(part and part in value for part in parts)


def _equals(value: Any, wanted: Any) -> bool:
    """As in a key, 1042 is "1042"."""
    return value == wanted if type(value) is type(wanted) else text_of(_whole(value)) == text_of(_whole(wanted))


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_another(fields: Mapping[str, bool | None], check: Check) -> bool:
    """Returns whether a record that does not match is another effect, and not this one while it is pending."""
    if by_id := [fields[path] for path, each in check.found.items() if each == OPERATION_ID]:
        return all(each is False for each in by_id)
    return check.mismatch == "absent" and None not in fields.values()
