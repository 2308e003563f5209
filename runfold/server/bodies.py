"""Reads a request's whole body before anything parses it."""

import asyncio
import io

from starlette.types import Message, Receive

from runfold.producers.gateway import limits
from runfold.producers.gateway.bodies import BodyReservation
from runfold.producers.gateway.errors import GatewayError


async def whole_body(receive: Receive, most: int, reservation: BodyReservation | None = None) -> bytes:
    """Returns a body of at most that many bytes. Raises a `GatewayError` if it is larger, late or cut short."""
    body, more = io.BytesIO(), True
    try:
        async with asyncio.timeout(limits.UPLOAD_SILENCE_S):
            while more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise GatewayError(400, "invalid_request", "The body was cut short.")
                more = message.get("more_body", False)
                body.write(message.get("body", b""))
                if body.tell() > most:
                    raise GatewayError(413, "request_too_large", f"A body may have {most:,} bytes.")
                if reservation is not None:
                    await reservation.grow_to(body.tell())
    except TimeoutError:
        raise GatewayError(408, "request_timeout", f"A body must arrive within {limits.UPLOAD_SILENCE_S} s.") from None
    return body.getvalue()


def receiving(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that gives the body again, and then what follows it."""
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return messages.pop() if messages else await receive()

    return receive_again
