"""Compares the writes that two models asked for. Two agree if they have one tool, business key and amount."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Final

from runfold.producers.adapters.conversation import APPROVAL_REQUEST
from runfold.projections.views.models import ToolRequestView
from runfold.util.config_files import digest
from runfold.workflows.guard import contracts_of

Writes = dict[str, str]
"""The tool of each write, by a digest that two writes share if they agree."""

WANTED_LABEL: Final = "rollout.wanted."
ASKED_LABEL: Final = "rollout.asked."


def writes_in(
    tools: Iterable[Callable[..., Any]], requests: Iterable[ToolRequestView], reads: Collection[str] | None = None
) -> Writes:
    """Given `reads`, any other tool that is not guarded writes, and its arguments count except for free text."""
    contracts, found = contracts_of(tools), Writes()
    for request in requests:
        contract = contracts.get(name := request.name or request.type or "tool")
        writes = contract.writes if contract else reads is not None and name not in reads
        if writes or request.type == APPROVAL_REQUEST:
            given = request.arguments if isinstance(request.arguments, dict) else {}
            terms: object = sorted(each for each in given.items() if not re.search(r"\S\s", str(each[1])))
            if contract:
                with contextlib.suppress(Exception):  # The contract's own functions, on values that a model chose.
                    arguments = contract.signature.from_model(request.arguments)
                    terms = contract.spellings_of_key(arguments).text, contract.amount_of(arguments)
            found[digest([name, terms])] = name[:64]
    return found


def disagreement(ours: Writes, theirs: Writes) -> str | None:
    """Returns the candidate's fault. It stops at its first writes, so it need not have wanted all of the stable's."""
    if extra := [tool for key, tool in ours.items() if key not in theirs]:
        return f"it wanted a {min(extra)} that the stable bundle did not"
    return f"it left out the stable bundle's {min(theirs.values())}" if theirs and not ours else None


def unmatched_write(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Returns the candidate's fault by the labels of its run and of the stable bundle's, where no tool was run."""
    wanted = {name.removeprefix(WANTED_LABEL): tool for name, tool in ours.items() if name.startswith(WANTED_LABEL)}
    return disagreement({key: tool for key, tool in wanted.items() if ASKED_LABEL + key not in theirs}, {})
