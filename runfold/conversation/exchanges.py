"""Finds in two runs of the same work one question, and what each run did about it."""

from collections.abc import Collection
from typing import Final

from runfold.conversation.models import Turn
from runfold.conversation.reading import page_of
from runfold.projections.views.models import View
from runfold.runtime.runtime import Runtime

MAX_TURNS: Final = 200
"""The most that are read of a run."""


class Exchange(View):
    question: Turn | None
    """The user's message. Null if the run began without one."""
    answer: list[Turn]
    """The replies and tools' results that followed it."""
    has_more: bool
    """The run's conversation has other messages of the user's, or was too long to read whole."""


def exchange_of(
    runtime: Runtime, run_id: str, call_ids: Collection[str], like: Exchange | None = None
) -> Exchange | None:
    """Returns the last exchange in the run's longest thread, or the one that `like` repeats.

    Only those with a reply from one of these calls count, and there may be none. The caller checks who may read
    the run.
    """
    page = page_of(runtime, [run_id], None, MAX_TURNS)
    threads: dict[int, list[list[Turn]]] = {}
    for turn in (each for each in page.items if each.role != "system"):
        groups = threads.setdefault(turn.thread, [])
        if turn.role == "user" or not groups:
            groups.append([])
        groups[-1].append(turn)
    # A side call, such as for a title, has a short thread of its own. Of equal threads, the first is taken.
    by_length = sorted(threads.values(), key=lambda groups: (sum(map(len, groups)), -groups[0][0].thread))
    replied = [
        turns
        for groups in by_length
        for turns in groups
        if any(each.state and each.call_id in call_ids for each in turns)
    ]
    if not replied:
        return None
    turns = replied[-1]
    if like and (asked := like.question):  # A user may say "yes" twice, and a run may keep no text at all.
        turns = min(replied, key=lambda each: (each[0].text != asked.text, abs(each[0].at - asked.at)))
    question = turns[0] if turns[0].role == "user" else None
    has_more = page.next is not None or sum(map(len, threads.values())) > 1
    return Exchange(question=question, answer=turns[1:] if question else turns, has_more=has_more)
