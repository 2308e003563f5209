"""Writes the starter corpus."""

import os
from datetime import date
from pathlib import Path

from jinja2 import Template

from runfold.rollout.corpus.loader import Corpus, CorpusError, append_files, corpus_folder, files_in


def write_starter(folder: str | os.PathLike[str]) -> Corpus:
    """Writes the starter corpus into corpus/ in a workflow's folder. It overwrites nothing."""
    if any((home := corpus_folder(folder)).glob("*")):
        raise CorpusError(f"{home} is not empty. Add to the corpus that is there, or choose another folder.")
    tickets = Template(Path(__file__).with_name("tickets.jinja").read_text("utf-8")).render(first_day=date(2025, 1, 1))
    append_files(home, files_in(Path(__file__).with_name("starter")) | {"media/tickets.txt": tickets.encode()})
    return Corpus.load(home)
