"""How a rollout's bundle serves a model call that the tap or the gateway is about to send.

The rollout says what to send, and what the caller may have of the reply. They send it, and record it as any other.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from runfold.producers.adapters import route
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.recording.reply_gate import ReplyGate
from runfold.producers.recording.request import OutgoingRequest

BUNDLE_HEADER: Final = "runfold-bundle"
"""In a reply of the gateway's, the bundle that served it. In a request, that its sender has a rollout attached."""
_CARRIED: Final = ("x-stainless-retry-count", "traceparent", "runfold-operation")


class Destination(NamedTuple):
    """Where a request goes, and what takes it there."""

    origin: str
    transport: Any = None
    """The one beneath the tap. The gateway has none."""
    library: Any = None
    """The module whose requests that transport takes."""
    upstream: str | None = None


class Call(NamedTuple):
    """A model call as its caller wrote it."""

    outgoing: OutgoingRequest
    destination: Destination
    is_async: bool = False
    may_use_keys: bool = True
    """Whether the caller may spend the upstreams' keys in this process's settings."""


@dataclass(frozen=True)
class Attempt:
    """What one bundle sends for a call."""

    bundle: str
    outgoing: OutgoingRequest
    destination: Destination
    reply: "ReplyGate[Attempt] | None"
    """None if the reply passes as it comes."""

    def redirected(self, follower: Call) -> "Attempt":
        """Returns the attempt for the request that follows its redirect, which a client makes from its own."""
        outgoing = dataclasses.replace(follower.outgoing, written=self.outgoing.written)
        if outgoing.method == "POST":
            outgoing = with_body(outgoing, self.outgoing.body, self.outgoing.content_encoding)
        return dataclasses.replace(self, outgoing=outgoing, destination=follower.destination)


def with_body(outgoing: OutgoingRequest, body: bytes, encoding: str = "") -> OutgoingRequest:
    headers = without(outgoing.headers, "content-encoding", "transfer-encoding") | {"content-length": str(len(body))}
    return dataclasses.replace(
        outgoing, body=body, headers=headers | ({"content-encoding": encoding} if encoding else {})
    )


def rewritten(outgoing: OutgoingRequest, body: Json, path: str | None = None) -> OutgoingRequest:
    path, data = path or outgoing.path or "", dump(body).encode("utf-8", "backslashreplace")
    found = route(outgoing.method, path, outgoing.query)
    return with_body(dataclasses.replace(outgoing, path=path, route=found, parsed=(data, body)), data)


def forwarded(
    made: OutgoingRequest, written: OutgoingRequest, replaces: str | None, *, is_final: bool
) -> OutgoingRequest:
    """Returns what a bundle has `made` of a request, with the headers that tie it to the one that was `written`.

    Unless it `is_final`, another bundle may send the same call, to which its idempotency key must be new.
    """
    ours = {} if is_signed(made) else {name: written.headers[name] for name in _CARRIED if name in written.headers}
    headers = without(made.headers, *(() if is_final else ("idempotency-key",))) | ours
    return dataclasses.replace(made, headers=headers, written=written, replaces=replaces)


def is_signed(outgoing: OutgoingRequest) -> bool:
    """Returns whether a change to the request would be refused, or never be sent: boto shows the tap only a copy."""
    return any(name in outgoing.headers for name in ("x-amz-date", "amz-sdk-invocation-id", "content-digest"))


def without(headers: Mapping[str, str], *prefixes: str) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not name.startswith(prefixes)}
