"""The file that RUNFOLD_OIDC names: the provider, and what each of its groups may do."""

import re
from pathlib import Path
from typing import Annotated, Final, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, StringConstraints, field_validator, model_validator

from runfold.schemas.names import MAX_NAME_CHARS, checked_name
from runfold.server.access import is_loopback
from runfold.util.config_files import FileError, Mistake, Table, checked, read_toml
from runfold.util.durations import seconds_in

ALL_TENANTS: Final = "*"
DISCOVERY_PATH: Final = "/.well-known/openid-configuration"

_MAX_SESSION_S: Final = 30 * 86_400
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024)]
_Tenant = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_CHARS)]


def is_protected(url: object) -> bool:
    """Returns whether it is an address that nobody on the network can read or answer for."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_whole = bool(parts.hostname) and parts.port != 0 and parts.username is None
    except ValueError:
        return False
    return is_whole and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname)))


class Group(Table):
    name: _Text
    """Exactly as the provider's claim has it."""
    role: Literal["reader", "writer", "operator"]
    tenants: tuple[_Tenant, ...]
    """It has no default, so that a line left out opens no tenant."""

    @field_validator("role", mode="before")
    @classmethod
    def _in_lower_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("tenants", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("tenants")
    @classmethod
    def _named(cls, tenants: tuple[str, ...]) -> tuple[str, ...]:
        if not tenants:
            raise ValueError('It is empty. Name the tenants, or write "*" for all')
        if tenants != (ALL_TENANTS,) and any(ALL_TENANTS in each for each in tenants):
            raise ValueError('There are no patterns. Name each tenant, or write only "*" for all')
        return tuple(checked_name("tenant", each) for each in tenants)


class OidcConfig(Table):
    issuer: _Text
    client_id: _Text
    audience: _Text | None = None
    """Of the access tokens that the API takes. Without one it takes none."""
    scopes: tuple[_Text, ...] = ("openid", "email", "profile")
    groups_claim: _Text = "groups"
    subject_claim: _Text = "sub"
    session: float = 8 * 3600
    """Seconds."""
    groups: tuple[Group, ...] = Field(min_length=1)

    @field_validator("issuer")
    @classmethod
    def _as_an_issuer(cls, url: str) -> str:
        if not is_protected(url) or re.search(r"[?#\s]", url):
            raise ValueError("It is no issuer's address. Write https://HOST or https://HOST/PATH")
        return url.removesuffix(DISCOVERY_PATH).rstrip("/")

    @field_validator("scopes", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("session", mode="before")
    @classmethod
    def _as_a_duration(cls, value: object) -> float:
        seconds = seconds_in(value) if isinstance(value, str) else None
        if seconds is None or not 60 <= seconds <= _MAX_SESSION_S:
            raise ValueError('It is no time from a minute to 30 days. Write it with its unit, as in "8h"')
        return seconds

    @model_validator(mode="after")
    def _with_an_audience_of_its_own(self) -> Self:
        if self.audience == self.client_id:
            raise ValueError(
                "The audience is the client_id, so an ID token would open the API. Give the API an audience of its own"
            )
        return self


def load_config(path: Path) -> OidcConfig:
    """Raises FileError, which names each mistake."""
    if "client_secret" in (document := read_toml(path)):
        raise FileError(path, Mistake("client_secret", "The file holds no secret.", "Set RUNFOLD_OIDC_CLIENT_SECRET."))
    return checked(OidcConfig, document, path)
