"""The providers' rules for tool calls and their results, checked on a request's body without the product's code."""

import itertools
import json

from runfold.schemas import Api
from tests.workflows.loop.talking import KEYS


def steps(request):
    """The conversation as (what, id, value): user, model, call and result."""
    given = request.json[KEYS[request.api]]
    found = []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        role = "user" if item.get("role") == "user" or item.get("type") == "user_input" else "model"
        content = item.get("content") or item.get("parts") or []
        if item.get("role") == "tool":
            found.append(("result", item["tool_call_id"], content))
            continue
        parts = [{"text": content}] if isinstance(content, str) else content
        for part in [item, *parts, *item.get("tool_calls", ())]:
            if part.get("type") in ("function_call", "tool_use", "function"):
                found.append(("call", part.get("call_id") or part["id"], part))
            elif part.get("type") in ("function_call_output", "tool_result", "function_result"):
                value = part.get("output") or part.get("content") or part.get("result")
                found.append(("result", part.get("call_id") or part["tool_use_id"], value))
            elif call := part.get("functionCall"):
                found.append(("call", call.get("id"), part))
            elif response := part.get("functionResponse"):
                found.append(("result", response.get("id"), json.dumps(response["response"])))
            elif part.get("text") and not part.get("thought") and part.get("type") != "thinking":
                found.append((role, None, part["text"]))
    return found


def check(request, held=()):
    """Each call has one result, in order and before anything else is said. `held` are the provider's open calls."""
    unanswered, ids = list(held), []
    for what, call_id, value in steps(request):
        if what == "call":
            unanswered.append(call_id)
            ids += [call_id] if call_id else []
            if request.api == Api.GEMINI_GENERATE_CONTENT and not call_id:
                assert value["thoughtSignature"]
        elif what == "result":
            assert unanswered.pop(0) == call_id
        elif what == "user":
            assert not unanswered
    assert not unanswered
    assert len(ids) == len(set(ids))
    assert steps(request)[-1][0] in ("user", "result")
    roles = [item.get("role") for item in request.json[KEYS[request.api]] if isinstance(item, dict)]
    if request.api in (Api.ANTHROPIC_MESSAGES, Api.GEMINI_GENERATE_CONTENT, Api.OPENAI_CHAT):
        assert not any(a == b in ("assistant", "model") for a, b in itertools.pairwise(roles))


def said(request, who):
    return [value for what, _, value in steps(request) if what == who]
