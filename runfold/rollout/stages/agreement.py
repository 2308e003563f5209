"""Compares the writes that two models asked for. Two agree if they have one tool, business key and amount."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from runfold.producers.adapters.conversation import APPROVAL_REQUEST
from runfold.projections.views.models import ToolRequestView
from runfold.workflows.guard import contracts_of

Writes = set[tuple[str, str, int]]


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
