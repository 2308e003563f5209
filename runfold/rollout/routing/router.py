"""Sends a request to the best target, and to the next while that is safe."""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

import anyio

from runfold.producers.entries import OpenEntry
from runfold.rollout import portable
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Outcome, Reply, Request
from runfold.rollout.portable.sending import OnText
from runfold.rollout.routing.ranking import Routing, route
from runfold.rollout.routing.trip import Trip
from runfold.rollout.targets import Clients, Target
from runfold.workflows.loop.driving import DEFAULT_MAX_TURNS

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

    def send(
        self,
        run: "Run",
        request: Request,
        *,
        stream: bool = False,
        on_text: OnText | None = None,
        target: str | None = None,
    ) -> Reply:
        trip = self._trip(run, request, only=target, stream=stream)
        send = functools.partial(portable.send, run, self._clients, stream=stream, on_text=trip.telling(on_text))
        return self._take(trip, send)

    async def asend(
        self,
        run: "Run",
        request: Request,
        *,
        stream: bool = False,
        on_text: OnText | None = None,
        target: str | None = None,
    ) -> Reply:
        trip = self._trip(run, request, only=target, stream=stream, is_async=True)
        send = functools.partial(portable.asend, run, self._clients, stream=stream, on_text=trip.telling(on_text))
        return await self._atake(trip, send)

    def converse(
        self, run: "Run", request: Request, *, max_turns: int = DEFAULT_MAX_TURNS, target: str | None = None
    ) -> Outcome:
        """After a failover the conversation begins again from `request`, so read tools may run again."""
        trip = self._trip(run, request, only=target, with_tools=True)
        return self._take(trip, functools.partial(portable.converse, run, self._clients, max_turns=max_turns))

    async def aconverse(
        self, run: "Run", request: Request, *, max_turns: int = DEFAULT_MAX_TURNS, target: str | None = None
    ) -> Outcome:
        trip = self._trip(run, request, only=target, with_tools=True, is_async=True)
        return await self._atake(trip, functools.partial(portable.aconverse, run, self._clients, max_turns=max_turns))

    def _take(self, trip: Trip, ask: Callable[[Target, Request], _Result]) -> _Result:
        trip.plan(self._used.get(trip.entry))
        while True:
            self._used[trip.entry] = trip.name
            with trip.leg() as target:
                result = ask(target, trip.request)
            if not ((outage := trip.outage_in(result)) and trip.moves_on(outage)):
                return result

    async def _atake(self, trip: Trip, ask: Callable[[Target, Request], Awaitable[_Result]]) -> _Result:
        await anyio.to_thread.run_sync(trip.plan, self._used.get(trip.entry))
        while True:
            self._used[trip.entry] = trip.name
            with trip.leg() as target:
                result = await ask(target, trip.request)
            if (outage := trip.outage_in(result)) is None:
                return result
            has_moved = await anyio.to_thread.run_sync(trip.moves_on, outage)
            if not has_moved:
                return result
