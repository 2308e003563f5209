"""A workflow's folder with a few of the starter's fixtures, and a scripted model for it."""

import contextlib
import shutil
from pathlib import Path

import pytest

from runfold.rollout.bundles import Bundle
from runfold.rollout.corpus import Corpus, ScriptedClients, scripted_model, write_starter
from runfold.rollout.evaluation import evaluate
from runfold.rollout.manifest import Manifest

MANIFEST = """
workflow = "refunds"

[capabilities.required]
tools = ["application"]
retention_days = 30

[targets.gpt]
api = "openai.responses"
model = "gpt-5"

[targets.claude]
api = "anthropic.messages"
model = "claude-sonnet-4-5"

[declared.claude]
retention_days = { value = 30, evidence = "https://example.com/terms" }
"""

BUNDLE = """
target = "{target}"
instructions = "Help the customer."
max_output_tokens = 500

[rendering.anthropic]
template = "<rules>{{instructions}}</rules>"
"""


class Workflow:
    def __init__(self, folder: Path, stack, starter: Path):
        self.folder, self._stack, self._starter, self.provider = folder, stack, starter, None
        (folder / "bundles").mkdir(parents=True)
        self.write("manifest.toml", MANIFEST)
        for name in ("gpt", "claude"):
            self.write(f"bundles/{name}.toml", BUNDLE.format(target=name))

    def write(self, name, text):
        (self.folder / name).write_text(text, "utf-8")

    def edit(self, name, old, new):
        text = (self.folder / name).read_text("utf-8")
        assert old in text
        self.write(name, text.replace(old, new))

    def with_fixtures(self, *ids):
        def others(folder, names):
            return [name for name in names if Path(folder).name == "fixtures" and Path(name).stem not in ids]

        shutil.copytree(self._starter, self.folder / "corpus", ignore=others)
        return self

    @property
    def manifest(self):
        return Manifest.load(self.folder)

    @property
    def corpus(self):
        return Corpus.load(self.folder)

    def bundle(self, name):
        return Bundle.named(self.manifest, name)

    def model(self, *, gpt=None, claude=None, **options):
        by_model = {name: it for name, it in {"gpt-5": gpt, "claude-sonnet-4-5": claude}.items() if it}
        self.provider = self._stack.enter_context(
            scripted_model(Corpus.load(self.folder), by_model=by_model, **options)
        )
        return self.provider

    def evaluate(self, ledger, baseline="gpt", **options):
        options.setdefault("clients", ScriptedClients(ledger, self.provider or self.model()))
        bundles = self.bundle("claude"), baseline and self.bundle(baseline)
        return evaluate(ledger, self.manifest, *bundles, Corpus.load(self.folder), **options)


@pytest.fixture(scope="session")
def starter(tmp_path_factory):
    return write_starter(tmp_path_factory.mktemp("starter")).folder


@pytest.fixture
def workflow(tmp_path, starter):
    with contextlib.ExitStack() as stack:
        yield Workflow(tmp_path / "refunds", stack, starter)
