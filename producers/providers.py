"""What is known of each provider: its address, authentication, errors, webhooks, background jobs and storage.

What belongs to one API's wire format, whoever serves it, is in that API's `ApiSpec`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from runfold.schemas import AgentApi, Api
from runfold.schemas.vocabulary import BatchApi


class JobRoutes(NamedTuple):
    """How a background job or a stored reply is polled, resumed and cancelled."""

    collection: str
    """The path segment before the id, which is also the name of the SDK's resource."""
    cursor_field: str
    """The field of a streamed event that holds its cursor."""
    cursor_parameter: str
    """The query parameter that resumes a stream after a cursor."""
    sdk_fetch: str
    """The method of the SDK's resource that fetches one reply."""


class Storage(NamedTuple):
    """What a provider keeps of a stored call. A DELETE of the call's path and id removes it."""

    kind: str
    can_delete: bool = True
    days: int | None = None
    note: str | None = None
    is_log: bool = False
    """It is the provider's log of the call, and no object that can be fetched."""
    makes_environments: bool = False
    """A call may make an environment without any hosted tool."""


@dataclass(frozen=True, kw_only=True)
class Provider:
    name: str
    """It begins the names of its APIs, and names its upstream."""
    url: str
    """The default upstream."""
    key_header: str | None = None
    """The header that carries a key. None for a bearer token."""
    required_headers: Mapping[str, str] = field(default_factory=dict)
    """The other headers that every request needs, with their defaults."""
    error_body: Callable[[int, str, str], dict[str, Any]]
    """Given a status, a code and a message, returns a body that the provider's SDK raises as an error."""
    webhook_types: frozenset[str]
    """The types that this version knows. A test holds them to the SDK's types."""
    jobs: JobRoutes | None = None
    storage: Mapping[str, Storage]
    """By API."""

    def auth_headers(self, key: str, *, is_azure: bool = False) -> dict[str, str]:
        """Returns the headers that present a key. Azure takes OpenAI's in a header of its own."""
        header = self.key_header or ("api-key" if is_azure else None)
        return {header: key} if header else {"authorization": f"Bearer {key}"}


NO_DELETE_ROUTE: Final = "The provider has no route that deletes it."

_OPENAI_WEBHOOKS: Final = """
    agent.environment.expired agent.environment.failed agent.environment.ready agent.environment.suspended
    agent.session.action_required agent.session.created agent.session.failed agent.session.idle
    agent.session.in_progress batch.cancelled batch.completed batch.expired batch.failed eval.run.canceled
    eval.run.failed eval.run.succeeded fine_tuning.job.cancelled fine_tuning.job.failed fine_tuning.job.succeeded
    health.alert.resolved health.alert.triggered live.call.incoming live.transport.connected live.transport.incoming
    realtime.call.incoming response.cancelled response.completed response.failed response.incomplete
    safety.alert.created safety.deactivation_issued safety.org_alert.created safety.warning_issued
    safety_identifier.blocked video.completed video.failed
"""
_ANTHROPIC_WEBHOOKS: Final = """
    agent.archived agent.created agent.deleted agent.updated deployment.archived deployment.created
    deployment.deleted deployment.paused deployment.unpaused deployment.updated deployment_run.failed
    deployment_run.started deployment_run.succeeded environment.archived environment.created environment.deleted
    environment.updated external_key.failed external_key.recovered external_storage.failed
    external_storage.recovered memory_store.archived memory_store.created memory_store.deleted session.archived
    session.budget_reached session.created session.deleted session.idled session.outcome_evaluation_ended
    session.pending session.requires_action session.running session.status_idled session.status_rescheduled
    session.status_run_started session.status_terminated session.thread_created session.thread_idled
    session.thread_terminated session.updated user_profile.enforcement_action_opened
    user_profile.enforcement_action_resolved user_profile.program_status_updated vault.archived vault.created
    vault.deleted vault_credential.archived vault_credential.created vault_credential.deleted
    vault_credential.refresh_failed
"""
_GEMINI_WEBHOOKS: Final = """
    batch.expired batch.failed batch.succeeded interaction.cancelled interaction.completed interaction.failed
    interaction.requires_action video.generated
"""

_ANTHROPIC_TYPES: Final = {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_GOOGLE_STATUSES: Final = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    408: "DEADLINE_EXCEEDED",
    422: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
}


def _openai_error(status: int, code: str, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _anthropic_error(status: int, code: str, message: str) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _google_error(status: int, code: str, message: str) -> dict[str, Any]:
    name = _GOOGLE_STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
    return {"error": {"code": status, "message": message, "status": name}}


OPENAI: Final = Provider(
    name="openai",
    url="https://api.openai.com",
    error_body=_openai_error,
    webhook_types=frozenset(_OPENAI_WEBHOOKS.split()),
    jobs=JobRoutes("responses", "sequence_number", "starting_after", "retrieve"),
    storage={
        Api.OPENAI_RESPONSES: Storage("response", days=30, note="OpenAI keeps it for at least 30 days."),
        Api.OPENAI_CHAT: Storage("chat_completion"),
        AgentApi.OPENAI_SESSIONS: Storage("session"),
        BatchApi.OPENAI: Storage("batch", can_delete=False, note=f"{NO_DELETE_ROUTE} Delete its files yourself."),
    },
)
ANTHROPIC: Final = Provider(
    name="anthropic",
    url="https://api.anthropic.com",
    key_header="x-api-key",
    required_headers={"anthropic-version": "2023-06-01"},
    error_body=_anthropic_error,
    webhook_types=frozenset(_ANTHROPIC_WEBHOOKS.split()),
    storage={
        Api.ANTHROPIC_MESSAGES: Storage("message", can_delete=False, note=NO_DELETE_ROUTE),
        AgentApi.ANTHROPIC_SESSIONS: Storage("session"),
        BatchApi.ANTHROPIC: Storage("batch", can_delete=False, note="Delete it yourself, once it has ended."),
    },
)
GEMINI: Final = Provider(
    name="gemini",
    url="https://generativelanguage.googleapis.com",
    key_header="x-goog-api-key",
    error_body=_google_error,
    webhook_types=frozenset(_GEMINI_WEBHOOKS.split()),
    jobs=JobRoutes("interactions", "event_id", "last_event_id", "get"),
    storage={
        Api.GEMINI_INTERACTIONS: Storage(
            "interaction", days=55, note="55 days on the paid tier, 1 on the free.", makes_environments=True
        ),
        BatchApi.GEMINI: Storage("batch", can_delete=False, note="Delete it and its files yourself."),
        Api.GEMINI_GENERATE_CONTENT: Storage(
            "logged_call", can_delete=False, note=f"Google logged it. {NO_DELETE_ROUTE}", is_log=True
        ),
    },
)

PROVIDERS: Final = {provider.name: provider for provider in (OPENAI, ANTHROPIC, GEMINI)}


def provider_name(api: str) -> str:
    """Returns the name of the provider that defined an API."""
    return api.partition(".")[0]


def storage_of(api: str | None) -> Storage | None:
    """Returns what the provider keeps of a stored call to this API, or None if that is not known."""
    return next((provider.storage[api] for provider in PROVIDERS.values() if api and api in provider.storage), None)


def is_known_webhook(provider: str | None, type: str) -> bool:
    """Returns whether this version knows that type of the provider's webhooks."""
    return provider in PROVIDERS and type in PROVIDERS[provider].webhook_types
