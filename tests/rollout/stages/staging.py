"""A workflow's folder with two bundles, and a rollout that is put at a stage without its evidence."""

import json

from runfold.rollout import Rollout, Stage
from runfold.rollout.bundles import Bundle, schemas_of
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.state import TrafficCriteria

BY = {"actor": "ann", "reason": "For the test."}
AGENT = {"principal": "agent", "tenant": "acme"}
MANIFEST = """
workflow = "refunds"

[targets.old]
api = "openai.responses"
model = "old-model"

[targets.new]
api = "anthropic.messages"
model = "new-model"
"""


def write_folder(folder, tools):
    (folder / "bundles").mkdir(parents=True)
    (folder / "manifest.toml").write_text(MANIFEST)
    schemas = "".join(
        f"[tools.{name}]\ndescription = '{each.description}'\nparameters = '{json.dumps(each.parameters)}'\n"
        for name, each in schemas_of(tools).items()
    )
    for name in ("old", "new"):
        (folder / "bundles" / f"{name}.toml").write_text(f"target = '{name}'\nmax_output_tokens = 500\n{schemas}")
    return folder


def put_at(ledger, folder, stage, percent=100, scripted=True, watch=False, **bar):
    rollout = Rollout(ledger, folder, scripted=scripted, watch=watch)
    rollout_log, bundle = rollout._log, Bundle.named(Manifest.load(folder), "new")

    def write(act, **fields):
        rollout_log.append(rollout_log.change(rollout_log.current(), act, version=bundle.version, **fields), **BY)

    if rollout_log.current().stable is None:
        rollout.adopt("old", **BY)
        write(
            "start",
            bundle=bundle.model_dump(mode="json"),
            bar=TrafficCriteria(**{"min_runs": 2, "max_fault_percent": 0} | bar),
        )
    while (candidate := rollout_log.current().candidate) and candidate.stage != Stage(stage):
        write("advance", stage=candidate.stage.next, percent=percent)
    return rollout


def bundle_of(session):
    return session.bundle.name
