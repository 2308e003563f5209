"""What a check's result proves."""

import json
from types import SimpleNamespace

import pytest

from runfold.workflows import McpError, Operation
from runfold.workflows.mcp import Check
from runfold.workflows.mcp.checks import effect_in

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
        (BY_ID, text(), "absence"),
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
