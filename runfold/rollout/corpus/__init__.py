"""A frozen set of fixtures, on which bundles are tried. docs/reference/corpus.md describes it."""

from typing import TYPE_CHECKING

from runfold.rollout.corpus.fixtures import Fixture, FixtureKind
from runfold.rollout.corpus.loader import Corpus, CorpusError
from runfold.rollout.corpus.starter_corpus import write_starter
from runfold.util import lazy

__all__ = [
    "Behaviour",
    "Corpus",
    "CorpusError",
    "Fixture",
    "FixtureKind",
    "ScriptedClients",
    "scripted_model",
    "write_starter",
]

if TYPE_CHECKING:
    from runfold.rollout.corpus.scripted import Behaviour, ScriptedClients, scripted_model
else:  # An application loads a corpus for its version alone, and needs no scripted provider.
    __getattr__ = lazy.exports(__name__, dict.fromkeys(("Behaviour", "ScriptedClients", "scripted_model"), "scripted"))
