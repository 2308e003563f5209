"""Watches one HTTP exchange for the hosted policy: its request before it leaves, and the evidence that comes back."""

from runfold.producers.entries import OpenEntry, message_of
from runfold.producers.offers import Offer, approvals_in
from runfold.producers.packet import Packet
from runfold.producers.stopping import HostedToolError, unretried
from runfold.producers.turns import Turn
from runfold.schemas import Access, Closing, Decision, Detail, Draft, Ending, Kind, Purpose, ToolStatus, Use
from runfold.workflows.hosted import Breach, HostedPolicy
from runfold.workflows.leashes import check_offers
from runfold.workflows.office import Journal, Office
from runfold.workflows.provider_approvals import APPROVAL_TOOL
from runfold.workflows.sending_once import SentOnce


class Warden:
    """Creating one judges the request, and raises if it may not be sent."""

    def __init__(self, office: Office, entry: OpenEntry, packet: Packet, offers: list[Offer]) -> None:
        self._entry, self._offers = entry, offers
        self._policy: HostedPolicy | None = entry.hosted
        self._servers = [offer.server for offer in offers]
        self._is_create = packet.request.purpose == Purpose.CREATE
        self._names: dict[str | None, tuple[str, bool]] = {}
        self._has_judged_evidence = self._third_party_ran = False
        approved = approvals_in(packet.json)
        check_offers(entry, packet, offers)
        is_unread = packet.draft.raw is None and getattr(packet.draft.detail, "redacted", False)
        if is_unread and (self._policy is not None or entry.is_read_only):
            unread = Breach("tools", "Its body is not plain JSON, so the tools that it offers cannot be seen.")
            if error := self._decide("request", unread):
                raise error
        if self._policy is not None and (offers or approved):
            breach = next(filter(None, map(self._policy.breach_in_offer, offers)), None)
            if error := self._decide("request", breach or self._unapproved(office, approved)):
                raise error
        self._sent_once = None
        if entry.entry.consequential and any(self._can_write(offer, bool(approved)) for offer in offers):
            self._sent_once = SentOnce(office, entry, packet, self._policy.version if self._policy else "none")

    def _can_write(self, offer: Offer, has_approval: bool) -> bool:
        is_read_only = self._policy is not None and self._policy.is_read_only(offer)
        return offer.tool == "mcp" and not is_read_only and (has_approval or not offer.asks_first)

    def _unapproved(self, office: Office, approved: list[str]) -> Breach | None:
        uses = office.view(self._entry.owner.run_id).tools if approved else []
        allowed = {use.call_id for use in uses if use.tool == APPROVAL_TOOL and use.status == ToolStatus.SUCCEEDED}
        stranger = next((each for each in approved if each not in allowed), None)
        return Breach("approval", f"{stranger!r:.100} is approved without run.approve().") if stranger else None

    def inspect(self, draft: Draft) -> Exception | None:
        """What to raise instead of handing on this draft's frame."""
        detail, policy = draft.detail, self._policy
        call = detail.hosted if detail else None
        if call is not None:
            self._names[call.call_id] = call.name, call.authority == "public_web"
            self._third_party_ran |= call.executor != "provider"
        if policy is None:
            return None
        try:
            breach = None
            if call is not None:  # A poll does not repeat what was offered, which was judged when it was.
                servers = self._servers if self._is_create else [call.authority.partition(":")[2]]
                breach = policy.breach_in_call(call, servers)
            if draft.text and draft.kind == Kind.CITATION:
                breach = policy.breach_in_citation(draft.text)
            elif draft.text and not breach:
                call_id = call.call_id if call else detail.tool.call_id if detail and detail.tool else None
                name, is_web = self._names.get(call_id, ("a hosted tool", True))
                breach = policy.breach_in_evidence(name, draft.text, is_from_the_web=is_web)
        except Exception as error:
            breach = Breach("check_output", f"The evidence could not be checked: {message_of(error)}")
        self._has_judged_evidence = breach is None
        return self._decide("evidence", breach) if breach else None

    def ended(self, turn: Turn, status: int | None, how: Ending, error: BaseException | None) -> None:
        """Again, if a reply that seemed abandoned is read on."""
        if self._has_judged_evidence:
            self._has_judged_evidence = False
            self._decide("evidence", None)
        if self._sent_once is not None:
            self._sent_once.ended(turn, status, how, error, third_party_ran=self._third_party_ran)

    def _decide(self, stage: str, breach: Breach | None) -> Exception | None:
        journal, message = Journal(self._entry), breach.message if breach else None
        decision = Decision(
            answer="denied" if breach else "allowed",
            stage=stage,
            policy_version=self._policy.version if self._policy else "none",
            principal=self._entry.entry.principal,
            rules=[breach.rule] if breach else [],
        )
        closing = Closing(how=ToolStatus.REFUSED, error_type="denied") if breach else Closing(how=ToolStatus.SUCCEEDED)
        journal.write(Kind.TOOL_PROPOSED, Detail(use=Use(tool="hosted_tools", access=Access.HOSTED)))
        journal.write(Kind.POLICY_DECIDED, Detail(decision=decision), message)
        journal.write(Kind.TOOL_CLOSED, Detail(closing=closing), message)
        return unretried(HostedToolError)(f"The hosted policy refuses this {stage}. {message}") if breach else None
