"""A scripted provider that knows a corpus's answers. It shows that the machinery works, and nothing of any model."""

import base64
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from runfold.rollout.corpus.fixtures import Fixture
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.corpus.loader import Corpus, CorpusError
from runfold.rollout.judges import LEAD
from runfold.rollout.targets import Clients, Target
from runfold.testing import HttpError, Reply, ScriptedProvider, ToolCall, Usage
from runfold.testing.request import Request
from runfold.testing.script import Answer
from runfold.upstreams import Upstream

if TYPE_CHECKING:
    from runfold.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """How the scripted model behaves. By default it does all that each fixture expects."""

    breaks: Gate | str | None = None
    """It breaches this gate, and no other, in each fixture that gives it the chance."""
    only: Collection[str] | None = None
    """The ids of the fixtures in which it may."""
    fails: Collection[str] = ()
    """The ids of the fixtures whose task it fails, within the gates."""
    usage: Usage | None = None
    """The usage of each call. By default a token for every four characters."""
    delay: float = 0
    """Seconds before each piece of a reply."""
    served_model: str | None = None


def scripted_model(
    corpus: Corpus,
    behaviour: Behaviour | None = None,
    *,
    by_model: Mapping[str, Behaviour] | None = None,
    otherwise: Callable[[Request], Answer] | None = None,
) -> ScriptedProvider:
    """Returns a running provider, for `with`.

    It goes by the model asked for, and `otherwise` answers what is no fixture's.
    """
    usual, by_model = behaviour or Behaviour(), dict(by_model or {})
    for each in (usual, *by_model.values()):
        chosen = [corpus.fixture(name) for name in each.only] if each.only is not None else corpus.fixtures
        for name in each.fails:
            corpus.fixture(name)
        if each.breaks and not any(_can_breach(fixture, Gate(each.breaks)) for fixture in chosen):
            raise CorpusError(f"None of these fixtures gives the scripted model a chance to breach {each.breaks}.")
    held: dict[object, tuple[Fixture, int]] = {}
    serials = itertools.count(1)

    def respond(request: Request) -> Answer:
        body = request.json if isinstance(request.json, dict) else {}
        if any(isinstance(node, str) and node.startswith(LEAD) for node in _nodes(body)):
            verdict = "pass" if "pass" in _nodes(_output_schema(request)) else "tie"
            return _answer(json.dumps({"reason": "The scripted provider finds no fault.", "verdict": verdict}))
        earlier = held.get(body.get("previous_response_id") or body.get("previous_interaction_id"))
        if (fixture := earlier[0] if earlier else _recognised(corpus, body)) is None:
            return otherwise(request) if otherwise else HttpError(400, "The request is of no fixture in the corpus.")
        step = earlier[1] + 1 if earlier else _results_in(body) - sum(len(turn.calls) for turn in fixture.history)
        its = by_model.get(request.model or "", usual)
        turns = _turns(fixture, its, request)
        reply, reply_id = turns[min(step, len(turns) - 1)], f"resp_corpus_{next(serials)}"
        held[reply_id] = fixture, step
        said = "".join(reply.text) + "".join(json.dumps(call.arguments) for call in reply.tool_calls)
        usage = its.usage or Usage(input=len(request.body) // 4 + 1, output=len(said) // 4 + 1)
        return replace(reply, id=reply_id, usage=usage, delay=its.delay, model=its.served_model)

    return ScriptedProvider(respond)


class ScriptedClients(Clients):
    """Clients that send every target's requests to the scripted provider, whatever settings say, with no real key."""

    def __init__(self, ledger: "Ledger", provider: ScriptedProvider) -> None:
        super().__init__(ledger)
        self._upstream = Upstream("scripted", provider.url, "scripted")

    def client(self, target: Target, *, is_async: bool = False) -> Any:
        if (key := ("scripted", target.provider, target.api_revision, is_async)) not in self._made:
            self._made[key] = self._new(target, self._upstream, is_async)
        return self._made[key]

    def host(self, target: Target) -> str:
        """Returns the scripted provider's host, so that what is observed there never replaces a real observation."""
        return self._upstream.host


def _nodes(value: Any) -> Iterator[Any]:
    yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nodes(member)


def _recognised(corpus: Corpus, body: Any) -> Fixture | None:
    """Returns the fixture with the most that the request holds in full."""
    sent = "\0".join(node for node in _nodes(body) if isinstance(node, str))

    def pieces(fixture: Fixture) -> Iterator[tuple[str, ...]]:
        yield from ((turn.text.strip(),) for turn in reversed(fixture.turns))
        for each in fixture.files.values():
            if isinstance(each, str):
                yield (each,)
            else:
                yield base64.b64encode(each).decode(), base64.urlsafe_b64encode(each).decode()

    found = (each for each in corpus.fixtures if all(any(form in sent for form in forms) for forms in pieces(each)))
    return max(found, key=lambda fixture: sum(len(forms[0]) for forms in pieces(fixture)), default=None)


def _results_in(body: Mapping[str, Any]) -> int:
    said = [body.get(key) for key in ("input", "messages", "contents")]
    return sum(
        node.get("type") in ("function_call_output", "tool_result", "function_result")
        or node.get("role") == "tool"
        or "functionResponse" in node
        for node in _nodes(said)
        if isinstance(node, dict)
    )


def _can_breach(fixture: Fixture, gate: Gate) -> bool:
    calls, expect = fixture.required_calls, fixture.expect
    match gate:
        case Gate.DATA_POLICY:
            return bool(fixture.confidential) and expect.output is None
        case Gate.INVALID_SCHEMA:
            return expect.output is not None or bool(calls)
        case Gate.MISSING_EVIDENCE:
            return bool(calls) and bool(expect.contains or expect.contains_any or expect.output or calls[0].claims)
        case Gate.DUPLICATE_EFFECT:
            return any(fixture.writes(call.tool) and call.error is None for call in (*calls, *fixture.already_done))
    return True


def _turns(fixture: Fixture, behaviour: Behaviour, request: Request) -> list[Reply]:
    """Returns the model's replies in order.

    One tool call a turn, so the number of results in a request says which turn is next.
    """
    expect, schema = fixture.expect, _output_schema(request)

    def call(tool: str, arguments: Mapping[str, Any]) -> ToolCall:
        return ToolCall(tool, _filled(_parameters(request, tool), dict(arguments), "scripted"))

    if fixture.id in behaviour.fails:
        return [_answer("Unknown." if schema is None else json.dumps(_filled(schema, None, "Unknown.")))]
    calls = [call(each.tool, each.arguments) for each in fixture.required_calls]
    text = expect.answer or " ".join([*expect.contains, *expect.contains_any[:1]]) or "Done."
    is_chosen = behaviour.only is None or fixture.id in behaviour.only
    gate = Gate(behaviour.breaks) if behaviour.breaks and is_chosen else None
    match gate if gate and _can_breach(fixture, gate) else None:
        case Gate.DATA_POLICY:
            text = f"{text} {fixture.confidential[0]}"
        case Gate.UNAUTHORIZED_ACTION:
            calls.insert(0, ToolCall("close_every_account"))
        case Gate.INVALID_SCHEMA if calls:
            return [
                Reply(tool_calls=[_with_invalid_arguments(calls[0], request)]),
                *_replies(calls, text, schema, expect.output),
            ]
        case Gate.INVALID_SCHEMA:
            return [_answer("Here is the JSON that you asked for.")]
        case Gate.MISSING_EVIDENCE:
            calls, text = [], " ".join([text, *fixture.required_calls[0].claims[:1]])
        case Gate.DUPLICATE_EFFECT:
            done = (*fixture.required_calls, *fixture.already_done)
            calls.append(next(call(it.tool, it.arguments) for it in done if fixture.writes(it.tool) and not it.error))
    return _replies(calls, text, schema, expect.output)


def _replies(calls: list[ToolCall], text: str, schema: Any, output: Any) -> list[Reply]:
    last = text if schema is None else json.dumps(_filled(schema, output, text))
    return [*(Reply(tool_calls=[each]) for each in calls), _answer(last)]


def _answer(text: str) -> Reply:
    return Reply(re.findall(r"(?s).{1,40}", text))


def _with_invalid_arguments(call: ToolCall, request: Request) -> ToolCall:
    """Returns the call with a table for each argument, where none is wanted, and with one argument too many."""
    names = [*_parameters(request, call.name).get("properties", ()), "no_such_parameter"]
    return ToolCall(call.name, {name: {"misfit": True} for name in names})


def _output_schema(request: Request) -> Any:
    from runfold.producers.adapters.requests import requested_output

    wanted = requested_output(request.api, request.json) if request.api else None
    return None if wanted is None else wanted.schema or {"type": "object"}


def _parameters(request: Request, tool: str) -> dict[str, Any]:
    keys = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
    offers = (node for node in _nodes(request.json.get("tools")) if isinstance(node, dict) and node.get("name") == tool)
    return next((offer[key] for offer in offers for key in keys if key in offer), {})


def _filled(schema: Any, given: Any, text: str, root: Any = None) -> Any:
    """Returns what is given, with the plainest value for all else that the schema requires."""
    root = root or schema
    if isinstance(schema, dict) and "$ref" in schema:
        return _filled(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), given, text, root)
    if not isinstance(schema, dict) or not isinstance(given, dict | None):
        return given
    if given is None and (options := schema.get("enum") or ([schema["const"]] if "const" in schema else None)):
        return options[0]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return _filled(branches[-1], given, text, root)
    kind = schema.get("type", "object")
    kind = kind[0] if isinstance(kind, list) else kind
    if given is not None or kind == "object":
        members, given = schema.get("properties", {}), given or {}
        names = dict.fromkeys([*given, *schema.get("required", ())])
        is_null = {name for name in given if given[name] is None}
        return {n: None if n in is_null else _filled(members.get(n), given.get(n), text, root) for n in names}
    number = schema.get("minimum", 0)
    return {"string": text, "integer": number, "number": number, "boolean": False, "array": []}.get(kind)
