"""A process that can start no thread, as when its interpreter is exiting."""

import socket
import threading

import pytest

from runfold import Ledger
from runfold.log.kafka.loop import LoopThread
from runfold.runtime.lookups import Lookups


def refuse_threads(patch):
    def start(_):
        raise RuntimeError("can't start new thread")

    patch.setattr(threading.Thread, "start", start)


def test_the_caller_does_the_work(tmp_path):
    async def resolve(loop):
        return await loop.getnameinfo(("127.0.0.1", 0), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)

    with LoopThread("test") as thread, pytest.MonkeyPatch.context() as patch:
        refuse_threads(patch)
        assert Lookups().ask(threading.current_thread) is threading.current_thread()
        assert thread.submit(resolve(thread._loop)).result(60) == ("127.0.0.1", "0")
        with pytest.raises(RuntimeError, match="no thread to give"):
            LoopThread("another")
        with Ledger(dir=tmp_path) as ledger, ledger.run("refunds", run_id="last"):
            pass
    with Ledger(dir=tmp_path) as ledger:
        assert [run.run_id for run in ledger.runs()] == ["last"]
