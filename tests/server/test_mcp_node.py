"""The official TypeScript clients, through `runfold serve`, on the official filesystem server, as in the guide."""

import contextlib
import json
import re
import subprocess

import pytest

from runfold import Ledger
from tests.paths import ROOT
from tests.server.npm import installed
from tests.server.serving import client_of, server_process

PAGE = (ROOT / "docs/guides/mcp-gateway.md").read_text("utf-8")
AGENT, GUEST, ANN = (name * 16 for name in "agz")
TOKENS = f"{AGENT}:writer::editor,{GUEST}:writer::guest,{ANN}:operator::ann"


def code(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[0]


@contextlib.contextmanager
def node_client(app, kind, url, token, run_id):
    headers = json.dumps({"Authorization": f"Bearer {token}", "Runfold-Run": run_id})
    command = ["node", app / "client.mjs", kind, f"{url}/mcp/files", headers]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(name, **arguments):
            print(json.dumps({"name": name, "arguments": arguments}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        call.tools = json.loads(process.stdout.readline())
        yield call
    assert process.returncode == 0


def said(result):
    fields = result["_meta"]["runfold/result"]
    return result.get("isError", False), fields["status"], fields["error"]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return installed("mcp_node", tmp_path_factory)


def test_a_write_is_denied_then_approved_then_repeated_with_one_effect(app, provider, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (app / "mcp.toml").write_text(code("toml"))
    (app / "policy.cedar").write_text(code("cedar"))
    (app / "edit.mjs").write_text(code("ts"))
    settings = {"RUNFOLD_MCP": str(app / "mcp.toml"), "RUNFOLD_POLICY": str(app / "policy.cedar"), "NOTES": str(folder)}

    with server_process(provider.url, RUNFOLD_TOKENS=TOKENS, **settings) as server, Ledger() as ledger:
        operator = client_of(server.url, ANN)
        for kind in ("client", "sdk"):  # The protocol of 2026, and that of 2025.
            (file := folder / f"{kind}.txt").write_text("# Log\n")
            edit = {"path": str(file), "edits": [{"oldText": "# Log", "newText": "# Log\npaid"}]}  # It appends.

            with node_client(app, kind, server.url, GUEST, f"{kind}-guest") as call:
                assert said(call("edit_file", **edit)) == (True, "refused", "denied")
                assert said(call("read_text_file", path=str(file))) == (True, "refused", "denied")
                assert said(call("move_file", source=str(file), destination="x")) == (True, "refused", "unknown_tool")

            with node_client(app, kind, server.url, AGENT, kind) as call:
                assert [tool["name"] for tool in call.tools] == ["read_text_file", "list_directory", "edit_file"]
                waiting = call("edit_file", **edit)
                assert said(waiting) == (True, "waiting_for_approval", "approval_required")
                assert (ledger.wait(kind).state, file.read_text()) == ("waiting_for_approval", "# Log\n")

                grant = {"id": waiting["structuredContent"]["approval_id"], "reason": "Fine."}
                assert client_of(server.url, AGENT).post("/api/approvals/grant", json=grant).status_code == 403
                assert operator.post("/api/approvals/grant", json=grant).status_code == 200
                first, again = call("edit_file", **edit), call("edit_file", **edit)
                read = call("read_text_file", path=str(file))

            assert said(first) == said(again) == (False, "succeeded", None)
            assert "+paid" in first["structuredContent"]["content"]
            assert again["structuredContent"] == json.loads(again["content"][0]["text"]) == first["structuredContent"]
            assert first["content"][0]["text"] == first["structuredContent"]["content"]
            assert [each["_meta"]["runfold/result"]["duplicate"] for each in (first, again)] == [False, True]
            assert file.read_text() == read["structuredContent"]["content"] == "# Log\npaid\n"
            assert (ledger.wait(kind).state, ledger.wait(f"{kind}-guest").reason) == ("completed", "write_denied")

        (file := folder / "log.txt").write_text("# Log\n")
        variables = {"GATEWAY": server.url, "TOKEN": AGENT, "NOTES": str(folder)}
        command = ["env", *(f"{name}={value}" for name, value in variables.items()), "node", app / "edit.mjs"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
            operator.post("/api/approvals/grant", json={"id": example.stdout.readline().split()[-1], "reason": "Fine."})
            assert "+Refunded" in example.stdout.read()
        assert (example.returncode, file.read_text().count("Refunded")) == (0, 1)
        server.terminate()
        server.wait(60)
