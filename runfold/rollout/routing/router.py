"""Sends a request to the best target, and to the next while that is safe."""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

import anyio

from runfold.producers.recording.entry import OpenEntry
from runfold.rollout import portable
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Outcome, Reply, Request
from runfold.rollout.routing.failover import Failover
from runfold.rollout.routing.ranking import Routing, route
from runfold.rollout.targets import Clients, Target
from runfold.workflows.loop.driver import DEFAULT_MAX_TURNS
from runfold.workflows.loop.reading import OnText

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.run import Run

_Result = TypeVar("_Result", Reply, Outcome)


class Router:
    """Sends requests to the best target.

    One serves a whole process. Its methods are `portable`'s, without the clients and the target.

    They raise `NoRouteError` if no target may be asked. With `target=`, that one is checked and no other is tried. When
    no failover is possible, the caller gets the last target's own failure.
    """

    def __init__(self, ledger: "Ledger", manifest: Manifest, clients: Clients | None = None) -> None:
        self._ledger, self._manifest, self._clients = ledger, manifest, clients or Clients(ledger)
        self._new_failover = functools.partial(Failover, ledger, manifest, self._clients)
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
        failover = self._new_failover(run, request, only=target, stream=stream)
        send = functools.partial(portable.send, run, self._clients, stream=stream, on_text=failover.watch_text(on_text))
        return self._send_with_failover(failover, send)

    async def asend(
        self,
        run: "Run",
        request: Request,
        *,
        stream: bool = False,
        on_text: OnText | None = None,
        target: str | None = None,
    ) -> Reply:
        failover = self._new_failover(run, request, only=target, stream=stream, is_async=True)
        send = functools.partial(
            portable.asend, run, self._clients, stream=stream, on_text=failover.watch_text(on_text)
        )
        return await self._asend_with_failover(failover, send)

    def converse(
        self, run: "Run", request: Request, *, max_turns: int = DEFAULT_MAX_TURNS, target: str | None = None
    ) -> Outcome:
        """Runs the tool loop on the best target.

        After a failover the conversation begins again from `request`, so read tools may run again.
        """
        failover = self._new_failover(run, request, only=target, with_tools=True)
        return self._send_with_failover(
            failover, functools.partial(portable.converse, run, self._clients, max_turns=max_turns)
        )

    async def aconverse(
        self, run: "Run", request: Request, *, max_turns: int = DEFAULT_MAX_TURNS, target: str | None = None
    ) -> Outcome:
        failover = self._new_failover(run, request, only=target, with_tools=True, is_async=True)
        return await self._asend_with_failover(
            failover, functools.partial(portable.aconverse, run, self._clients, max_turns=max_turns)
        )

    def _send_with_failover(self, failover: Failover, ask: Callable[[Target, Request], _Result]) -> _Result:
        failover.plan(self._used.get(failover.entry))
        while True:
            self._used[failover.entry] = failover.name
            with failover.attempt() as target:
                result = ask(target, failover.request)
            if not ((outage := failover.outage_in(result)) and failover.move_on(outage)):
                return result

    async def _asend_with_failover(
        self, failover: Failover, ask: Callable[[Target, Request], Awaitable[_Result]]
    ) -> _Result:
        await anyio.to_thread.run_sync(failover.plan, self._used.get(failover.entry))
        while True:
            self._used[failover.entry] = failover.name
            with failover.attempt() as target:
                result = await ask(target, failover.request)
            if (outage := failover.outage_in(result)) is None:
                return result
            has_moved = await anyio.to_thread.run_sync(failover.move_on, outage)
            if not has_moved:
                return result
