"""The official Node SDKs of OpenAI and Anthropic, through the gateway."""

import json
import subprocess

import pytest

from runfold.testing import UNKNOWN_TYPE, Reply
from tests.server.npm import installed


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return installed("node", tmp_path_factory) / "calls.mjs"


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
