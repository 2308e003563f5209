"""Makes of a caller's HTTP request the one that a bundle sends: patched, sent to another upstream, or translated."""

import contextlib
import functools
from typing import Any, Final

from runfold.producers.adapters import describe
from runfold.producers.adapters.portable.settings import functions_of
from runfold.producers.adapters.portable.translator import ReplyTranslator
from runfold.producers.adapters.registry import APIS, conversation_form, portable_form
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.reply_gate import TranslatorFor
from runfold.producers.recording.request import OutgoingRequest, body_of
from runfold.producers.recording.serving import Call, Destination, rewritten
from runfold.producers.tap.served import built_by
from runfold.rollout.bundles import Bundle, ToolSchema, schemas_of
from runfold.rollout.portable import Request, ToolSpec, UnsupportedError, native, render
from runfold.rollout.portable.client import for_client
from runfold.rollout.portable.native import OWN_ID, id_for, unchained
from runfold.rollout.portable.request import refusing
from runfold.rollout.stages.attached import Serving
from runfold.rollout.targets import Target
from runfold.schemas import Purpose

Built = tuple[OutgoingRequest, Destination, TranslatorFor | None]

_PROBE: Final = Request(max_output_tokens=16).then(".")
"""Stands in for a body that is kept, so that a client builds the address and the headers."""
_FEATURE_HEADERS: Final = ("anthropic-beta", "anthropic-version", "openai-beta")


class CallRequest:
    def __init__(self, serving: Serving, entry: OpenEntry, call: Call) -> None:
        route = call.outgoing.route
        self._serving, self.entry, self.call, self.api = serving, entry, call, str(route.api)
        self.creates = route.purpose is Purpose.CREATE and not route.compaction
        self.body = body_of(call.outgoing) if self.creates else {}
        self.facts = describe(route, self.body)
        self._is_portable = self.api in APIS and APIS[self.api].portable is not None
        self._is_array = route.streamed and "generate" in self.api and "alt=sse" not in call.outgoing.query

    @functools.cached_property
    def tools(self) -> dict[str, ToolSchema]:
        with contextlib.suppress(UnsupportedError), refusing():  # Such tools are the provider's to refuse.
            found = functions_of(portable_form(self.api), self.body) if self._is_portable else []
            return schemas_of(ToolSpec.model_construct(**each) for each in found if isinstance(each["name"], str))
        return {}

    @property
    def release(self) -> Bundle:
        """The release whose model the caller asks for."""
        return self._serving.attachment.assigner.releases_of(self.facts.model)[0]

    def _stays(self, target: Target) -> bool:
        return target.api == self.api and target.upstream_name == self.release.target.upstream_name

    def may_use(self, target: Target) -> bool:
        return self.call.may_use_keys or self._stays(target)

    def under(self, bundle: Bundle) -> Built:
        """Raises `UnsupportedError` or `TargetError` if the bundle cannot serve it."""
        outgoing, target, serving = self.call.outgoing, bundle.target, self._serving
        if not self._is_portable:
            raise UnsupportedError([f"No bundle serves {self.api}."])
        own, stays = self.release, self._stays(target)
        if not self.may_use(target):
            raise UnsupportedError([f"A caller needs a Runfold-Token to spend the key of {target.upstream_name}."])
        if not stays and self.facts.background:
            raise UnsupportedError(["A background job stays at the address that its caller polls."])
        body = self._unchained(target, stays=stays) if self.facts.continues else self.body
        if target.api != self.api:
            return self._translated(bundle, body)
        other = serving.earlier_bundle or (own if serving.assignment.role == "shadow" else bundle)
        is_same = len({(each.target.upstream_name, each.instructions_for("\0")) for each in (other, bundle)}) == 1
        patched = native.patched(body, bundle, is_body=True, keeps_reasoning=is_same)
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

    def under_release(self) -> Built:
        """Returns it under the release that it asks for, or as it is, if not even the stable bundle can serve it."""
        with contextlib.suppress(UnsupportedError):
            if self._stays(self.release.target):
                return self.under(self.release)
        return self.call.outgoing, self.call.destination, None

    def _unchained(self, target: Target, *, stays: bool) -> Json:
        serving, log = self._serving, self._serving.attachment.log
        bundles = [log.bundle(log.cached(), version) for version in log.cached().bundles]
        upstreams = {each.target.upstream_name for each in bundles if each.target.api == self.api}
        is_held_there = stays and len(upstreams) < 2 and not OWN_ID.match(self.facts.continues or "")
        if is_held_there or not conversation_form(self.api).links:
            return self.body
        host = self.call.outgoing.host if stays else serving.clients.host(target) if target.api == self.api else None
        body = unchained(log.ledger, self.entry, self.api, self.body, host, bundles)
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
            made = ReplyTranslator(self.api, body, target=target, content_type=content_type, model=model, **options)
            made.writer.source_id = id_for(entry.owner.run_id, stream_id)
            return made

        return built, destination, translator

    def _built(self, target: Target, request: Request) -> tuple[OutgoingRequest, Destination]:
        """Has the target's own client address and sign the request, so that the caller's key is no part of it."""
        clients, is_async, streamed = self._serving.clients, self.call.is_async, self.facts.streamed
        arguments = for_client(clients.client(target, is_async=is_async), render(request, target))
        arguments |= conversation_form(target.api).stream_arguments(arguments) if streamed else {}
        method = functools.partial(clients.method(target, is_async=is_async, stream=streamed), **arguments)
        try:
            built, destination = built_by(method, target.upstream_name, is_async=is_async)
        except (TypeError, ValueError) as error:
            raise UnsupportedError([f"The SDK of {target.api} refuses it ({type(error).__name__})."]) from error
        if built.route.api != target.api:
            raise UnsupportedError([f"runfold cannot read the replies of {target.model} at {target.upstream_name}."])
        return built, destination
