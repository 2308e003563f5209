"""An allowance from the command line, and an application that is already running in another process."""

import select
import subprocess
import time

from runfold.testing import Reply
from tests.forked import Forked
from tests.ops.quarantine.scene import EMBEDDED, FLAGS, reply_with

APPLICATION = """
import sys
from runfold import Ledger, UnknownEventError

with Ledger() as ledger, ledger.http_client() as client:
    for line in sys.stdin:
        try:
            with ledger.run("refunds", consequential=True):
                client.post(sys.argv[1] + "/v1/responses", json={"model": "m", "input": "hi", "stream": True})
            print("passed", flush=True)
        except UnknownEventError:
            print("stopped", flush=True)
"""
TRIES, PAUSE_S = 20, 0.25


def test_it_reaches_a_running_application_within_seconds_and_so_does_its_end(scene, cli, tmp_path, monkeypatch):
    with Forked(
        APPLICATION, scene.provider.url, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as application:

        def comes_to(wanted):
            for _ in range(TRIES):
                scene.provider.script(reply_with(scene.type))
                print(file=application.stdin, flush=True)
                assert select.select([application.stdout], [], [], 60)[0]
                if application.stdout.readline().strip() == wanted:
                    return True
                time.sleep(PAUSE_S)
            return False

        if scene.worker:  # On Kafka the operator is at another machine.
            monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / "operator"))
        assert comes_to("stopped")
        cli("quarantine", "allow", scene.type, *FLAGS)
        assert comes_to("passed")
        listed = {each["type"]: (each["actor"], each["reason"]) for each in cli.json("quarantine", "allowances")}
        assert listed[scene.type] == (FLAGS[1], FLAGS[3])
        cli("quarantine", "disallow", scene.type, *FLAGS)
        assert comes_to("stopped")


@EMBEDDED
def test_it_frees_no_run_that_was_stopped_before(scene, cli):
    scene.stop()
    scene.provider.script(Reply("Hi"))

    assert "release --type" in cli("quarantine", "allow", scene.type, *FLAGS).stderr

    assert not scene.refund()
    assert scene.reads() == ("failed", "unknown_event")
    assert "no allowance for 'other'" in cli("quarantine", "disallow", "other", *FLAGS, exits=1).stderr


def test_where_there_is_no_ledger_nothing_is_allowed_or_created(cli, tmp_path):
    assert "There is no ledger" in cli("quarantine", "allow", "novel", *FLAGS, exits=1).stderr
    assert list(tmp_path.iterdir()) == []
