"""What the providers' constrained decoding takes of JSON Schema. No schema is ever loosened to fit."""

import copy
import graphlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

Json = dict[str, Any]

_BY_NAME: Final = ("properties", "$defs", "definitions")
_INLINE: Final = ("items", "prefixItems", "anyOf", "allOf", "oneOf")
_COMMON: Final = frozenset(
    {*_BY_NAME, "items", "anyOf", "type", "enum", "const", "required", "additionalProperties", "$ref", "$schema"}
    | {"title", "description", "format", "pattern", "minItems"}
)
_OPENAI: Final = _COMMON | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems"}
_ANTHROPIC: Final = _COMMON | {"allOf", "default"}
_FORMATS: Final = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_OPENAI_MAX_LEVELS: Final = 10
_LONG_ENUM: Final = 250
_BESIDE_ANY_OF: Final = frozenset({"anyOf", "title", "description", "default", "$defs", "definitions", "$schema"})
_PATTERN_TOKEN: Final = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|\(\?P=", re.DOTALL)
_BACKTRACKING: Final = re.compile(r"\(|\\[1-9k]")
_WORD_BOUNDARY: Final = re.compile(r"\\[bB]")
_ANTHROPIC_KEY: Final = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def nodes(schema: Any, path: str = "#") -> Iterator[tuple[str, Json]]:
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from nodes(each, f"{path}/{index}")
    elif isinstance(schema, dict):
        yield path, schema
        for key in _BY_NAME:
            for name, each in schema[key].items() if isinstance(schema.get(key), dict) else ():
                yield from nodes(each, f"{path}/{key}/{name}")
        for key in _INLINE:
            yield from nodes(schema.get(key), f"{path}/{key}")


def closed(schema: Json) -> Json:
    """Returns a copy in which objects that list their properties allow no others.

    What fits the copy fits the original.
    """
    schema = copy.deepcopy(schema)
    if not any(key in node for _, node in nodes(schema) for key in ("allOf", "oneOf", "not", "if")):
        for _, node in nodes(schema):
            is_listed = "properties" in node and set(node.get("required", ())) <= node["properties"].keys()
            if is_listed and not node.keys() & {"anyOf", "$ref", "patternProperties"}:
                node.setdefault("additionalProperties", False)
    return schema


def beyond_openai(schema: Json) -> list[str]:
    """Returns the reasons why OpenAI's `strict` cannot be set for the schema."""
    found = list(_beyond(schema, _OPENAI, _FORMATS)) + ["anyOf at #"] * ("anyOf" in schema)
    for path, node in nodes(schema):
        if optional := [name for name in node.get("properties", ()) if name not in node.get("required", ())]:
            found.append(f"the optional {', '.join(optional)} at {path}")
        if "$ref" in node and len(node) > 1:
            found.append(f"a keyword beside $ref at {path}")
        if path.count("/properties/") > _OPENAI_MAX_LEVELS:
            found.append(f"more than {_OPENAI_MAX_LEVELS} levels at {path}")
        if len(values := node.get("enum", ())) > _LONG_ENUM:
            found += _over(15_000, _length(values), f"characters in the enum at {path}")
    every = [node for _, node in nodes(schema)]
    names = [name for node in every for key in _BY_NAME for name in node.get(key, ())]
    listed = [value for node in every for value in node.get("enum", ())]
    return [
        *found,
        *beyond_openai_tools(schema),
        *_over(5000, sum(len(node.get("properties", ())) for node in every), "properties"),
        *_over(1000, len(listed), "enum values"),
        *_over(120_000, _length([*names, *listed, *(node.get("const") for node in every)]), "characters of names"),
    ]


def beyond_openai_tools(parameters: Json) -> list[str]:
    """Returns the reasons why OpenAI refuses a function's parameters, even without `strict`."""
    bare = (path for path, node in nodes(parameters) if "array" in _types(node) and "items" not in node)
    return [f"an array without items at {path}" for path in bare]


def beyond_anthropic(schema: Json) -> list[str]:
    """Returns the reasons why Anthropic would refuse the schema."""
    found = list(_beyond(schema, _ANTHROPIC, (*_FORMATS, "uri")))
    optional = unions = 0
    for path, node in nodes(schema):
        properties, parts = node.get("properties", {}), [_table(each) for each in node.get("allOf", ())]
        optional += len(properties.keys() - set(node.get("required", ())))
        unions += sum("anyOf" in each or len(_types(each)) > 1 for each in map(_table, properties.values()))
        values, typed = [*node.get("enum", ()), node.get("const")], [_types(each) for each in parts if "type" in each]
        refused = {
            "minItems above 1": node.get("minItems", 0) > 1,
            "a word boundary in the pattern": _pattern_has(node, _WORD_BOUNDARY),
            "an object or array in enum or const": any(isinstance(each, dict | list) for each in values),
            "a keyword beside anyOf": "anyOf" in node and node.keys() - _BESIDE_ANY_OF,
            "allOf of different types": typed and not set.intersection(*typed),
            "allOf with a $ref, anyOf or allOf among several schemas": parts[1:]
            and any(each.keys() & {"$ref", "anyOf", "allOf"} for each in parts),
        }
        found += [f"{what} at {path}" for what, has_it in refused.items() if has_it]
    found += _over(24, optional, "optional properties") + _over(16, unions, "properties of several types or nullable")
    return found + _recursion(nodes(schema))


def beyond_anthropic_tools(parameters: Json) -> list[str]:
    """Returns the reasons why Anthropic refuses a tool's parameters."""
    odd = (name for name in parameters.get("properties", ()) if not _ANTHROPIC_KEY.fullmatch(name))
    return [f"the name {name!r:.80}, which is not up to 64 of A-Z, a-z, 0-9, _, - and dots" for name in odd]


def beyond_gemini(schema: Json) -> list[str]:
    """Returns the reasons why Gemini would refuse the schema. It unrolls a cycle only through an optional property."""
    optional = tuple(
        f"{path}/properties/{name}/"
        for path, node in nodes(schema)
        for name in node.get("properties", {}).keys() - set(node.get("required", ()))
    )
    required = ((path, node) for path, node in nodes(schema) if not f"{path}/".startswith(optional))
    return [f"{each}, through required properties only" for each in _recursion(required)]


def for_gemini(schema: Json) -> Json:
    """Returns an equivalent schema in which no `$ref` has other keywords beside it, which Gemini does not allow."""
    schema = copy.deepcopy(schema)
    for _, node in list(nodes(schema)):
        if "$ref" in node and "anyOf" not in node and not all(key.startswith("$") for key in node):
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return schema


def _recursion(among: Iterable[tuple[str, Json]]) -> list[str]:
    refs = [(path, node["$ref"]) for path, node in among if "$ref" in node]

    def lies_in(path: str, outer: str) -> bool:  # A definition is reached by a reference, and not by lying there.
        return f"{path}/".startswith(f"{outer}/") and not path.startswith((f"{outer}/$defs/", f"{outer}/definitions/"))

    graph = {to: {ref for path, ref in refs if lies_in(path, to)} for to in {to for _, to in refs}}
    try:
        graphlib.TopologicalSorter(dict(sorted(graph.items()))).prepare()
    except graphlib.CycleError as cycle:
        return [f"recursion at {cycle.args[1][0]}"]
    return []


def _over(limit: int, count: int, what: str) -> list[str]:
    return [f"{count:,} {what}, over the limit of {limit:,}"] * (count > limit)


def _length(values: Iterable[Any]) -> int:
    return sum(len(each) for each in values if isinstance(each, str))


def _table(schema: Any) -> Json:
    """Returns a schema as a table. `true` and `false` are schemas too."""
    return schema if isinstance(schema, dict) else {}


def _types(node: Json) -> set[str]:
    return {kind} if isinstance(kind := node.get("type", []), str) else set(kind)


def _pattern_has(node: Json, feature: re.Pattern[str]) -> bool:
    return any(map(feature.match, _PATTERN_TOKEN.findall(node.get("pattern", ""))))


def _beyond(schema: Json, keywords: frozenset[str], formats: tuple[str, ...]) -> Iterator[str]:
    for path, node in nodes(schema):
        yield from (f"{key} at {path}" for key in node if key not in keywords)
        if _pattern_has(node, _BACKTRACKING):
            yield f"a lookaround or a backreference in the pattern at {path}"
        if "object" in _types(node) and node.get("additionalProperties") is not False:
            yield f"an object with free keys at {path}"
        if "format" in node and node["format"] not in formats:
            yield f"the format {node['format']} at {path}"
        if not node.keys() & {"type", "enum", "const", "$ref", "anyOf", "allOf", "oneOf"}:
            yield f"a value of any type at {path}"
        if not node.get("$ref", "#").startswith("#"):
            yield f"a $ref to another document at {path}"
