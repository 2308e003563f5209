"""A frozen set of fixtures, on which bundles are tried. docs/reference/corpus.md describes it."""

from typing import TYPE_CHECKING

from runfold.rollout.corpus.fixtures import FixtureKind
from runfold.rollout.corpus.loader import Corpus, CorpusError, write_starter
from runfold.util import lazy

if TYPE_CHECKING:
    from runfold.rollout.corpus.scripted import Behaviour, ScriptedClients, scripted_model
else:  # An application loads a corpus for a bundle's version, and must not get the scripted provider with it.
    __getattr__ = lazy.exports(__name__, dict.fromkeys(["Behaviour", "ScriptedClients", "scripted_model"], "scripted"))

__all__ = ["Behaviour", "Corpus", "CorpusError", "FixtureKind", "ScriptedClients", "scripted_model", "write_starter"]
