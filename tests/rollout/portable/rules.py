"""What real providers refuse and the SDKs' types allow, from their documentation and error reports."""

import base64
import json
import re

from runfold.schemas import Api
from tests.apis import SDK_APIS

PLACEHOLDER = b"skip_thought_signature_validator"


def signature_of(api):
    """The only one that this API's server takes for its own."""
    return base64.b64encode(f"signed by {api}".encode()).decode()


def refusals(request):
    """Why the provider would answer this HTTP request with 400."""
    body, api = request.json, request.api
    found = [
        f"a signature of {other}" for other in SDK_APIS if other != api and signature_of(other) in request.body.decode()
    ]
    steps = list(_STEPS[api](body))
    calls = [each for kind, each in steps if kind == "call"]
    if api != Api.GEMINI_GENERATE_CONTENT:
        found += ["an id is missing or repeated"] * (None in calls or len(set(calls)) < len(calls))
    limits = {Api.OPENAI_CHAT: r".{1,40}", Api.OPENAI_RESPONSES: r".{1,64}", Api.ANTHROPIC_MESSAGES: r"[\w-]+"}
    found += [f"the id {each}" for each in calls if not re.fullmatch(limits.get(api, ".*"), each or "", re.ASCII)]
    if not (body.get("previous_response_id") or body.get("previous_interaction_id")):
        found += _unpaired(steps)
    return found + [each for kind, each in steps if kind == "fault"]


def _unpaired(steps):
    waiting, found = [], []
    for kind, each in [*steps, ("user", None)]:
        if kind == "call":
            waiting.append(each)
        elif kind == "output" and waiting[:1] == [each]:
            waiting.pop(0)
        elif kind == "output" or (kind == "user" and waiting):
            found.append(f"calls and outputs do not pair at {each or waiting}")
    return found


def _responses(body):
    for item in body["input"]:
        if item.get("type") == "function_call":
            yield "call", item.get("call_id")
            json.loads(item["arguments"])
        elif item.get("type") == "function_call_output":
            yield "output", item["call_id"]
        elif item.get("role") == "user":
            yield "user", None
        elif "input_text" in str(item.get("content")):
            yield "fault", "input_text from the assistant"


def _chat(body):
    for message in body["messages"]:
        if message["role"] == "tool":
            yield "output", message["tool_call_id"]
        else:
            yield "user", None
            yield from (("call", call.get("id")) for call in message.get("tool_calls", ()))


def _messages(body):
    for message in body["messages"]:
        for block in message["content"]:
            if block["type"] == "text" and not block["text"].strip():
                yield "fault", "a blank text block"
            if block["type"] == "tool_use":
                yield "call", block.get("id")
            elif block["type"] == "tool_result":
                yield "output", block["tool_use_id"]
            elif message["role"] == "user":
                yield "user", None


def _is_signed(signature, api):
    return signature == signature_of(api) or base64.urlsafe_b64decode(signature or "") == PLACEHOLDER


def _interactions(body):
    is_signed = False
    for step in body["input"]:
        is_signed |= _is_signed(step.get("signature"), Api.GEMINI_INTERACTIONS)
        if step["type"] == "function_call":
            yield ("call", step.get("id")) if is_signed else ("fault", "a first call without a thought signature")
        elif step["type"] in ("function_result", "user_input"):
            is_signed = False
            yield ("user", None) if step["type"] == "user_input" else ("output", step["call_id"])


def _generate_content(body):
    for content in body["contents"]:
        calls = [part for part in content["parts"] if "functionCall" in part]
        if calls and not _is_signed(calls[0].get("thoughtSignature"), Api.GEMINI_GENERATE_CONTENT):
            yield "fault", "a first call without a thought signature"
        yield from (("call", part["functionCall"]["name"]) for part in calls)
        outputs = [part["functionResponse"] for part in content["parts"] if "functionResponse" in part]
        yield from (("output", each["name"]) for each in outputs)
        if content["role"] == "user" and len(outputs) < len(content["parts"]):
            yield ("fault", "function responses among other parts") if outputs else ("user", None)


_STEPS = {
    Api.OPENAI_RESPONSES: _responses,
    Api.OPENAI_CHAT: _chat,
    Api.ANTHROPIC_MESSAGES: _messages,
    Api.GEMINI_INTERACTIONS: _interactions,
    Api.GEMINI_GENERATE_CONTENT: _generate_content,
}
