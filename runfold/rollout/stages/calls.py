"""Serves with a run's bundle a model call that its caller makes itself, through a tap or the gateway."""

import contextlib
import functools
import logging
from typing import Final

from runfold.producers.errors import unretried
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.offered_tools import offers_in
from runfold.producers.recording.reply_gate import BrokenReplyError, Holds, ReplyGate
from runfold.producers.recording.request import OutgoingRequest
from runfold.producers.recording.serving import Attempt, Call, forwarded, is_signed
from runfold.producers.recording.turns import listener
from runfold.producers.tap.served import send_again
from runfold.producers.tap.transport import Tap
from runfold.projections.store.database import DatabaseError
from runfold.rollout.bundles import Bundle
from runfold.rollout.portable import UnsupportedError
from runfold.rollout.stages.agreement import ASKED_LABEL, WANTED_LABEL, write_labels
from runfold.rollout.stages.assignment import FAULT_LABEL, MOVED_LABEL, Assignment
from runfold.rollout.stages.attached import Serving
from runfold.rollout.stages.call_requests import CallRequest
from runfold.rollout.stages.state import BundleStoppedError
from runfold.rollout.targets import TargetError
from runfold.run import Run, open_entry_of
from runfold.schemas import Detail, Kind, RunfoldError
from runfold.schemas.vocabulary import BAD_STATES
from runfold.workflows.hosted.policy import hosted_policy_of, only_reads
from runfold.workflows.hosted.read_only import is_harmless

logger: Final = logging.getLogger("runfold")


class BundleCalls:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    def admit(self, outgoing: OutgoingRequest) -> None:
        is_refused = self._serving.hands_over and not is_harmless(outgoing)
        if is_refused or outgoing.route.batch or outgoing.is_on_socket:
            self._serving.move_to_stable("unsupported")

    def first_attempt(self, entry: OpenEntry, call: Call) -> Attempt | None:
        serving = self._serving
        if listener.get() is not None or not (request := CallRequest(serving, entry, call)).creates:
            return None
        offers, policy = offers_in(request.api, request.body), hosted_policy_of(entry)
        has_effects = bool(request.body.get("conversation")) or not all(only_reads(each, policy) for each in offers)
        is_served, is_fixed = serving.serves(request.facts.model), is_signed(call.outgoing)
        if (is_served and is_fixed) or (serving.hands_over and (has_effects or not request.body)):
            serving.move_to_stable("unsupported")
        return _ServedCall(serving, request, has_effects).attempt() if is_served and not is_fixed else None


class _ServedCall:
    """A call that `has_effects` at the provider is never sent a second time."""

    def __init__(self, serving: Serving, request: CallRequest, has_effects: bool) -> None:
        self._serving, self._request, self._has_effects = serving, request, has_effects

    def attempt(self, replaces: str | None = None) -> Attempt:
        serving, request = self._serving, self._request
        if serving.must_move:
            serving.refresh()
        assignment, bundle = serving.assignment, serving.bundle
        try:
            self._check(assignment, bundle)
            outgoing, destination, translator = request.under(bundle)
        except (UnsupportedError, TargetError) as error:
            logger.warning("The bundle %s cannot serve a call. %s", bundle.name, error)
            if serving.move_to_stable("unsupported"):
                return self.attempt(replaces)
            self._label({MOVED_LABEL: "unsupported"})
            if assignment.role == "shadow":
                raise
            bundle, (outgoing, destination, translator) = request.release, request.under_release()
        serving.was_asked, holds = True, self._holds(assignment)
        review = functools.partial(self._review, assignment, holds)
        is_watched = serving.shadow or assignment.moved or assignment.role == "shadow" or destination.upstream
        sent = forwarded(outgoing, request.call.outgoing, replaces, is_final=not assignment.is_read_only)
        if holds == "nothing" and not is_watched:
            return Attempt(bundle.name, sent, destination, None)
        gate = ReplyGate(outgoing, holds, review, translator, is_elsewhere=destination.upstream is not None)
        return Attempt(bundle.name, sent, destination, gate)

    def _check(self, assignment: Assignment, bundle: Bundle) -> None:
        serving, request, drift = self._serving, self._request, self._serving.attachment.assigner.drift
        tools = {} if serving.tools else request.tools  # Guarded ones were fitted as the entry began.
        if assignment.role != "stable" and request.facts.background:
            raise UnsupportedError(["The reply of a background job cannot be held back."])
        if assignment.is_read_only and self._has_effects:
            raise UnsupportedError(["It could have an effect at the provider."])
        if tools and assignment.role != "stable" and not drift.admits(bundle, tools):
            raise UnsupportedError(["Its tools are not the bundle's. See: runfold rollout accept-tools"])
        if tools and not assignment.moved:
            self._label(drift.fit(bundle, tools).labels)

    def _holds(self, assignment: Assignment) -> Holds:
        """No kill reaches a tool that is not guarded, so the model's request for one waits for a look at the switch."""
        if assignment.role == "read_only":
            return "everything"
        if not (self._request.body.get("tools") and (assignment.role == "canary" or self._request.entry.entry.proxied)):
            return "nothing"
        return "tool_requests" if self._has_effects or assignment.role == "stable" else "tool_requests_and_head"

    def _review(
        self, assignment: Assignment, holds: Holds, gate: ReplyGate[Attempt], error: Exception | None
    ) -> Attempt | None:
        serving, turn = self._serving, gate.turn
        if isinstance(error, RunfoldError) and not isinstance(error, BrokenReplyError):
            return None  # A cap or a policy would stop the stable bundle too.
        outputs = () if assignment.role == "shadow" else self._request.entry.entry.output_tools
        reads = {*serving.attachment.assigner.bundle(assignment.version).reads, *outputs}
        writes, has_failed = write_labels(serving.tools, turn, reads), error is not None or turn.state in BAD_STATES
        if assignment.is_read_only or assignment.moved == "write" or serving.shadow:
            prefix = WANTED_LABEL if assignment.is_read_only else ASKED_LABEL
            self._label({prefix + name: tool for name, tool in writes.items()})
        is_unknown = not all(map(serving.entry.recorder_context.allowed_by, gate.unknown))
        if assignment.role == "read_only" and (has_failed or writes or is_unknown):
            serving.move_to_stable("failure" if has_failed or is_unknown else "write")
            return self.attempt(turn.stream_id)
        if writes and holds != "nothing" and self._is_stopped(assignment):
            serving.refresh()
            if gate.has_passed or self._has_effects or serving.assignment.version == assignment.version:
                raise unretried(BundleStoppedError)("The reply asks for a write, and its bundle has been stopped.")
            return self.attempt(turn.stream_id)
        if serving.shadow and not has_failed and self._may_mirror(serving.shadow):
            run = functools.partial(serving.shadow_run, list(self._request.tools))
            serving.attachment.shadows.start(run, functools.partial(self._mirror, sorted(writes.values())))
        return None

    def _is_stopped(self, assignment: Assignment) -> bool:
        with contextlib.suppress(DatabaseError):  # The control log, which is asked first, has no kill.
            return self._serving.attachment.is_stopped(self._serving.run_id, assignment)
        return False

    def _may_mirror(self, shadow: Assignment) -> bool:
        """The shadow has the terms of the assigned run, and a call may be that of a child with stricter ones."""
        own, assigned = self._request.entry.entry, self._serving.entry.entry
        target = self._serving.attachment.assigner.bundle(shadow.version).target
        return (own.terms, own.tenant) == (assigned.terms, assigned.tenant) and self._request.may_use(target)

    def _mirror(self, stable_writes: list[str], run: Run) -> None:
        """Sends the call again in the shadow, whose bundle then serves it. Its requests for tools are its output."""
        with contextlib.suppress(UnsupportedError, TargetError):  # Its labels say so.
            tapped = functools.partial(Tap, self._serving.attachment.runtime.recorder)
            send_again(self._request.call, tapped, run.headers)
            turns = open_entry_of(run).latest_turns()
            if stable_writes and turns and not turns[-1].requests and turns[-1].state not in BAD_STATES:
                run.label({FAULT_LABEL: f"it left out the stable bundle's {stable_writes[0]}"})

    def _label(self, labels: dict[str, str]) -> None:
        if labels:
            self._serving.entry.append(Kind.LABELLED, Detail(labels=labels))
