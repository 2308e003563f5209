import pytest

from runfold.rollout.stages.state import TrafficCriteria
from runfold.rollout.stages.traffic import TrafficReport
from runfold.testing import HttpError, Reply, ToolCall
from runfold.workflows import InDoubtError
from tests.rollout.stages.staging import AGENT
from tests.sdks import Sdks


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


def test_a_direct_call_that_is_held_back_is_no_fault_and_runs_count_for_one_step(at, provider, refund):
    provider.responder, rollout = model(0), at("read_only")
    rollout.serve(lambda session: (session.converse("Hi."), refund("1", 100)), run_id="t", tools=[refund], **AGENT)
    assert rollout.status().traffic.sound == ["t"]
    assert at("canary").status().traffic.sound == []


def test_runs_on_the_scripted_provider_vouch_for_no_real_rollout(at, provider, refund):
    provider.responder, rollout = model(0), at("canary", scripted=False)
    rollout.converse("Hi.", run_id="t", tools=[refund])
    assert "The run t came from the scripted provider" in rollout.status().objections[-1]


@pytest.mark.parametrize(("sound", "faults", "is_met"), [(19, 1, True), (18, 2, False), (19, 0, False), (0, 0, False)])
def test_the_bar(sound, faults, is_met):
    traffic = TrafficReport(sound=["s"] * sound, faults={f"f{n}": "bad" for n in range(faults)}, pending=50, alarms=[])
    assert (traffic.objections(TrafficCriteria()) == []) == is_met


def test_only_a_run_that_asked_the_candidates_model_vouches_for_it(at, ledger, provider, refund):
    provider.responder, rollout = model(0), at("canary", scripted=False)
    create = Sdks(ledger, provider.url).openai.responses.create

    def in_a_child(session):
        with ledger.run("child", run_id="child"):
            create(model=session.bundle.target.model, input="Hi")
        session.run.verdict("accepted")

    rollout.serve(lambda session: session.run.verdict("accepted"), tools=[refund])
    rollout.serve(lambda session: create(model="old-model", input="Hi"), tools=[refund])
    rollout.serve(in_a_child, run_id="t", tools=[refund])
    status = rollout.status()
    assert status.traffic.sound == ["t"]
    assert status.objections[-2:] == [
        "1 of the 2 runs that this step needs have been judged. 2 more never called the candidate's model.",
        "The run child came from the scripted provider, so it vouches only for a rehearsal.",
    ]


def test_a_childs_write_in_doubt_stops_the_rollout_and_a_new_step_does_not_forget_it(at, ledger, refund, shop):
    def work(session):
        shop.after.append(ConnectionError())
        with pytest.raises(InDoubtError), ledger.run("child", run_id="child"):
            shop.refund_tool(reconcile=None, postcondition=lambda *_: True)("3", 100)

    at("canary").serve(work, tools=[refund], **AGENT)
    assert at("capabilities").status().traffic.alarms[0].startswith("The run child has a write in doubt")
