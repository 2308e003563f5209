"""A request that lets a third party write: which others are the same request, and what its reply proves."""

import hashlib
from typing import Final

from msgspec import structs

from runfold.producers.adapters.input_digest import describe_input
from runfold.producers.adapters.registry import spec_of
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import dig
from runfold.producers.recording.claims import HostedEffect
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.request import SanitizedRequest
from runfold.producers.recording.turns import Turn
from runfold.producers.tap.http_libraries import library_of
from runfold.schemas import Ending, Reason, Receipt, Request
from runfold.workflows.context import ToolContext
from runfold.workflows.hosted.policy import bare_address

TOOL: Final = "hosted_request"

_MAY_HAVE_RUN: Final = (302, 303, 408, 424, 499)
"""A 303, for which many servers send 302, says where to fetch the result of a request that was taken."""
_PROVES_NOTHING: Final = (Reason.HTTP_ERROR, Reason.PROVIDER_ERROR, Reason.GAP, Reason.STREAM_CUT)
_WITHOUT_A_CONVERSATION: Final = (
    *(("prompt",), ("cachedContent",), ("cached_content",), ("input",), ("events",), ("initial_events",)),
    *(("agent_id",), ("agent", "id"), ("agent", "instructions"), ("agent", "system")),
)
"""What a session, or a request without turns, gives the model."""


def digest_of(
    tool_context: ToolContext, entry: OpenEntry, sanitized: SanitizedRequest, *, as_sent: bool = False
) -> str:
    """Returns a digest that is the same for a tenant's requests that differ only in API, model, options or credentials.

    It is of the body without credentials, so a link that is signed anew is the same link.
    A playback reaches no third party, so its requests are equal only within a run.
    Unless `as_sent`, it is of the request as its caller wrote it, or a rollback would make a retry new work.
    """
    sanitized = SanitizedRequest(sanitized.written) if sanitized.written and not as_sent else sanitized
    request, given = (
        structs.replace(sanitized.request),
        [dig(sanitized.json, *path) for path in _WITHOUT_A_CONVERSATION],
    )
    describe_input(request, sanitized.json, dump([request.continues, *given]).encode("utf-8", "surrogatepass"))
    servers = sorted(
        {
            bare_address(each.address or each.server or "") + (each.approval_filter or "")
            for each in sanitized.mcp_servers
        }
    )
    played_in = entry.owner.run_id if tool_context.playback else None
    terms = [entry.entry.tenant, request.input_digest, servers, sanitized.operation, played_in]
    return hashlib.sha256(ascii(terms).encode()).hexdigest()


def operation_id_of(*terms: str) -> str:
    return "op_" + hashlib.sha256("".join(terms).encode()).hexdigest()[:24]


def effect_of(
    request: Request,
    turn: Turn,
    status: int | None,
    how: Ending,
    error: BaseException | None,
    *,
    third_party_ran: bool,
    is_fetch: bool,
) -> HostedEffect:
    """Returns what the reply proves of the request's effect.

    The provider is the system of record here: its whole reply says what ran.

    The failure of a GET that only fetches that reply, after a redirect, says nothing.
    """
    library = library_of(error)
    if not is_fetch and isinstance(error, (library.ConnectError, library.ConnectTimeout, library.PoolTimeout)):
        return HostedEffect(Receipt.NOT_SENT, "retryable")
    if not is_fetch and status is not None and 300 <= status < 500 and status not in _MAY_HAVE_RUN:
        return HostedEffect(Receipt.FAILED, "rejected")
    has_begun_session = turn.in_session and status is not None and status < 300
    if has_begun_session or turn.reason == Reason.BACKGROUND:
        return HostedEffect(Receipt.SUCCEEDED)
    if turn.has_terminal and turn.reason not in _PROVES_NOTHING:
        spec = spec_of(request.api)
        was_all_seen = spec is not None and spec.shows_mcp_calls and how not in (Ending.STOPPED, Ending.WITHHELD)
        return HostedEffect(Receipt.ABSENT if was_all_seen and not third_party_ran else Receipt.SUCCEEDED)
    return HostedEffect(Receipt.IN_DOUBT, "exception" if error else "unconfirmed")
