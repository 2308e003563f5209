"""The official Node SDKs of OpenAI and Anthropic, through the gateway."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import infra
from runfold.testing import UNKNOWN_TYPE, Reply
from tests.conftest import skipped_without_server


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).with_name("node"), tmp_path_factory.mktemp("node") / "app")
    with skipped_without_server():
        if not shutil.which("npm"):
            raise infra.ServerUnavailable("Node.js and npm are not installed.")
        installed = subprocess.run(["npm", "ci", "--no-audit", "--ignore-scripts"], cwd=folder, capture_output=True)
        if installed.returncode:
            raise infra.ServerUnavailable(f"npm could not install the SDKs: {installed.stderr[-300:]!r}")
    return folder / "calls.mjs"


def test_they_work_and_fail_closed(script, ledger, provider, gateway):
    def results(*arguments):
        return json.loads(subprocess.run(["node", script, gateway, *arguments], capture_output=True, check=True).stdout)

    provider.responder = lambda request: Reply(["Hel", "lo"], gzip=True)
    well = results("well", "false")
    provider.responder = lambda request: Reply(["Hel", "lo"], unknown="event", after=1)
    stopped = results("stopped", "true")

    assert list(well.values()) == ["Hello"] * 5
    assert {(view.state, view.calls[0].text) for name in well for view in [ledger.wait(f"well-{name}")]} == {
        ("completed", "Hello")
    }
    assert all(said.startswith("raised") and UNKNOWN_TYPE in said for said in stopped.values())
    assert {ledger.wait(f"stopped-{name}").reason for name in stopped} == {"unknown_event"}
    assert len(provider.requests) == 10
