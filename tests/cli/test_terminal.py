"""Recorded text stays text, and tables fit."""

import json
import re
import uuid

import pytest

from runfold.testing import Reply, ToolCall, WebSearch
from tests.forked import new_interpreter

HOSTILE = "[red]a[/nope] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \r\x08 \u202eb\u2066"
SHOWN = r"[red]a[/nope] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \r\x08 \u202eb\u2066"
STYLE = re.compile(r"\x1b\[[0-9;]*m")


@pytest.mark.parametrize(
    "command", [["runs"], ["show", HOSTILE], ["tail", "--no-follow"], ["quarantine", "list"]], ids=lambda each: each[0]
)
def test_nothing_recorded_takes_effect(cli, record, command):
    search, tool = WebSearch(HOSTILE, title=HOSTILE), ToolCall(HOSTILE, {"x": HOSTILE})
    reply = Reply(HOSTILE, search=search, tool_calls=[tool], model=HOSTILE, unknown="event")
    record(HOSTILE, reply, workflow=HOSTILE, tenant=HOSTILE, labels={HOSTILE: HOSTILE})

    received = cli.terminal(*command, columns=500)

    assert STYLE.search(received)
    assert SHOWN in received
    assert STYLE.sub("", received).replace("\n", "").isprintable()
    assert cli(*command, "--json").stdout.replace("\n", "").isprintable()


def test_nor_in_an_error(cli):
    assert cli("ingest", HOSTILE.replace("/", ""), exits=1).stderr.rstrip("\n").isprintable()


def test_a_models_text_cannot_pass_for_a_field(cli, record):
    record("r", Reply("Done.\n  state      completed", cut=True))

    states = [line.split()[1] for line in cli("show", "r").stdout.splitlines() if line.split()[:1] == ["state"]]

    assert states == ["incomplete", "incomplete"]


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "é 猫 \\ud83d"), ("ascii", r"\xe9 \u732b \ud83d")])
def test_any_text_on_any_stdout(cli, record, encoding, shown):
    record("r", Reply("é 猫 \ud83d"))

    assert shown.encode() in cli.process("show", "r", start=new_interpreter, PYTHONIOENCODING=encoding).stdout
    as_json = cli.process("show", "r", "--json", start=new_interpreter, PYTHONIOENCODING=encoding).stdout
    assert json.loads(as_json)["calls"][0]["text"] == "é 猫 \ud83d"


@pytest.mark.parametrize("command", [["runs"], ["quarantine", "list"]], ids=" ".join)
def test_a_table_fits_80_columns_and_cuts_no_id(cli, record, command):
    run_ids = [uuid.uuid4().hex, "order " * 12 + "1"]
    for run_id in run_ids:
        record(run_id, Reply("Hi", unknown="event", cut=True), workflow="a-workflow-with-a-long-name", tenant="acme")

    lines = cli.terminal(*command, NO_COLOR="1").splitlines()
    piped = cli(*command).stdout.splitlines()

    assert max(len(STYLE.sub("", line)) for line in lines) <= 80
    assert all(any(line.startswith(run_id) for line in lines) for run_id in run_ids)
    assert [row.partition("  ")[0] for row in piped] == ["RUN", *reversed(run_ids)]
