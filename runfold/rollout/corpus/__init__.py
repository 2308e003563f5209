"""A frozen set of fixtures, on which bundles are tried. docs/reference/corpus.md describes it."""

from typing import TYPE_CHECKING

from runfold.util import lazy

if TYPE_CHECKING:
    from runfold.rollout.corpus.fixtures import FixtureKind as FixtureKind
    from runfold.rollout.corpus.loader import Corpus as Corpus
    from runfold.rollout.corpus.loader import CorpusError as CorpusError
    from runfold.rollout.corpus.scripted import Behaviour as Behaviour
    from runfold.rollout.corpus.scripted import ScriptedClients as ScriptedClients
    from runfold.rollout.corpus.scripted import scripted_model as scripted_model
    from runfold.rollout.corpus.starter_corpus import write_starter as write_starter
else:  # An application loads a corpus for its version alone, and needs no scripted provider.
    __getattr__ = lazy.exports(
        __name__,
        {
            "FixtureKind": "fixtures",
            "Corpus": "loader",
            "CorpusError": "loader",
            "Behaviour": "scripted",
            "ScriptedClients": "scripted",
            "scripted_model": "scripted",
            "write_starter": "starter_corpus",
        },
    )
