"""Refuses what a restricted run may not send to a provider. The executor refuses its tools."""

from typing import Final

from runfold.producers.errors import HostedToolError, unretried
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.offered_tools import OfferedTool
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.schemas import Access, Closing, Detail, Kind, ToolStatus, Use
from runfold.workflows.authority.store import READ_ONLY, ClaimRefusal
from runfold.workflows.context import ToolEventWriter
from runfold.workflows.hosted.policy import hosted_policy_of, only_reads
from runfold.workflows.hosted.requests import TOOL

_FILLS_A_STORE: Final = ":uploadToFileSearchStore"


def refusal_for(entry: OpenEntry) -> ClaimRefusal | None:
    """Returns why the entry may cause no effect now, as far as this process knows."""
    if entry.is_read_only:
        return READ_ONLY
    cause = next(filter(None, (restriction.halted() for restriction in entry.restrictions)), None)
    return ClaimRefusal("blocked", cause) if cause else None


def check_offers(entry: OpenEntry, sanitized: SanitizedRequest, offers: list[OfferedTool]) -> None:
    """Raises if a model call could have an effect, and the entry may cause none."""
    if (refusal := refusal_for(entry)) is None:
        return
    for offer in offers:
        if not only_reads(offer, hosted_policy_of(entry)):
            _refuse(entry, refusal, f"offers {offer.server or offer.tool!r:.100}, which could have an effect")
    if entry.is_read_only and (sanitized.json or {}).get("conversation"):
        _refuse(entry, refusal, "adds to a conversation that the provider keeps")


def check_endpoint(entry: OpenEntry, outgoing: OutgoingRequest) -> None:
    """Raises unless a read-only run's request is a model call, or changes nothing that another run could see."""
    if not is_harmless(outgoing):
        _refuse(entry, READ_ONLY, f"is a {outgoing.method} that could change something at the provider")


def is_harmless(outgoing: OutgoingRequest) -> bool:
    route = outgoing.route
    is_known = (route.api is not None or route.harmless) and _FILLS_A_STORE not in (outgoing.path or "")
    return outgoing.method in ("GET", "HEAD") or (outgoing.method == "POST" and is_known)


def _refuse(entry: OpenEntry, refusal: ClaimRefusal, what: str) -> None:
    event_writer, message = ToolEventWriter(entry), f"A request was not sent, because it {what}. {refusal.message}"
    event_writer.write(Kind.TOOL_PROPOSED, Detail(use=Use(tool=TOOL, access=Access.WRITE)))
    event_writer.write(
        Kind.TOOL_CLOSED, Detail(closing=Closing(how=ToolStatus.REFUSED, error_type=refusal.code)), message
    )
    if refusal is READ_ONLY:
        entry.mark_write_refused()
    raise unretried(HostedToolError)(message)
