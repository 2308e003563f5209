"""Tells a server's own words from a call's arguments that it repeats. A model chose those, so they prove nothing."""

import re
from collections.abc import Iterator
from typing import Any, Final

from runfold.workflows.mcp.results import parsed

_PREFIX: Final = re.compile(r"\s*(?:Error executing tool \S+: |MCP error -?\d+: |Error: )")
"""What the official servers put before an error's message."""


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(each)
    else:
        yield " ".join(str(value).casefold().split())


def may_be_echo(sign: str, arguments: Any) -> bool:
    """Returns whether an argument holds the sign, or its first words."""
    (wanted,) = _texts_in(sign)
    return any(wanted in each or wanted.startswith(f"{each} ") for each in _texts_in(arguments))


def begins_error(sign: str, text: str, arguments: Any) -> bool:
    """Returns whether the server began its error with the sign, or in JSON a field of it or of its `error`."""
    starts = [text.lstrip()]
    while (prefix := _PREFIX.match(starts[-1])) and len(starts) < 4:
        starts.append(starts[-1][prefix.end() :])
    if isinstance(data := parsed(starts[-1]), dict):
        inner = data["error"] if isinstance(data.get("error"), dict) else {}
        starts += [each for each in (*data.values(), *inner.values()) if isinstance(each, str)]
    return any(each.startswith(sign) for each in starts) and not may_be_echo(sign, arguments)
