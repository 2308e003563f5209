"""Turns a run's facts into OpenTelemetry GenAI spans. Content is never loaded, so none can leave this way.

Only this module constructs `ReadableSpan`, which the SDK does not mean its users to do.
"""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from runfold.projections.analytics.costs import Charge
from runfold.projections.fold.calls import Call
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.facts import RunFacts
from runfold.projections.fold.spans import SpanState
from runfold.projections.fold.state_rules import is_unended
from runfold.projections.fold.tools import ToolUse
from runfold.projections.store.database import storable
from runfold.projections.times import to_datetime, to_micros
from runfold.projections.views.builder import view_of
from runfold.projections.views.models import CallView, CostView, OtherRequestView, RunView, ToolUseView, UsageView
from runfold.schemas import Kind, Reason, Request, Span, SpanStatus, ToolStatus
from runfold.schemas.vocabulary import BAD_STATES, AgentApi

_SCOPE: Final = InstrumentationScope("runfold")
_SAMPLED: Final = TraceFlags(TraceFlags.SAMPLED)
_CALLER: Final = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}")
_AGENT_APIS: Final = frozenset(AgentApi)
_BAD_USES: Final = frozenset({ToolStatus.FAILED, ToolStatus.REFUSED, ToolStatus.IN_DOUBT})
_BAD_SPANS: Final = frozenset({SpanStatus.FAILED, SpanStatus.ABANDONED})
_PROVIDERS: Final = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}
"""Where the conventions have another name than the ledger."""
_MEDIA: Final = {
    "audio.input": "audio_input_tokens",
    "audio.output": "audio_output_tokens",
    "audio.cache_read.input": "cached_audio_tokens",
    "image.input": "input_image_tokens",
    "image.output": "output_image_tokens",
    "image.cache_read.input": "cached_image_tokens",
}
_PORT: Final = re.compile(r"(\[.*\]|[^:]*):(\d{1,5})")


def spans_of(run: RunFacts, charges: Mapping[str, Charge], resource: Resource) -> list[ReadableSpan]:
    """Returns a run's spans: none while it is under way, and while it waits, those of its parts that have ended."""
    view, evidence = view_of(run, {}, charges), Evidence(run)
    if is_unended(view.state, evidence):
        return []
    tree = _Tree(view, _first_caller(evidence), resource)
    spans = [
        tree.run(),
        *map(tree.span, evidence.spans),
        *(tree.call(seen, call) for seen, call in zip(view.calls, evidence.calls, strict=True)),
        *(tree.use(seen, use) for seen, use in zip(view.tools, evidence.uses, strict=True)),
    ]
    return [span for span in spans if span is not None]


def _first_caller(evidence: Evidence) -> SpanContext | None:
    """Returns the first entry's calling span. A later entry must not move spans that were sent into another trace."""
    own = tuple(f"{entry_state.stream.id}." for entry_state in evidence.entry_states[:1])
    requests: list[tuple[int, str, Request | Span]] = [
        (each.stream.first_at, each.stream.id, each.request) for each in evidence.exchanges
    ]
    requests += [(each.stream.first_at, each.stream.id, each.span) for each in evidence.spans]
    requests += [
        (each.at, each.stream_id, each.fact.detail.request or Request()) for each in evidence.facts(Kind.OTHER_REQUEST)
    ]
    callers = (_caller(request) for _, id, request in sorted(requests, key=lambda each: each[:2]) if id.startswith(own))
    return next(filter(None, callers), None)


def _caller(request: Request | Span) -> SpanContext | None:
    if not _CALLER.fullmatch(f"{request.trace_id}-{request.span_id}"):
        return None
    context = SpanContext(int(request.trace_id or "", 16), int(request.span_id or "", 16), True, _SAMPLED)
    return context if context.is_valid else None


class _Tree:
    def __init__(self, view: RunView, caller: SpanContext | None, resource: Resource) -> None:
        self._view, self._caller, self._resource = view, caller, resource
        self._root = self._context(caller.trace_id if caller else _id(16, view.run_id), "")
        self._spans: dict[str | None, tuple[SpanContext, SpanContext | None]] = {}
        """For each of the run's spans so far: its context, and the application's span that was active in it."""

    def _place(self, span_id: str | None, caller: SpanContext | None) -> tuple[SpanContext, list[Link]]:
        """Returns the parent and the links of what began in this span of the run, and in this one of the application.

        What began under another caller than the span or run around it belongs there, and links to that span or run.
        """
        around, active = self._spans.get(span_id, (self._root, self._caller))
        return (around, []) if caller in (None, active, self._caller) else (caller or around, [Link(around)])

    def _context(self, trace_id: int, stream_id: str) -> SpanContext:
        return SpanContext(trace_id, _id(8, self._view.run_id, stream_id), False, _SAMPLED)

    def run(self) -> ReadableSpan | None:
        view = self._view
        if view.ended_at is None:
            return None
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": view.workflow,
            "runfold.state": view.state,
            "runfold.reason": view.reason,
            "runfold.verdict": view.verdict,
            "runfold.consequential": view.consequential,
            "runfold.parent_run_id": view.parent_run_id,
            "runfold.bad_calls": view.bad_calls,
            "runfold.quarantined": view.quarantined,
            **{f"runfold.label.{name}": value for name, value in view.labels.items()},
        }
        return self._span(
            view.workflow,
            (view.started_at, view.ended_at),
            attributes,
            error=(view.reason or view.state) if view.state in BAD_STATES else None,
            context=self._root,
            parent=self._caller,
            events=[_embeddings(each) for each in view.other_requests if each.usage],
        )

    def call(self, view: CallView, call: Call) -> ReadableSpan | None:
        is_bad, request = view.state in BAD_STATES, call.request
        last_event_at = to_datetime(max(each.stream.last_at for each in call.exchanges))
        if (ended_at := view.ended_at or (last_event_at if is_bad else None)) is None:
            return None
        parent, links = self._place(view.span_id, _caller(request))
        first_output = view.streamed and view.first_output_at
        attributes = {
            "gen_ai.operation.name": _operation(view.api or ""),
            "gen_ai.provider.name": _provider(view),
            "gen_ai.request.model": view.requested_model,
            "gen_ai.request.stream": view.streamed,
            "gen_ai.response.model": view.model,
            "gen_ai.response.id": view.provider_object_id,
            "gen_ai.response.finish_reasons": _finish_reasons(view),
            "gen_ai.response.time_to_first_chunk": (
                max((first_output - view.started_at).total_seconds(), 0.0) if first_output else None
            ),
            **_usage(UsageView() if call.is_fetched or call.is_in_gateway else view.usage, view.cost),
            **_server(view.host),
            "http.response.status_code": view.http_status,
            "http.request.resend_count": view.attempt or None,
            "runfold.api": view.api,
            "runfold.state": view.state,
            "runfold.reason": view.reason,
            "runfold.refused": view.refused,
            "runfold.request_id": view.request_id,
            "runfold.hosted_tools": [tool.name for tool in view.hosted_tool_calls] or None,
        }
        fault = view.error and (view.error.code or view.error.type)
        return self._span(
            view.requested_model or view.model,
            (view.started_at, ended_at),
            attributes,
            error=(fault or view.reason or view.state) if is_bad else None,
            origin=(request.service, request.release),
            context=self._context(parent.trace_id, view.id),
            parent=parent,
            kind=SpanKind.CLIENT,
            links=links,
        )

    def use(self, view: ToolUseView, use: ToolUse) -> ReadableSpan | None:
        if view.ended_at is None and self._view.ended_at is None:
            return None
        parent, _ = self._place(view.span_id, None)
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": view.tool,
            "gen_ai.tool.call.id": view.call_id,
            "gen_ai.tool.type": "extension" if view.access == "hosted" else "function",
            "runfold.tool.access": view.access,
            "runfold.tool.status": view.status,
            "runfold.operation_id": view.operation_id,
            "runfold.external_id": view.external_id,
            "runfold.approval_id": view.approval_id,
        }
        return self._span(
            view.tool,
            (view.started_at, to_datetime(use.stream.last_at)),
            attributes,
            error=((view.error and view.error.code) or view.status) if view.status in _BAD_USES else None,
            context=self._context(parent.trace_id, view.id),
            parent=parent,
        )

    def span(self, span: SpanState) -> ReadableSpan | None:
        """Give it the spans in the order they began, and before any call or tool use."""
        stream, caller = span.stream, _caller(span.span)
        parent, links = self._place(span.span.parent, caller)
        context = self._context(parent.trace_id, stream.id)
        self._spans[stream.id] = context, caller
        if span.is_open and self._view.ended_at is None:
            return None
        return self._span(
            span.span.name,
            (to_datetime(stream.first_at), to_datetime(stream.last_at)),
            {"runfold.span.status": str(span.status)},
            error=(span.error_type or str(span.status)) if span.status in _BAD_SPANS else None,
            context=context,
            parent=parent,
            links=links,
        )

    def _span(
        self,
        subject: str | None,
        times: tuple[datetime, datetime],
        attributes: Mapping[str, Any],
        *,
        error: str | None,
        origin: tuple[str | None, str | None] = (None, None),
        **more: Any,
    ) -> ReadableSpan:
        run = self._view
        service = _given({"service.name": origin[0] or run.service, "service.version": origin[1] or run.release})
        return ReadableSpan(
            storable(f"{attributes.get('gen_ai.operation.name', '')} {subject or ''}".strip()),
            resource=self._resource.merge(Resource(service)),
            attributes=_given(
                {
                    **attributes,
                    **_whose(run),
                    "runfold.run_id": run.run_id,
                    "runfold.tenant": run.tenant,
                    "error.type": error,
                }
            ),
            status=Status(StatusCode.ERROR, storable(error)) if error else Status(),
            start_time=_nanos(times[0]),
            end_time=_nanos(max(times)),
            instrumentation_scope=_SCOPE,
            **more,
        )


def _whose(run: RunView) -> dict[str, str | None]:
    """Returns the session under both names: tools group by the general one, or by that of the GenAI conventions."""
    return {"session.id": run.session, "gen_ai.conversation.id": run.session, "user.id": run.user}


def _operation(api: str) -> str:
    if api in _AGENT_APIS:
        return "invoke_agent"
    return "generate_content" if api.startswith("gemini.") else "chat"


def _provider(call: CallView) -> str | None:
    if (call.host or "").endswith("aiplatform.googleapis.com"):
        return "gcp.vertex_ai"
    return call.provider and _PROVIDERS.get(call.provider, call.provider)


def _server(host: str | None) -> dict[str, Any]:
    """Returns the server's attributes. The log has no scheme, so a host without a port is taken to speak HTTPS."""
    if not host:
        return {}
    address, port = match.groups() if (match := _PORT.fullmatch(host)) else (host, "443")
    return {"server.address": address.strip("[]"), "server.port": int(port)}


def _finish_reasons(call: CallView) -> list[str] | None:
    """Returns the word with which the model stopped. An HTTP status is none, nor is that of a job left running."""
    word = call.provider_status
    if not word or word.isdecimal() or call.reason == Reason.HTTP_ERROR or word in ("queued", "in_progress"):
        return None
    return [word]


def _usage(usage: UsageView, cost: CostView | None) -> dict[str, Any]:
    """Returns the attributes of usage. They go on calls and not on their run, so that a sum counts nothing twice."""
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        **{f"gen_ai.usage.{name}_tokens": usage.units.get(unit) for name, unit in _MEDIA.items()},
        "runfold.usage.certainty": usage.certainty,
        "runfold.cost.usd": cost and cost.usd,
        "runfold.cost.status": cost and cost.status,
    }


def _embeddings(request: OtherRequestView) -> Event:
    """Returns a span event for embeddings.

    The log has their start and not their end, which is too little for a span.
    """
    attributes = {"gen_ai.request.model": request.model, "runfold.state": request.state}
    return Event(
        "embeddings", _given(attributes | _usage(request.usage or UsageView(), request.cost)), _nanos(request.at)
    )


def _given(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the attributes that are set, made storable. Protobuf refuses a whole batch for one ill-formed text."""
    return {
        storable(name): [*map(storable, value)] if isinstance(value, list) else storable(value)
        for name, value in attributes.items()
        if value is not None
    }


def _id(size: int, *names: str) -> int:
    return int.from_bytes(hashlib.sha256("\0".join(("runfold", *names)).encode()).digest()[:size]) or 1


def _nanos(at: datetime) -> int:
    """Returns nanoseconds since 1970, within what OTLP can carry."""
    return min(max(to_micros(at) * 1000, 0), 2**63 - 1)
