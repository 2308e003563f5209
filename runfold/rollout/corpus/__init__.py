"""A frozen set of fixtures, on which bundles are tried. docs/reference/corpus.md describes it."""

from typing import TYPE_CHECKING

from runfold.rollout.corpus.fixtures import FixtureKind
from runfold.rollout.corpus.loader import Corpus, CorpusError
from runfold.util import lazy

if TYPE_CHECKING:
    from runfold.rollout.corpus.scripted import Behaviour, ScriptedClients, scripted_model
    from runfold.rollout.corpus.starting import write_starter
else:  # An application loads a corpus for a bundle's version, and must not get the scripted provider with it.
    _HOMES = dict.fromkeys(["Behaviour", "ScriptedClients", "scripted_model"], "scripted")
    __getattr__ = lazy.exports(__name__, _HOMES | {"write_starter": "starting"})

__all__ = ["Behaviour", "Corpus", "CorpusError", "FixtureKind", "ScriptedClients", "scripted_model", "write_starter"]
