"""Many streams at once, in a server process of its own."""

import asyncio
import re
import socket
from pathlib import Path

import pytest

from runfold.schemas import Api
from runfold.testing import Raw, Reply, Stall, render
from tests.forked import new_interpreter
from tests.server.serving import server_process

STREAMS, SLOW_EVERY = 500, 25
SSE = {"content-type": "text/event-stream"}
FRAMES = render(Reply(["a"] * 20), Api.OPENAI_CHAT)
PADDING = b":" + b"x" * 65_000 + b"\n\n"
FLOOD_CHUNKS = 1000


def peak_mb(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


async def open_stream(port, number):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    connection.connect(("127.0.0.1", port))
    reader, writer = await asyncio.open_connection(sock=connection)
    head = f"host: localhost\r\nrunfold-run: r{number}\r\nx-number: {number}\r\nconnection: close\r\ncontent-length: 2"
    writer.write(f"POST /openai/v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{{}}".encode())
    await reader.readuntil(b'"a"')
    return reader, writer


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="It reads the server's memory from /proc.")
@pytest.mark.anyio
async def test_500_streams_hold_in_bounded_memory_and_sigterm_loses_no_event(ledger, provider):
    """Twenty readers never read the 65 MB that each is offered. The others finish after the signal."""
    stall, half = Stall(), b"".join(FRAMES[:10])

    def reply(request):
        is_slow = int(request.headers["x-number"]) % SLOW_EVERY == 0
        return Raw([half, *[PADDING] * FLOOD_CHUNKS] if is_slow else [half, stall, b"".join(FRAMES[10:])], headers=SSE)

    provider.responder = reply
    with server_process(provider.url, "--grace", "8", start=new_interpreter) as server:
        port = int(server.url.rpartition(":")[2])
        streams = await asyncio.gather(*(open_stream(port, number) for number in range(STREAMS)))
        while True:  # Until the flood has come to rest against the readers.
            before = await asyncio.to_thread(ledger._runtime.backend.log.end)
            await asyncio.sleep(0.5)
            if before == ledger._runtime.backend.log.end():
                break
        assert peak_mb(server) < 400
        server.terminate()
        stall.release()
        rests = await asyncio.gather(*(reader.read() for n, (reader, _) in enumerate(streams) if n % SLOW_EVERY))
        assert await asyncio.to_thread(server.wait) == 0
        assert "Traceback" not in server.stderr.read()
        for _, writer in streams:
            writer.close()

    assert all(b"[DONE]" in rest for rest in rests)
    states = {run.run_id: (run.state, run.reason) for run in ledger.runs(limit=1000)}
    cut = ("cancelled", "reader_cancelled")
    assert states == {f"r{n}": ("completed", None) if n % SLOW_EVERY else cut for n in range(STREAMS)}
    assert (ledger.view("r0").calls[0].text, ledger.view("r1").calls[0].text) == ("a" * half.count(b'"a"'), "a" * 20)
