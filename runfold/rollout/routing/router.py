"""Sends a request to the best target, and to the next while that is safe."""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import anyio

from runfold.producers.entries import OpenEntry
from runfold.rollout import portable
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import ErrorKind, Reply, Request
from runfold.rollout.routing.ranking import Routing, route
from runfold.rollout.routing.trip import Trip
from runfold.rollout.targets import Clients, Target
from runfold.workflows import Outcome

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.run import Run

_Result = TypeVar("_Result", Reply, Outcome)


class Router:
    """One for the process. Its methods are `portable`'s, without the clients and the target.

    They raise `NoRouteError` if no target may be asked. With `target=`, that one is checked and no other is tried.
    When no failover is possible, the caller gets the last target's own failure.
    """

    def __init__(self, ledger: "Ledger", manifest: Manifest, clients: Clients | None = None) -> None:
        self._ledger, self._manifest, self._clients = ledger, manifest, clients or Clients(ledger)
        self._trip = functools.partial(Trip, ledger, manifest, self._clients)
        self._used: WeakKeyDictionary[OpenEntry, str] = WeakKeyDictionary()

    def route(self, request: Request | None = None) -> Routing:
        return route(self._ledger, self._manifest, request, clients=self._clients)

    def send(self, run: "Run", request: Request, *, stream: bool = False, target: str | None = None) -> Reply:
        trip = self._trip(run, request, only=target, stream=stream)
        return self._take(trip, lambda to: portable.send(run, self._clients, to, trip.request, stream=stream))

    async def asend(self, run: "Run", request: Request, *, stream: bool = False, target: str | None = None) -> Reply:
        trip = self._trip(run, request, only=target, stream=stream, is_async=True)
        return await self._atake(trip, lambda to: portable.asend(run, self._clients, to, trip.request, stream=stream))

    def converse(self, run: "Run", request: Request, *, target: str | None = None, **options: Any) -> Outcome:
        """After a failover the conversation begins again from `request`, so read tools may run again."""
        trip = self._trip(run, request, only=target, with_tools=True)
        return self._take(trip, lambda to: portable.converse(run, self._clients, to, trip.request, **options))

    async def aconverse(self, run: "Run", request: Request, *, target: str | None = None, **options: Any) -> Outcome:
        trip = self._trip(run, request, only=target, with_tools=True, is_async=True)
        return await self._atake(trip, lambda to: portable.aconverse(run, self._clients, to, trip.request, **options))

    def _take(self, trip: Trip, ask: Callable[[Target], _Result]) -> _Result:
        trip.plan(self._used.get(trip.entry))
        while True:
            self._used[trip.entry] = trip.name
            try:
                with trip.leg() as target:
                    result = ask(target)
            except Exception as error:
                if not (trip.has_failed and trip.moves_on(error)):
                    raise
            else:
                if not (trip.has_failed and trip.moves_on(is_out_of_credit=_is_out_of_credit(result))):
                    return result

    async def _atake(self, trip: Trip, ask: Callable[[Target], Awaitable[_Result]]) -> _Result:
        await anyio.to_thread.run_sync(trip.plan, self._used.get(trip.entry))
        while True:
            self._used[trip.entry] = trip.name
            try:
                with trip.leg() as target:
                    result = await ask(target)
            except Exception as error:
                if not (trip.has_failed and await anyio.to_thread.run_sync(trip.moves_on, error)):
                    raise
            else:
                moves_on = functools.partial(trip.moves_on, is_out_of_credit=_is_out_of_credit(result))
                if not (trip.has_failed and await anyio.to_thread.run_sync(moves_on)):
                    return result


def _is_out_of_credit(result: Reply | Outcome) -> bool:
    return isinstance(result, Reply) and result.error is not None and result.error.kind == ErrorKind.QUOTA
