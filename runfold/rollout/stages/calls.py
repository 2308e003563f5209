"""Serves with a run's bundle a model call that its caller makes itself, through a tap or the gateway.

The HTTP request is patched, sent to another upstream or translated, and its reply may be held back until it is judged.
"""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any, Final, cast

from runfold.producers.adapters import describe
from runfold.producers.adapters.portable import offers
from runfold.producers.adapters.portable.parts import FUNCTION_CALLS
from runfold.producers.adapters.portable.settings import functions_of
from runfold.producers.adapters.portable.translator import ReplyTranslator
from runfold.producers.adapters.registry import APIS, conversation_form, portable_form
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.errors import unretried
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.offered_tools import offers_in
from runfold.producers.recording.reply_gate import BrokenReplyError, Holds, ReplyGate, TranslatorFor
from runfold.producers.recording.request import OutgoingRequest, body_of
from runfold.producers.recording.serving import Attempt, Call, Destination, forwarded, is_signed, rewritten
from runfold.producers.recording.turns import listener
from runfold.producers.tap.served import built_by, send_again
from runfold.producers.tap.transport import Tap
from runfold.rollout.bundles import Bundle, ToolSchema, schemas_of
from runfold.rollout.portable import native
from runfold.rollout.portable.client import prepared
from runfold.rollout.portable.request import Request, ToolSpec, UnsupportedError, refusing
from runfold.rollout.stages.agreement import ASKED_LABEL, WANTED_LABEL, Writes, disagreement, writes_in
from runfold.rollout.stages.assignment import FAULT_LABEL, Assignment
from runfold.rollout.stages.attached import Serving
from runfold.rollout.stages.state import BundleStoppedError
from runfold.rollout.targets import Target, TargetError
from runfold.run import Run, open_entry_of
from runfold.schemas import Kind, Purpose, RunfoldError
from runfold.schemas.vocabulary import BAD_STATES
from runfold.workflows.guard import contracts_of
from runfold.workflows.hosted.policy import hosted_policy_of, only_reads
from runfold.workflows.hosted.read_only import is_harmless
from runfold.workflows.tool_requests import requests_in

Built = tuple[OutgoingRequest, Destination, TranslatorFor | None]

_PROBE: Final = Request(max_output_tokens=16).then(".")
"""Stands in for a body that is kept, so that a client builds the address and the headers."""
_FEATURE_HEADERS: Final = ("anthropic-beta", "anthropic-version", "openai-beta")
own_instructions: Final = ContextVar[str | None]("runfold_own_instructions", default=None)
"""The application's, while the loop sends a call that has its bundle's already."""


class BundleCalls:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    def admit(self, outgoing: OutgoingRequest) -> None:
        is_refused = self._serving.hands_over and not is_harmless(outgoing)
        if is_refused or outgoing.route.batch or outgoing.is_on_socket:
            self._serving.move_to_stable("unsupported")

    def first_attempt(self, entry: OpenEntry, call: Call) -> Attempt | None:
        serving, served = self._serving, _ServedCall(self._serving, entry, call)
        if not served.creates or listener.get() is not None:
            return served.as_it_is()
        is_served, is_fixed = serving.serves(served.facts.model), is_signed(call.outgoing)
        if (is_served and is_fixed) or (serving.hands_over and (served.has_effects or not served.body)):
            serving.move_to_stable("unsupported")
        return served.attempt() if is_served and not is_fixed else None


class _ServedCall:
    def __init__(self, serving: Serving, entry: OpenEntry, call: Call) -> None:
        route = call.outgoing.route
        self._serving, self.entry, self.call, self.api = serving, entry, call, str(route.api)
        self.creates = route.purpose is Purpose.CREATE and not route.compaction
        self.body = body_of(call.outgoing) if self.creates else {}
        self.facts = describe(route, self.body)
        self._release = cast(Bundle, serving.assigner.release_for(self.facts.model))  # A call that is served has one.
        self._is_portable = self.api in APIS and APIS[self.api].portable is not None
        self._is_array = self._is_portable and portable_form(self.api).streams_as_array(route, call.outgoing.query)
        self.has_effects = self._has_effects(self.api, self.body)
        """At the provider. Such a call is never sent a second time."""

    def _has_effects(self, api: str | None, body: Json) -> bool:
        policy = hosted_policy_of(self.entry)
        return bool(body.get("conversation")) or not all(only_reads(each, policy) for each in offers_in(api, body))

    @functools.cached_property
    def tools(self) -> dict[str, ToolSchema]:
        with contextlib.suppress(UnsupportedError), refusing():  # Such tools are the provider's to refuse.
            found = functions_of(portable_form(self.api), self.body) if self._is_portable else []
            return schemas_of(ToolSpec.model_construct(**each) for each in found if isinstance(each["name"], str))
        return {}

    def as_it_is(self) -> Attempt | None:
        """Sends a call that has its bundle already. Its retry is known by the application's own words."""
        own, bundle, outgoing = own_instructions.get(), self._serving.bundle, self.call.outgoing
        if not (self.body and self._is_portable) or (own is None and self._serving.assignment.attached):
            return None
        form = portable_form(self.api)
        if own is None and (said := form.instructions_in(self.body)) != bundle.instructions_for(None):
            own = native.application_instructions(said, [bundle])
        if (body := form.saying(self.body, own, is_body=True)) is self.body:
            return None
        sent = forwarded(outgoing, rewritten(outgoing, body), None, is_final=True)
        return Attempt(bundle.name, sent, self.call.destination, None)

    def attempt(self, replaces: str | None = None) -> Attempt:
        serving = self._serving
        built = serving.prepare(self._under_bundle)
        assignment, bundle = serving.assignment, serving.bundle if built else self._release
        outgoing, destination, translator = built or (self.call.outgoing, self.call.destination, None)
        review = functools.partial(self._review, assignment, holds := self._holds(assignment))
        is_watched = serving.shadow or assignment.moved or assignment.role != "stable" or destination.upstream
        sent = forwarded(outgoing, self.call.outgoing, replaces, is_final=not assignment.is_read_only)
        if holds == "nothing" and not is_watched:
            return Attempt(bundle.name, sent, destination, None)
        return Attempt(bundle.name, sent, destination, ReplyGate(sent, holds, review, translator, destination.upstream))

    def _under_bundle(self) -> Built:
        serving, assignment, assigner = self._serving, self._serving.assignment, self._serving.assigner
        tools = {} if serving.tools else self.tools  # Guarded ones were fitted as the entry began.
        if assignment.role != "stable" and self.facts.background:
            raise UnsupportedError(["The reply of a background job cannot be held back."])
        if tools and not assigner.admits(assignment, tools):
            raise UnsupportedError(["Its tools are not the bundle's. See: runfold rollout accept-tools"])
        if tools and not assignment.moved:
            serving.label(assigner.drift.fit(serving.fitted, tools).labels)
        body = body_of((built := self._under(serving.bundle))[0])  # The bundle's options may bring an effect.
        has_effects = self.has_effects or (body is not self.body and self._has_effects(built[0].route.api, body))
        if assignment.is_read_only and has_effects:
            raise UnsupportedError(["It could have an effect at the provider."])
        self.has_effects = has_effects
        return built

    def _holds(self, assignment: Assignment) -> Holds:
        """No kill reaches a tool that is not guarded, so the model's request for one waits for a look at the switch."""
        if assignment.role == "read_only":
            return "everything"
        if not (offers.may_offer_tools(self.body) and (assignment.role == "canary" or self.entry.entry.proxied)):
            return "nothing"
        return "tool_requests" if self.has_effects or assignment.role == "stable" else "tool_requests_and_head"

    def _review(
        self, assignment: Assignment, holds: Holds, gate: ReplyGate[Attempt], error: Exception | None
    ) -> Attempt | None:
        serving, turn = self._serving, gate.turn
        if isinstance(error, RunfoldError) and not isinstance(error, BrokenReplyError):
            return None  # A cap or a policy would stop the stable bundle too.
        outputs = () if assignment.role == "shadow" else self.entry.entry.output_tools
        reads = {*serving.assigner.bundle(assignment.version).reads, *outputs}
        writes = writes_in(serving.tools, (*requests_in(turn), *requests_in(turn, Kind.APPROVAL_REQUEST)), reads)
        if assignment.is_read_only or assignment.moved == "write" or serving.shadow:
            prefix = WANTED_LABEL if assignment.is_read_only else ASKED_LABEL
            serving.label({prefix + name: tool for name, tool in writes.items()})
        has_failed = error is not None or turn.state in BAD_STATES
        is_unknown = not all(map(serving.entry.recorder_context.allowed_by, gate.unknown))
        if fault := assignment.role != "stable" and not has_failed and self._fault_in(gate, reads):
            serving.label({FAULT_LABEL: fault})
        if assignment.role == "read_only" and (has_failed or writes or is_unknown or fault):
            serving.move_to_stable("failure" if has_failed or is_unknown or fault else "write")
            return self.attempt(turn.stream_id)
        is_partial = has_failed and error is None and gate.status < 300  # A caller may run a request that was cut.
        if (writes or is_partial) and holds != "nothing" and serving.assigner.is_stopped(serving.run_id, assignment):
            serving.refresh()
            if gate.has_passed or self.has_effects or serving.assignment.version == assignment.version:
                raise unretried(BundleStoppedError)("The reply may ask for a write, and its bundle has been stopped.")
            return self.attempt(turn.stream_id)
        if serving.shadow and not has_failed and self._may_mirror(serving.shadow):
            serving.start_shadow(functools.partial(self._mirror, writes), list(self.tools), is_async=False)
        return None

    def _fault_in(self, gate: ReplyGate[Attempt], reads: set[str]) -> str | None:
        """Returns what is wrong with a candidate's requests for tools, which no guard may ever see."""
        for request in (each for each in requests_in(gate.turn) if each.type in FUNCTION_CALLS):
            name, arguments = request.name or "", request.arguments
            if not (offers.may_offer(self.body, name) or offers.may_offer(gate.body, name)):
                return "it asked for a tool that was not offered"
            if name in self.tools and not offers.fits(self.tools[name].parameters, arguments or {}):
                return f"it asked for {name:.64} with arguments against the schema"
            is_unguarded = name not in reads and name not in contracts_of(self._serving.tools)
            if is_unguarded and offers.has_result(self.api, self._whole_body(), name, arguments):
                return f"it asked for the same {name:.64} again after its result"
        return None

    def _whole_body(self) -> Json:
        """Returns the body with the conversation that it continues, if the log holds that."""
        with contextlib.suppress(UnsupportedError):
            if self.facts.continues and conversation_form(self.api).links:
                ledger = self._serving.attachment.log.ledger
                return native.unchained(ledger, self.entry, self.api, self.body, None, []) or self.body
        return self.body

    def _may_mirror(self, shadow: Assignment) -> bool:
        """The shadow has the terms of the assigned run, and a call may be that of a child with stricter ones."""
        own, assigned = self.entry.entry, self._serving.entry.entry
        target = self._serving.assigner.bundle(shadow.version).target
        return (own.terms, own.tenant) == (assigned.terms, assigned.tenant) and self._may_use(target)

    def _mirror(self, stable_writes: Writes, run: Run) -> None:
        """Sends the call again in the shadow, whose bundle then serves it. Its requests for tools are its output."""
        with contextlib.suppress(UnsupportedError, TargetError):  # Its labels say so.
            send_again(self.call, functools.partial(Tap, self._serving.attachment.runtime.recorder), run.headers)
            turns = open_entry_of(run).latest_turns()
            if stable_writes and turns and not turns[-1].requests and turns[-1].state not in BAD_STATES:
                run.label({FAULT_LABEL: disagreement({}, stable_writes)})

    def _stays(self, target: Target) -> bool:
        return target.api == self.api and target.upstream_name == self._release.target.upstream_name

    def _may_use(self, target: Target) -> bool:
        return self.call.may_use_keys or self._stays(target)

    def _under(self, bundle: Bundle) -> Built:
        """Raises `UnsupportedError` or `TargetError` if the bundle cannot serve it."""
        outgoing, target, serving = self.call.outgoing, bundle.target, self._serving
        if not self._is_portable:
            raise UnsupportedError([f"No bundle serves {self.api}."])
        stays = self._stays(target)
        if not self._may_use(target):
            raise UnsupportedError([f"A caller needs a Runfold-Token to spend the key of {target.upstream_name}."])
        if not stays and self.facts.background:
            raise UnsupportedError(["A background job stays at the address that its caller polls."])
        body = self._unchained(target, stays=stays) if self.facts.continues else self.body
        if target.api != self.api:
            return self._translated(bundle, body)
        patched = native.patched(body, bundle, is_body=True, keeps_reasoning=serving.keeps_reasoning)
        if stays:
            path = portable_form(self.api).path_with(outgoing.path or "", target.model)
            if patched is self.body and path == outgoing.path:
                return outgoing, self.call.destination, None
            return rewritten(outgoing, patched, path), self.call.destination, None
        built, destination = self._built(target.model_copy(update={"options": {}}), _PROBE)
        if self._is_array or (target.provider != "gemini" and (built.route.model or outgoing.route.model)):
            return self._translated(bundle, body)  # A cloud has its own form of the body.
        built.headers = {**built.headers, **{k: v for k, v in outgoing.headers.items() if k in _FEATURE_HEADERS}}
        return rewritten(built, patched), destination, None

    def _unchained(self, target: Target, *, stays: bool) -> Json:
        serving, log = self._serving, self._serving.attachment.log
        bundles = [log.bundle(log.cached(), version) for version in log.cached().bundles]
        upstreams = {each.target.upstream_name for each in bundles if each.target.api == self.api}
        is_held_there = stays and len(upstreams) < 2 and not native.OWN_ID.match(self.facts.continues or "")
        if is_held_there or not conversation_form(self.api).links:
            return self.body
        host = self.call.outgoing.host if stays else serving.clients.host(target) if target.api == self.api else None
        body = native.unchained(log.ledger, self.entry, self.api, self.body, host, bundles)
        if body is None and not stays:
            raise UnsupportedError(["The reply that it continues is not in the log."])
        return body or self.body

    def _translated(self, bundle: Bundle, body: Json) -> Built:
        entry = self.entry
        is_kept = entry.entry.capture == "full" and entry.recorder_context.redactor is None
        if self.facts.stored and conversation_form(self.api).links and not is_kept:
            raise UnsupportedError(["The caller may continue this reply by its id, and the log will not hold it."])
        built, destination = self._built(bundle.target, native.translated(self.api, body, bundle))

        def translator(status: int, content_type: str | None, stream_id: str) -> ReplyTranslator:
            options: dict[str, Any] = {"streamed": self.facts.streamed, "as_array": self._is_array, "status": status}
            target, model = (bundle.target.api, body_of(built)), bundle.target.model
            source_id = native.id_for(entry.owner.run_id, stream_id)
            return ReplyTranslator(self.api, body, source_id, target, content_type=content_type, model=model, **options)

        return built, destination, translator

    def _built(self, target: Target, request: Request) -> tuple[OutgoingRequest, Destination]:
        """Has the target's own client address and sign the request, so that the caller's key is no part of it."""
        method = prepared(
            self._serving.clients, target, request, stream=self.facts.streamed, is_async=self.call.is_async
        )
        try:
            built, destination = built_by(method, target.upstream_name, is_async=self.call.is_async)
        except (TypeError, ValueError) as error:
            raise UnsupportedError([f"The SDK of {target.api} refuses it ({type(error).__name__})."]) from error
        if built.route.api != target.api:
            raise UnsupportedError([f"runfold cannot read the replies of {target.model} at {target.upstream_name}."])
        return built, destination
