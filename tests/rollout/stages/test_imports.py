"""What an application loads in order to be served."""

import subprocess
import sys

from runfold import rollout
from runfold.rollout import corpus
from tests.rollout.stages.staging import put_at, write_folder

APPLICATION = """
import sys
from runfold import Ledger
from runfold.rollout import Bundle, Manifest, Rollout

Bundle.named(Manifest.load(sys.argv[1]), "new")
with Ledger() as ledger:
    rollout = Rollout(ledger, sys.argv[1], scripted=True)
    assert rollout.serve(lambda session: session.role).value == "canary"
    assert (rollout.watcher.look(), rollout.watcher.judge()) == (None, 0)
print(*sys.modules)
"""
PARTS = ("evaluation", "trials", "verifying.probes", "corpus.player", "corpus.gates", "corpus.scripted")


def test_a_served_application_loads_neither_the_scripted_provider_nor_evaluation(ledger, tmp_path):
    put_at(ledger, folder := write_folder(tmp_path / "refunds", []), "canary")
    loaded = subprocess.check_output([sys.executable, "-c", APPLICATION, folder], text=True).split()
    unwanted = ("runfold.testing", *(f"runfold.rollout.{part}" for part in PARTS))
    assert "runfold.rollout.stages.watcher" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_every_export_is_found():
    for package in (rollout, corpus):
        assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
