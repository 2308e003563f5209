"""Who is calling, and what they may do."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal
from urllib.parse import urlsplit

from runfold.producers.gateway.refusals import Refusal
from runfold.schemas.names import checked_name
from runfold.settings import SettingsError

Right = Literal["write", "read", "operate"]

ROLES: Final[dict[str, frozenset[Right]]] = {
    "writer": frozenset({"write"}),
    "reader": frozenset({"read"}),
    "operator": frozenset({"write", "read", "operate"}),
}

_TOKEN: Final = re.compile(r"[A-Za-z0-9._~+/=-]{16,256}")


@dataclass(frozen=True)
class Caller:
    name: str
    """The actor that is recorded for what it does."""
    role: str
    tenant: str | None = None
    """If set, it sees and touches no other tenant's runs, nor those without a tenant."""

    def need(self, right: Right) -> None:
        if right not in ROLES[self.role]:
            raise Refusal(403, "forbidden", f"A token with the role {self.role} may not {right}.")

    def sees(self, tenant: str | None) -> bool:
        return self.tenant is None or self.tenant == tenant

    def tenant_for(self, asked: str | None) -> str | None:
        if asked is not None and not self.sees(asked):
            raise Refusal(403, "forbidden", "The token is for another tenant.")
        return self.tenant or asked


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Access:
    """`tokens` is the value of RUNFOLD_TOKENS: TOKEN:ROLE[:TENANT[:NAME]], with commas or line ends between."""

    def __init__(self, tokens: str | None) -> None:
        self._callers: dict[bytes, Caller] = {}
        for number, item in enumerate(filter(None, map(str.strip, re.split(r"[,\n]", tokens or ""))), 1):
            token, role, tenant, name, *rest = (*(part.strip() for part in item.split(":")), "", "", "")
            where, digest = f"RUNFOLD_TOKENS, item {number}:", _digest(token)
            if role not in ROLES or any(rest):
                raise SettingsError(f"{where} write TOKEN:ROLE[:TENANT[:NAME]], where a role is {', '.join(ROLES)}.")
            if not _TOKEN.fullmatch(token):
                raise SettingsError(f"{where} a token has 16 to 256 letters and digits. Try: openssl rand -hex 24")
            if digest in self._callers:
                raise SettingsError(f"{where} this token is given twice.")
            name = checked_name("token's name", name or f"token-{digest.hex()[:8]}")
            self._callers[digest] = Caller(name, role, checked_name("tenant", tenant) if tenant else None)

    @property
    def has_tokens(self) -> bool:
        return bool(self._callers)

    @property
    def has_tenants(self) -> bool:
        return any(caller.tenant for caller in self._callers.values())

    def caller(self, headers: Mapping[str, str]) -> Caller:
        """Tokens are looked up by their hash, so the time that it takes says nothing about them."""
        if not self._callers:
            return _local_user(headers)
        if (caller := self._callers.get(_digest(headers.get("runfold-token", "").strip()))) is None:
            raise Refusal(401, "unauthorized", "Send a valid token in the header Runfold-Token.")
        return caller


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode("utf-8", "replace")).digest()


def _local_user(headers: Mapping[str, str]) -> Caller:
    """Without tokens, a web page must not reach us through the user's browser: not from its own site, nor by a
    name of its own that it points at loopback."""
    host = headers.get("host", "")
    try:
        is_ours = (
            is_loopback(urlsplit(f"//{host}").hostname) and urlsplit(headers.get("origin", f"//{host}")).netloc == host
        )
    except ValueError:
        is_ours = False
    if not is_ours or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Refusal(
            403, "forbidden", "Without RUNFOLD_TOKENS, only requests to a loopback name from no other site pass."
        )
    return Caller("local", "operator")
