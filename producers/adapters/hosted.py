"""Who runs each hosted tool, what it can reach, and what the provider charges by."""

from typing import Any, Final, NamedTuple

from runfold.producers.adapters.shapes import label


class Profile(NamedTuple):
    authority: str
    billable_unit: str
    executor: str = "provider"


WEB_SEARCH: Final = Profile("public_web", "request")
WEB_QUERIES: Final = Profile("public_web", "query")
WEB_FETCH: Final = Profile("public_web", "tokens")
MAPS: Final = Profile("provider_maps", "request")
FILE_SEARCH: Final = Profile("provider_files", "request")
FILE_READ: Final = Profile("provider_files", "tokens")
CONTAINER: Final = Profile("provider_sandbox", "container")
SANDBOX: Final = Profile("provider_sandbox", "tokens")
MODEL: Final = Profile("provider_model", "tokens")
INTERNAL: Final = Profile("provider_internal", "tokens")
PARTNER_SEARCH: Final = Profile("public_web", "request", "third_party")
UNLISTED: Final = Profile("unknown", "unknown")


def mcp(server: Any) -> Profile:
    return Profile(f"mcp:{label(server) or 'unknown'}", "tokens", "third_party")
