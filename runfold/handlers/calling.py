"""Enters a run again as its log describes it, and calls the handler there."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

from runfold.handlers.handler import Handler
from runfold.handlers.inspection import Finding
from runfold.producers.recording.headers import RunHeaders
from runfold.run import EntryOptions, Resumption, Run, open_entry_of, set_entry_options, was_capped
from runfold.runtime.runtime import Runtime
from runfold.schemas import Terms
from runfold.schemas.causes import Cause
from runfold.schemas.errors import Suspension, UsageError
from runfold.schemas.terms import strictest, terms_of
from runfold.workflows import CannotResumeError


def causes_to_call_for(finding: Finding) -> list[Cause]:
    """Returns the latest cause, and the others of the same principal. The rest get a call of their own."""
    return [each.cause for each in finding.due if each.entry.principal == finding.due[-1].entry.principal]


def entry_for(
    runtime: Runtime,
    handler: Handler,
    finding: Finding,
    check_lease: Callable[[], None],
    is_replaced: Callable[[], bool],
) -> Run:
    """Returns an entry with the authority of the one that was interrupted, and the strictest terms of them all."""
    assert finding.status is not None
    evidence, earlier, snapshot = finding.status.evidence, finding.due[-1].entry, finding.status.snapshot()
    run = Run(
        runtime,
        handler.workflow,
        run_id=snapshot.run_id,
        tenant=snapshot.tenant,
        session=snapshot.session,
        user=snapshot.user,
        labels=None,
        consequential=evidence.consequential,
        capture=None,
        principal=earlier.principal,
        tools=handler.tools,
        hosted=None,
        takes_over=finding.takes_over,
        starts_over=False,
        output_tools=earlier.output_tools,
        credential=earlier.credential,
        job_timeout=earlier.job_timeout_ms / 1000 or None,
        may_cancel=earlier.may_cancel,
        approval_timeout=earlier.approval_timeout_ms and earlier.approval_timeout_ms / 1000,
    )
    terms = strictest([Terms(), *map(terms_of, evidence.entries)])
    resumption = Resumption(tuple(causes_to_call_for(finding)), finding.ancestors, check_lease, is_replaced)
    set_entry_options(run, EntryOptions(headers=RunHeaders(terms=terms), resumption=resumption))
    return run


def call(handler: Handler, run: Run) -> None:
    with _giving_up_at_a_cap(run), run:
        _check_lease(run)
        if inspect.iscoroutine(result := handler.function(run)):
            result.close()
            raise UsageError(f"The handler of {handler.workflow!r} returned a coroutine. Define it with `async def`.")
        _check_finished(run)


async def acall(handler: Handler, run: Run) -> None:
    with _giving_up_at_a_cap(run):
        async with run:
            await asyncio.to_thread(_check_lease, run)
            await cast(Awaitable[object], handler.function(run))
            _check_finished(run)


@contextlib.contextmanager
def _giving_up_at_a_cap(run: Run) -> Iterator[None]:
    """Makes a failure last if a spend cap has refused one of the handler's requests, as it would on every try."""
    try:
        yield
    except Suspension:
        raise
    except Exception as error:
        if was_capped(run):
            raise CannotResumeError(
                "A spend cap has refused the handler's request.", "a spend cap is reached"
            ) from error
        raise


def _check_lease(run: Run) -> None:
    """Entering waits for the log, and the lease may have lapsed meanwhile."""
    if check := open_entry_of(run).check_lease:
        check()


def _check_finished(run: Run) -> None:
    if error := open_entry_of(run).unfinished:
        raise error
