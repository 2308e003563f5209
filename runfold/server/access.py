"""Tokens and roles: who is calling, and what they may do."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Literal, Protocol
from urllib.parse import urlsplit

from runfold.producers.gateway.errors import GatewayError
from runfold.schemas.names import checked_name
from runfold.settings import SettingsError
from runfold.util.private_files import make_private_file, private_opener
from runfold.workflows.authority.principals import looks_verified

Right = Literal["write", "read", "operate"]

ROLES: Final[dict[str, frozenset[Right]]] = {
    "writer": frozenset({"write"}),
    "reader": frozenset({"read"}),
    "operator": frozenset({"write", "read", "operate"}),
}

_TOKEN: Final = re.compile(r"[A-Za-z0-9._~+/=-]{16,256}")
_TOKEN_FILE: Final = "operator-token"
_PROXY_HEADERS: Final = re.compile(
    r"forwarded|via|x-(?:original-)?forwarded-.*|x-real-ip|(?:x-|true-|fly-)client-ip|cf-connecting-ip|x-envoy-.*"
)


@dataclass(frozen=True)
class Caller:
    name: str
    """The actor that is recorded for what it does."""
    role: str
    """One of ROLES. A person in two groups may be reader+writer."""
    tenant: str | None = None
    """If set, it sees and touches no other tenant's runs, nor those without a tenant."""
    is_verified: bool = False
    """Whether the identity provider vouches for the name."""
    aliases: tuple[str, ...] = field(default=(), compare=False)
    """Other names by which an application may know the person."""
    choices: tuple["Caller", ...] = field(default=(), compare=False)
    """The same person for each tenant in which they have a role of its own."""
    must_choose: bool = field(default=False, compare=False)
    """Whether the person has roles in several tenants, and the request names none."""

    def may(self, right: Right) -> bool:
        return any(right in ROLES[role] for role in self.role.split("+"))

    def require(self, right: Right) -> None:
        """Raises a 403 unless the caller's role has the right."""
        if self.must_choose:
            tenants = ", ".join(str(each.tenant) for each in self.choices)
            raise GatewayError(400, "invalid_header", f"Name one of your tenants in Runfold-Tenant: {tenants}.")
        if not self.may(right):
            who = self.name if self.is_verified else "A token"
            raise GatewayError(403, "forbidden", f"{who} with the role {self.role} may not {right}.")

    def sees(self, tenant: str | None) -> bool:
        return self.tenant is None or self.tenant == tenant

    def tenant_for(self, asked: str | None) -> str | None:
        """Returns the token's tenant, else the one asked for. Raises a 403 if they differ."""
        if asked is not None and not self.sees(asked):
            raise GatewayError(403, "forbidden", "The token is for another tenant.")
        return self.tenant or asked


class Issuer(Protocol):
    """An identity provider, whose tokens stand beside the static ones."""

    has_tenants: bool

    def holder(self, token: str, headers: Mapping[str, str]) -> Caller: ...


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Access:
    """Identifies callers by their tokens.

    `tokens` is the value of RUNFOLD_TOKENS: TOKEN:ROLE[:TENANT[:NAME]], with commas or line ends between.

    Without any, `operator_token` is the only token, and a process on this machine needs none to use the gateway.
    """

    def __init__(self, tokens: str | None, operator_token: str | None = None) -> None:
        self._callers: dict[bytes, Caller] = {}
        self._issuer: Issuer | None = None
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
            if looks_verified(name):
                raise SettingsError(f"{where} its name would pass for that of a person who signed in. Choose another.")
            self._callers[digest] = Caller(name, role, checked_name("tenant", tenant) if tenant else None)
        self.has_tokens = bool(self._callers)
        """Whether every caller needs one: RUNFOLD_TOKENS names any, or an issuer is trusted."""
        if operator_token and not self.has_tokens:
            self._callers[_digest(operator_token)] = Caller("local", "operator")

    def trust(self, issuer: Issuer) -> None:
        """Takes the issuer's tokens too. Nobody is then let in, or made an operator, for being on this machine."""
        if not self.has_tokens:
            self._callers.clear()
        self._issuer, self.has_tokens = issuer, True

    @property
    def has_tenants(self) -> bool:
        return any(caller.tenant for caller in self._callers.values()) or bool(
            self._issuer and self._issuer.has_tenants
        )

    def principal_of(self, caller: Caller) -> str | None:
        """Returns the principal of a caller's tools: its token's name. A local caller without a token has none."""
        return caller.name if self.has_tokens or caller.role == "operator" else None

    def token_holder(self, headers: Mapping[str, str]) -> Caller:
        """Returns the token's holder. Tokens are looked up by hash, so timing says nothing about them."""
        token = headers.get("runfold-token", "").strip()
        if (caller := self._callers.get(_digest(token))) is None:
            if self._issuer and token.count(".") == 2:
                return self._issuer.holder(token, headers)
            hint = "" if self.has_tokens else f" The operator's is in the file {_TOKEN_FILE} in RUNFOLD_DIR."
            if self._issuer:
                hint = " A bearer token must have the issuer and the audience of RUNFOLD_OIDC."
            raise GatewayError(401, "unauthorized", f"Send a valid token in the header Runfold-Token.{hint}")
        return caller

    def caller(self, headers: Mapping[str, str], http_version: str = "1.1") -> Caller:
        """Returns a caller of the gateway: a token's holder or, if no tokens are set, a local process.

        A proxied request is not local. nginx's plain proxy_pass adds no header, but it speaks HTTP/1.0, which no SDK
        does.
        """
        try:
            return self.token_holder(headers)
        except GatewayError:
            if self.has_tokens or http_version == "1.0" or any(map(_PROXY_HEADERS.fullmatch, headers)):
                raise
        return _local_user(headers)


def operator_token(folder: Path) -> str:
    """Returns the operator's token, which is made once and kept.

    Servers that start together each append one, and all take the first.
    """
    path = folder / _TOKEN_FILE
    try:
        make_private_file(path)
        with open(path, "a+", errors="replace", opener=private_opener) as file:
            if not path.stat().st_size:
                print(secrets.token_hex(24), file=file, flush=True)
            file.seek(0)
            token = file.readline().strip()
    except OSError as error:
        raise SettingsError(f"The operator's token cannot be kept in {path}: {error.strerror}.") from error
    if not _TOKEN.fullmatch(token):
        raise SettingsError(f"{path} holds no token. Delete it, and a new one is made.")
    return token


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode("utf-8", "replace")).digest()


def _local_user(headers: Mapping[str, str]) -> Caller:
    """Returns the caller without a token, unless the request may come from a web page.

    A page must not reach the server through the user's browser: not from its own site, nor by a name of its own that it
    points at loopback.
    """
    host = headers.get("host", "")
    try:
        is_ours = (
            is_loopback(urlsplit(f"//{host}").hostname) and urlsplit(headers.get("origin", f"//{host}")).netloc == host
        )
    except ValueError:
        is_ours = False
    if not is_ours or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise GatewayError(
            403, "forbidden", "Without a token, only requests to a loopback name from no other site pass."
        )
    return Caller("local", "writer")
