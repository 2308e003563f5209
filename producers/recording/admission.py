"""Decides which requests a run may send."""

from collections.abc import Callable

from runfold.producers.errors import stop_error
from runfold.producers.recording.batches.offers import offers_in_batch
from runfold.producers.recording.batches.wire import created_by
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.offered_tools import offers_in
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.schemas import Detail, Draft, Kind, Purpose, Unknown
from runfold.schemas.vocabulary import SOCKET_METHOD


def admit(outgoing: OutgoingRequest, entry: OpenEntry, stop: Callable[[OpenEntry, Unknown], None]) -> None:
    """Raises if the run may not send this. One that was stopped may still read, and cancel."""
    route = outgoing.route
    if entry.check_lease is not None:
        entry.check_lease()
    if entry.serving is not None:
        entry.serving.calls.admit(outgoing)
    if entry.is_read_only:
        entry.recorder_context.request_guard.admit_read_only(entry, outgoing)
    if not entry.entry.consequential or outgoing.method not in ("POST", SOCKET_METHOD) or route.target_id:
        return
    if entry.stopped_by is not None:
        raise stop_error(entry.owner.run_id, entry.stopped_by)
    if route.api is None and not route.harmless:
        sanitized = SanitizedRequest(outgoing)
        request, is_batch = sanitized.request, created_by(outgoing.method, outgoing.path or "", outgoing.headers)
        offers = offers_in_batch(sanitized.json or {}) if is_batch else None
        if offers is not None and not any(offer.tool == "mcp" for offer in offers):
            return
        unknown = Unknown(category="endpoint", type=(request.path or "").partition("?")[0][:256])
        if entry.recorder_context.allowed_by(unknown) is None:
            cause = "A POST to an endpoint that is neither a model call nor known to be harmless was not sent."
            if outgoing.method == SOCKET_METHOD:
                cause = "WebSocket traffic that runfold cannot read was refused."
            elif is_batch:
                cause = "A batch that may offer a remote MCP server was not sent, since its writes could happen twice."
            drafts = [Draft(Kind.OTHER_REQUEST, None, Detail(request=request))]
            entry.new_stream().write([*drafts, Draft(Kind.UNKNOWN, cause, Detail(unknown=unknown))])
            stop(entry, unknown)
            raise stop_error(entry.owner.run_id, unknown)


def needs_guard(sanitized: SanitizedRequest, entry: OpenEntry | None) -> bool:
    """Returns whether beginning the exchange may wait for the database and the log, and may refuse the request."""
    if sanitized.request.path is None or sanitized.route.purpose is Purpose.EMBED:
        return False
    if sanitized.route.target_id is not None:  # The job may have a hosted policy of its own.
        return True
    return entry is not None and is_judged(sanitized, entry)


def is_guarded(sanitized: SanitizedRequest, entry: OpenEntry) -> bool:
    """Returns whether the request is judged, or at least watched because it may let a third party write."""
    return bool(sanitized.mcp_servers) or is_judged(sanitized, entry)


def is_judged(sanitized: SanitizedRequest, entry: OpenEntry) -> bool:
    """Returns whether the entry's own terms have a say in this request."""
    if entry.is_read_only or entry.hosted is not None:
        return True
    if not (entry.restrictions or entry.entry.consequential):
        return False
    if sanitized.fault is not None:
        return entry.entry.consequential or any(restriction.halted() for restriction in entry.restrictions)
    return bool(sanitized.mcp_servers or (entry.restrictions and offers_in(sanitized.request.api, sanitized.json)))
