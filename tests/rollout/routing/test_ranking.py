import pytest

from runfold.rollout import NoRouteError
from runfold.rollout.portable import Audio, Message, Request


def declare(name, **facts):
    lines = (f'{fact} = {{ value = {value}, evidence = "https://example.com/dpa" }}' for fact, value in facts.items())
    return "\n".join([f"[declared.{name}]", *lines, ""])


def test_every_reason_is_listed_before_any_request(world):
    required = """modalities = ["audio"]\nbackground = true\nlatency_seconds = 0.000001\nresidency = ["eu"]
    retention_days = 7\nretention_boundary = "account"\ntools = ["managed_agents"]"""
    terms = declare("claude", residency='["eu", "us"]', retention_days=30, retention_boundary='"provider"')
    world.write(required, more=terms).verified()

    with pytest.raises(NoRouteError) as raised, world.ledger.run("refunds") as run:
        world.router().send(run, Request(messages="Hi"))

    reasons = dict(each.split(": ", 1) for each in raised.value.rejected["claude"])
    assert list(reasons) == [each.fact for each in world.manifest.requirements]
    assert "outside eu" in reasons["residency"]
    assert "30 days, and the limit is 7" in reasons["retention_days"]
    assert "the budget is" in reasons["latency_seconds"]
    assert "Declare it as declared.gpt.residency" in str(raised.value)
    assert world.provider.requests == []


@pytest.mark.parametrize(
    ("preferred", "ranked"),
    [
        ("", ["gpt", "claude", "gemini"]),
        ('modalities = ["audio"]\nretention_days = 0', ["gemini", "claude", "gpt"]),
        ('retention_days = 0\nmodalities = ["audio"]', ["claude", "gemini", "gpt"]),
        ('modalities = ["audio"]\nretention_days = 0\nresidency = "eu"', ["claude", "gemini", "gpt"]),
    ],
)
def test_more_preferences_rank_higher_and_then_earlier_ones(world, preferred, ranked):
    terms = declare("claude", retention_days=0, residency='"EU"')
    assert world.write("", preferred, ["gpt", "claude", "gemini"], terms).verified().route().ranked == ranked


def test_what_a_request_uses_is_required(world):
    world.write('state_owner = "application"', 'modalities = ["audio"]', ["gpt", "gemini"]).verified()
    sound = Message(role="user", parts=[Audio(data=b"RIFF", media_type="audio/wav")])
    assert world.route(Request(messages=[sound])).ranked == ["gemini"]

    reasons = world.route(Request(messages="Hi", capabilities=["server_state"])).rejected["gpt"]
    assert reasons == [
        "state_owner.provider: It has not been verified. Run: runfold verify --target gpt --all",
        "The request asks for server_state, which the required state_owner forbids.",
    ]


def test_an_agent_is_probed_as_one_and_takes_only_requests_for_one(world):
    world.write('tools = ["managed_agents"]\nbackground = true', "", ["steps"], declare("steps", managed_agents="true"))
    world.verify("steps")
    assert {(each.json["agent"], each.json["background"]) for each in world.provider.requests if each.body} == {
        ("m", True)
    }
    assert world.route(Request(messages="Hi", capabilities=["managed_agents"])).ranked == ["steps"]
    assert "It is an agent" in world.route(Request(messages="Hi")).rejected["steps"][0]


def test_a_declaration_expires(world):
    terms = '[declared.gpt]\nretention_days = { value = 0, evidence = "https://example.com/dpa", expires = 2020-01-31 }'
    (reason,) = world.write("retention_days = 0", "", ["gpt"], terms).verified().route().rejected["gpt"]
    assert reason.startswith("retention_days: Its declaration expired on 2020-01-31.")


def test_no_option_has_chat_store_what_may_not_be_kept(world):
    world.write("retention_days = 0", "", ["chat"], declare("chat", retention_days=0)).verified()
    stored = Request(messages="Hi", options={"openai.chat": {"store": True}})
    assert world.route(Request(messages="Hi")).ranked == ["chat"]
    assert "The option store" in world.route(stored).rejected["chat"][0]
