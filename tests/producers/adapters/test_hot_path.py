"""The short cuts for plain frames and for deltas, held to the general path."""

import copy
import random

import pytest

from runfold.producers.adapters import reader as reader_module
from runfold.producers.adapters import registry
from runfold.producers.adapters.wire.framing import Framer
from tests.apis import SDK_APIS
from tests.producers.adapters import wire
from tests.producers.adapters.test_every_api import ODD_VALUES, mutants, slots
from tests.producers.adapters.wire import CHAT, INTERACTIONS, MESSAGES, RESPONSES, read, sse

pytestmark = pytest.mark.parametrize("api", SDK_APIS)

ODD_LINES = [b"event: error", b"event:  error ", b"event: ", b": data: {}", b"id: 1", b"data: ", b"data: [DONE]", b""]


def talkative_stream(api, times=3):
    """Reasoning, text and arguments, each in many deltas, with the idle fields that real servers add."""
    words, fragments = ["é", " b"] * times, ['{"a":"', *["x", "y"] * times, '"}']
    if api is RESPONSES:
        lanes = {
            "reasoning_summary_text": words,
            "code_interpreter_call_code": words,
            "output_text": words,
            "function_call_arguments": fragments,
        }
        deltas = (
            wire.responses_event(f"{name}.delta", index, delta=piece, logprobs=[], obfuscation="Zq")
            for index, (name, pieces) in enumerate(lanes.items())
            for piece in pieces
        )
        return wire.responses_stream(*deltas, final=wire.response())
    if api is CHAT:
        deltas = [
            *(wire.chunk(content=None, reasoning_content=word) for word in words),
            *(wire.chunk(content="", reasoning=word, role="assistant") for word in words),
            *(wire.chunk(content=word, refusal=None) for word in words),
            wire.chat_call("", "f", index=0, id="c1", type="function"),
            *(wire.chat_call(fragment, index=0, type="function") for fragment in fragments),
        ]
        return [*(each | {"usage": None, "obfuscation": "Zq"} for each in deltas), wire.chunk("tool_calls")]
    if api is MESSAGES:
        thoughts = ({"type": "thinking_delta", "thinking": word} for word in words)
        thinking = wire.block(0, {"type": "thinking", "thinking": ""}, *thoughts)
        return wire.messages_stream(*thinking, *wire.text_block(1, *words), *wire.tool_block(2, *fragments))
    if api is INTERACTIONS:
        return wire.text_stream(api, *words)
    return [*(wire.candidate({"text": word, "thought": True}) for word in words), *wire.text_stream(api, *words)]


def talkative_mutants(api, how_many):
    for seed in range(how_many):
        dice, events = random.Random(seed), talkative_stream(api)
        for _ in range(dice.randint(0, 3)):
            holder, key = dice.choice([slot for event in events for slot in slots(event)])
            holder[key] = copy.deepcopy(dice.choice([*ODD_VALUES, 0, 1, 2, "", "a", "\ud83d"]))
        if seed % 3 == 0:
            events.insert(dice.randrange(len(events)), dice.choice(events))
        newline = dice.choice([b"\n", b"\r\n"])
        lines = sse(events).split(b"\n")
        if seed % 2:
            lines.insert(dice.randrange(len(lines)), dice.choice(ODD_LINES) + dice.choice([b"", newline, b"\r", b"\n"]))
        yield -1 - seed, newline.join(lines)


def test_the_short_cuts_change_no_draft(api, monkeypatch):
    replies = dict([*mutants(api, 150), *talkative_mutants(api, 300)])
    sizes = [None, None, 90, 700]
    quick = {seed: read(api, data, size=sizes[seed // 6 % 4]).drafts for seed, data in replies.items()}
    monkeypatch.setattr(registry.APIS[api].adapter, "delta", lambda self, data, raw: None)
    monkeypatch.setattr(Framer, "take_plain", lambda self, chunk: ([], chunk))

    for seed, data in replies.items():
        assert read(api, data).drafts == quick[seed], seed


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_more_deltas_bring_no_more_work_for_the_general_path(api, newline, monkeypatch):
    parsed, parse = [], reader_module.parse_json
    monkeypatch.setattr(reader_module, "parse_json", lambda data: parsed.append(data) or parse(data))

    def general_frames(times):
        parsed.clear()
        read(api, f": waiting{newline * 2}".encode() + sse(talkative_stream(api, times), newline), size=1000)
        return len(parsed)

    assert 0 < general_frames(2) == general_frames(20)
