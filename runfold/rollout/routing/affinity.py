"""Finds what ties a run to the target that it has used. What the log cannot rule out counts as having happened."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Final

from runfold.producers.adapters import route
from runfold.producers.recording.offered_tools import OfferedTool, approvals_in, common_name, offers_in
from runfold.producers.recording.request import SanitizedRequest
from runfold.projections.views.models import CallView, RunView
from runfold.replay.playback.recording import parsed
from runfold.rollout.manifest import Manifest
from runfold.run import Run, open_entry_of
from runfold.runtime.access import runtime_of
from runfold.schemas import Access, Kind, Reason, State, ToolStatus
from runfold.workflows.guard import contracts_of
from runfold.workflows.hosted.policy import HostedPolicy, hosted_policy_of, only_reads
from runfold.workflows.hosted.provider_approvals import APPROVAL_TOOL
from runfold.workflows.recorded_run import WAITING

_WHOLE: Final = (State.COMPLETED, *WAITING)
_TURNED_AWAY: Final = frozenset(range(400, 500)) - {408, 424, 499}
_MOST_RUNS: Final = 100


def reasons_to_stay(run: Run, whole: RunView, manifest: Manifest, sent: Mapping[str, SanitizedRequest]) -> list[str]:
    """Returns why, by all its entries and children. `sent` holds requests by call id, as the log may keep no bodies."""
    reasons, waiting, seen = [], [whole], {run.run_id}
    if manifest.required.state_owner == "provider":
        reasons.append("The workflow requires the provider to hold its state.")
    while waiting:
        view = waiting.pop()
        found = [*_application_reasons(run, view), *_provider_reasons(run, view, sent)]
        reasons += found if view is whole else [f"In the child run {view.run_id}: {reason}" for reason in found]
        children = set(view.child_run_ids) - seen
        if len(seen := seen | children) > _MOST_RUNS:
            return [*reasons, f"The run has over {_MOST_RUNS} child runs, which are not looked through."]
        waiting += map(runtime_of(run).view, sorted(children))
    return list(dict.fromkeys(reasons))


def _application_reasons(run: Run, view: RunView) -> Iterator[str]:
    for use in (each for each in view.tools if each.access == Access.WRITE or each.tool == APPROVAL_TOOL):
        if use.status in (ToolStatus.WAITING_FOR_APPROVAL, ToolStatus.APPROVED):
            yield f"The write {use.tool} has an approval that belongs to this conversation."
        elif use.status not in (ToolStatus.REFUSED, ToolStatus.FAILED):
            yield f"The write {use.tool} may have happened ({use.status})."
        elif use.standing:
            yield f"The write {use.tool} is {use.status}, which no other target can make good."
    for other in view.other_requests:
        path = (other.path or "").partition("?")[0]
        if not (other.method in ("GET", "HEAD") or other.purpose == "embed" or route(other.method, path, "").harmless):
            yield f"{other.method} {path:.200} may have changed something."
    known = {*contracts_of(run.tools), *open_entry_of(run).entry.output_tools, *(use.tool for use in view.tools)}
    for asked in (each for call in view.calls if call.state in _WHOLE for each in call.tool_requests):
        if asked.name not in known:
            yield f"The model asked for {asked.name}, which is no tool of the run's and may have had an effect."


def _provider_reasons(run: Run, view: RunView, sent: Mapping[str, SanitizedRequest]) -> Iterator[str]:
    reader, hosted = runtime_of(run).reader(view.run_id), hosted_policy_of(open_entry_of(run))
    starts = dict(reader.facts(Kind.CALL_STARTED))
    requests = {name: fact.detail.request for name, fact in starts.items() if fact.detail.request}
    # An earlier failover has judged the call that it left, and the SDK's tries before it, while it had their bodies.
    left = (each.replaces for each in requests.values() if each.replaces in requests)
    judged_until = {requests[name].fingerprint: starts[name].at for name in left if name}
    unjudged = {}
    for call in view.calls:
        request = requests.get(call.id)
        if request and request.state_owner == "provider":
            yield "The provider holds the conversation."
        elif request and request.background and call.http_status not in _TURNED_AWAY:
            yield "A background job may have begun at the provider."
        elif request is None or starts[call.id].at > judged_until.get(request.fingerprint, 0):
            unjudged[call.id] = call
    in_hand = [(name, each.json) for name, each in sent.items() if name in unjudged]
    logged = ((each.stream_id, parsed(each.raw or b"")) for each in reader.requests(unjudged.keys() - sent.keys()))
    for name, body in itertools.chain(in_hand, logged):
        if (judged := unjudged.pop(name, None)) and judged.http_status not in _TURNED_AWAY:
            yield from _hosted_tool_reasons(judged, body, hosted)
    yield from (f"The call {name} has left the log, so what it could do is not known." for name in unjudged)


def _hosted_tool_reasons(call: CallView, body: Any, hosted: HostedPolicy | None) -> Iterator[str]:
    offers = offers_in(call.api, body)
    read_only = {f"mcp:{each.server}" for each in offers if each.tool == "mcp" and only_reads(each, hosted)}
    writers = [each for each in offers if not only_reads(each, hosted) and (not each.asks_first or approvals_in(body))]
    for ran in call.hosted_tool_calls:
        name = common_name(ran.name)
        is_harmless = only_reads(OfferedTool(name), None) and all(each.tool != name for each in writers)
        if not ((ran.executor == "provider" and is_harmless) or ran.authority in read_only):
            yield f"The provider ran {ran.name}, which may have had an effect."
    is_whole = call.state in _WHOLE or call.reason == Reason.PAUSED
    if body is None and not is_whole:
        yield f"The call {call.id} has no whole reply, and the log does not hold which tools it offered."
    for offer in writers:
        if not is_whole or offer.tool == "agent":  # A whole reply shows all that ran, unless an agent ran it.
            yield f"A request offered {offer.server or offer.tool}, which may have had an effect."
