"""Listing runs, and finding them by a value.

`visible_to` is the caller's own tenant, if it has one. Such a caller sees no other tenant's runs, nor their ids.
"""

from pydantic import ConfigDict

from runfold.ops.tenancy import without_other_tenants
from runfold.projections.views import search
from runfold.projections.views.filters import RunFilter
from runfold.projections.views.models import RunSummary, View
from runfold.projections.views.pagination import Page
from runfold.projections.views.search import Match
from runfold.runtime.runtime import Runtime


class RunPage(Page[RunSummary]):
    model_config = ConfigDict(use_attribute_docstrings=True)

    total: int
    """How many runs match, on all pages."""
    total_is_capped: bool
    """Counting stopped early, so at least `total` runs match."""


class Matches(View):
    items: list[Match]
    has_more: bool
    """More runs match than the limit allows."""


def as_visible(wanted: RunFilter, visible_to: str | None) -> RunFilter:
    return wanted if visible_to is None else wanted | {"tenant": visible_to}


def list_runs(
    runtime: Runtime, wanted: RunFilter, *, cursor: str | None, limit: int, visible_to: str | None = None
) -> RunPage:
    """Returns a page of the runs that match, the latest to start first."""
    wanted = as_visible(wanted, visible_to)
    page = runtime.queries.page(cursor=cursor, limit=limit, **wanted)
    total, is_capped = runtime.queries.total(**wanted) if cursor or page.next else (len(page.items), False)
    items = without_other_tenants(runtime, visible_to, page.items)
    return RunPage(
        items=items, next=page.next, total=max(total, len(items) + bool(page.next)), total_is_capped=is_capped
    )


def find_runs(runtime: Runtime, value: str, wanted: RunFilter, *, limit: int, visible_to: str | None = None) -> Matches:
    """Returns the runs that match and hold the value."""
    found = search.find(runtime.database, value, limit=limit + 1, **as_visible(wanted, visible_to))
    runs = without_other_tenants(runtime, visible_to, [match.run for match in found[:limit]])
    items = [Match(run=run, matched=match.matched) for run, match in zip(runs, found, strict=False)]
    return Matches(items=items, has_more=len(found) > limit)
