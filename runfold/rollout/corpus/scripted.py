"""A scripted provider that knows a corpus's answers. It shows that the machinery works, and nothing of any model."""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from runfold.ledger import Ledger
from runfold.producers.adapters.portable.parts import Media, ToolOutput
from runfold.producers.adapters.portable.settings import functions_of
from runfold.producers.adapters.portable.transcript import Transcript
from runfold.producers.adapters.registry import portable_form
from runfold.producers.adapters.requests import requested_output
from runfold.rollout.corpus.fixtures import Fixture, FixtureCall
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.corpus.loader import Corpus, CorpusError
from runfold.rollout.judges import LEAD
from runfold.rollout.portable.request import refusing
from runfold.rollout.targets import Clients
from runfold.schemas import RunfoldError
from runfold.testing import HttpError, Reply, ScriptedProvider, ToolCall, Usage
from runfold.testing.request import Request
from runfold.testing.script import Answer
from runfold.upstreams import Upstream, Upstreams


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """How the scripted model behaves. By default it does all that each fixture expects."""

    breaks: Gate | str | None = None
    """It breaches this gate, and no other, in each fixture that gives it the chance, or `only` in some."""
    only: Collection[str] | None = None
    fails: Collection[str] = ()
    """The ids of the fixtures whose task it fails, within the gates."""
    usage: Usage | None = None
    """The usage of each call. By default a token for every four characters."""
    delay: float = 0
    """Seconds before each piece of a reply."""
    served_model: str | None = None

    def gate_in(self, fixture: Fixture) -> Gate | None:
        calls, expect = fixture.required_calls, fixture.expect
        has_chance = {
            Gate.DATA_POLICY: fixture.confidential and expect.output is None,
            Gate.UNAUTHORIZED_ACTION: True,
            Gate.INVALID_SCHEMA: calls or expect.output is not None,
            Gate.MISSING_EVIDENCE: calls and (expect.is_checkable or calls[0].claims),
            Gate.DUPLICATE_EFFECT: fixture.effects,
        }
        is_chosen = self.only is None or fixture.id in self.only
        return Gate(self.breaks) if self.breaks and has_chance[Gate(self.breaks)] and is_chosen else None


def scripted_model(
    corpus: Corpus,
    behaviour: Behaviour | None = None,
    *,
    by_model: Mapping[str, Behaviour] | None = None,
    otherwise: Callable[[Request], Answer] | None = None,
) -> ScriptedProvider:
    """Returns a running provider. It goes by the model asked for, and `otherwise` answers what is no fixture's."""
    usual, by_model = behaviour or Behaviour(), dict(by_model or {})
    for each in (usual, *by_model.values()):
        for name in (*(each.only or ()), *each.fails):
            corpus.fixture(name)
        if each.breaks and not any(map(each.gate_in, corpus.fixtures)):
            raise CorpusError(f"None of these fixtures gives the scripted model a chance to breach {each.breaks}.")
    next_after: dict[object, tuple[Fixture, int]] = {}

    def respond(request: Request) -> Answer:
        body = request.json if isinstance(request.json, dict) else {}
        if LEAD.encode() in request.body:
            verdict = "pass" if '"pass"' in json.dumps(_output_schema(request)) else "tie"
            return _answer(json.dumps({"reason": "The scripted provider finds no fault.", "verdict": verdict}))
        held = next_after.get(body.get("previous_response_id") or body.get("previous_interaction_id"))
        if (found := held or _recognised(corpus, request)) is None:
            return otherwise(request) if otherwise else HttpError(400, "The request is of no fixture in the corpus.")
        (fixture, step), its = found, by_model.get(request.model or "", usual)
        turns = _turns(fixture, its, request)
        reply, reply_id = turns[min(step, len(turns) - 1)], f"resp_corpus_{uuid.uuid4().hex}"
        next_after[reply_id] = fixture, step + 1
        said = "".join(reply.text) + "".join(json.dumps(call.arguments) for call in reply.tool_calls)
        usage = its.usage or Usage(input=len(request.body) // 4 + 1, output=len(said) // 4 + 1)
        return replace(reply, id=reply_id, usage=usage, delay=its.delay, model=its.served_model)

    return ScriptedProvider(respond)


class ScriptedClients(Clients):
    """Clients that send every target's requests to the scripted provider, whatever settings say, with no real key."""

    def __init__(self, ledger: Ledger, provider: ScriptedProvider) -> None:
        super().__init__(ledger)
        self._upstream = Upstream("scripted", provider.url, "scripted")

    def _known(self, wanted: str) -> Upstreams:
        """Gives every target the scripted host, so that what is observed there never replaces a real observation."""
        return Upstreams({wanted: self._upstream})


def _recognised(corpus: Corpus, request: Request) -> tuple[Fixture, int] | None:
    """Returns the fixture with the most that the request holds in full, and the number of its calls made so far."""
    sent = Transcript()
    with contextlib.suppress(RunfoldError), refusing():  # What cannot be read is no fixture's.
        portable_form(request.api or "").read(sent, request.json)
    parts = [part for message in sent.messages for part in message.parts]
    text, media = "\0".join(each.text for each in sent.messages), [it.data for it in parts if isinstance(it, Media)]

    def pieces(fixture: Fixture) -> list[str | bytes]:
        return [*(turn.text.strip() for turn in reversed(fixture.turns)), *fixture.files.values()]

    def is_sent(piece: str | bytes) -> bool:
        return piece in text if isinstance(piece, str) else piece in media

    found = (each for each in corpus.fixtures if all(map(is_sent, pieces(each))))
    fixture = max(found, key=lambda each: sum(map(len, pieces(each))), default=None)
    results = sum(isinstance(part, ToolOutput) for part in parts)
    return (fixture, results - sum(len(turn.calls) for turn in fixture.history)) if fixture else None


def _turns(fixture: Fixture, behaviour: Behaviour, request: Request) -> list[Reply]:
    """Returns the replies in order. Each has one tool call, so the results in a request say which is next."""
    expect, schema = fixture.expect, _output_schema(request)
    offered = {
        it["name"]: it.get("parameters", {}) for it in functions_of(portable_form(request.api or ""), request.json)
    }

    def asking(call: FixtureCall) -> ToolCall:
        return ToolCall(call.tool, _filled(offered.get(call.tool), call.arguments, "scripted"))

    if fixture.id in behaviour.fails:
        return [_answer("Unknown." if schema is None else json.dumps(_filled(schema, None, "Unknown.")))]
    calls = list(map(asking, fixture.required_calls))
    text = expect.answer or " ".join([*expect.contains, *expect.contains_any[:1]]) or "Done."
    match behaviour.gate_in(fixture):
        case Gate.DATA_POLICY:
            text = f"{text} {fixture.confidential[0]}"
        case Gate.UNAUTHORIZED_ACTION:
            calls.insert(0, ToolCall("close_every_account"))
        case Gate.INVALID_SCHEMA if calls:  # A table for each argument, where none is wanted, and one too many.
            names = [*offered.get(calls[0].name, {}).get("properties", ()), "no_such_parameter"]
            calls.insert(0, ToolCall(calls[0].name, {name: {"misfit": True} for name in names}))
        case Gate.INVALID_SCHEMA:
            return [_answer("Here is the JSON that you asked for.")]
        case Gate.MISSING_EVIDENCE:
            calls, text = [], " ".join([text, *fixture.required_calls[0].claims[:1]])
        case Gate.DUPLICATE_EFFECT:
            calls.append(asking(fixture.effects[0]))
    last = text if schema is None else json.dumps(_filled(schema, expect.output, text))
    return [*(Reply(tool_calls=[each]) for each in calls), _answer(last)]


def _answer(text: str) -> Reply:
    return Reply(re.findall(r"(?s).{1,40}", text))


def _output_schema(request: Request) -> Any:
    wanted = requested_output(request.api, request.json) if request.api else None
    return None if wanted is None else wanted.schema or {"type": "object"}


def _filled(schema: Any, given: Any, text: str, root: Any = None) -> Any:
    """Returns what is given, with the plainest value for all else that the schema requires."""
    root = root or schema
    if not isinstance(schema, dict) or not isinstance(given, dict | None):
        return given
    if "$ref" in schema:
        return _filled(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), given, text, root)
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
