"""A model's rubric on the shadows of an attached application."""

import json

from runfold.rollout import Manifest
from runfold.rollout.stages.state import ScoreBar
from runfold.testing import Reply
from tests.rollout.stages.staging import put_at
from tests.rollout.stages.test_attached import Chat

JUDGES = """
[judges.kind]
rubric = "It is kind."
target = "old"

[judges.kinder]
rubric = "It is kind."
target = "old"
pair = true
"""


def respond(request):
    if b"It is kind." not in request.body:
        return Reply("You idiot." if request.model == "new-model" else "Welcome.")
    data = json.loads(request.json["input"][0]["content"][0]["text"])
    verdict = "fail" if "conversation" in data else "second" if "idiot" in str(data["first"]) else "first"
    return Reply(json.dumps({"reason": "It insults.", "verdict": verdict}))


def test_rude_shadows_fail_a_rubric_whose_calls_are_no_traffic(ledger, folder, provider, refund):
    with (folder / "manifest.toml").open("a") as file:
        file.write(JUDGES)
    manifest, provider.responder = Manifest.load(folder), respond
    bars = [
        ScoreBar(judge="model", **it.model_dump(include={"name", "pair", "max_below_percent"}))
        for it in manifest.judges.values()
    ]
    rollout = put_at(ledger, folder, "shadow", scores=bars)
    chat = Chat(ledger, provider, [refund])
    chat.rollout = rollout
    rollout.attach()
    for said in ("Hello.", "Well?"):
        chat.say(said, "r")
        assert rollout.wait_for_shadows()
    assert rollout.watcher.judge() == 1

    traffic = rollout.status().traffic
    assert traffic.faults == {"r~shadow": "it fails kind (a model's judgement)"}
    assert [(each.name, each.below) for each in traffic.scores] == [("kind", 1), ("kinder", 1)]
    judging = [ledger.wait(each.run_id) for each in ledger.runs(workflow="judge:refunds")]
    assert [call.requested_model for each in judging for call in each.calls] == ["old-model"] * 3
    assert not [each for each in judging if each.session or "rollout.role" in each.labels]
    assert {each.run_id for each in ledger.runs(workflow="refunds")} == {"r", "r~shadow"}
    (path := folder / "manifest.toml").write_text(path.read_text().replace("It is kind.", "It is kind. Always."))
    assert list(rollout.status().traffic.faults) == ["r~shadow"]
    assert (rollout.watcher.judge(), list(rollout.status().traffic.faults)) == (1, ["r~shadow"])
    assert len(ledger.runs(workflow="judge:refunds")) == 4
    ledger.forget("r", actor="ann", reason="Asked.")
    assert ledger.runs() == []
