"""Writes the starter corpus, whose files are in starter/."""

import os
from datetime import date, timedelta
from pathlib import Path
from typing import Final

from runfold.rollout.corpus.loader import Corpus, CorpusError, append_files, corpus_folder, files_in

_GOODS: Final = ("kettle", "desk lamp", "rain jacket", "backpack", "headset", "wool blanket", "chair")
_TROUBLES: Final = (
    "arrived with a cracked case",
    "was the wrong colour",
    "came nine days late",
    "stopped working in its first week",
    "was missing a part",
)
_REMEDIES: Final = ("We sent a replacement", "We gave store credit", "The customer kept it")
_PLANTED: Final = {
    112: "Order 7730: the parcel was lost by the carrier. We opened the claim CL-48213.",
    347: "Order 8264: the bicycle pump leaked. We promised a refund of 4100 cents.",
    561: "Order 8264: correction after the invoice was checked. The refund promised is 3650 cents.",
}


def write_starter(folder: str | os.PathLike[str]) -> Corpus:
    """Writes the starter corpus into corpus/ in a workflow's folder. It overwrites nothing."""
    if any((home := corpus_folder(folder)).glob("*")):
        raise CorpusError(f"{home} is not empty. Add to the corpus that is there, or choose another folder.")
    append_files(home, files_in(Path(__file__).with_name("starter")) | {"media/tickets.txt": _tickets().encode()})
    return Corpus.load(home)


def _tickets() -> str:
    """Returns the long context: 700 tickets that are much alike, among which three matter."""
    lines = []
    for number in range(1, 701):
        goods, trouble, remedy = _GOODS[number % 7], _TROUBLES[number % 5], _REMEDIES[number % 3]
        usual = f"Order {2000 + number * 37 % 4999}: the {goods} {trouble}. {remedy}, and closed the ticket."
        lines.append(f"T-{number:04} {date(2025, 1, 1) + timedelta(number // 3)} {_PLANTED.get(number, usual)}\n")
    return "".join(lines)
