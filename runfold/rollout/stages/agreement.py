"""Compares the writes that two models asked for. Two agree if they have one tool, business key and amount."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Final

from runfold.producers.adapters.conversation import APPROVAL_REQUEST
from runfold.producers.recording.turns import Turn
from runfold.projections.views.models import ToolRequestView
from runfold.schemas import Kind
from runfold.util.config_files import digest
from runfold.workflows.guard import contracts_of
from runfold.workflows.tool_requests import requests_in

Writes = set[tuple[str, str, int]]

WANTED_LABEL: Final = "rollout.wanted."
ASKED_LABEL: Final = "rollout.asked."


def is_write(tools: Iterable[Callable[..., Any]], request: ToolRequestView) -> bool:
    contract = contracts_of(tools).get(request.name or "")
    return request.type == APPROVAL_REQUEST or (contract is not None and contract.writes)


def wanted_writes(tools: Iterable[Callable[..., Any]], requests: Iterable[ToolRequestView]) -> Writes:
    contracts, found = contracts_of(tools), Writes()
    for request in requests:
        if (contract := contracts.get(request.name or "")) and contract.writes:
            with contextlib.suppress(Exception):  # The contract's own functions, on values that a model chose.
                arguments = contract.signature.from_model(request.arguments)
                found.add((contract.name, contract.spellings_of_key(arguments).text, contract.amount_of(arguments)))
    return found


def disagreement(ours: Writes, theirs: Writes) -> str | None:
    """Returns the candidate's fault. It stops at its first writes, so it need not have wanted all of the stable's."""
    if ours - theirs:
        return f"it wanted a {min(ours - theirs)[0]} that the stable bundle did not"
    return f"it left out the stable bundle's {min(theirs)[0]}" if theirs and not ours else None


def write_labels(tools: Iterable[Callable[..., Any]], turn: Turn, reads: Collection[str]) -> dict[str, str]:
    """Returns the tool of each write that a reply asks for, by a digest that two writes share if they agree.

    A tool that is not guarded writes unless it is among `reads`, and its arguments count except for free text.
    """
    found = {}
    for request in (*requests_in(turn), *requests_in(turn, Kind.APPROVAL_REQUEST)):
        name = request.name or request.type or "tool"
        if is_write(tools, request) or not (name in reads or name in contracts_of(tools)):
            given = request.arguments if isinstance(request.arguments, dict) else {}
            exact = sorted((key, value) for key, value in given.items() if not re.search(r"\S\s", str(value)))
            found[digest([name, sorted(wanted_writes(tools, [request])) or exact])] = name[:64]
    return found


def unmatched_write(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Returns the candidate's fault by the labels of its run and of the stable bundle's, where no tool was run."""
    wanted = {name.removeprefix(WANTED_LABEL): tool for name, tool in ours.items() if name.startswith(WANTED_LABEL)}
    return disagreement({(tool, "", 0) for name, tool in wanted.items() if ASKED_LABEL + name not in theirs}, set())
