"""Checks the gateway's callers, and makes each proxied request an entry of a run."""

import contextlib
import functools
from typing import Final

import anyio
from starlette.types import Receive, Scope, Send

from runfold import rollout
from runfold.consumers.jobs.owners import creator_of
from runfold.ledger import Ledger
from runfold.ops.errors import ForbiddenError, TenantUnknownError
from runfold.ops.tenancy import tenant_to_append_as
from runfold.producers.adapters import Route
from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.proxy import ProxiedRequest
from runfold.producers.gateway.sockets import ProxiedSocket, refuse_upgrade
from runfold.producers.gateway.upstream import Connections
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.headers import RunHeaders
from runfold.producers.recording.serving import BUNDLE_HEADER
from runfold.projections.store.database import DatabaseError
from runfold.run import EntryOptions, open_entry_of, set_entry_options
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import Runtime
from runfold.schemas.errors import UsageError
from runfold.server.access import Access, Caller
from runfold.server.admission import Admission
from runfold.server.errors import http_error
from runfold.upstreams import Upstream, Upstreams

DEFAULT_WORKFLOW: Final = "gateway"

_SHARE_S: Final = 1.0


async def tenant_of(runtime: Runtime, access: Access, caller: Caller, headers: RunHeaders) -> str | None:
    """Returns the tenant of the caller's entry. Raises a `GatewayError` unless the run may be the caller's."""
    tenant = caller.tenant_for(headers.tenant)
    if headers.run_id is None or not access.has_tenants:
        return tenant
    check = functools.partial(
        tenant_to_append_as, runtime, headers.run_id, tenant, callers_tenant=caller.tenant, may_begin=True
    )
    try:
        return await anyio.to_thread.run_sync(check)
    except (ForbiddenError, TenantUnknownError) as error:
        raise http_error(error) from error


def _target(upstream: Upstream, scope: Scope) -> str:
    path, query = scope["raw_path"][1 + len(upstream.name) :] or b"/", scope["query_string"]
    return bytes(path + b"?" + query if query else path).decode("latin-1")


class Gateway:
    """With `shares_calls`, the log has the start of a named run's call before its client has the reply.

    Another server, which gets the tool call that follows, then knows to wait for the rest.
    """

    def __init__(self, ledger: Ledger, upstreams: Upstreams, access: Access, *, shares_calls: bool = False) -> None:
        self._ledger, self._upstreams, self._access = ledger, upstreams, access
        self._runtime, self._shares_calls = runtime_of(ledger), shares_calls
        self._sharing = anyio.CapacityLimiter(8)
        self.connections = Connections({name: upstream.url for name, upstream in upstreams.items()})

    def upstream_of(self, scope: Scope) -> Upstream | None:
        name = scope["raw_path"].split(b"/", 2)[1:2] if scope["type"] != "lifespan" else []
        return self._upstreams.get(name[0].decode("latin-1")) if name else None

    async def serve(self, upstream: Upstream, scope: Scope, receive: Receive, send: Send) -> None:
        proxied = ProxiedRequest(upstream.name, upstream.url, _target(upstream, scope), scope, receive, send)
        try:
            caller = self._access.caller(proxied.headers)
            caller.require("write")
        except GatewayError as refusal:
            await proxied.refuse(refusal)
            return
        if self._shares_calls and "runfold-run" in proxied.headers:
            proxied.alongside = self._share
        proxied.may_use_keys = self._access.principal_of(caller) is not None  # No provider checks this caller then.
        proxied.has_rollout = lambda headers: (headers.workflow or DEFAULT_WORKFLOW) in self._runtime.attached
        enter = functools.partial(self._enter, caller, proxied.route, is_attached=BUNDLE_HEADER not in proxied.headers)
        await proxied.run(self._runtime.recorder, self.connections, enter)

    async def serve_socket(
        self, upstream: Upstream, admission: Admission, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The socket counts as one of its caller's requests, and each call on it as another."""
        admit = functools.partial(admission.to_gateway, scope)
        with contextlib.ExitStack() as stack:
            try:
                admission.check_head(scope)
                caller = stack.enter_context(admit())
                caller.require("write")
            except GatewayError as refusal:
                await refuse_upgrade(scope, send, refusal)
                return
            enter = functools.partial(self._enter, caller, Route())
            proxied = ProxiedSocket(self._runtime.recorder, self.connections, enter, admit, scope, send)
            await proxied.run(upstream.name, upstream.url, _target(upstream, scope), receive)

    async def _share(self) -> None:
        flush = functools.partial(self._runtime.flush, _SHARE_S, deferred_of=())
        with anyio.move_on_after(_SHARE_S):  # An outage of the log only delays a model call.
            await anyio.to_thread.run_sync(flush, abandon_on_cancel=True, limiter=self._sharing)

    async def _enter(self, caller: Caller, route: Route, headers: RunHeaders, *, is_attached: bool = True) -> OpenEntry:
        runtime = self._runtime
        tenant = await tenant_of(runtime, self._access, caller, headers)
        run_id, workflow = headers.run_id, headers.workflow or DEFAULT_WORKFLOW
        if run_id is None and route.target_id is not None:
            query = functools.partial(creator_of, runtime, route, workflow, tenant)
            with contextlib.suppress(DatabaseError):  # The request goes on, in a run of its own.
                run_id = await anyio.to_thread.run_sync(runtime.look_up, query)
        run = self._ledger.run(
            workflow,
            run_id=run_id,
            tenant=tenant,
            session=headers.session,
            user=headers.user,
            labels=headers.labels,
            consequential=headers.consequential,
            principal=caller.name if self._access.has_tokens else None,
        )
        origin = headers.origin if headers.run_id else None
        set_entry_options(run, EntryOptions(headers, origin, is_proxied=True, is_attached=is_attached))
        try:
            return open_entry_of(await run.__aenter__())
        except UsageError as error:
            raise GatewayError(403, "forbidden", str(error)) from error
        except rollout.RolloutError as error:
            raise GatewayError(503, "bundle_unavailable", str(error)) from error
