"""A frozen set of fixtures, on which bundles are tried. docs/reference/corpus.md describes it."""

from runfold.rollout.corpus.fixtures import FixtureKind
from runfold.rollout.corpus.loader import Corpus, CorpusError, write_starter
from runfold.rollout.corpus.scripted import Behaviour, ScriptedClients, scripted_model

__all__ = ["Behaviour", "Corpus", "CorpusError", "FixtureKind", "ScriptedClients", "scripted_model", "write_starter"]
