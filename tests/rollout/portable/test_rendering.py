import copy
import functools
import json
import operator
import pickle

import pydantic
import pytest

from runfold.producers.adapters.registry import portable_form
from runfold.rollout.portable import (
    Audio,
    Capability,
    Document,
    Image,
    Message,
    Request,
    ToolSpec,
    UnsupportedError,
    caveats,
    render,
    supported,
    unsupported,
)
from runfold.rollout.portable.request import Held
from tests.apis import SDK_APIS
from tests.rollout.portable.samples import (
    AUDIO,
    CHAT,
    FULL,
    GENERATE,
    IMAGE,
    INTERACTIONS,
    MESSAGES,
    PDF,
    RESPONSES,
    SCHEMA,
    at,
    call,
    model,
    output,
    user,
)
from tests.rollout.portable.sdk_types import misfits

HI = Request(messages="Hi")
FREE_FORM = {"parameters", "input_schema", "parameters_json_schema", "schema", "schema_", "response_json_schema"}
FREE_FORM |= {"args", "arguments", "response"}


def without_placeholder(api, found):
    """The server takes a signature on a function call, and the SDK passes it on, but its type lacks the field."""
    return [each for each in found if not (api == INTERACTIONS and each == ".input[2].signature is unknown")]


@pytest.mark.parametrize("api", SDK_APIS)
def test_all_that_an_api_supports_fits_its_sdks_types(api):
    modalities, capabilities = supported(api)
    by_url = [Image(url="https://example.com/a.png", media_type="image/png")]
    by_url += [Document(url="https://example.com/a.pdf", media_type="application/pdf")] * (api != CHAT)
    more = [AUDIO] * ("audio" in modalities) + [Document(data=b"Terms", media_type="text/plain", name="t")] * (
        api != CHAT
    )
    requests = [HI, FULL, FULL.then(user(*by_url, *more))]
    plain = FULL.but(output_schema=None, max_output_tokens=None)
    requests += [plain.but(capabilities={each, "hosted_search"}) for each in capabilities]
    if "server_state" in capabilities:
        requests += [
            HI.but(capabilities=["server_state"], continues=Held(api=api, id="x"), messages=[user(output("a"))])
        ]

    for request in requests:
        assert without_placeholder(api, misfits(api, render(request, at(api)))) == []


def tables(value, path=()):
    """Where the typed tables and lists are."""
    if isinstance(value, dict | list):
        yield path, value
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in FREE_FORM and not (key == "input" and path):
                yield from tables(each, (*path, key))


@pytest.mark.parametrize("api", SDK_APIS)
def test_the_check_fails_for_an_unknown_key_or_a_wrong_shape_at_any_depth(api):
    good = render(FULL, at(api))
    places = list(tables(good))
    assert len(places) > 15
    for path, value in places:
        changes = [("surprise", 1), *((key, [[1.5]]) for key in value)] if isinstance(value, dict) else [(-1, 1.5)]
        for key, wrong in changes:
            bad = copy.deepcopy(good)
            functools.reduce(operator.getitem, path, bad)[key] = wrong
            if key not in FREE_FORM and key != "signature":
                assert without_placeholder(api, misfits(api, bad)), (path, key)


@pytest.mark.parametrize(
    ("api", "path"),
    [
        (RESPONSES, ("tools", 0, "strict")),
        (CHAT, ("messages", 3, "tool_call_id")),
        (MESSAGES, ("max_tokens",)),
        (INTERACTIONS, ("input", 3, "id")),
        (GENERATE, ("model",)),
    ],
)
def test_the_check_fails_for_a_missing_key(api, path):
    bad = render(FULL, at(api))
    del functools.reduce(operator.getitem, path[:-1], bad)[path[-1]]
    assert any(path[-1] in each for each in misfits(api, bad))


@pytest.mark.parametrize("api", SDK_APIS)
@pytest.mark.parametrize("capability", Capability)
def test_a_capability_is_rendered_or_refused(api, capability):
    base = Request(messages=[user(PDF)], capabilities=["hosted_search"] * (capability == "citations"))
    request = base.but(capabilities={*base.capabilities, capability})
    if capability not in supported(api).capabilities:
        with pytest.raises(UnsupportedError, match=f"{api} has no {capability}"):
            render(request, at(api))
    else:
        is_automatic = capability in ("prompt_caching", "citations") and api != MESSAGES
        assert (render(request, at(api)) == render(base, at(api))) == is_automatic


@pytest.mark.parametrize("api", [RESPONSES, INTERACTIONS])
def test_the_provider_stores_nothing_unasked(api):
    assert render(HI, at(api))["store"] is False


def test_every_reason_is_given_at_once():
    request = Request(
        messages=[
            user(AUDIO, Image(data=b"x", media_type="image/bmp"), Document(data=b"\xff", media_type="text/plain"))
        ],
        capabilities=["background", "citations"],
        output_schema=SCHEMA,
        continues=Held(api=RESPONSES, id="resp_1"),
    )
    with pytest.raises(UnsupportedError) as raised:
        render(request, at(MESSAGES))
    words = [
        "no background",
        "no audio",
        "no image/bmp",
        "openai.responses holds",
        "server_state",
        "citations",
        "UTF-8",
    ]
    assert all(word in reason for word, reason in zip(words, raised.value.reasons, strict=True))
    assert pickle.loads(pickle.dumps(raised.value)).reasons == unsupported(request, at(MESSAGES))


@pytest.mark.parametrize(
    ("target", "request_", "reason"),
    [
        (at(CHAT), Request(messages=[user(Audio(url="https://example.com/a"))]), "no audio by URL"),
        (at(GENERATE), Request(messages=[user(Image(url="https://example.com/a"))]), "needs the media_type"),
        (at(RESPONSES), Request(messages=[user(Image(url="gs://b/a.png"))]), "gs://"),
        (at(RESPONSES), HI.but(max_output_tokens=5), "at least 16"),
        (at(CHAT), HI.but(output_schema={"type": "array"}), "root is an object"),
        (at(GENERATE), HI.but(capabilities=["citations"]), "nothing to cite"),
        (at(INTERACTIONS), HI.but(capabilities=["managed_agents"], max_output_tokens=20), "for an agent"),
        (at(MESSAGES, thinking={"type": "enabled", "budget_tokens": 1024}), FULL, "signed thinking"),
        (at(CHAT), HI.but(options={RESPONSES: {"conversation": "conv_1"}}), "cannot continue a conversation"),
        (at(CHAT), HI.but(options={GENERATE: {"config": {"cachedContent": "c"}}}), "would lack the config.cached"),
        (at(CHAT), HI.but(options={RESPONSES: {"prompt": {"id": "p"}}}), "would lack the prompt"),
        (at(GENERATE, config={"httpOptions": {"baseUrl": "https://example.com"}}), HI, "send the key elsewhere"),
        *(
            (
                at(api),
                HI.but(tools=[{"name": "f", "parameters": {"type": "object", "anyOf": [{}]}}]),
                "anyOf at the root",
            )
            for api in (RESPONSES, CHAT, MESSAGES)
        ),
        (at(CHAT), Request(messages=" \n"), "no message that says anything"),
        (at(CHAT), HI.then(model("Well,")), "ends with the assistant"),
        (at(CHAT), HI.then(model(call("a"), call("b")), user(output("a"))), "'b' of lookup has no output"),
        (at(CHAT), HI.then(model(call("a"))), "'a' of lookup has no output"),
        (at(CHAT), HI.then(user(output("z"))), "answers no call"),
    ],
)
def test_what_a_provider_would_refuse_is_refused_first(target, request_, reason):
    with pytest.raises(UnsupportedError, match=reason):
        render(request_, target)


def test_a_conversation_is_put_in_the_order_that_every_api_takes():
    request = HI.then(
        model("\n"), model(call("a.1")), model(call("b")), user("Well?", output("b", "2")), user(output("a.1", "1"))
    )

    _, asked, answered = render(request, at(MESSAGES))["messages"]

    assert [block.get("tool_use_id") for block in answered["content"]] == [*(b["id"] for b in asked["content"]), None]
    assert [block.get("content") for block in answered["content"]] == ["1", "2", None]
    longer = render(request.then(model(call("a.1")), user(output("a.1"))), at(MESSAGES))["messages"]
    assert longer[1] == asked


@pytest.mark.parametrize("api", [RESPONSES, CHAT])
def test_an_error_is_told_in_words_where_there_is_no_flag(api):
    request = HI.then(model(call("a")), user(output("a", "down", is_error=True)))
    assert '{"error": "down"}' in render(request, at(api))[portable_form(api).key][-1].values()


def holding(member, required=("a",), **more):
    return {"type": "object", "properties": {"a": member}, "required": list(required), **more}


@pytest.mark.parametrize(
    ("schema", "openai", "anthropic"),
    [
        (holding(holding({"type": "string"})), None, None),
        (holding({"type": "string"}, required=()), "the optional a at #", None),
        (holding({"type": "integer", "minimum": 1}), None, "minimum at #/properties/a"),
        (holding({"type": "array", "items": {"type": "null"}, "minItems": 2}), None, "minItems above 1"),
        (holding({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), None, "recursion at #"),
        (holding({"type": "object"}), "free keys", "free keys"),
        (holding({"type": "string"}, additionalProperties=True), "free keys", "free keys"),
        (holding({"oneOf": [{"type": "null"}]}), "free keys", "oneOf at #/properties/a"),
        (holding({}), "any type", "any type"),
        (
            {
                "type": "object",
                "properties": {"minimum": {"$ref": "#/$defs/N"}},
                "required": ["minimum"],
                "$defs": {"N": {"type": "number"}},
            },
            None,
            None,
        ),
    ],
)
def test_a_schema_is_never_loosened(schema, openai, anthropic):
    request = HI.but(output_schema=schema)
    form = render(request, at(RESPONSES))["text"]["format"]
    assert form["strict"] == (openai is None)
    if openai:
        assert (form["schema"], openai in caveats(request, at(CHAT))[0]) == (schema, True)
    else:
        assert json.dumps(form["schema"]).count('"additionalProperties": false') == json.dumps(schema).count('"object"')
    assert [anthropic in each for each in unsupported(request, at(MESSAGES))] == [True] * bool(anthropic)
    if anthropic != "recursion at #":  # Gemini refuses this one too.
        assert render(request, at(GENERATE))["config"]["response_json_schema"] == request.output_schema == schema


def test_options_add_to_the_request():
    search = {"type": "web_search", "search_context_size": "low"}
    target = at(RESPONSES, temperature=1, text={"verbosity": "low"}, tools=[search], metadata={"a": "1"})
    options = {RESPONSES: {"temperature": 0.5, "metadata": {"b": "2"}}, MESSAGES: {"speed": "fast"}}

    arguments = render(FULL.but(options=options, capabilities=["hosted_search"]), target)

    assert (arguments["temperature"], arguments["metadata"]) == (0.5, {"a": "1", "b": "2"})
    assert arguments["text"].keys() == {"format", "verbosity"}
    assert [tool.get("name", tool) for tool in arguments["tools"]] == ["lookup", search]
    assert misfits(RESPONSES, arguments) == []
    assert render(HI, at(MESSAGES, max_tokens=7))["max_tokens"] == 7
    assert render(FULL, at(GENERATE, config={"topP": 0.5}))["config"].keys() >= {"top_p", "tools", "system_instruction"}


@pytest.mark.parametrize(
    "target",
    [
        *(
            at(api).model_copy(update={"options": {name: "x"}})
            for api in SDK_APIS
            for name in ("model", portable_form(api).key)
        ),
        at(RESPONSES, instructions="x"),
        at(RESPONSES, text={"format": {"type": "text"}}),
        at(RESPONSES, text=None),
        at(RESPONSES, store=True),
        at(RESPONSES, store=None),
        at(RESPONSES, background=True),
        at(RESPONSES, previous_response_id="resp_1"),
        at(RESPONSES, truncation="auto"),
        at(RESPONSES, tools=[{"type": "web_search_preview"}]),
        at(RESPONSES, tools=None),
        at(RESPONSES, extra_body={"text": {"verbosity": "low"}}),
        at(RESPONSES, extra_body={"tools": []}),
        at(RESPONSES, extra_body={"store": True}),
        at(CHAT, max_tokens=1),
        at(CHAT, n=2),
        at(CHAT, stream=True),
        at(CHAT, tool_choice="none"),
        at(CHAT, web_search_options={}),
        at(CHAT, tools=[{"type": "function", "function": {"name": "lookup"}}]),
        at(MESSAGES, output_config={"format": None}),
        at(MESSAGES, tool_choice={"type": "none"}),
        at(MESSAGES, extra_body={"system": "x"}),
        at(INTERACTIONS, generation_config={"max_output_tokens": 1}),
        at(INTERACTIONS, extra_body={"generation_config": {"seed": 1}}),
        at(INTERACTIONS, agent="x"),
        at(GENERATE, config={"systemInstruction": "x"}),
        at(GENERATE, config={"response_schema": {}}),
        at(GENERATE, config={"candidateCount": 2}),
        at(GENERATE, config={"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}}),
        at(GENERATE, config={"tools": [{"googleSearch": {}}]}),
        at(GENERATE, config={"http_options": {"extra_body": {"generationConfig": {"maxOutputTokens": 1}}}}),
        at(GENERATE, config={"httpOptions": {"extraBody": {"contents": []}}}),
        at(GENERATE, config=None),
    ],
    ids=lambda target: f"{target.api}-{target.options}",
)
def test_an_option_cannot_undo_the_request(target):
    for request, where in ((FULL, target), (FULL.but(options={target.api: target.options}), at(target.api))):
        with pytest.raises(UnsupportedError, match="option"):
            render(request, where)


@pytest.mark.parametrize(
    ("target", "capability"),
    [
        (at(RESPONSES, store=False), "server_state"),
        (at(INTERACTIONS, background=False), "background"),
        (at(MESSAGES, cache_control=None), "prompt_caching"),
        (at(INTERACTIONS, cache_control="off"), "prompt_caching"),
        (at(CHAT, prompt_cache_options={"mode": "explicit"}), "prompt_caching"),
    ],
)
def test_an_option_cannot_switch_off_a_capability(target, capability):
    assert unsupported(HI, target) == []
    assert "option" in unsupported(HI.but(capabilities=[capability]), target)[0]


def test_a_request_survives_json():
    request = FULL.but(capabilities=set(Capability), options={CHAT: {"seed": 1}}).then(user(AUDIO))
    assert Request.model_validate_json(request.model_dump_json()) == request
    assert Request.model_validate(request.model_dump(mode="json")) == request
    assert request.model_dump(mode="json")["capabilities"] == sorted(Capability)


def test_a_file_gets_its_type_and_name(tmp_path):
    (tmp_path / "Terms.PDF").write_bytes(PDF.data)
    assert Document.from_file(tmp_path / "Terms.PDF") == PDF.model_copy(update={"name": "Terms.PDF"})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Image(), "either data or url"),
        (lambda: Image(data=b"x"), "no media type"),
        (lambda: Image(data="not base64!", media_type="image/png"), "not base64"),
        (lambda: Image(data=b"x", media_type="audio/wav"), "image/NAME"),
        (lambda: Image(url="file:///a.png"), "url"),
        (lambda: Message(role="assistant", parts=[IMAGE]), "other role"),
        (lambda: Request(output_schema={"type": "thing"}), "not a JSON Schema"),
        (lambda: Request(output_schema=functools.reduce(lambda s, _: {"items": s}, range(240), {})), "too deeply"),
        (lambda: Request(options={"temperature": 1}), "openai.responses"),
        (lambda: Request(tools=[ToolSpec(name="a")] * 2), "Two tools"),
        (lambda: ToolSpec(name="a", parameters={"type": "string"}), "an object"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(make, cause):
    with pytest.raises(pydantic.ValidationError, match=cause):
        make()
