"""Carries a call over to the request that follows its redirect."""

from dataclasses import dataclass
from typing import Final

from runfold.producers.adapters import Route
from runfold.producers.recording.embeddings import sanitized_of
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.recording.serving import Attempt
from runfold.schemas import Purpose

REDIRECTS: Final = frozenset({301, 302, 303, 307, 308})


@dataclass(frozen=True, slots=True)
class Redirect:
    """A request that was answered with a redirect.

    It has an entry, a stream and a sanitized request if it was a call.
    """

    outgoing: OutgoingRequest
    entry: OpenEntry | None = None
    stream_id: str | None = None
    sanitized: SanitizedRequest | None = None
    attempt: Attempt | None = None
    """Set if a rollout's bundle served it."""

    @classmethod
    def of(cls, outgoing: OutgoingRequest, exchange: ExchangeRecorder) -> "Redirect":
        stream_id = None if outgoing.route.api is None else exchange.turn.stream_id  # Embeddings join as retries do.
        return cls(outgoing, exchange.entry, stream_id, exchange.sanitized)

    def route_of(self, found: Route) -> Route:
        """Returns the route of the request that follows.

        The new path decides only where it names another model call. Elsewhere the server's paths are its own.
        """
        earlier = self.outgoing.route
        if earlier.is_read:
            return found if found.purpose is earlier.purpose is Purpose.CREATE else earlier
        return found if found.is_read or found.batch else earlier

    def sanitized_of(self, outgoing: OutgoingRequest) -> SanitizedRequest:
        """Returns the request that follows, as it is recorded.

        After a 301, 302 or 303 a client fetches the reply with a GET, and that reply answers the earlier body.
        """
        if self.sanitized is None:
            return sanitized_of(outgoing)
        if outgoing.method == "GET":
            outgoing.body = self.outgoing.body
            outgoing.headers = {**outgoing.headers, "content-encoding": self.outgoing.content_encoding}
        sanitized = sanitized_of(outgoing)
        sanitized.request.redirected_from, sanitized.request.attempt = self.stream_id, self.sanitized.request.attempt
        sanitized.claim = self.sanitized.claim
        return sanitized
