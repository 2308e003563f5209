"""The APIs that runfold knows."""

from typing import TYPE_CHECKING, Final

from runfold.producers.adapters import (
    anthropic_messages,
    bedrock_converse,
    gemini_generate_content,
    gemini_interactions,
    openai_chat,
    openai_responses,
)
from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.sessions import anthropic_sessions, openai_sessions
from runfold.producers.adapters.spec import ApiSpec
from runfold.schemas import RunfoldError

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm

APIS: Final[dict[str, ApiSpec]] = {
    spec.api: spec
    for spec in (
        gemini_interactions.SPEC,
        openai_responses.SPEC,
        openai_chat.SPEC,
        anthropic_messages.SPEC,
        gemini_generate_content.SPEC,
        bedrock_converse.SPEC,
        openai_sessions.SPEC,
        anthropic_sessions.SPEC,
    )
}
"""By name. Where a path or a saved reply fits several APIs, the first is taken."""


class IncompleteSpecError(RunfoldError):
    """An API can be recorded, but its spec lacks the optional part that was needed."""


def spec_of(api: str | None) -> ApiSpec | None:
    """Returns None for a request that is no model call, and for an API that only a later version knows."""
    return None if api is None else APIS.get(api)


def model_apis() -> tuple[str, ...]:
    """Returns the names of the APIs in which one request is one call, as opposed to those of agent sessions."""
    return tuple(api for api, spec in APIS.items() if spec.session is None)


def conversation_form(api: str) -> ConversationForm:
    """Returns how the API spells a conversation. Raises `IncompleteSpecError` if its spec does not say."""
    if (form := APIS[api].conversation) is None:
        raise IncompleteSpecError(
            f"Calls to {api} are recorded, but runfold cannot write its conversations or tools. "
            "Write the requests yourself, or give its ApiSpec a `conversation`."
        )
    return form


def portable_form(api: str) -> "PortableForm":
    """Returns how the API spells a portable request. Raises `IncompleteSpecError` if its spec does not say."""
    if (load := APIS[api].portable) is None:
        raise IncompleteSpecError(
            f"Calls to {api} are recorded, but it takes no portable requests. "
            "Choose another API, or give its ApiSpec a `portable` form."
        )
    return load()(conversation_form(api))
