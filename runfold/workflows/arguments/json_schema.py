"""Arguments that a JSON Schema describes, held to the same rules as typed ones."""

import contextlib
import inspect
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, Final

import jsonschema
import referencing
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from runfold.schemas.text import well_formed
from runfold.workflows.arguments.canonical_json import MASK, hashed
from runfold.workflows.arguments.defaults import Path, always_at_default, left_out
from runfold.workflows.arguments.signatures import (
    Arguments,
    SchemaMismatchError,
    Signature,
    are_whole,
    compact,
    invalid,
    problems_in,
)
from runfold.workflows.errors import WorkflowError

Schema = dict[str, Any]

MAX_DEPTH: Final = 64
_FOR_EXTRAS: Final = ("additionalProperties", "unevaluatedProperties")
_UUID: Final = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_INSTANT: Final = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)", re.IGNORECASE)


class SchemaSignature(Signature):
    """Checks arguments against a schema. The function takes them by name, and its return type checks the result."""

    def __init__(
        self, function: Callable[..., Any], schema: Mapping[str, Any], ignore: Collection[str], tool: str
    ) -> None:
        super().__init__(function, inspect.signature(function).parameters, tool)
        self.ignored = self.ignored & {*ignore, "self", "cls"}
        try:
            self.schema = json.loads(json.dumps(schema, allow_nan=False))
            if not isinstance(self.schema, dict) or self.schema.setdefault("type", "object") != "object":
                raise ValueError("Its type is not object")
            self.schema.setdefault("properties", {})  # OpenAI refuses an object without them.
            kind = jsonschema.validators.validator_for(self.schema, default=jsonschema.Draft202012Validator)
            kind.check_schema(self.schema)
            root = referencing.Resource.from_contents(self.schema, default_specification=DRAFT202012)
            # A registry that cannot retrieve, since jsonschema's own would fetch a remote $ref.
            registry: referencing.Registry[Any] = referencing.Registry()
            self._resolver, self._validator = registry.resolver_with_root(root), kind(self.schema, registry=registry)
            self._resolve_all(root)
            parts = self._parts(self.schema)
            self.names = list(dict.fromkeys(name for part in parts for name in part.get("properties", ())))
            self.with_secrets = {name for name in self.names if self._allows_secret(_for_member(parts, name))}
        except Unresolvable as error:
            fault = f"Its $ref {error.ref!r:.200} is not within the schema, and none is fetched"
            raise WorkflowError(f"The schema of the tool {tool} cannot be used. {fault}.") from None
        except (jsonschema.SchemaError, ValueError, TypeError, RecursionError) as error:
            fault = error.message if isinstance(error, jsonschema.SchemaError) else str(error)
            raise WorkflowError(f"The schema of the tool {tool} cannot be used. {fault[:200]}.") from None
        self.digest = hashed(compact(self.schema))[:12]

    def _resolve_all(self, resource: referencing.Resource[Any]) -> None:
        if isinstance(resource.contents, dict):
            for keyword in resource.contents.keys() & {"$ref", "$dynamicRef"}:
                self._resolver.lookup(resource.contents[keyword])
        for each in resource.subresources():
            self._resolve_all(each)

    def _fits(self, value: Any, schema: Any) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))

    def _parts(self, schema: Any, fits: Callable[[Any], bool] | None = None) -> list[Schema]:
        """Returns a schema and those that it brings in: all of them, or those that apply to a value that `fits`."""
        parts: dict[int, Schema] = {}
        waiting = [schema]
        for each in waiting:
            if not isinstance(each, dict) or id(each) in parts:
                continue
            parts[id(each)] = each
            if "$ref" in each:
                waiting.append(self._resolver.lookup(each["$ref"]).contents)
            waiting += each.get("allOf", ())
            waiting += filter(fits, [*each.get("anyOf", ()), *each.get("oneOf", ())])
            if "if" in each:
                waiting += map(each.get, ("then", "else") if fits is None else ["then" if fits(each["if"]) else "else"])
        return list(parts.values())

    def _allows_secret(self, schemas: list[Any]) -> bool:
        met: set[int] = set()
        for schema in schemas:
            for part in self._parts(schema):
                if _is_secret(part):
                    return True
                if id(part) not in met:
                    met.add(id(part))
                    inner = [*part.get("properties", {}).values(), part.get("additionalProperties")]
                    schemas += [*inner, *_for_item([part], 0)]
        return False

    def from_model(self, given: Any) -> Arguments:
        return self.from_program(given)

    def from_program(self, given: Mapping[str, Any]) -> Arguments:
        try:
            plain = _plain(given, ())
            if problems := problems_in(self._validator, plain, quotes=not self.with_secrets):
                raise invalid(problems)
            values, shown = self._completed(plain, [self.schema], (), secrets := set[str](), fills=True)
            if values != plain and not self._validator.is_valid(values):  # Its defaults exclude what was given.
                values, shown = self._completed(plain, [self.schema], (), secrets := set[str](), fills=False)
            at_default = always_at_default(self._properties_in(values, [self.schema], ()))
        except (RecursionError, Unresolvable):
            raise invalid("The schema's references lead to no end.") from None
        if not secrets:
            return Arguments(values, compact(values), at_default=at_default, left_out=left_out(plain, at_default))
        return Arguments(
            values,
            compact(shown),
            compact(values),
            self._tool,
            False,
            may_hide=True,
            secrets=frozenset(secrets),
            at_default=at_default,
            left_out=left_out(plain, at_default),
            public=compact(shown),
        )

    def _properties_in(self, value: Any, schemas: list[Any], path: Path) -> Iterator[tuple[Path, bool]]:
        """Yields each property that no choice between schemas decides on, and whether it is at its default."""
        if not isinstance(value, list | dict):
            return
        parts = self._parts({"allOf": schemas}, lambda _: False)
        if isinstance(value, list):
            for number, each in enumerate(value):
                yield from self._properties_in(each, _for_item(parts, number), (*path, None))
            return
        for name in dict.fromkeys(name for part in parts for name in part.get("properties", ()) if name in value):
            yield from self._properties_in(value[name], _for_member(parts, name), (*path, name))
            yield (*path, name), any(compact(each) == compact(value[name]) for each in self._default(parts, name))

    def _completed(
        self, value: Any, schemas: list[Any], path: tuple[object, ...], secrets: set[str], *, fills: bool
    ) -> tuple[Any, Any]:
        """Returns a valid value with its defaults, and the same with its secrets masked. Refuses unknown properties."""
        parts = self._parts({"allOf": schemas}, lambda schema: self._fits(value, schema))
        if isinstance(value, list):
            items = [
                self._completed(each, _for_item(parts, n), (*path, n), secrets, fills=fills)
                for n, each in enumerate(value)
            ]
            return [each for each, _ in items], [each for _, each in items]
        if not isinstance(value, dict):
            if isinstance(value, str) and value and any(map(_is_secret, parts)):
                secrets.add(value)
                return value, MASK
            return value, value
        declared = {name for part in parts for name in part.get("properties", ())}
        if (declared or not path) and not any(
            part.get(each, False) is not False for part in parts for each in _FOR_EXTRAS
        ):
            for name in value:
                if not _for_member(parts, name):
                    raise invalid(f"{_place((*path, name))}There is no such property.")
        defaults = {name: each for name in declared - value.keys() if fills for each in self._default(parts, name)}
        members = {
            name: self._completed(each, _for_member(parts, name), (*path, name), secrets, fills=fills)
            for name, each in (value | dict(sorted(defaults.items()))).items()
        }
        return {name: pair[0] for name, pair in members.items()}, {name: pair[1] for name, pair in members.items()}

    def _default(self, parts: list[Schema], name: str) -> list[Any]:
        """Returns a property's default, if it has one that fits. Many schemas give a string the default null."""
        schema = {"allOf": _for_member(parts, name)}
        defaults = [part["default"] for part in self._parts(schema, lambda _: False) if "default" in part]
        return [_plain(each, ()) for each in defaults[:1] if self._fits(each, schema)]

    def stored(self, text: str | None, digest: str, seal: str | None, short_digests: str | None) -> Arguments | None:
        """Returns stored arguments even if the schema has changed since, so that their write can be reconciled."""
        if text is None or not are_whole(text, digest, seal):
            return None
        values, normal = json.loads(text), None
        with contextlib.suppress(SchemaMismatchError):  # A new default does not make it another call.
            current = self.from_program(values)
            normal = current.normal or current.json
        return Arguments(values, text, normal, known_digest=digest)

    def key_part(self, part: Any) -> Any:
        """Spells a UUID or an instant in one way. The schema has no say, so that no change of it makes a key new."""
        if isinstance(part, list):
            return list(map(self.key_part, part))
        if isinstance(part, dict):
            return {name: self.key_part(each) for name, each in part.items()}
        if isinstance(part, str) and _INSTANT.fullmatch(part):
            with contextlib.suppress(ValueError, OverflowError):
                return datetime.fromisoformat(part.upper()).astimezone(UTC).isoformat().replace("+00:00", "Z")
        return part.lower() if isinstance(part, str) and _UUID.fullmatch(part) else part


def _is_secret(schema: Schema) -> bool:
    return schema.get("format") == "password" or schema.get("writeOnly") is True


def _for_member(parts: list[Schema], name: str) -> list[Any]:
    schemas: list[Any] = []
    for part in parts:
        own = [each for pattern, each in part.get("patternProperties", {}).items() if re.search(pattern, name)]
        own += [part["properties"][name]] if name in part.get("properties", ()) else []
        schemas += own or filter(None, [part.get("additionalProperties")])
    return schemas


def _for_item(parts: list[Schema], index: int) -> list[Any]:
    schemas: list[Any] = []
    for part in parts:
        first, rest = part.get("prefixItems", []), part.get("items")
        if isinstance(rest, list):  # Before the draft of 2020.
            first, rest = rest, part.get("additionalItems")
        schemas.append(first[index] if index < len(first) else rest)
    return [each for each in schemas if each is not None]


def _plain(value: Any, path: tuple[object, ...]) -> Any:
    """Returns a copy of a JSON value in which 1.0 is 1, or refuses what JSON cannot hold."""
    if len(path) > MAX_DEPTH:
        raise invalid(f"They are nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {_plain(name, path): _plain(each, (*path, name)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, (*path, n)) for n, each in enumerate(value)]
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    if value is None or isinstance(value, int) or (isinstance(value, str) and well_formed(value) == value):
        return value
    raise invalid(f"{_place(path)}JSON cannot hold this {type(value).__name__}.")


def _place(path: tuple[object, ...]) -> str:
    return well_formed(".".join(map(str, path)))[:200] + ": " if path else ""
