"""However the application stops reading, the call gets one closing event that says so."""

import asyncio
import gc
import time

import pytest

from runfold.schemas import Kind
from runfold.testing import Reply, Stall
from tests.apis import SDK_APIS
from tests.sdks import logged

every_api = pytest.mark.parametrize("api", SDK_APIS)


def stalled():
    return Reply(["a", "b", "c"], stall=Stall(), after=2)


def outcome(ledger):
    view = ledger.wait("r")
    return view.state, view.reason, [event.detail.closing.how for event in logged(ledger, Kind.CALL_CLOSED)]


@every_api
def test_a_loop_that_breaks_while_the_stream_is_still_held(ledger, provider, sdks, api):
    provider.script(stalled())
    with ledger.run("w", run_id="r"):
        stream = sdks.start(api)
        for _ in stream:
            break
    assert ledger.view("r").state == "incomplete"
    del stream
    gc.collect()
    assert outcome(ledger) == ("incomplete", "reader_left", ["abandoned"])


@every_api
def test_a_stream_that_is_closed(ledger, provider, sdks, api):
    provider.script(stalled())
    with ledger.run("w", run_id="r"):
        stream = sdks.start(api)
        next(stream)
        stream.close()
    state, reason, closings = outcome(ledger)
    assert (state, reason, len(closings)) == ("incomplete", "reader_left", 1)


def test_a_stream_that_is_dropped_unread(ledger, provider, sdks):
    provider.script(stalled())
    with ledger.run("w", run_id="r"):
        sdks.start()
        gc.collect()
        assert len(logged(ledger, Kind.CALL_CLOSED)) == 1
    assert outcome(ledger) == ("incomplete", "reader_left", ["abandoned"])


def test_a_stream_that_is_never_read_is_given_up_after_a_while(ledger, provider, sdks, monkeypatch):
    provider.script(stalled())
    with ledger.run("w", run_id="r"):
        stream = sdks.start()
    assert ledger.view("r").reason == "call_open"
    monkeypatch.setattr("runfold.producers.recording.recorder.ABANDON_AFTER_S", 0)
    while ledger.view("r").state == "in_progress":
        time.sleep(0.05)
    assert ledger.view("r").reason == "reader_left"
    stream.close()


@every_api
@pytest.mark.anyio
async def test_a_task_that_is_cancelled(ledger, provider, sdks, api):
    provider.script(reply := stalled())
    async with ledger.run("w", run_id="r"):
        task = asyncio.create_task(sdks.acall(api))
        await asyncio.to_thread(reply.stall.wait)
        while not await asyncio.to_thread(logged, ledger, Kind.TEXT_DELTA):
            pass
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])
    assert outcome(ledger) == ("cancelled", "reader_cancelled", ["cancelled"])


@pytest.mark.anyio
async def test_a_run_that_is_cancelled_before_the_reply_is_closed_and_committed(ledger, provider, sdks):
    provider.script(reply := stalled())

    async def work():
        async with ledger.run("w", run_id="r"):
            await sdks.acall(streamed=False)

    task = asyncio.create_task(work())
    await asyncio.to_thread(reply.stall.wait)
    task.cancel()
    await asyncio.wait([task])
    assert ledger._runtime.writer.buffered == 0
    assert outcome(ledger) == ("failed", "entry_raised", ["cancelled"])


@pytest.mark.anyio
async def test_an_async_loop_that_breaks(ledger, provider, sdks):
    provider.script(stalled())
    async with ledger.run("w", run_id="r"):
        async for _ in await sdks.start(sync=False):
            break
    assert outcome(ledger)[:2] == ("incomplete", "reader_left")


def test_breaking_at_the_terminal_event_loses_nothing(ledger, provider, sdks):
    provider.script(Reply("ok"))
    with ledger.run("w", run_id="r"):
        stream = sdks.start()
        assert any(event.type == "response.completed" for event in stream)
    assert outcome(ledger)[0] == "completed"


@pytest.mark.parametrize("read_inside", [0, 1])
def test_a_stream_may_be_read_to_its_end_after_the_run_is_left(ledger, provider, sdks, read_inside):
    provider.script(reply := stalled())
    with ledger.run("w", run_id="r"):
        stream = sdks.start()
        for _ in range(read_inside):
            next(stream)
    assert ledger.view("r").state != "completed"
    reply.stall.release()
    list(stream)
    view = ledger.wait("r")
    assert (view.state, view.calls[0].text) == ("completed", "abc")
