import json
import signal
import subprocess

import httpx2
import pytest
from typer.testing import CliRunner

from runfold.cli import app
from runfold.replay.playback import Playback
from runfold.testing import Reply
from tests.forked import COMMAND, Forked
from tests.sdks import KEY


@pytest.mark.parametrize(("prompt", "stop", "status"), [("hi", signal.SIGINT, 0), ("\x9b2J", signal.SIGTERM, 1)])
def test_it_prints_the_environment_and_sums_up(ledger, provider, sdks, prompt, stop, status):
    provider.script(Reply("Hello"))
    with ledger.run("w", run_id="r"):
        sdks.call(streamed=False)
    command = [COMMAND, "replay", "r", "--serve"]
    with Forked(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            environment = dict(process.stdout.readline().strip().removeprefix("export ").split("=") for _ in range(8))
            body, key = {"model": "m", "input": prompt, "stream": False}, {"authorization": f"Bearer {KEY}"}
            reply = httpx2.post(environment["OPENAI_BASE_URL"] + "/responses", json=body, headers=key, timeout=60)
        finally:
            process.send_signal(stop)
        out, err = process.communicate()
    assert json.loads(reply.content)["output"][0]["content"][0]["text"] == "Hello"
    assert (process.returncode, "RUNFOLD_REPLAY" in environment) == (status, True)
    assert "Played: 1\n  request 1 (POST /v1/responses)" in out
    assert ('at        $.input\n  recorded  "hi"\n  sent      "\\x9b2J"' in out) == bool(status)
    assert KEY not in out + err
    assert "\x9b" not in out + err


def test_nothing_is_ingested_or_served_during_a_playback(ledger, provider, sdks, monkeypatch):
    provider.script(Reply("Hello"))
    with ledger.run("w", run_id="r"):
        sdks.call()
    with Playback(ledger._runtime, "r") as playback:
        result = CliRunner().invoke(app, ["ingest"], input="{}", env=playback.environment)
        monkeypatch.delattr("uvicorn.Server.run")
        for name in ("RUNFOLD_REPLAY", "OPENAI_BASE_URL"):
            served = CliRunner().invoke(app, ["serve", "--port", "0"], env={name: playback.environment[name]})
            assert (served.exit_code, "A server would keep nothing" in served.output) == (1, True)
    assert (result.exit_code, "Nothing is kept during a playback" in result.output) == (1, True)
