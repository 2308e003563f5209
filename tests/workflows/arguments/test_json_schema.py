"""A contract from a JSON Schema."""

import socket

import pytest

from runfold.schemas import Api
from runfold.workflows import ToolRefusedError, WorkflowError, current_operation, tool
from runfold.workflows.arguments.signatures import SchemaMismatchError

LINE = {"type": "object", "properties": {"sku": {"type": "string"}, "count": {"type": "integer", "default": 1}}}
SCHEMA = {
    "type": "object",
    "$defs": {"line": LINE},
    "required": ["order"],
    "properties": {
        "order": {"type": ["string", "number"]},
        "note": {"type": "string", "default": None},
        "notify": {"type": "boolean", "default": True},
        "lines": {"type": "array", "items": {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/line"}]}},
        "labels": {"type": "object"},
        "pin": {"type": "string", "format": "password", "minLength": 4},
    },
}


def refund_with(schema=SCHEMA, paid=None, **terms):
    paid = {} if paid is None else paid

    @tool("write", schema=schema, reconcile=lambda operation: paid.get(operation.id), **{"key": "order"} | terms)
    def refund(**arguments) -> dict[str, int]:
        """Refund an order."""
        paid[current_operation().id] = {"id": len(paid) + 1}
        return paid[current_operation().id]

    return refund


def checked(given, schema=SCHEMA):
    return refund_with(schema).contract.signature.from_model(given)


def test_equal_calls_have_one_spelling():
    short = checked({"order": 7.0, "lines": [{"sku": "a"}, "b"], "labels": {"y": -0.0, "x": [2.0]}})
    long = checked({"labels": {"x": [2], "y": 0}, "lines": [{"count": 1, "sku": "a"}, "b"], "notify": True, "order": 7})

    assert short.json == '{"labels":{"x":[2],"y":0},"lines":[{"count":1,"sku":"a"},"b"],"notify":true,"order":7}'
    assert (short.digest, short.values) == (long.digest, long.values)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1042.0, "1042"),
        ("2026-01-01T01:00:00+01:00", "2026-01-01t00:00:00.000z"),
        ("0E2B7B5C-1111-4222-8333-444455556666", "0e2b7b5c-1111-4222-8333-444455556666"),
    ],
)
def test_spellings_of_a_key_are_one_operation(one, other):
    contract = refund_with().contract

    assert contract.key_of(checked({"order": one})) == contract.key_of(checked({"order": other}))


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "'order' is a required property"),
        ([], "is not of type 'object'"),
        ({"order": True}, "order: True is not of type"),
        ({"order": 1, "force": True}, "force: There is no such property"),
        ({"order": 1, "lines": [{"skew": "a"}]}, "lines.0.skew: There is no such property"),
        ({"order": float("nan")}, "order: JSON cannot hold"),
        ({"order": "\ud800"}, "order: JSON cannot hold"),
        ({"order": 1, "labels": nested(5000)}, "nested more than 64 deep"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(given, problem):
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"pin": {}}}

    with pytest.raises(SchemaMismatchError, match=problem):
        checked(given, schema)


def test_a_schema_can_allow_other_properties_and_its_defaults_never_break_a_call():
    assert checked({"order": 1, "x": 2}, SCHEMA | {"additionalProperties": True}).values["x"] == 2
    assert checked({"order": 1}, SCHEMA | {"maxProperties": 1}).values == {"order": 1}


def test_a_password_counts_but_is_not_recorded():
    one, other = checked({"order": 1, "pin": "4711"}), checked({"order": 1, "pin": "4712"})

    assert (one.values["pin"], "4711" in one.json, one.digest == other.digest) == ("4711", False, False)
    with pytest.raises(SchemaMismatchError, match=r"pin: It does not fit `minLength`\.$"):
        checked({"order": 1, "pin": "471"})
    with pytest.raises(WorkflowError, match="cannot be the secret pin"):
        refund_with(key="pin")


def test_a_remote_reference_is_refused_and_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/order.json"}
        with pytest.raises(WorkflowError, match="none is fetched"):
            refund_with({"properties": {"order": {"items": remote}}})
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("schema", [{"type": "array"}, {"properties": {"order": {"type": "text"}}}, {"x": {1}}])
def test_a_wrong_schema_is_refused(schema):
    with pytest.raises(WorkflowError, match="The schema of the tool refund cannot be used"):
        refund_with(schema)


def test_the_version_follows_the_schema_and_not_its_order():
    schemas = SCHEMA, dict(reversed(SCHEMA.items())), SCHEMA | {"required": []}
    same, reordered, changed = (refund_with(each).contract.version for each in schemas)

    assert same == reordered != changed


@pytest.mark.parametrize("api", Api)
def test_it_renders_for_every_api(api):
    assert repr(SCHEMA) in repr(refund_with().contract.render(api))


def test_a_write_is_sent_once_under_any_schema(ledger, policy_file):
    policy_file.write_text("permit (principal, action, resource);")
    paid, wider = {}, SCHEMA | {"properties": SCHEMA["properties"] | {"reason": {"default": "none"}}}

    with ledger.run("refunds"):
        assert refund_with(SCHEMA, paid)(order=7) == refund_with(wider, paid)(order=7.0) == {"id": 1}
        with pytest.raises(ToolRefusedError, match="other arguments"):
            refund_with(wider, paid)(order="7", reason="Late.")
        with pytest.raises(ToolRefusedError, match="key needs order"):
            refund_with(SCHEMA | {"required": []}, paid)()
