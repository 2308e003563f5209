from runfold.rollout.portable import Audio, Document, Image, Message, Request, ToolCall, ToolOutput, ToolSpec
from runfold.rollout.targets import Target
from tests.apis import SDK_APIS

RESPONSES, CHAT, MESSAGES, INTERACTIONS, GENERATE = SDK_APIS

IMAGE = Image(data=b"\x89PNG\xff\xfe\xfd", media_type="image/png")
AUDIO = Audio(data=b"RIFF\xff\xfe\xfd", media_type="audio/wav")
PDF = Document(data=b"%PDF\xff\xfe\xfd", media_type="application/pdf")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
LOOKUP = ToolSpec(
    name="lookup",
    description="Finds it.",
    parameters={"type": "object", "properties": {"order_id": {"type": "string"}}},
)


def at(api, model="m", **options):
    return Target(api=api, model=model, options=options)


def user(*parts):
    return Message(role="user", parts=parts)


def model(*parts):
    return Message(role="assistant", parts=parts)


def call(id, name="lookup"):
    return ToolCall(id=id, name=name, arguments={"order_id": "1042", "note": None})


def output(id, content="shipped", **more):
    return ToolOutput(call_id=id, content=content, **more)


FULL = Request(
    instructions="Be brief.",
    messages=[
        user("Where is it? 注文", IMAGE, PDF),
        model("Looking.", call("a"), call("b")),
        user(output("a"), output("b", '{"error":"down"}', is_error=True), "And now?"),
    ],
    tools=[LOOKUP],
    output_schema=SCHEMA,
    max_output_tokens=99,
)
