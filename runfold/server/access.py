"""Tokens and roles: who is calling, and what they may do."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal
from urllib.parse import urlsplit

from runfold.producers.gateway.errors import GatewayError
from runfold.schemas.names import checked_name
from runfold.settings import SettingsError
from runfold.util.private_files import make_private_file, private_opener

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
    tenant: str | None = None
    """If set, it sees and touches no other tenant's runs, nor those without a tenant."""

    def require(self, right: Right) -> None:
        """Raises a 403 unless the caller's role has the right."""
        if right not in ROLES[self.role]:
            raise GatewayError(403, "forbidden", f"A token with the role {self.role} may not {right}.")

    def sees(self, tenant: str | None) -> bool:
        return self.tenant is None or self.tenant == tenant

    def tenant_for(self, asked: str | None) -> str | None:
        """Returns the token's tenant, else the one asked for. Raises a 403 if they differ."""
        if asked is not None and not self.sees(asked):
            raise GatewayError(403, "forbidden", "The token is for another tenant.")
        return self.tenant or asked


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
        self.has_tokens = bool(self._callers)
        """Whether RUNFOLD_TOKENS names any."""
        if operator_token and not self.has_tokens:
            self._callers[_digest(operator_token)] = Caller("local", "operator")

    @property
    def has_tenants(self) -> bool:
        return any(caller.tenant for caller in self._callers.values())

    def principal_of(self, caller: Caller) -> str | None:
        """Returns the principal of a caller's tools: its token's name. A local caller without a token has none."""
        return caller.name if self.has_tokens or caller.role == "operator" else None

    def token_holder(self, headers: Mapping[str, str]) -> Caller:
        """Returns the token's holder. Tokens are looked up by hash, so timing says nothing about them."""
        if (caller := self._callers.get(_digest(headers.get("runfold-token", "").strip()))) is None:
            hint = "" if self.has_tokens else f" The operator's is in the file {_TOKEN_FILE} in RUNFOLD_DIR."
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
