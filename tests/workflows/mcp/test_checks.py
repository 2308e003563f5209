"""What a check's result proves."""

import json
from types import SimpleNamespace

import pytest

from runfold.workflows import McpError, Operation
from runfold.workflows.mcp import Check
from runfold.workflows.mcp.checks import effect_in
from runfold.workflows.mcp.signs import begins_error

ARGUMENTS = SimpleNamespace(order="1042", content="new", edits=[{"to": "a"}, {"to": "b"}], nothing="")
OPERATION = Operation("op_1", "refund", None, "1042", ARGUMENTS, 1, 0)
BY_ID, BY_ORDER = {"found": {"reference": "$operation_id"}}, {"found": {"order": "$order"}}
PAID = {"found": {"reference": "$operation_id", "status": "paid"}, "mismatch": "absent"}
FILE = {"found": {".": "$content"}, "absent": "ENOENT", "mismatch": "absent"}
OURS, OTHER = {"reference": "op_1"}, {"reference": "op_2"}


def text(*parts, **more):
    return {"content": [{"type": "text", "text": each} for each in parts], **more}


def data(value):
    return text(json.dumps(value), structuredContent=value)


@pytest.mark.parametrize(
    ("check", "result", "proves"),
    [
        (BY_ID, data(OURS), "effect"),
        (BY_ID, data({"result": [OTHER, OURS]}), "effect"),
        (BY_ID, text(json.dumps(OTHER), json.dumps(OURS)), "effect"),
        (BY_ID | {"at": "page.items"}, data({"page": {"items": [OURS]}}), "effect"),
        (BY_ID, data({"result": None}), "absence"),
        (BY_ID, data({"result": [OTHER]}), "absence"),
        (BY_ID, text("[]"), "absence"),
        (BY_ID, text("null"), "absence"),
        (BY_ID, data(OTHER), "absence"),
        (BY_ID, data({"result": [{"reference": "by hand"}]}), "absence"),
        (BY_ID, text(), "nothing"),
        (BY_ID | {"absent": {".": ""}}, text(), "absence"),
        (BY_ID, text("db down", structuredContent={}), "nothing"),
        *[(BY_ID, data({"said": "db down", "reference": each}), "nothing") for each in (None, "", False, "req-7")],
        *[(BY_ID, data({"result": [{"reference": each}]}), "nothing") for each in (None, "OP_1", "op_", "x op_1")],
        (BY_ID, data(OURS | {"error": "db down"}), "nothing"),
        (BY_ID, data(OURS | {"error": None}), "effect"),
        (BY_ID | {"at": "items"}, data({"items": [], "total": 0, "has_more": False}), "absence"),
        (BY_ID | {"at": "items"}, data({"items": [], "error": "db down"}), "nothing"),
        (BY_ID | {"at": "items"}, data({"items": [], "ok": False}), "nothing"),
        (BY_ID | {"at": "items"}, data({"items": [OTHER], "nextCursor": "2"}), "nothing"),
        (BY_ID | {"at": "refund"}, data({"refund": None}), "absence"),
        (BY_ID | {"at": "refund"}, data({"refund": None, "said": "db down"}), "nothing"),
        (BY_ID | {"absent": {"exists": False}}, data({"exists": False, "error": "db down"}), "nothing"),
        (BY_ID | {"absent": {"error": "not_found"}}, data({"error": "not_found"}), "absence"),
        (BY_ORDER | {"mismatch": "absent"}, data({"order": None}), "nothing"),
        (BY_ORDER | {"mismatch": "absent", "absent": {"order": "null"}}, data({"order": None}), "absence"),
        ({"found": {".": "$operation_id"}, "contains": True}, text("db down"), "nothing"),
        ({"found": {"kind": "$=order"}}, data({"kind": "order"}), "effect"),
        (FILE | {"arguments": {"path": "/ENOENT"}}, text("EACCES: /ENOENT", isError=True), "nothing"),
        (FILE, text(), "nothing"),
        (BY_ID, text("op_1 was not found."), "nothing"),
        (BY_ID, text(""), "nothing"),
        (BY_ID, data({"error": "Try later."}), "nothing"),
        (BY_ID, data({"result": [OTHER, {"id": 3}]}), "nothing"),
        (BY_ID, data(OURS) | {"isError": True}, "nothing"),
        (BY_ID | {"at": "items"}, data({"renamed": []}), "nothing"),
        (BY_ID | {"absent": "not found"}, text("op_1 was not found."), "absence"),
        (BY_ID | {"absent": "not found"}, data(OURS | {"note": "Parcel not found."}), "effect"),
        (BY_ID | {"absent": "not found"}, data(OURS) | text("Parcel not found."), "effect"),
        (PAID | {"absent": "not found"}, data(OURS | {"status": "pending", "note": "not found"}), "nothing"),
        (BY_ID | {"absent": {"exists": False}}, data(OURS | {"exists": False}), "absence"),
        (PAID, data(OURS | {"status": "pending"}), "nothing"),
        (BY_ORDER, data({"order": 1042.0}), "effect"),
        (BY_ORDER, data({"order": "#1042"}), "nothing"),
        (BY_ORDER | {"mismatch": "absent"}, data({"result": [{"order": "7"}]}), "absence"),
        ({"found": {"paid": True}}, data({"paid": 1}), "nothing"),
        ({"found": {"sign": "$$"}}, data({"sign": "$"}), "effect"),
        (FILE, text("new"), "effect"),
        (FILE, text("old"), "absence"),
        (FILE, text("ENOENT: no such file", isError=True), "absence"),
        (FILE, text("EACCES", isError=True), "nothing"),
        ({"found": {".": "$edits.*.to"}, "contains": True}, text("b a"), "effect"),
        ({"found": {".": "$edits.*.to"}, "contains": True}, text("a"), "nothing"),
        ({"found": {".": "$nothing"}, "contains": True}, text("a"), "nothing"),
    ],
)
def test_an_effect_and_its_absence_both_need_proof(check, result, proves):
    try:
        proved = "effect" if effect_in(result, Check(tool="find", **check), OPERATION) else "absence"
    except McpError:
        proved = "nothing"

    assert proved == proves


@pytest.mark.parametrize(
    ("said", "arguments", "proves"),
    [
        ("Card declined: 1042", ["1042"], True),
        ("Error executing tool refund: Card declined", [], True),
        ('{"error": {"message": "Card declined"}}', [], True),
        ("Paid, and could not mail: Card declined", [], False),
        ("Card declined was paid, and not mailed", [{"lines": ["card  DECLINED"]}], False),
        ("Card declined was paid, and not mailed", ["Card", "declined"], False),
    ],
)
def test_only_the_servers_own_first_words_classify_an_error(said, arguments, proves):
    assert begins_error("Card declined", said, arguments) == proves
