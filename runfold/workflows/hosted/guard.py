"""Applies the hosted policy to HTTP exchanges: to a request before it leaves, and to the evidence that comes back."""

import functools
from typing import cast

from runfold.producers.adapters.registry import spec_of
from runfold.producers.errors import HostedToolError, unretried
from runfold.producers.recording.admission import is_guarded, is_judged
from runfold.producers.recording.batches.offers import offers_in_batch
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exceptions import message_of
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.offered_tools import OfferedTool, approvals_in, offers_in
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.recording.turns import Turn
from runfold.schemas import (
    Access,
    Closing,
    Decision,
    Detail,
    Draft,
    Ending,
    Kind,
    Purpose,
    Request,
    ToolStatus,
    Use,
)
from runfold.workflows.context import ToolContext, ToolEventWriter
from runfold.workflows.hosted.job_policies import JobPolicy
from runfold.workflows.hosted.policy import Breach, HostedPolicy, hosted_policy_of
from runfold.workflows.hosted.provider_approvals import APPROVAL_TOOL
from runfold.workflows.hosted.read_only import check_endpoint, check_offers
from runfold.workflows.hosted.requests import effect_of
from runfold.workflows.hosted.send_once import ClaimedRequest
from runfold.workflows.hosted.unclaimed import UnclaimedRequest


class HostedRequestGuard:
    """A ledger's `RequestGuard`."""

    def __init__(self, tool_context: ToolContext) -> None:
        self._tool_context = tool_context

    def observe(self, entry: OpenEntry, sanitized: SanitizedRequest) -> "HostedToolGuard | None":
        """Returns None if neither the entry's terms nor those of a job that it names have a say in the request."""
        tool_context, offers, job = self._tool_context, offers_in(sanitized.request.api, sanitized.json), None
        if sanitized.route.target_id is not None:
            fold = functools.partial(tool_context.runtime.summary, entry.owner.run_id)
            look_up = functools.partial(tool_context.runtime.look_up, waits=entry.entry.consequential)
            job = tool_context.job_policies.of_target(sanitized.request, fold, hosted_policy_of(entry), look_up)
        if job or is_guarded(sanitized, entry):
            return HostedToolGuard(tool_context, entry, sanitized, offers, job)
        return None

    def observe_job(self, entry: OpenEntry, sanitized: SanitizedRequest, created: Request) -> "HostedToolGuard | None":
        job = self._tool_context.job_policies.of_request(created)
        return HostedToolGuard(self._tool_context, entry, sanitized, [], job) if job else None

    def lacks_check(self, created: Request) -> bool:
        job = self._tool_context.job_policies.of_request(created)
        return job is not None and job.lacks_check

    def admit_batch(self, entry: OpenEntry, sanitized: SanitizedRequest) -> None:
        policy, offers = cast(HostedPolicy, entry.hosted), offers_in_batch(sanitized.json or {})
        check_offers(entry, sanitized, offers or [])
        if sanitized.fault is not None or offers != []:
            breach = _unread(sanitized) if sanitized.fault else policy.breach_in_batch(offers)
            _decide_request(entry, policy.version, breach)

    def admit_read_only(self, entry: OpenEntry, outgoing: OutgoingRequest) -> None:
        check_endpoint(entry, outgoing)


class HostedToolGuard:
    """Watches one exchange. Creating it judges the request, and raises if it may not be sent.

    The reply is judged by the entry's policy, and by that of the `job` which it fetches.
    """

    def __init__(
        self,
        tool_context: ToolContext,
        entry: OpenEntry,
        sanitized: SanitizedRequest,
        offers: list[OfferedTool],
        job: JobPolicy | None,
    ) -> None:
        self._tool_context, self._entry, self._request = tool_context, entry, sanitized.request
        self._policy = hosted_policy_of(entry)
        self._names: dict[str | None, tuple[str, bool]] = {}
        self._has_judged_evidence = self._third_party_ran = False
        approved = approvals_in(sanitized.json)
        check_offers(entry, sanitized, offers)
        version = self._policy.version if self._policy else None
        if sanitized.fault is not None and is_judged(sanitized, entry):
            _decide_request(entry, version, _unread(sanitized))
        if self._policy is not None and (offers or approved):
            breach = next(filter(None, map(self._policy.breach_in_offer, offers)), None)
            _decide_request(entry, version, breach or self._unapproved(tool_context, approved))

        # A poll does not repeat what was offered, so only the job's own policy knows its servers.
        servers = [offer.server for offer in offers] if sanitized.request.purpose == Purpose.CREATE else None
        self._judges: list[tuple[str, HostedPolicy, list[str | None] | None]] = []
        if job is not None:
            self._judges.append((job.version, job.policy, job.servers))
        is_same = (
            job and self._policy and (job.version, job.policy.check_output) == (version, self._policy.check_output)
        )
        if self._policy is not None and not is_same:
            self._judges.append((self._policy.version, self._policy, servers))
        sanitized.request.hosted_policy = job.version if job else version
        spec = spec_of(sanitized.request.api)
        if self._policy is not None and servers is not None and spec and spec.jobs:
            sanitized.request.hosted_terms = tool_context.job_policies.terms_of(self._policy, servers)

        self._is_fetch = (
            sanitized.claim is not None and sanitized.request.method == "GET" and sanitized.claim.is_in_doubt
        )
        if not self._is_fetch:
            sanitized.claim = None
            can_write = any(self._can_write(offer, bool(approved)) for offer in sanitized.mcp_servers)
            if can_write and entry.entry.consequential:
                sanitized.claim = ClaimedRequest(tool_context, entry, sanitized, version or "none")
            elif can_write:
                sanitized.claim = UnclaimedRequest(tool_context, entry, sanitized)
        self._claim = sanitized.claim

    def _can_write(self, offer: OfferedTool, has_approval: bool) -> bool:
        is_read_only = self._policy is not None and self._policy.is_read_only(offer)
        return not is_read_only and (has_approval or not offer.asks_first)

    def _unapproved(self, tool_context: ToolContext, approved: list[str]) -> Breach | None:
        uses = tool_context.runtime.view(self._entry.owner.run_id).tools if approved else []
        allowed = {use.call_id for use in uses if use.tool == APPROVAL_TOOL and use.status == ToolStatus.SUCCEEDED}
        stranger = next((each for each in approved if each not in allowed), None)
        return Breach("approval", f"{stranger!r:.100} is approved without run.approve().") if stranger else None

    def inspect(self, draft: Draft) -> Exception | None:
        """Returns what to raise instead of handing on this draft's frame."""
        call = draft.detail.hosted if draft.detail else None
        if call is not None:
            self._names[call.call_id] = call.name, call.authority == "public_web"
            self._third_party_ran |= call.executor != "provider"
        for version, policy, servers in self._judges:
            try:
                breach = self._breach_in(draft, policy, servers)
            except Exception as error:
                breach = Breach("check_output", f"The evidence could not be checked: {message_of(error)}")
            self._has_judged_evidence = breach is None
            if breach:
                return _decide(self._entry, version, "evidence", breach)
        return None

    def _breach_in(self, draft: Draft, policy: HostedPolicy, servers: list[str | None] | None) -> Breach | None:
        detail, breach = draft.detail, None
        if (call := detail.hosted if detail else None) is not None:
            breach = policy.breach_in_call(call, [call.authority.partition(":")[2]] if servers is None else servers)
        if draft.text and draft.kind == Kind.CITATION:
            return policy.breach_in_citation(draft.text)
        if draft.text and not breach:
            call_id = call.call_id if call else detail.tool.call_id if detail and detail.tool else None
            name, is_web = self._names.get(call_id, ("a hosted tool", True))
            return policy.breach_in_evidence(name, draft.text, is_from_the_web=is_web)
        return breach

    def ended(self, turn: Turn, status: int | None, how: Ending, error: BaseException | None) -> None:
        """Records the decisions and the effect. It is called again if a reply that seemed abandoned is read on."""
        if self._has_judged_evidence:
            self._has_judged_evidence = False
            for version, _, _ in self._judges:
                _decide(self._entry, version, "evidence", None)
        if self._request.hosted_terms is not None:
            for exchange in list(self._entry.live):
                if isinstance(exchange, ExchangeRecorder) and exchange.object_id and exchange.turn is turn:
                    self._tool_context.job_policies.remember(self._request, exchange.object_id)
        if self._claim is not None:
            effect = effect_of(
                self._request, turn, status, how, error, third_party_ran=self._third_party_ran, is_fetch=self._is_fetch
            )
            self._claim.ended(effect, how)


def _unread(sanitized: SanitizedRequest) -> Breach:
    return Breach("tools", f"Its body cannot be read, so the tools that it offers cannot be seen. {sanitized.fault}")


def _decide_request(entry: OpenEntry, version: str | None, breach: Breach | None) -> None:
    if error := _decide(entry, version, "request", breach):
        raise error


def _decide(entry: OpenEntry, version: str | None, stage: str, breach: Breach | None) -> Exception | None:
    event_writer, message = ToolEventWriter(entry), breach.message if breach else None
    decision = Decision(
        answer="denied" if breach else "allowed",
        stage=stage,
        policy_version=version or "none",
        principal=entry.entry.principal,
        rules=[breach.rule] if breach else [],
    )
    closing = Closing(how=ToolStatus.REFUSED, error_type="denied") if breach else Closing(how=ToolStatus.SUCCEEDED)
    event_writer.write(Kind.TOOL_PROPOSED, Detail(use=Use(tool="hosted_tools", access=Access.HOSTED)))
    event_writer.write(Kind.POLICY_DECIDED, Detail(decision=decision), message)
    event_writer.write(Kind.TOOL_CLOSED, Detail(closing=closing), message)
    refuser = "The hosted policy" if version else "The run"
    return unretried(HostedToolError)(f"{refuser} refuses this {stage}. {message}") if breach else None
