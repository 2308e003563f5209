"""A playback answers a Responses WebSocket, and opens no other."""

import asyncio

import pytest
from websockets.exceptions import ConnectionClosedError

from runfold.producers.tap.playback import PlaybackError
from runfold.testing import HttpError, Reply
from tests.sdks import Sdks
from tests.sockets import ask


def test_a_socket_plays_back_with_its_errors_and_its_break(ledger, provider, again):
    def application(ledger):
        with ledger.run("w", run_id="r"), Sdks(ledger, provider.url).openai.responses.connect() as socket:
            events = [*ask(socket, "one", stream_id="a"), *ask(socket, "two")]
            with pytest.raises(ConnectionClosedError):
                ask(socket, "three")
        return [event.to_dict() for event in events], [call.reason for call in ledger.wait("r").calls]

    provider.script(Reply(["a\u2028", "b"]), HttpError(400, "no"), Reply("c", drop=True))
    recorded = application(ledger)
    assert recorded[1] == [None, "http_error", "connection_lost"]
    assert application(again()[1]) == recorded
    assert len(provider.sockets) == 1


def test_what_was_not_recorded_reaches_no_provider(ledger, provider, again):
    provider.script(Reply("Hi"))
    with ledger.run("w", run_id="r"):
        Sdks(ledger, provider.url).openai.responses.create(model="m", input="hi")
    ledger.wait("r")
    sdks = Sdks(again()[1], "https" + provider.url.removeprefix("http"))

    async def first_event():
        async with sdks.async_openai.responses.connect() as socket:
            await socket.response.create(model="m", input="something else")
            return await socket.recv()

    assert asyncio.run(first_event()).status == 409
    with pytest.raises(PlaybackError, match="no WebSocket"):
        sdks.openai.realtime.connect(model="m").enter()
    assert provider.sockets == []
