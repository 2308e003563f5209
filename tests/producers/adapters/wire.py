"""Replies written for these tests, and a small reading of the drafts that they give."""

import json

from runfold.producers.adapters import ReplyReader, route
from runfold.schemas import Kind
from runfold.schemas.vocabulary import SEVERITY
from tests.apis import SDK_APIS

RESPONSES, CHAT, MESSAGES, INTERACTIONS, GENERATE = SDK_APIS
PATHS = {
    RESPONSES: "/v1/responses",
    CHAT: "/v1/chat/completions",
    MESSAGES: "/v1/messages",
    INTERACTIONS: "/v1/interactions",
    GENERATE: "/v1/models/m:streamGenerateContent",
}
GOOD_STATES = {"completed", "waiting_for_tool", "waiting_for_approval"}


class Call:
    def __init__(self, drafts):
        self.drafts = drafts
        terminals = []
        for draft in self.of(Kind.TERMINAL, Kind.STATUS):
            terminals = [*terminals, draft.detail.outcome] if draft.kind == Kind.TERMINAL else []
        self.outcome = max(terminals, key=lambda outcome: SEVERITY[outcome.state], default=None)
        self.ending = self.outcome and (self.outcome.state, self.outcome.reason)
        self.text = ""
        for draft in self.of(Kind.TEXT_DELTA, Kind.TEXT_SNAPSHOT):
            self.text = draft.text if draft.kind == Kind.TEXT_SNAPSHOT else self.text + draft.text
        self.requests = [
            (draft.detail.tool.call_id, draft.detail.tool.name, json.loads(draft.text))
            for draft in self.of(Kind.TOOL_REQUEST)
        ]
        self.unknowns = [(draft.detail.unknown.category, draft.detail.unknown.type) for draft in self.of(Kind.UNKNOWN)]
        self.hosted = {draft.detail.hosted.call_id: draft.detail.hosted for draft in self.of(Kind.HOSTED_TOOL)}
        self.usages = [draft.detail.usage for draft in self.of(Kind.USAGE)]
        self.fragments = [text for text in self.texts(Kind.MARKER) if text is not None]

    def of(self, *kinds):
        return [draft for draft in self.drafts if draft.kind in kinds]

    def texts(self, kind):
        return [draft.text for draft in self.of(kind)]

    @property
    def tokens(self):
        last = self.usages[-1]
        return last.input_tokens, last.output_tokens, last.cached_input_tokens, last.reasoning_tokens


def reader(api, request=None, status=200):
    return ReplyReader(route("POST", PATHS[api]), request or {}, status, None)


def read(api, reply, *, request=None, status=200, clean=True, size=None, using=None):
    """`reply` is bytes, a body, or a list of events."""
    data = reply if isinstance(reply, bytes) else sse(reply) if isinstance(reply, list) else json.dumps(reply).encode()
    using, size = using or reader(api, request, status), size or len(data) or 1
    drafts = [draft for at in range(0, len(data), size) for draft in using.feed(data[at : at + size])]
    drafts += using.finish(clean)
    assert b"".join(draft.raw or b"" for draft in drafts) == data
    return Call(drafts)


def sse(events, newline="\n"):
    frames = []
    for event in events:
        name = isinstance(event, dict) and (event.get("type") or event.get("event_type"))
        data = json.dumps(event, ensure_ascii=False) if isinstance(event, dict) else event
        frames.append((f"event: {name}{newline}" if name else "") + f"data: {data}{newline}{newline}")
    return "".join(frames).encode("utf-8", "backslashreplace")


def numbered(events, start=0):
    return [event | {"sequence_number": number} for number, event in enumerate(events, start)]


def response(*output, status="completed", **more):
    return {"id": "id_1", "object": "response", "model": "m", "status": status, "output": list(output)} | more


def said(text, **more):
    return {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text} | more],
    }


def responses_event(name, index=None, **more):
    return {"type": f"response.{name}"} | ({} if index is None else {"output_index": index}) | more


def responses_stream(*events, final):
    created = responses_event("created", response=response(status="in_progress"))
    return numbered([created, *events, responses_event(final["status"], response=final)])


def chunk(finish=None, index=0, **delta):
    return {"id": "id_1", "model": "m", "choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def chat_call(arguments, name=None, **more):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}} | more])


def message(*content, stop="end_turn", **more):
    return {"type": "message", "id": "id_1", "model": "m", "content": list(content), "stop_reason": stop} | more


def block(index, start, *deltas, **stop):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index} | stop,
    ]


def text_block(index, *pieces, **stop):
    return block(index, {"type": "text", "text": ""}, *({"type": "text_delta", "text": p} for p in pieces), **stop)


def tool_block(index, *fragments, type="tool_use", name="f", **stop):
    start = {"type": type, "id": f"c{index}", "name": name, "input": {}}
    return block(index, start, *({"type": "input_json_delta", "partial_json": each} for each in fragments), **stop)


def messages_stream(*events, stop="end_turn"):
    return [
        {"type": "message_start", "message": message(stop=None, usage={"input_tokens": 9, "output_tokens": 1})},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"input_tokens": None, "output_tokens": 2}},
        {"type": "message_stop"},
    ]


def interaction(*steps, status="completed", **more):
    return {"id": "id_1", "object": "interaction", "model": "m", "status": status, "steps": list(steps)} | more


def step(index, start, *deltas):
    return [
        {"event_type": "step.start", "index": index, "step": start},
        *({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas),
        {"event_type": "step.stop", "index": index},
    ]


def interactions_stream(*events, final=None):
    return [
        {"event_type": "interaction.created", "interaction": interaction(status="in_progress")},
        *events,
        {"event_type": "interaction.completed", "interaction": final or interaction()},
    ]


def candidate(*parts, finish=None, usage=None, **more):
    one = {"content": {"role": "model", "parts": list(parts)}} | ({"finishReason": finish} if finish else {}) | more
    return {"candidates": [one], "responseId": "id_1", "modelVersion": "m"} | (
        {"usageMetadata": usage} if usage else {}
    )


def text_stream(api, *pieces):
    """A finished stream that says `pieces`, with 9 tokens in and 2 out."""
    if api is RESPONSES:
        deltas = (responses_event("output_text.delta", 0, delta=piece) for piece in pieces)
        return responses_stream(*deltas, final=response(usage={"input_tokens": 9, "output_tokens": 2}))
    if api is CHAT:
        last = chunk("stop") | {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}
        return [chunk(role="assistant"), *(chunk(content=piece) for piece in pieces), last]
    if api is MESSAGES:
        return messages_stream(*text_block(0, *pieces))
    if api is INTERACTIONS:
        steps = step(0, {"type": "model_output"}, *({"type": "text", "text": piece} for piece in pieces))
        return interactions_stream(*steps, final=interaction(usage={"total_input_tokens": 9, "total_output_tokens": 2}))
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 2}
    return [*(candidate({"text": piece}, usage=usage) for piece in pieces), candidate(finish="STOP")]


def text_body(api, text):
    return {
        RESPONSES: response(said(text)),
        CHAT: {"id": "id_1", "model": "m", "choices": [{"message": {"content": text}, "finish_reason": "stop"}]},
        MESSAGES: message({"type": "text", "text": text}),
        INTERACTIONS: interaction({"type": "model_output", "content": [{"type": "text", "text": text}]}),
        GENERATE: candidate({"text": text}, finish="STOP"),
    }[api]


def busy_stream(api):
    """Reasoning, a hosted tool (but for Chat), the text "Héllo" with a citation, and a request for f(a=1)."""
    url = {"type": "url_citation", "url": "https://example.org/", "title": "T", "start_index": 0, "end_index": 5}
    if api is RESPONSES:
        search = {"type": "web_search_call", "id": "h1", "status": "completed", "action": {"query": "q"}}
        call = {"type": "function_call", "call_id": "c3", "name": "f", "arguments": '{"a":1}'}
        thought = {"type": "reasoning", "id": "r1", "summary": [{"type": "summary_text", "text": "Hm"}]}
        answer = said("Héllo", annotations=[url])
        return responses_stream(
            responses_event("reasoning_summary_text.delta", 0, delta="Hm"),
            responses_event("output_item.added", 1, item=search | {"status": "in_progress"}),
            responses_event("web_search_call.searching", 1),
            responses_event("output_item.done", 1, item=search),
            *(responses_event("output_text.delta", 2, delta=piece) for piece in ("Hé", "l", "lo")),
            responses_event("output_text.annotation.added", 2, annotation=url),
            responses_event("output_item.done", 2, item=answer),
            responses_event("output_item.added", 3, item=call | {"arguments": ""}),
            responses_event("function_call_arguments.delta", 3, delta='{"a":1}'),
            responses_event("output_item.done", 3, item=call),
            final=response(thought, search, answer, call, usage={"input_tokens": 9, "output_tokens": 2}),
        )
    if api is CHAT:
        return [
            chunk(reasoning_content="Hm"),
            *(chunk(content=piece) for piece in ("Hé", "l", "lo")),
            chunk(annotations=[{"type": "url_citation", "url_citation": url}]),
            chat_call('{"a"', "f", index=0, id="c3", type="function"),
            chat_call(":1}", index=0),
            text_stream(CHAT)[-1],
        ]
    if api is MESSAGES:
        pieces = [{"type": "text_delta", "text": piece} for piece in ("Hé", "l", "lo")]
        return messages_stream(
            *block(0, {"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "Hm"}),
            *tool_block(1, '{"query":"q"}', type="server_tool_use", name="web_search"),
            *block(2, {"type": "web_search_tool_result", "tool_use_id": "c1", "content": []}),
            *block(4, {"type": "text", "text": ""}, {"type": "citations_delta", "citation": url}, *pieces),
            *tool_block(3, '{"a"', ":1}"),
            stop="tool_use",
        )
    if api is INTERACTIONS:
        pieces = [{"type": "text", "text": piece} for piece in ("Hé", "l", "lo")]
        call = {"type": "function_call", "id": "c3", "name": "f", "arguments": {}}
        return interactions_stream(
            *step(0, {"type": "thought"}, {"type": "thought_summary", "content": {"type": "text", "text": "Hm"}}),
            *step(1, {"type": "google_search_call", "id": "h1"}, {"type": "google_search_call", "arguments": {}}),
            *step(2, {"type": "google_search_result", "call_id": "h1"}, {"type": "google_search_result", "result": []}),
            *step(3, {"type": "model_output"}, *pieces, {"type": "text_annotation_delta", "annotations": [url]}),
            *step(4, call, {"type": "arguments_delta", "arguments": '{"a":1}'}),
            final=interaction(status="requires_action", usage={"total_input_tokens": 9, "total_output_tokens": 2}),
        )
    grounding = {
        "webSearchQueries": ["q"],
        "groundingChunks": [{"web": {"uri": url["url"], "title": "T"}}],
        "groundingSupports": [{"segment": {"endIndex": 5}, "groundingChunkIndices": [0]}],
    }
    return [
        candidate({"text": "Hm", "thought": True}),
        *text_stream(GENERATE, "Hé", "l", "lo")[:-1],
        candidate({"functionCall": {"id": "c3", "name": "f", "willContinue": True}}, groundingMetadata=grounding),
        candidate({"functionCall": {"partialArgs": [{"jsonPath": "$.a", "numberValue": 1}], "willContinue": True}}),
        candidate({"functionCall": {}}, finish="STOP", groundingMetadata=grounding),
    ]
