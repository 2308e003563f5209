"""Tells that two calls are one, though a parameter that both leave at its default exists in only one's code.

A call's digest covers every value, so that a changed default makes another call. Its short digests are those that it
would have in code that lacks some of those parameters. They are stored with it, since older code cannot work them out.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Final

import pydantic
from pydantic_core import PydanticUndefined

from runfold.workflows.arguments.canonical_json import CanonicalEncoder
from runfold.workflows.arguments.type_hints import Place, members_of

Path = tuple[str | None, ...]
"""Leads to a parameter, or to a field inside one. None stands for every item of a list, or value of a dict."""

MAX_SHORT_DIGESTS: Final = 31
MAX_SLOW_SHORT_DIGESTS: Final = 2
"""For arguments with a secret, whose hash is slow."""
_EMPTY: Final = (list, dict, set, frozenset, tuple)


def always_at_default(seen: Iterable[tuple[Path, bool]]) -> tuple[Path, ...]:
    """Returns the paths at which every value is at its default, in the order they are declared."""
    found: dict[Path, bool] = {}
    for path, is_default in seen:
        found[path] = is_default and found.get(path, True)
    return tuple(path for path, is_default in found.items() if is_default)


def fields_in(value: Any, place: Place, path: Path) -> Iterator[tuple[Path, bool]]:
    """Yields each field of the models in a value, and whether it is at its default."""
    if place.record is None:
        return
    if type(value) is place.record:
        kind: type = place.record
        for name, alias, inner, is_excluded in members_of(kind):
            each = getattr(value, name, None)
            here = path if getattr(value, "__pydantic_root_model__", False) else (*path, alias)
            if not is_excluded:  # That may lead back to its owner.
                yield from fields_in(each, inner, here)
            if here != path:
                yield here, is_default(each, kind, name, inner)
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from fields_in(each, place, (*path, None))


def is_default(value: Any, kind: Any, name: str, place: Place) -> bool:
    """Returns whether a field has its default. Of those that a factory makes, only an empty collection is constant."""
    field = (getattr(kind, "__pydantic_fields__", None) or kind.__dataclass_fields__)[name]
    default = field.default_factory() if field.default_factory in _EMPTY else field.default
    if default is PydanticUndefined or default is dataclasses.MISSING:
        return False
    # Not by ==, in which True is 1, and a class may leave fields out.
    one, other = (CanonicalEncoder().spell(each, place, functools.partial(id, each)) for each in (value, default))
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def left_out(given: Any, paths: Iterable[Path]) -> tuple[Path, ...]:
    """Returns the paths for which the caller is not known to have given a value."""
    return tuple(path for path in paths if not _is_given(given, path))


def _is_given(given: Any, path: Path) -> bool:
    if not path:
        return True
    if isinstance(given, pydantic.RootModel):
        return _is_given(given.root, path)
    if isinstance(given, pydantic.BaseModel):
        members = members_of(type(given))
        given = {each.alias: getattr(given, each.name) for each in members if each.name in given.model_fields_set}
    if path[0] is not None:
        return isinstance(given, Mapping) and path[0] in given and _is_given(given[path[0]], path[1:])
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple | Set) else ()
    return all(_is_given(each, path[1:]) for each in items) and bool(items)


def choices(paths: Sequence[Path], limit: int) -> Iterator[tuple[Path, ...]]:
    """Yields the paths that other code may lack, the likeliest choices first. The very first is all of them."""
    last_few = (tuple(paths[-count:]) for count in range(1, min(len(paths), limit // 4 + 1) + 1))
    any_few = (each for count in range(1, len(paths)) for each in itertools.combinations(paths[::-1], count))
    chosen: set[frozenset[Path]] = set()
    for choice in itertools.chain([tuple(paths)], last_few, any_few):
        if not choice or len(chosen) == limit:
            return
        if frozenset(choice) not in chosen:
            chosen.add(frozenset(choice))
            yield choice


def without(plain: Any, paths: Sequence[Path]) -> Any:
    if not paths or not isinstance(plain, dict | list):
        return plain
    in_each = [path[1:] for path in paths if path[0] is None]
    if isinstance(plain, list):
        return [without(each, in_each) for each in plain]
    return {
        name: without(each, in_each + [path[1:] for path in paths if path[0] == name])
        for name, each in plain.items()
        if (name,) not in paths
    }
