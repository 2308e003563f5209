"""Reads the TOML files that people write. A mistake gets its file, its field and a remedy."""

import codecs
import contextlib
import difflib
import hashlib
import itertools
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from runfold.schemas import RunfoldError

MAX_FILE_BYTES: Final = 1 << 20
_MOST_SHOWN: Final = 10

TomlFault = Literal["access", "encoding", "syntax", "size"]

_REMEDIES: Final[dict[TomlFault, str]] = {
    "access": "Check the path.",
    "encoding": "Save it as UTF-8.",
    "syntax": "Write NAME = VALUE with plain spaces, put text in straight quotes, and give each name once.",
    "size": "Keep long content in files of its own.",
}


class TomlError(Exception):
    """A file cannot be read as TOML. `problem` is a phrase to follow the file's name, such as "is not UTF-8"."""

    def __init__(self, fault: TomlFault, problem: str) -> None:
        super().__init__(problem)
        self.fault, self.problem = fault, problem


class Mistake(NamedTuple):
    field: str
    """Such as targets.claude.model, or empty if it is about the whole file."""
    problem: str
    remedy: str


class FileError(RunfoldError, ValueError):
    """A file cannot be used as it is."""

    def __init__(self, path: str | os.PathLike[str], *mistakes: Mistake) -> None:
        self.path, self.mistakes = Path(path), mistakes
        said = [f"{each.field}{': ' * bool(each.field)}{each.problem} {each.remedy}" for each in mistakes]
        more = [f"There are {len(said) - _MOST_SHOWN:,} more."] if len(said) > _MOST_SHOWN else []
        super().__init__(f"{path}: {' '.join(said[:_MOST_SHOWN] + more)}")


class Table(BaseModel):
    """A table of a TOML file. A validator's ValueError says the problem, and then the remedy."""

    model_config = ConfigDict(frozen=True, extra="forbid")


_Table = TypeVar("_Table", bound=Table)


def load_toml(path: Path) -> dict[str, Any]:
    """Returns the file's document. Raises TomlError, which leaves the remedy to the caller."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) <= MAX_FILE_BYTES:
            return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise TomlError("access", f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TomlError("encoding", "is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise TomlError("syntax", f"is not TOML: {error}") from None
    raise TomlError("size", f"is over {MAX_FILE_BYTES:,} bytes")


def read_toml(path: Path) -> dict[str, Any]:
    """Returns the file's document. Raises FileError, with a remedy that suits any file."""
    try:
        return load_toml(path)
    except TomlError as error:
        raise FileError(path, Mistake("", f"It {error.problem}.", _REMEDIES[error.fault])) from None


def file_at(path: str | os.PathLike[str], name: str) -> Path:
    """Returns the path, or if that is a folder, its file of that name."""
    return Path(path, name) if Path(path).is_dir() else Path(path)


def read_field(path: Path, name: str) -> str:
    """Returns the text of one top-level field, whatever is wrong with the file's other lines, or raises FileError."""
    try:
        document = read_toml(path)
    except FileError:
        if not (document := _lines_of_field(path, name)):
            raise
    if not (value := document.get(name)) or not isinstance(value, str):
        problem = "It is missing." if value is None else f"It is {value!r:.80}."
        raise FileError(path, Mistake(name, problem, f'Write {name} = "NAME" above the first table.'))
    return value


def _lines_of_field(path: Path, name: str) -> dict[str, Any]:
    """Parses only the field's lines above the first table. Two that differ, as after a bad merge, give nothing."""
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        lines = map(bytes.strip, file.read(MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8).splitlines())
        above = itertools.takewhile(lambda line: not line.startswith(b"["), lines)
        own = {line for line in above if line.partition(b"=")[0].strip(b" \t\"'") == name.encode()}
        return tomllib.loads(b"\n".join(own).decode())
    return {}


def checked(kind: type[_Table], document: Mapping[str, Any], path: Path, **context: Any) -> _Table:
    """Returns the document as that table, or raises FileError.

    Validators find the file's folder in their context, as `folder`, beside what is given.
    """
    try:
        return kind.model_validate(document, context={"folder": path.parent, **context})
    except ValidationError as error:
        raise FileError(path, *(_mistake(kind, each) for each in error.errors())) from None


def choices(wrong: object, known: Iterable[str]) -> str:
    """Returns a remedy for a name that is not among the known ones."""
    names = list(known)
    close = difflib.get_close_matches(str(wrong).lower()[:100], names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(names)}."


def digest(value: object) -> str:
    """Returns a digest of what was parsed, so that line ends, comments and the order of keys change no version."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _mistake(kind: type[Table], error: ErrorDetails) -> Mistake:
    field = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    match error["type"]:
        case "missing":
            return Mistake(field, "It is missing.", "Add it.")
        case "extra_forbidden":
            known = _names_at(kind, error["loc"][:-1])
            return Mistake(
                field, "There is no such field.", choices(error["loc"][-1], known) if known else "Remove it."
            )
        case "value_error":
            problem, _, remedy = error["msg"].removeprefix("Value error, ").partition(". ")
            return Mistake(field, problem.rstrip(".") + ".", remedy or "Change it.")
        case "literal_error" | "enum":
            known = re.findall(r"'(.*?)'", error.get("ctx", {}).get("expected", ""))
            if known:
                return Mistake(field, f"It is {error['input']!r:.80}.", choices(error["input"], known))
        case "model_type" | "dict_type":
            known = _names_at(kind, error["loc"])
            remedy = f"Make it a table with the fields {', '.join(known)}." if known else "Make it a table."
            return Mistake(field, f"It is {error['input']!r:.80}.", remedy)
        case "list_type" | "tuple_type" | "frozen_set_type":
            return Mistake(field, f"It is {error['input']!r:.80}.", "Make it a list, between [ and ].")
        case "string_type" if not isinstance(error["input"], list | dict):
            return Mistake(field, f"It is {error['input']!s:.80}, which is no text.", "Put it in quotes.")
        case "int_type" | "float_type" | "bool_type" if isinstance(error["input"], str):
            wanted = "true or false" if error["type"] == "bool_type" else "a number"
            return Mistake(field, f"It is {error['input']!r:.80}.", f"Write {wanted}, without quotes.")
    return Mistake(field, f"It is {error['input']!r:.80}.", error["msg"].replace("Input should", "It should") + ".")


def _names_at(kind: type[Table], place: Sequence[str | int]) -> list[str]:
    """Returns the fields of the table at that place in the file."""
    root = kind.model_json_schema()

    def tables(node: Any) -> list[dict[str, Any]]:
        if not isinstance(node, dict):
            return []
        if "$ref" in node:
            return tables(root["$defs"][node["$ref"].rpartition("/")[2]])
        branches = [*node.get("anyOf", ()), *node.get("oneOf", ())]
        return [each for branch in branches for each in tables(branch)] or [node]

    nodes = tables(root)
    for part in place:
        inner = (n.get("properties", {}).get(part) or n.get("items") or n.get("additionalProperties") for n in nodes)
        nodes = [each for node in inner for each in tables(node)]
    return sorted({name for node in nodes for name in node.get("properties", ())})
