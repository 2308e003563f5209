"""After kill -9, an entry that does the run's work completes it once the old writer is known dead or has expired."""

import contextlib
import subprocess

import pytest

from runfold.log.local import liveness
from runfold.schemas import Kind, Order
from runfold.testing import Reply, Stall
from tests.events import Story
from tests.forked import Forked

WRITER = """
import sys, httpx2
from runfold import Ledger
ledger = Ledger()
with ledger.run("w", run_id="r"):
    request = {"model": "m", "input": "hi", "stream": True}
    with ledger.http_client().stream("POST", sys.argv[1] + "/v1/responses", json=request):
        ledger.flush()
        print(flush=True)
        sys.stdin.read()
"""


@contextlib.contextmanager
def writer_in_mid_call(provider):
    provider.script(Reply(["a", "b"], stall=Stall(), after=1))
    with Forked(WRITER, provider.url, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_only_an_entry_that_redoes_the_dead_writers_work_completes_the_run(ledger, provider, sdks):
    def after_entering(*prompts):
        provider.script(*(Reply("Done.") for _ in prompts))
        with ledger.run("w", run_id="r"):
            for prompt in prompts:
                sdks.call(prompt=prompt)
        view = ledger.wait("r")
        return view.state, view.reason

    with writer_in_mid_call(provider):
        assert after_entering("while it lives") == ("in_progress", "entry_open")
    assert after_entering() == ("in_progress", "entry_open")
    assert after_entering("something else") == ("incomplete", "writer_died")
    assert after_entering("hi") == ("completed", None)


def test_its_calls_come_after_the_dead_writers_though_the_clock_has_stepped_back(ledger, provider, sdks, clock_off_by):
    with writer_in_mid_call(provider):
        pass
    provider.script(Reply("Done."))
    with clock_off_by(-100), ledger.run("w", run_id="r"):
        sdks.call(prompt="hi")
    assert ledger.wait("r").state == "completed"


def test_a_copy_of_the_folder_says_nothing_of_its_writers(tmp_path):
    name = liveness.announce(tmp_path / "original")
    assert liveness.is_alive(tmp_path / "original", name) is True
    assert liveness.is_alive(tmp_path / "copy", name) is None


def enter(story, clock, **order):
    entry = story.enter()
    entry.events[0].detail.order = Order(clock=clock, **order)
    return entry


@pytest.mark.parametrize("expires_first", [True, False])
def test_an_expired_writer_is_dead_until_it_writes_again(expires_first):
    story = Story()
    silent = enter(story, "a")
    if expires_first:
        story.expire()
    enter(story, "b").verdict("accepted").close()
    if not expires_first:
        assert story.reads() == ("in_progress", "entry_open")
        story.expire()

    assert story.reads() == ("completed", None)
    silent.add(Kind.HEARTBEAT)
    assert story.reads() == ("in_progress", "entry_open")


@pytest.mark.parametrize("expires_first", [True, False])
def test_work_that_the_dead_entry_had_handed_on_does_not_stand_in_for_it(expires_first):
    story = Story()
    outer = enter(story, "a")
    if expires_first:
        story.expire()
    enter(story, "b", seen={outer.id: 0}, within=[outer.id], dead=[outer.id]).verdict("accepted").close()
    story.expire()

    assert story.reads() == ("incomplete", "expired")
