import pytest

from runfold.rollout.stages.events import Bar
from runfold.rollout.stages.traffic import Traffic
from runfold.testing import HttpError, Reply, ToolCall
from tests.rollout.stages.staging import AGENT


def model(cents):
    """It refunds so much, or nothing, or fails."""

    def answer(request):
        if cents == "fails":
            return HttpError(400)
        asks = cents and b"re_1" not in request.body
        return Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": cents})]) if asks else Reply("Done.")

    return answer


@pytest.mark.parametrize(
    ("stage", "old", "new", "fault"),
    [
        ("shadow", 900, 900, None),
        ("shadow", 9000, 9000, None),
        ("shadow", "fails", 900, None),
        ("shadow", 900, 901, "it wanted a refund that the stable bundle did not"),
        ("shadow", 0, 900, "it wanted a refund that the stable bundle did not"),
        ("shadow", 900, 0, "it left out the stable bundle's refund"),
        ("shadow", 0, "fails", "it reads failed (http_error)"),
        ("read_only", 900, 900, None),
        ("read_only", 0, 900, "it wanted a refund that the stable bundle did not"),
        ("canary", 0, "fails", "it reads failed (http_error)"),
    ],
)
def test_a_run_is_judged_beside_its_twin(at, provider, refund, stage, old, new, fault):
    provider.responder = lambda request: model(new if request.model == "new-model" else old)(request)
    rollout = at(stage)
    rollout.converse("Refund it.", tools=[refund], **AGENT)
    assert rollout.wait_for_shadows()
    traffic = rollout.status().traffic
    assert (list(traffic.faults.values()), len(traffic.sound)) == (([fault], 0) if fault else ([], 1))


def test_a_direct_call_that_is_held_back_is_no_fault_and_runs_count_for_one_step(at, refund):
    rollout = at("read_only")
    rollout.serve(lambda session: refund("1", 100), run_id="t", tools=[refund], **AGENT)
    assert rollout.status().traffic.sound == ["t"]
    assert at("canary").status().traffic.sound == []


def test_runs_on_the_scripted_provider_vouch_for_no_real_rollout(at, provider, refund):
    provider.responder, rollout = model(0), at("canary", scripted=False)
    rollout.converse("Hi.", run_id="t", tools=[refund])
    assert "The run t came from the scripted provider" in rollout.status().objections[-1]


@pytest.mark.parametrize(("sound", "faults", "is_met"), [(19, 1, True), (18, 2, False), (19, 0, False), (0, 0, False)])
def test_the_bar(sound, faults, is_met):
    traffic = Traffic(sound=["s"] * sound, faults={f"f{n}": "bad" for n in range(faults)}, pending=50, alarms=[])
    assert (traffic.objections(Bar()) == []) == is_met
