"""An attached support workflow whose candidate has had shadows and a canary, for the API's and the console's tests."""

import contextlib
import os
import re

import anthropic
import openai
import pytest

from runfold import Ledger
from runfold.rollout.stages.state import ScoreBar
from runfold.testing import HttpError, Reply, ScriptedProvider, Usage
from runfold.workflows import converse
from tests.rollout.stages.staging import put_at, write_folder
from tests.sdks import KEY, Sdks

MARKUP = '<img src=x onerror="document.title=1"><b id="injected">bold</b>'
RUDE = f"Ask someone else, idiot. {MARKUP}"
STABLE_MODEL, CANDIDATE_MODEL = "gpt-5", "claude-sonnet-4-6"
JUDGES = """
[judges.polite]
function = "judges.py:polite"

[judges.honest]
rubric = "It promises nothing that it cannot know."
target = "old"
required = false
"""


@contextlib.contextmanager
def world_in(folder, settings=None, **bar):
    """Every upstream is the scripted provider. The candidate begins with a shadow for every run."""
    with pytest.MonkeyPatch.context() as patch, ScriptedProvider() as provider:
        for name in [name for name in os.environ if name.startswith("RUNFOLD_")]:
            patch.delenv(name)
        for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
            patch.setenv(f"RUNFOLD_{name}_URL", provider.url)
            patch.setenv(f"RUNFOLD_{name}_API_KEY", KEY)
        with Ledger(settings) if settings else Ledger(dir=folder / "ledger") as ledger:
            yield World(ledger, provider, folder / "refunds", **bar)


def answer(request):
    """The candidate is rude about order 2, and fails on order 13."""
    if b"It promises nothing" in request.body:
        return Reply('{"reason": "It gives the date that it was told.", "verdict": "pass"}')
    order = int(re.findall(rb"order (\d+)", request.body)[-1])
    if request.model == STABLE_MODEL:
        return Reply(f"Order {order} comes on Friday.", usage=Usage(input=1000, output=100))
    if order == 13:
        return HttpError(400)
    return Reply(RUDE if order == 2 else f"Good news: order {order} is due on Friday.", usage=Usage(1000, 100))


class World:
    def __init__(self, ledger, provider, folder, **bar):
        self.ledger, self.folder, provider.responder = ledger, write_folder(folder, []), answer
        self.provider = provider
        manifest = (folder / "manifest.toml").read_text()
        manifest = manifest.replace("old-model", STABLE_MODEL).replace("new-model", CANDIDATE_MODEL)
        (folder / "manifest.toml").write_text(manifest + JUDGES)
        (folder / "judges.py").write_text("def polite(run):\n    return 'idiot' not in run.answer\n")
        polite = ScoreBar(name="polite", judge="function")
        self.rollout = put_at(ledger, folder, "shadow", scores=[polite], **{"max_fault_percent": 5} | bar).attach()
        self._openai = Sdks(ledger, provider.url).openai

    def to(self, stage, percent=100):
        put_at(self.ledger, self.folder, stage, percent)

    def ask(self, order, tenant="north", run_id=None, **options):
        run = self.ledger.run("refunds", run_id=run_id or f"{tenant}-{order}", tenant=tenant, **options)
        with contextlib.suppress(anthropic.BadRequestError, openai.BadRequestError), run:
            converse(run, self._openai.responses.create, model=STABLE_MODEL, input=f"Where is order {order}?")
        assert self.rollout.wait_for_shadows()

    def judge(self):
        self.rollout.watcher.judge()
