"""What a type annotation says about the values that it allows."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from types import UnionType
from typing import Any, Final, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import pydantic

SECRETS: Final = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
_SERIALIZERS: Final = (pydantic.PlainSerializer, pydantic.WrapSerializer)


class Place(NamedTuple):
    """A parameter or a field, with the containers in it."""

    mixes_numbers: bool = False
    """A Decimal here may as well come as an int or a float."""
    lookalikes: frozenset[type] = frozenset()
    """The classes of a union that their JSON does not tell apart."""
    record: type | None = None
    """The model or dataclass here, unless a value could be something else and have the same fields."""


class Member(NamedTuple):
    name: str
    alias: str
    place: Place
    is_excluded: bool


def place_of(hint: Any) -> Place:
    parts = list(_parts(hint, enters_records=False))
    unions = [get_args(each) for each in parts if get_origin(each) in (Union, UnionType)]
    options = [[part for each in union for part in _parts(each, enters_records=False)] for union in unions]
    is_open = Decimal not in parts or Any in parts
    mixes = is_open or any(Decimal in each and (int in each or float in each) for each in options)
    lookalikes: set[type] = set()
    for each in options:
        hints = {kind: _hints(kind) for kind in each if is_record(kind)}
        shapes = {kind: frozenset(own) for kind, own in hints.items() if not any(map(_is_literal, own.values()))}
        counts = Counter(shapes.values())
        lookalikes |= {kind for kind, shape in shapes.items() if counts[shape] > 1}
    records = [each for each in parts if is_record(each)]
    has_choice = any(len(union) - (type(None) in union) > 1 for union in unions)
    return Place(mixes, frozenset(lookalikes), records[0] if len(records) == 1 and not has_choice else None)


def _is_literal(hint: Any) -> bool:
    return get_origin(hint) is Literal


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (issubclass(kind, pydantic.BaseModel) or dataclasses.is_dataclass(kind))


@functools.lru_cache(maxsize=1024)
def members_of(kind: type) -> list[Member]:
    """Returns the fields of a model or a dataclass."""
    if (fields := getattr(kind, "__pydantic_fields__", None)) is None:
        hints = _hints(kind)
        return [Member(f.name, f.name, place_of(hints.get(f.name, Any)), False) for f in dataclasses.fields(kind)]
    return [
        Member(name, field.serialization_alias or name, place_of(field.annotation), bool(field.exclude))
        for name, field in fields.items()
    ]


@functools.lru_cache(maxsize=1024)
def serializes_itself(kind: type) -> bool:
    """Returns whether a model or a dataclass has a say in its JSON, and so may leave something out."""
    decorators, fields = getattr(kind, "__pydantic_decorators__", None), getattr(kind, "__pydantic_fields__", {})
    parts = [part for hint in _hints(kind).values() for part in _parts(hint, enters_records=False)]
    parts += [part for field in fields.values() for part in field.metadata]
    return bool(
        (decorators and (decorators.field_serializers or decorators.model_serializers))
        or getattr(kind, "model_config", {}).get("json_encoders")
        or any(field.exclude or getattr(field, "exclude_if", None) for field in fields.values())
        or any(isinstance(part, _SERIALIZERS) for part in parts)
    )


def allows_secrets(hint: Any) -> bool:
    return any(isinstance(each, type) and issubclass(each, SECRETS) for each in _parts(hint, enters_records=True))


def _parts(hint: Any, *, enters_records: bool) -> Iterator[Any]:
    """Yields the annotation, and every type and piece of metadata in it."""
    waiting, seen = [hint], {}
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen[id(part)] = part
        yield part
        waiting += [*get_args(part), *filter(None, [get_origin(part)])]
        if isinstance(part, type):
            has_fields = enters_records if is_record(part) else issubclass(part, dict | tuple)
            waiting += _hints(part).values() if has_fields else ()
        else:  # A type alias, or a NewType.
            waiting += [getattr(part, name) for name in ("__value__", "__supertype__") if hasattr(part, name)]


def _hints(kind: type) -> dict[str, Any]:
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        return {name: field.annotation for name, field in fields.items()}
    try:
        return get_type_hints(kind, include_extras=True)
    except NameError:  # It names a class that is local to a function.
        return dict(kind.__annotations__)
