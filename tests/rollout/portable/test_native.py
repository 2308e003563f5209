"""Requests and conversations in an API's own form: read, translated and patched."""

import contextlib
import copy
import itertools
import json
import random

import anthropic
import httpx2
import openai
import pydantic
import pytest
from google.genai import interactions
from google.genai import types as google

from runfold.producers.adapters.registry import conversation_form, portable_form
from runfold.rollout.portable import Request, ToolSpec, UnsupportedError, caveats, render, unsupported
from runfold.rollout.portable.native import application_instructions, patched, translated
from runfold.rollout.portable.renderer import merged, nested
from runfold.testing import Reply
from runfold.testing import ToolCall as Asks
from runfold.testing import render as scripted
from tests.apis import SDK_APIS
from tests.rollout.portable.samples import (
    CHAT,
    FULL,
    GENERATE,
    IMAGE,
    INTERACTIONS,
    LOOKUP,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    at,
    call,
    model,
    output,
    user,
)
from tests.rollout.portable.sdk_types import misfits
from tests.rollout.portable.wire import bundle, sent

ASKED = Request(instructions="Be kind.", messages="Where is it?", tools=[LOOKUP], max_output_tokens=99)
HI = [{"role": "user", "content": "Hi"}]
MARKER = {"cache_control": {"type": "ephemeral"}}


def said(request):
    """Returns the conversation without what only some APIs keep."""
    unkept = {"name", "is_error"}
    return [(each.role, [part.model_dump(exclude=unkept) for part in each.parts]) for each in request.messages]


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_request_is_read_back_from_the_sdks_arguments_and_from_its_body(api):
    arguments = render(FULL, at(api))
    for given in (arguments, sent(api, arguments)):
        before = copy.deepcopy(given)
        request = translated(api, given, bundle(RESPONSES))
        assert said(request) == said(FULL)
        assert request.but(messages=()) == FULL.but(messages=())
        assert given == before


@pytest.mark.parametrize("api", SDK_APIS)
def test_the_body_of_arguments_is_what_the_sdk_sends(api):
    arguments = render(
        FULL.but(messages=[user("Hi"), model(call("a")), user(output("a"))], required_tool="lookup"), at(api)
    )
    theirs = json.dumps(sent(api, arguments)).replace("parameters_json_schema", "parametersJsonSchema")  # Either does.
    assert portable_form(api).body(arguments) == json.loads(theirs)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(SDK_APIS, 2)))
@pytest.mark.parametrize(
    "controls",
    [
        {"tool_choice": "required"},
        {"tool_choice": "none"},
        {"tool_choice": "required", "required_tool": "lookup"},
        {"stop": ("END",)},
        {"parallel_tool_calls": False},
    ],
    ids=str,
)
def test_a_control_is_carried_or_refused_and_never_dropped(source, target, controls):
    request = ASKED.but(**controls)
    lacking = {"stop": [RESPONSES], "parallel_tool_calls": [INTERACTIONS, GENERATE]}.get(next(iter(controls)), [])
    if source in lacking:
        assert unsupported(request, at(source))
    elif target in lacking:
        with pytest.raises(UnsupportedError, match=r"no stop sequences|one tool call at a time"):
            translated(source, render(request, at(source)), bundle(target))
    else:
        assert translated(source, render(request, at(source)), bundle(target)) == request
        assert misfits(target, render(request, at(target))) == []


@pytest.mark.parametrize(
    ("api", "more", "reason"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (RESPONSES, {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}, "file_search"),
        (RESPONSES, {"tools": [{"type": "web_search", "filters": {"allowed_domains": ["a.example"]}}]}, "settings"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (
            RESPONSES,
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "a"}]}},
            "tool_choice",
        ),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (CHAT, {"n": 2}, "option n "),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"response_format": {"type": "json_object"}}, "JSON without a schema"),
        (CHAT, {"extra_body": {"guided_choice": ["a"]}}, "guided_choice"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a.b"}}]}, "name"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": 3}]}]}, "ToolCall"),
        (CHAT, {"tool_choice": 3}, "no shape"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (INTERACTIONS, {"previous_interaction_id": "i"}, "previous_interaction_id"),
        (GENERATE, {"config": {"cached_content": "c"}}, "cached_content"),
        (GENERATE, {"config": {"safety_settings": [{"threshold": "BLOCK_LOW_AND_ABOVE"}]}}, "safety_settings"),
        (GENERATE, {"config": {"response_mime_type": "text/x.enum"}}, "text/x.enum"),
        (
            GENERATE,
            {"config": {"tools": [{"function_declarations": [{"name": "a"}], "url_context": {}}]}},
            "url_context",
        ),
        (GENERATE, {"config": google.GenerateContentConfig(tools=[sent])}, "function"),
    ],
)
def test_what_would_change_the_meaning_is_refused(api, more, reason):
    with pytest.raises(UnsupportedError, match=reason):
        translated(api, render(ASKED, at(api)) | more, bundle(CHAT if api == MESSAGES else MESSAGES))


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_body_of_any_shape_is_served_or_refused(api):
    def places(value):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from places(each) if isinstance(each, dict | list) else ()

    body, chance = sent(api, render(FULL.but(required_tool="lookup"), at(api))), random.Random(21)
    same, other = bundle(api, instructions="{application}!", max_output_tokens=50), bundle(CHAT)
    for _ in range(150):
        table, key = chance.choice(list(places(given := copy.deepcopy(body))))
        table[key] = chance.choice([None, 1, "x", True, [], [1], ["x"], [{}], {}, {"type": []}])
        with contextlib.suppress(UnsupportedError):
            assert isinstance(patched(given, same, is_body=True), dict)
        with contextlib.suppress(UnsupportedError):
            assert render(translated(api, given, other), at(CHAT))["messages"]


def test_a_conversation_that_says_nothing_is_not_taken_for_none():
    with pytest.raises(UnsupportedError, match="no message that says anything"):
        render(request := Request(messages=[{"role": "user", "content": ""}]), at(CHAT))
    assert request.messages


def test_what_is_harmless_is_left_and_named():
    more = {"temperature": 0, "user": "u", "metadata": {"a": "b"}, "store": True, "n": 1, "top_p": openai.omit}
    request = translated(CHAT, render(ASKED, at(CHAT)) | more | {"timeout": httpx2.Timeout(3)}, bundle(MESSAGES))
    assert request == ASKED.but(
        left_behind=["These options of openai.chat are left out: temperature, user, metadata, n."]
    )


def test_a_translation_has_the_bundles_settings_and_keeps_instructions_from_the_middle():
    messages = [{"role": "system", "content": "Old."}, *HI, {"role": "developer", "content": "They are angry."}]
    new = bundle(MESSAGES, instructions="New.", max_output_tokens=50, output_schema=SCHEMA, tools={"other": {}})
    request = translated(CHAT, {"model": "m", "messages": messages, "max_tokens": 9}, new)
    assert request.instructions == "New.\n\nThey are angry."
    assert (request.max_output_tokens, request.output_schema, request.tools) == (50, SCHEMA, ())


def test_googles_objects_and_schema_classes_are_read():
    class Verdict(pydantic.BaseModel):
        ok: bool

    ids = google.Schema(type="ARRAY", items=google.Schema(type="STRING"), min_items=1, nullable=True)
    declared = google.FunctionDeclaration(name="find", parameters=google.Schema(type="OBJECT", properties={"a_b": ids}))
    config = google.GenerateContentConfig(
        system_instruction=["One.", google.Part(text="Two.")],
        response_mime_type="application/json",
        response_schema=Verdict,
        tools=[google.Tool(function_declarations=[declared])],
    )
    contents = ["Look", google.Part.from_bytes(data=IMAGE.data, mime_type="image/png")]
    request = translated(GENERATE, {"model": "m", "contents": contents, "config": config}, bundle(CHAT))
    assert (request.instructions, request.messages) == ("One.\nTwo.", (user("Look", IMAGE),))
    assert request.output_schema == Verdict.model_json_schema()
    listed = {"type": ["array", "null"], "items": {"type": "string"}, "minItems": 1}
    assert request.tools[0].parameters == {"type": "object", "properties": {"a_b": listed}}


ARGUMENTS = call("a").arguments
FUNCTION = {"name": "lookup", "arguments": json.dumps(ARGUMENTS)}
CONVERSATIONS = {
    "chat": [
        *HI,
        openai.types.chat.ChatCompletionMessage(
            role="assistant", content="Wait.", tool_calls=[{"id": "a", "type": "function", "function": FUNCTION}]
        ),
        {"role": "tool", "tool_call_id": "a", "content": "shipped"},
    ],
    "responses": [
        *HI,
        openai.types.responses.ResponseReasoningItem(id="rs_1", type="reasoning", summary=[]),
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        openai.types.responses.ResponseFunctionToolCall(type="function_call", call_id="a", id="fc_1", **FUNCTION),
        {"type": "function_call_output", "call_id": "a", "output": "shipped"},
    ],
    "messages": [
        *HI,
        {
            "role": "assistant",
            "content": [
                anthropic.types.TextBlock(type="text", text="Wait."),
                anthropic.types.ToolUseBlock(type="tool_use", id="a", name="lookup", input=ARGUMENTS),
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "shipped", **MARKER}]},
    ],
    "interactions": [
        {"type": "user_input", "content": [{"type": "text", "text": "Hi"}]},
        interactions.ModelOutputStep(content=[{"type": "text", "text": "Wait."}]),
        interactions.FunctionCallStep(id="a", name="lookup", arguments=ARGUMENTS),
        {"type": "function_result", "call_id": "a", "result": "shipped"},
    ],
    "generate_content": [
        "Hi",
        google.ModelContent(["Wait.", google.Part(function_call={"id": "a", "name": "lookup", "args": ARGUMENTS})]),
        google.Part.from_function_response(name="lookup", response={"output": "shipped"}),
    ],
    "converse": [
        {"role": "user", "content": [{"text": "Hi"}, {"cachePoint": {"type": "default"}}]},
        {
            "role": "assistant",
            "content": [{"text": "Wait."}, {"toolUse": {"toolUseId": "a", "name": "lookup", "input": ARGUMENTS}}],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "shipped"}]}}]},
    ],
    "mixed": [user("Hi"), model("Wait.", call("a")), {"role": "tool", "tool_call_id": "a", "content": "shipped"}],
}


@pytest.mark.parametrize("form", CONVERSATIONS)
def test_a_request_takes_a_conversation_in_any_form(form):
    request = Request(instructions="One.", messages=[{"role": "developer", "content": "Two."}, *CONVERSATIONS[form]])
    assert request.instructions == "One.\n\nTwo."
    assert request.messages == (user("Hi"), model("Wait.", call("a")), user(output("a")))


@pytest.mark.parametrize(
    ("ours", "told"), [("", "Theirs."), ("Ours.", "Ours."), ("{application} Ours.", "Theirs. Ours.")]
)
def test_a_bundle_takes_a_system_message_as_the_applications_instructions(ours, told):
    request = bundle(MESSAGES, instructions=ours).request([{"role": "system", "content": "Theirs."}, *HI])
    assert (request.instructions, request.messages) == (told, (user("Hi"),))


@pytest.mark.parametrize("form", CONVERSATIONS)
@pytest.mark.parametrize("api", SDK_APIS)
def test_a_conversation_goes_to_its_own_api_as_it_is_and_to_others_translated(form, api):
    items = CONVERSATIONS[form]
    if form == "generate_content":
        items = [google.UserContent(items[0]), items[1], google.UserContent(items[2])]
    request = bundle(api, instructions="Ours.").request([{"role": "system", "content": "Theirs."}, *items])
    portable, key = request.but(messages=list(request.messages)), portable_form(api).key

    if api.endswith(f".{form}"):
        opening = [{"role": "system", "content": "Ours."}] * (api == CHAT)
        assert render(request.but(tools=()), at(api)) == render(portable, at(api)) | {key: [*opening, *items]}
        assert caveats(request, at(api)) == []
    else:
        assert render(request, at(api)) == render(portable, at(api))
    assert Request.model_validate_json(request.model_dump_json()) == request == copy.deepcopy(request)


def test_anthropic_thinks_on_in_a_tool_turn_of_its_own_form():
    request, target = Request(messages=CONVERSATIONS["messages"]), at(MESSAGES, thinking={"type": "enabled"})
    assert unsupported(request, target) == []
    assert unsupported(request.but(messages=list(request.messages)), target) != []


def test_converses_media_is_read():
    image = {"image": {"format": "png", "source": {"bytes": IMAGE.data}}}
    assert Request(messages=[{"role": "user", "content": [image]}]).messages == (user(IMAGE),)


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ({"role": "human", "content": "Hi"}, "the role 'human'"),
        ({"speaker": "user", "says": "Hi"}, "a part with speaker, says"),
        ({"role": "user", "content": [{"guardContent": {}}]}, "a block with guardContent"),
        ({"role": "tool", "tool_call_id": "a", "content": "x"}, "output without its call"),
        (7, "an item of type int"),
        (object(), "an object of type object"),
    ],
)
def test_an_item_of_no_known_form_is_refused_by_name(item, reason):
    with pytest.raises(UnsupportedError, match=reason):
        Request(messages=[*HI, item])


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_patch_changes_only_what_the_bundle_sets_and_only_once(api):
    old = FULL.but(messages=[user("Hi"), model(call("a")), user(output("a"))])
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer"}},
        "required": ["n"],
        "additionalProperties": False,
    }
    new = bundle(api, "m2", instructions="First. {application} Last.", max_output_tokens=50, output_schema=schema)
    given = render(old, at(api))
    wanted = render(
        old.but(instructions="First. Be brief. Last.", max_output_tokens=50, output_schema=schema), at(api, "m2")
    )
    body, before = sent(api, given) | {"unknown": [1]}, copy.deepcopy(given)

    assert sent(api, once := patched(given, new)) == sent(api, wanted)
    assert patched(once, new) is once
    assert (once := patched(body, new, is_body=True)) == sent(api, wanted) | {"unknown": [1]}
    assert patched(once, new, is_body=True) is once
    assert given == before
    for same in (bundle(api), bundle(api, instructions="{application}", max_output_tokens=99, output_schema=SCHEMA)):
        assert patched(given, same) is given
        assert patched(body, same, is_body=True) is body


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_patch_adds_instructions_where_there_were_none(api):
    bare = Request(messages="Hi")
    changed = patched(render(bare, at(api)), bundle(api, instructions="New."))
    assert sent(api, changed) == sent(api, render(bare.but(instructions="New."), at(api)))


def test_a_patch_keeps_cache_markers_and_signed_reasoning():
    thought = anthropic.types.ThinkingBlock(type="thinking", thinking="Hm.", signature="s")
    system = [{"type": "text", "text": "Rules.", **MARKER}, {"type": "text", "text": "Today."}]
    given = {"model": "m", "system": system, "messages": [*HI, {"role": "assistant", "content": [thought]}]}

    added = patched(given, more := bundle(MESSAGES, "m2", instructions="{application}\n\nBe brief."))
    assert added["system"] == [system[0], {"type": "text", "text": "Today.\n\nBe brief."}]
    assert added["messages"] is given["messages"]
    assert patched(added, more) is added
    assert patched(given, bundle(MESSAGES, instructions="New."))["system"] == [
        {"type": "text", "text": "New.", **MARKER}
    ]


@pytest.mark.parametrize(("api", "key"), [(CHAT, "messages"), (RESPONSES, "input")])
def test_only_the_opening_messages_are_instructions(api, key):
    rest = [*HI, {"role": "system", "content": "They are angry."}]
    opening = [{"role": "developer", "content": "One."}, {"role": "system", "content": "Two."}]
    changed = patched({"model": "m", key: opening + rest}, bundle(api, instructions="{application} Three."))
    assert changed == {"model": "m", key: [{"role": "developer", "content": "One.\n\nTwo. Three."}, *rest]}


@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Ours."}]])
def test_a_restored_conversation_moves_to_another_bundle(opening):
    given = {"model": "m", "messages": [*opening, *HI]}
    candidate, stable = bundle(CHAT, "m2", instructions="<{application}> Again: {application}"), bundle(CHAT)
    restored = patched(given, candidate)
    own = application_instructions(portable_form(CHAT).instructions_in(restored), [stable, candidate])
    assert patched(restored, stable, instructions=own) == given


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_patch_can_leave_out_signed_reasoning(api):
    reply = Reply("Wait.", reasoning="Hm.", signature="U0lHTkVE", tool_calls=[Asks("lookup", ARGUMENTS, id="a")])
    form = conversation_form(api)
    items = form.reply_items(json.loads(scripted(reply, api, streamed=False)[0]))
    given = render(Request(messages="Hi"), at(api))
    assert patched(given, bundle(api), keeps_reasoning=False) is given
    given[form.key] += items

    changed = patched(given, bundle(api), keeps_reasoning=False)

    assert ("U0lHTkVE" in json.dumps(given), "U0lHTkVE" in json.dumps(changed)) == (api != CHAT, False)
    assert '"fc_' not in json.dumps(changed)
    assert Request(messages=changed[form.key]).messages == (user("Hi"), model("Wait.", call("a")))


def test_a_patch_merges_options_in_the_spelling_that_it_finds():
    options = {"config": {"thinking_config": {"thinking_level": "LOW"}, "top_p": 0.5}}
    new = bundle(GENERATE, rendering={"gemini": {"options": options}})
    body = {"contents": [], "generation_config": {"top_p": 1, "seed": 3}}
    changed = patched(body, new, is_body=True)["generation_config"]
    assert changed == {"top_p": 0.5, "seed": 3, "thinkingConfig": {"thinkingLevel": "LOW"}}
    changed = patched({"model": "m", "contents": "Hi", "config": google.GenerateContentConfig(seed=3)}, new)
    assert changed["config"] == {"seed": 3, **options["config"]}


@pytest.mark.parametrize(
    ("api", "path", "value", "kept"),
    [
        (RESPONSES, "temperature", 0.5, {"top_p": 0.5}),
        (CHAT, "temperature", 0.5, {"top_p": 0.5}),
        (MESSAGES, "thinking", {"type": "adaptive"}, {"service_tier": "auto"}),
        (INTERACTIONS, "generation_config.thinking_level", "low", {"generation_config": {"seed": 1}}),
        (GENERATE, "config.top_p", 0.5, {"config": {"seed": 1}}),
    ],
)
def test_a_bundle_can_remove_an_option_that_tunes_the_model(api, path, value, kept):
    hi = Request(messages="Hi")
    before, after = render(hi, at(api, **merged(kept, nested(path, value)))), render(hi, at(api, **kept))
    new = bundle(api).model_copy(update={"target": at(api, remove=[path])})

    assert patched(before, new) == after != before
    assert patched(sent(api, before), new, is_body=True) == sent(api, after)
    assert patched(plain := render(hi, at(api)), new) is plain
    assert render(hi, new.target) == plain


@pytest.mark.parametrize("paths", [["store"], ["messages"], ["temprature"], "temperature", [1]])
def test_no_other_option_can_be_removed(paths):
    with pytest.raises(UnsupportedError, match="only list those that tune"):
        patched({"model": "m", "messages": []}, bundle(CHAT, rendering={"openai": {"options": {"remove": paths}}}))


def test_an_option_of_another_type_replaces_its_table_and_tools_are_added_once():
    tool = {"name": "a", "input_schema": {"type": "object"}}
    options = {"thinking": {"type": "adaptive"}, "tools": [tool]}
    new = bundle(MESSAGES, rendering={"anthropic": {"options": options}})
    given = {
        "model": "m",
        "messages": HI,
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "tools": [{"name": "b"}],
    }
    assert (once := patched(given, new)) == given | options | {"tools": [{"name": "b"}, tool]}
    assert patched(once, new) is once


@pytest.mark.parametrize(("options", "reason"), [({"stream": True}, "stream"), ({"betas": ["b"]}, "betas is no part")])
def test_an_option_that_a_body_cannot_take_is_refused(options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        patched({"messages": HI}, bundle(MESSAGES, rendering={"anthropic": {"options": options}}), is_body=True)


@pytest.mark.parametrize(
    ("api", "path"),
    [
        (GENERATE, "/v1/models/{}:streamGenerateContent"),
        (GENERATE, "/v1/projects/p/locations/l/publishers/google/models/{}:generateContent"),
        (MESSAGES, "/v1/projects/p/locations/l/publishers/anthropic/models/{}:rawPredict"),
        (MESSAGES, "/model/{}/invoke-with-response-stream"),
        (CHAT, "/openai/deployments/{}/chat/completions"),
        (CHAT, "/v1/chat/completions"),
    ],
)
def test_a_path_gets_the_model_if_it_names_one(api, path):
    assert portable_form(api).path_with(path.format("old-v1:0"), "new/x") == path.format("new%2Fx")
    assert portable_form(api).path_with(path.format("old-v1%3A0"), "old-v1:0") == path.format("old-v1%3A0")


def test_schemas_that_a_provider_refuses_are_caught_before_sending():
    node = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
    for api in (INTERACTIONS, GENERATE):
        assert "refuses an output schema" in unsupported(ASKED.but(output_schema=node), at(api))[0]
    tool = ToolSpec(name="a", parameters={"type": "object", "properties": {"a b": {"type": "array"}}})
    for api in (RESPONSES, CHAT, MESSAGES):
        assert "refuses the parameters of a" in unsupported(ASKED.but(tools=[tool]), at(api))[0]
