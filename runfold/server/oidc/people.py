"""Turns verified claims into a person, and a person's groups into what they may do."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final
from urllib.parse import unquote

from runfold.producers.gateway.errors import GatewayError
from runfold.schemas.names import MAX_NAME_CHARS
from runfold.server.access import Caller
from runfold.server.oidc.config import ALL_TENANTS, OidcConfig
from runfold.workflows.authority.principals import verified_name

_ALIAS_CLAIMS: Final = ("email", "preferred_username", "upn")
_MOST_SHOWN: Final = 20


@dataclass(frozen=True)
class Person:
    name: str
    groups: list[str]
    """Only those that are mapped."""
    aliases: list[str]
    """Names that may be unverified. They only ever bar a grant."""


def groups_in(claims: Mapping[str, Any], claim: str) -> list[str] | None:
    """Returns the groups, or None if the claim is absent. A name with dots may be a path, as in realm_access.roles."""
    value: Any = claims
    for part in [claim] if claim in claims else claim.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if isinstance(value, str):
        return [value]
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else None


def person_of(config: OidcConfig, claims: Mapping[str, Any]) -> Person:
    """Raises a 403 that says why, if the claims name nobody who has a role."""
    subject, email = claims.get(config.subject_claim), claims.get("email")
    is_verified = isinstance(email, str) and (claims.get("email_verified") is True)
    name = verified_name(subject, email if is_verified else None) if isinstance(subject, str) else None
    if name is None:
        raise GatewayError(403, "forbidden", f"The provider sent no usable claim {config.subject_claim}.")
    groups = groups_in(claims, config.groups_claim)
    if not (mapped := sorted({group.name for group in config.groups}.intersection(groups or ()))):
        raise GatewayError(403, "no_role", f"{name} has no role in runfold. {_why(config, claims, groups)}")
    aliases = (claims.get(claim) for claim in _ALIAS_CLAIMS)
    return Person(name, mapped, [each[:MAX_NAME_CHARS] for each in aliases if isinstance(each, str)])


def _why(config: OidcConfig, claims: Mapping[str, Any], groups: list[str] | None) -> str:
    claim = config.groups_claim
    if groups is None and isinstance(elsewhere := claims.get("_claim_names"), Mapping) and claim in elsewhere:
        return "The provider left the groups out, as there are too many. Have it send only those of this application."
    if groups is None:
        return f"The provider sent no claim {claim}. An administrator can check `scopes` and `groups_claim`."
    shown = ", ".join(f"{each!r:.100}" for each in groups[:_MOST_SHOWN]) + ", …" * (len(groups) > _MOST_SHOWN)
    return f"None of their groups ({shown or 'there are none'}) is mapped to one. Ask an administrator for access."


def caller_of(config: OidcConfig, person: Person, headers: Mapping[str, str]) -> Caller:
    """Returns the person with the role that they hold for one tenant, that of Runfold-Tenant, or else for all.

    A request never has two tenants, so a role cannot pass from one to another.
    """
    held: defaultdict[str | None, set[str]] = defaultdict(set)
    for group in config.groups:
        for each in group.tenants if group.name in person.groups else ():
            held[None if each == ALL_TENANTS else each].add(group.role)
    if not held:
        raise GatewayError(401, "unauthorized", f"No group of {person.name} has a role any longer.")

    def acting_for(tenant: str | None) -> Caller:
        roles = held.get(tenant, set()) | held.get(None, set())
        role = "operator" if "operator" in roles else "+".join(sorted(roles))
        return Caller(person.name, role, tenant, is_verified=True, aliases=tuple(person.aliases))

    everywhere = [acting_for(None)] if None in held else []
    named = map(acting_for, sorted(filter(None, held)))
    choices = (*everywhere, *(each for each in named if not everywhere or each.role != everywhere[0].role))
    if not (asked := unquote(headers.get("runfold-tenant", "").strip())):
        return replace(choices[0], choices=choices, must_choose=len(choices) > 1 and not everywhere)
    if asked not in held and not everywhere:
        raise GatewayError(403, "forbidden", f"{person.name} has no role for that tenant.")
    if len(asked) > MAX_NAME_CHARS or "\0" in asked:
        raise GatewayError(400, "invalid_header", "Runfold-Tenant holds no tenant's name.")
    return replace(acting_for(asked), choices=choices)
