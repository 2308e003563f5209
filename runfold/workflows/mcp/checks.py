"""Judges a check's result. An effect needs proof, and so does its absence, since that lets a write be sent."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Final

from runfold.workflows.arguments.canonical_json import text_of
from runfold.workflows.contracts import Operation
from runfold.workflows.mcp.declarations import OPERATION_ID, WHOLE_TEXT, Check
from runfold.workflows.mcp.results import Json, McpError, data_in, field_at, text_in
from runfold.workflows.mcp.signs import may_be_echo

_FAILURE: Final = re.compile(r"(?i)(?:is_?)?err(?:ors?)?(?:_?(?:message|msg|code))?|exception")
_MORE: Final = re.compile(r"(?i)has_?more|next_?(?:cursor|page(?:_?token)?)|partial|(?:is_?)?truncated")


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("$") and not value.startswith(("$$", "$="))


def _texts_in(template: Any) -> Iterator[str]:
    if isinstance(template, dict | list):
        for each in template.values() if isinstance(template, dict) else template:
            yield from _texts_in(each)
    elif isinstance(template, str):
        yield template


def arguments_named(template: Any) -> Iterator[str]:
    """Yields the write's arguments that a template refers to."""
    references = filter(_is_reference, _texts_in(template))
    return (each[1:].partition(".")[0] for each in references if each != OPERATION_ID)


def fault_in(check: Check, parameters: Collection[str]) -> str | None:
    """Returns why the check would look for something other than the operation's effect."""
    texts = list(_texts_in([check.arguments, check.found]))
    for text in (each for each in texts if not each.startswith("$")):
        for name in (*parameters, OPERATION_ID[1:]):
            if text.partition(".")[0] == name or re.search(rf"[${{]\s*{re.escape(name)}\b", text):
                return f'its check has the fixed text {text!r:.80}. Write "${name}" for the value, or "$={text:.80}".'
    if not any(map(_is_reference, texts)):
        return f'its check is the same for every write. Use "{OPERATION_ID}" or an argument in `arguments` or `found`.'
    return None


def filled(template: Any, operation: Operation) -> Any:
    """Returns a template with the operation's values. Raises LookupError for an argument that it was not given."""
    if isinstance(template, dict):
        return {name: filled(each, operation) for name, each in template.items()}
    if isinstance(template, list):
        return [filled(each, operation) for each in template]
    if _is_reference(template):
        return operation.id if template == OPERATION_ID else field_at(vars(operation.arguments), template[1:])
    return re.sub(r"^\$=?", "", template) if isinstance(template, str) else template


def effect_in(result: Json, check: Check, operation: Operation) -> Json | None:
    """Returns the record of the operation's effect, or None if there is none. Raises McpError if it shows neither."""
    text = text_in(result)
    says_absent = isinstance(check.absent, str) and check.absent in text
    says_absent = says_absent and not may_be_echo(str(check.absent), [*filled(check.arguments, operation).values()])
    if result.get("isError"):
        if says_absent:
            return None
        raise McpError(f"{check.tool} gave an error: {text}")

    def compared(record: Any, wanted: Json, test: Callable[[Any, Any], bool]) -> dict[str, bool | None]:
        """Returns for each field whether it has the wanted value, or None if the record lacks it."""
        fields: dict[str, bool | None] = dict.fromkeys(wanted)
        for path, each in filled(wanted, operation).items():
            with contextlib.suppress(LookupError):
                fields[path] = test(text if path == WHOLE_TEXT else field_at(record, path), each)
        return fields

    data = data_in(result)
    is_text = check.found.keys() == {WHOLE_TEXT}
    envelope = {} if is_text else _envelope(data, check)
    has_failed = any(_reports_failure(*each) for each in envelope.items())
    if isinstance(check.absent, dict) and all(compared(data, check.absent, _equals).values()):
        expected = {name for path in check.absent for name in path.split(".")}
        if WHOLE_TEXT in check.absent or not any(_reports_failure(n, envelope[n]) for n in envelope.keys() - expected):
            return None
    records = None if has_failed else ([{}] if result.get("content") else None) if is_text else _records(result, check)
    comparisons = [compared(record, check.found, _contains if check.contains else _equals) for record in records or ()]
    for record, fields in zip(records or (), comparisons, strict=True):
        if all(fields.values()):
            return record if isinstance(record, dict) and record else {"found_by": check.tool}
    if records is not None and not any(each and _MORE.fullmatch(name) for name, each in envelope.items()):
        is_listed = bool(records) and not is_text and isinstance(field_at(data, check.at), list)
        pairs = zip(records, comparisons, strict=True)
        if all(_is_another(record, fields, check, operation, is_listed=is_listed) for record, fields in pairs):
            return None
    if says_absent and not any(any(fields.values()) for fields in comparisons):  # Else the words are a record's own.
        return None
    raise McpError(f"The result of {check.tool} shows neither the effect nor its absence. See the check's `absent`.")


def _envelope(data: Any, check: Check) -> Json:
    """Returns the fields on the way to the records, and those of a lone record, that the check does not read."""
    steps, fields = check.at.split(".") if check.at else [], dict[str, Any]()
    for depth in range(len(steps) + 1):
        with contextlib.suppress(LookupError):
            if isinstance(held := field_at(data, ".".join(steps[:depth])), dict):
                read = steps[depth : depth + 1] or [path.partition(".")[0] for path in check.found]
                fields |= {name: each for name, each in held.items() if name not in read and not fields.get(name)}
    return fields


def _reports_failure(name: str, value: Any) -> bool:
    if name in ("ok", "success", "status"):
        return value is False or value == "error"
    return bool(value and _FAILURE.fullmatch(name))


def _records(result: Json, check: Check) -> list[Any] | None:
    """Returns the records, or None if the result has no place for them. A null says "none" only if it stands alone."""
    data = data_in(result)
    try:
        held = field_at(data, check.at)
    except LookupError:
        return None
    if held is not None:
        return held if isinstance(held, list) else [held]
    while isinstance(data, dict) and len(data) == 1:
        (data,) = data.values()
    return [] if data is None and (result.get("content") or result.get("structuredContent")) else None


def _contains(value: Any, wanted: Any) -> bool:
    """Returns whether a text holds a text, or each of a list of them. To hold an empty one shows nothing."""
    parts = list(map(text_of, wanted if isinstance(wanted, list) else [wanted]))
    return bool(parts) and isinstance(value, str) and all(part and part in value for part in parts)


def _equals(value: Any, wanted: Any) -> bool:
    """As in a key, 1042 is "1042"."""
    return value == wanted if type(value) is type(wanted) else text_of(_whole(value)) == text_of(_whole(wanted))


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_another(
    record: Any, fields: Mapping[str, bool | None], check: Check, operation: Operation, *, is_listed: bool
) -> bool:
    """Returns whether a record that does not match is another effect: not an error, nor this one while pending."""
    by_id = [path for path, each in check.found.items() if each == OPERATION_ID]
    if any(fields[path] is None for path in by_id or fields):
        return False
    values = [field_at(record, path) for path in by_id or fields if path != WHOLE_TEXT and not fields[path]]
    if any(each in (None, "") for each in values):
        return False
    if not by_id or (by_id == [WHOLE_TEXT] and not fields[WHOLE_TEXT]):
        return check.mismatch == "absent"
    ids = [text_of(each).strip().lower() for each in values]
    is_ours = any(fields[path] for path in by_id) or any(
        operation.id.startswith(each) or operation.id in each for each in ids
    )
    return not is_ours and (is_listed or all("op_" in each for each in ids))
