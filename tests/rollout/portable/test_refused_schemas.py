import jsonschema
import pytest

from runfold.producers.adapters.portable.strictness import (
    beyond_anthropic,
    beyond_anthropic_tools,
    beyond_gemini,
    beyond_openai,
    beyond_openai_tools,
    closed,
    for_gemini,
)

TEXT = {"type": "string"}


def record(required=True, **properties):
    return closed({"type": "object", "properties": properties, "required": list(properties) if required else []})


def many(count, member, required=True):
    return record(required, **{f"p{number}": member for number in range(count)})


def choice(count, width=1):
    return {"type": "string", "enum": [f"{number:0{width}}" for number in range(count)]}


def all_of(*parts):
    return {**record(a=TEXT), "properties": {"a": {"allOf": list(parts)}}, "$defs": {"T": TEXT}}


@pytest.mark.parametrize(
    ("taken", "refused", "words"),
    [
        (many(24, TEXT, required=False), many(25, TEXT, required=False), "25 optional properties"),
        (many(16, {"type": ["string", "null"]}), many(17, {"anyOf": [TEXT, {"type": "null"}]}), "17 properties"),
        (many(2, many(12, TEXT, required=False)), many(2, many(13, TEXT, required=False)), "26 optional"),
        (record(a={"enum": [1, "x", None]}), record(a={"enum": [[1]]}), "array in enum"),
        (record(a={"const": 1}), record(a={"const": {"x": 1}}), "enum or const"),
        (record(a={"anyOf": [TEXT], "title": "A"}), record(a={"anyOf": [TEXT], **TEXT}), "beside anyOf"),
        (all_of(TEXT, TEXT), all_of(TEXT, {"type": "integer"}), "different types"),
        (all_of({"$ref": "#/$defs/T"}), all_of({"$ref": "#/$defs/T"}, TEXT), "among several"),
    ],
)
def test_anthropic_s_rules_at_their_edges(taken, refused, words):
    assert beyond_anthropic(taken) == []
    assert [words in each for each in beyond_anthropic(refused)] == [True]


@pytest.mark.parametrize(
    ("pattern", "openai", "anthropic"),
    [
        (r"^(?:a|b)+\d{2,3}$", False, False),
        (r"\\b[(?=\b]\(\?!", False, False),
        (r"a(?=b)", True, True),
        (r"(?<!a)b", True, True),
        (r"(a)\1", True, True),
        (r"a\B", False, True),
    ],
)
def test_patterns(pattern, openai, anthropic):
    schema = record(a={**TEXT, "pattern": pattern})
    assert (bool(beyond_openai(schema)), bool(beyond_anthropic(schema))) == (openai, anthropic)


@pytest.mark.parametrize(
    ("taken", "refused", "words"),
    [
        (many(2, choice(500)), record(a=choice(500), b=choice(501)), "1,001 enum values"),
        (record(a=choice(250, 100)), record(a=choice(251, 60)), "15,060 characters in the enum"),
        (many(5000, TEXT), many(5001, TEXT), "5,001 properties"),
        (record(a={"const": "x" * 119_999}), record(a={"const": "x" * 120_000}), "120,001 characters"),
    ],
)
def test_openai_s_limits_at_their_edges(taken, refused, words):
    assert beyond_openai(taken) == []
    assert [words in each for each in beyond_openai(refused)] == [True]


def test_gemini_takes_recursion_only_through_an_optional_property():
    def tree(required):
        node = record(required, children={"type": "array", "items": {"$ref": "#/$defs/Node"}})
        return record(root={"$ref": "#/$defs/Node"}) | {"$defs": {"Node": node}}

    assert beyond_gemini(tree(required=False)) == []
    assert beyond_gemini(tree(required=True)) == ["recursion at #/$defs/Node, through required properties only"]


def test_a_described_reference_is_rewritten_for_gemini_without_loosening():
    schema = record(a={"$ref": "#/$defs/T", "description": "A."}, b={"$ref": "#/$defs/T"}) | {"$defs": {"T": TEXT}}
    sent = for_gemini(schema)
    assert sent["properties"] == {
        "a": {"description": "A.", "anyOf": [{"$ref": "#/$defs/T"}]},
        "b": {"$ref": "#/$defs/T"},
    }
    assert not jsonschema.Draft202012Validator(sent).is_valid({"a": 1, "b": "x"})


def test_tools():
    assert beyond_openai_tools(record(a={"type": "array", "items": {}})) == []
    assert beyond_openai_tools(record(a={"type": ["array", "null"]})) == ["an array without items at #/properties/a"]
    assert beyond_anthropic_tools(record(**{"a.b-c_1": TEXT})) == []
    assert ["'ids[]'" in each for each in beyond_anthropic_tools(record(**{"ids[]": TEXT}))] == [True]
