"""Counts each request against the caps of its run and its tenant, and refuses it once one is reached."""

import contextlib
import functools
import logging
import math
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Final

from runfold.log.control import Controls
from runfold.log.records import LogError
from runfold.producers.adapters.wire.shapes import dig
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.request import HOLD_HEADER, OutgoingRequest, SanitizedRequest
from runfold.producers.recording.spend import Hold, SpendRefusal
from runfold.projections.analytics.endpoints import is_paid
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.analytics.pricing import Prices
from runfold.projections.analytics.stored_prices import prices_in_force
from runfold.projections.store.database import ConnectionLostError, Database, DatabaseError
from runfold.projections.store.spend import NANO, Reached, SpendStore, TenantDay, digest, nanos, run_scope
from runfold.runtime.spend.amounts import assumed_usage, counted_usd
from runfold.runtime.spend.holds import Change, ItemCosts, Price, RequestHold
from runfold.runtime.spend.tenant_caps import TenantCaps
from runfold.schemas import HostedTool, Request, Usage
from runfold.schemas.terms import dollars
from runfold.schemas.vocabulary import SOCKET_METHOD
from runfold.settings import Settings
from runfold.util.process import start_daemon

logger: Final = logging.getLogger("runfold")

_FIRST_READ_S: Final = 2.0
_EVER_S: Final = 1e12
_PRICES_AGE_S: Final = 30.0
_RETRY_S: Final = 1.0


class SpendMeter:
    """A ledger's `SpendGuard`.

    A call's estimate is in the database before the call is sent. Its cost follows from a thread, since a reply may end
    on an event loop or in a finalizer, and at the latest before this process admits another call.
    """

    def __init__(self, settings: Settings, database: Database, controls: Controls, *, is_playback: bool) -> None:
        self._settings, self._database, self._controls, self._is_playback = settings, database, controls, is_playback
        self.totals = SpendStore(database, nanos(settings.unpriced_call_usd), nanos(settings.unpriced_batch_usd))
        self.tenant_caps = TenantCaps(controls, settings.tenant_daily_cap)
        self._has_awaited_controls = self._is_closed = False
        self._prices: tuple[Prices, float] = Prices(), -math.inf
        self._day: date | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        """Resets its state, also in a forked child, whose parent stores what was waiting."""
        self._changes: deque[Change] = deque()
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._storing = threading.RLock()
        self._has_thread = False

    def counts_call(self, payer: OpenEntry | None, sanitized: SanitizedRequest) -> bool:
        return sanitized.is_new_work and self._is_capped(payer, sanitized.hold_id) and not _only_interrupts(sanitized)

    def admit_call(self, payer: OpenEntry, sanitized: SanitizedRequest) -> Hold | None:
        if sanitized.request.target_id is not None and self._is_capped(payer, None):
            return self.follow(sanitized)
        if not self.counts_call(payer, sanitized):
            return None
        return self._admit(payer, sanitized.request, assumed_usage(sanitized), sanitized.hold_id, sanitized.socket_key)

    def counts_other(self, payer: OpenEntry | None, outgoing: OutgoingRequest, *, for_anyone: bool = False) -> bool:
        if outgoing.method not in ("POST", SOCKET_METHOD):
            return False
        is_capped = self._is_capped(payer, outgoing.headers.get(HOLD_HEADER), is_gateway=for_anyone)
        is_capped = is_capped or (for_anyone and self.tenant_caps.any())
        return is_capped and (outgoing.method == SOCKET_METHOD or is_paid(_request_of(outgoing)))

    def admit_other(self, payer: OpenEntry | None, outgoing: OutgoingRequest) -> Hold:
        usd = self._settings.unpriced_batch_usd if outgoing.route.batch else self._settings.unpriced_call_usd
        return self._admit(payer, _request_of(outgoing), usd, outgoing.headers.get(HOLD_HEADER))

    def follow(self, sanitized: SanitizedRequest) -> Hold:
        return RequestHold(None, sanitized.request, 0, None, self._price_for(sanitized.request), self._submit)

    def cost_of_batch(self, batch_id: str) -> ItemCosts | None:
        self.store()
        with contextlib.suppress(DatabaseError):  # Its estimate stands.
            if self.totals.is_held(job := digest(None, batch_id)):
                self._current_prices()
                return ItemCosts(job, nanos(self._settings.unpriced_call_usd), self._price_for, self._submit)
        return None

    def store_cap(self, entry: OpenEntry) -> None:
        """Tells other processes of an entry's cap. Raises DatabaseError."""
        if entry.spend_cap is not None and not entry.is_cap_stored and not self._is_playback:
            for each in entry.capped_by:  # Should the database have been down when they were entered.
                if each.recorder_context is entry.recorder_context:
                    self.store_cap(each)
            around = {*entry.enclosing_run_ids, *(each.owner.run_id for each in entry.capped_by)}
            self.totals.cap_run(entry.owner.run_id, nanos(entry.spend_cap), around)
            entry.is_cap_stored = True

    def _is_capped(self, payer: OpenEntry | None, hold_id: str | None, *, is_gateway: bool = False) -> bool:
        if self._is_playback or self._is_closed:
            return False
        if not self._has_awaited_controls:
            self._await_controls(is_gateway or (payer is not None and payer.entry.proxied))
        run_cap, tenant = (payer.spend_cap, payer.entry.tenant) if payer else (self._settings.run_cap, None)
        return run_cap is not None or hold_id is not None or self.tenant_caps.of(tenant).usd is not None

    def _await_controls(self, is_gateway: bool) -> None:
        """Waits once for the operator's caps. An application that knows of no cap never waits for Kafka."""
        if is_gateway or not self._settings.kafka or self._settings.tenant_daily_cap is not None:
            with contextlib.suppress(LogError):
                self._controls.sync(within=_EVER_S, timeout=_FIRST_READ_S, retries=False)
            self._has_awaited_controls = True

    def _admit(
        self,
        payer: OpenEntry | None,
        request: Request,
        assumed: Usage | float,
        replaces: str | None,
        socket_key: str | None = None,
    ) -> Hold:
        tenant, today = payer.entry.tenant if payer else None, datetime.now(UTC).date()
        daily_cap = self.tenant_caps.of(tenant).usd
        day = None if daily_cap is None else TenantDay(tenant, today, nanos(daily_cap))
        run_id = payer.owner.run_id if payer and payer.spend_cap is not None else None
        hold_id, price = secrets.token_urlsafe(16), self._price_for(request)

        socket = digest("socket", socket_key) if socket_key else None
        job, replaces_job = (None, socket) if payer and payer.entry.proxied else (socket, None)

        def hold() -> tuple[int, Reached | None]:
            self._prepare(payer, today)
            estimate = price(None, assumed, ()) if isinstance(assumed, Usage) else nanos(assumed)
            is_new = request.redirected_from is None  # Else the model may be at work already.
            return estimate, self.totals.hold(
                hold_id, estimate, run_id, day, replaces=replaces, may_refuse=is_new, job=job, replaces_job=replaces_job
            )

        try:
            try:
                estimate, reached = hold()
            except (
                ConnectionLostError
            ):  # The next try has a new connection. Its hold is another, should this one stand.
                self._submit(functools.partial(SpendStore.settle, hold_id=hold_id, amount=0, day=None))
                hold_id = secrets.token_urlsafe(16)
                estimate, reached = hold()
        except DatabaseError as error:
            logger.warning("A call under a spend cap was refused. %s", error)
            cause = "A spend cap applies, and the ledger's database cannot say what has been spent. Nothing was sent."
            raise SpendRefusal(cause, None) from error
        if reached is not None:
            raise _refusal(reached, run_id, day)
        return RequestHold(hold_id, request, estimate, day, price, self._submit)

    def _prepare(self, payer: OpenEntry | None, today: date) -> None:
        if payer is not None:
            payer.latest_turns()
            self.store_cap(payer)
        self._store_changes()
        if self._day != today:
            if self._settings.kafka and self._database.is_sqlite:
                logger.warning("Without RUNFOLD_DATABASE_URL, spend caps count only this machine's calls.")
            self.totals.drop_past(today)
            self._day = today
        if not self._has_thread:
            self._start()

    def _price_for(self, request: Request) -> Price:
        at = datetime.now(UTC)

        def price(model: str | None, usage: Usage, hosted: Iterable[HostedTool]) -> int:
            prices = self._current_prices()
            return nanos(counted_usd(request, model, usage, hosted, at, prices, self._settings.unpriced_call_usd))

        return price

    def _current_prices(self) -> Prices:
        """Returns this process's prices file, or else the ledger's prices as they were last read."""
        prices, read_at = self._prices
        if read_at == -math.inf:
            prices = prices_in_force(self._database, load_prices(self._settings.prices))
        elif self._settings.prices is None and time.monotonic() - read_at > _PRICES_AGE_S:
            with contextlib.suppress(DatabaseError):
                prices = prices_in_force(self._database)
        else:
            return prices
        self._prices = prices, time.monotonic()
        return prices

    def _submit(self, change: Change) -> None:
        self._changes.append(change)
        self._wakeup.put(None)
        if not self._has_thread:
            self._start()

    def _start(self) -> None:
        self._has_thread = True  # Starting one takes a while, in which another caller would start a second.
        self._has_thread = bool(start_daemon("runfold-spend", self._keep_storing))

    def _keep_storing(self) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Empty):
                self._wakeup.get(timeout=_RETRY_S if self._changes else None)
            if not self._is_closed:
                self.store()

    @property
    def has_unstored(self) -> bool:
        return bool(self._changes)

    def store(self) -> None:
        if self._changes:
            with contextlib.suppress(DatabaseError):  # The estimates stand meanwhile.
                self._store_changes()

    def _store_changes(self) -> None:
        with self._storing:
            while self._changes:
                try:
                    self._changes[0](self.totals)
                except DatabaseError:
                    raise
                except Exception:
                    logger.exception("A call's cost could not be worked out, so its estimate stands.")
                self._changes.popleft()

    def close(self) -> None:
        self.store()
        with self._storing:
            self._is_closed = True
            self._changes.clear()
        self._wakeup.put(None)


def _request_of(outgoing: OutgoingRequest) -> Request:
    return Request(method=outgoing.method, host=outgoing.host, path=outgoing.path, background=outgoing.route.batch)


def _only_interrupts(sanitized: SanitizedRequest) -> bool:
    """Returns whether the request only tells an agent session to stop."""
    events = dig(sanitized.json, "events") if sanitized.route.session else None
    types = [str(dig(each, "type")) for each in events] if isinstance(events, list) else []
    return bool(types) and all(each.endswith((".interrupt", ".cancel")) for each in types)


def _refusal(reached: Reached, run_id: str | None, day: TenantDay | None) -> SpendRefusal:
    cap, spent = dollars(reached.cap / NANO), dollars(reached.spent / NANO)
    counted = f"{spent} is counted, with the estimates of calls that have reported no usage. Nothing was sent."
    if day is not None and reached.scope == day.scope:
        whose = (
            "Runs without a tenant have reached their"
            if day.tenant is None
            else f"The tenant {day.tenant!r} has reached its"
        )
        return SpendRefusal(f"{whose} daily spend cap of {cap} for {day.day} (UTC). {counted}", "tenant-day")
    if run_id is not None and reached.scope == run_scope(run_id):
        return SpendRefusal(f"The run {run_id!r} has reached its spend cap of {cap}. {counted}", "run")
    return SpendRefusal(f"A run around this call has reached its spend cap of {cap}. {counted}", "enclosing-run")
