"""Speaks OpenID Connect to the provider, and verifies what it has signed. No message or log line repeats a token."""

import asyncio
import json
import logging
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc import jws, jwt
from joserfc.errors import ExpiredTokenError, InvalidKeyIdError, JoseError

from runfold.producers.gateway.errors import GatewayError
from runfold.server.access import Caller
from runfold.server.oidc.config import ALL_TENANTS, OidcConfig
from runfold.server.oidc.discovery import FAULTS, TIMEOUT_S, Discovery, fetch_json, unavailable
from runfold.server.oidc.people import Person, caller_of, groups_in, person_of

LEEWAY_S: Final = 60

logger: Final = logging.getLogger("runfold")

_MIN_TOKEN_CHARS: Final = 64
_ALGORITHMS: Final = (*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA", "Ed25519")
_REGISTRY: Final = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
_REGISTRY.max_header_length = 16_384  # Some providers put a certificate chain there.
_MALFORMED: Final = (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


class Attempt(NamedTuple):
    """What binds the provider's answer to the browser that asked."""

    state: str
    nonce: str
    verifier: str


class Provider:
    def __init__(self, config: OidcConfig, client_secret: str | None, redirect_uri: str) -> None:
        self._config, self._secret, self._redirect_uri = config, client_secret, redirect_uri
        self._discovery = Discovery(config.issuer)
        self.has_tenants = any(group.tenants != (ALL_TENANTS,) for group in config.groups)

    async def authorization_url(self, attempt: Attempt, *, asks_again: bool) -> str:
        await self._discovery.refresh()
        url: str = prepare_grant_uri(
            self._discovery.current()[0]["authorization_endpoint"],
            self._config.client_id,
            "code",
            self._redirect_uri,
            list(dict.fromkeys(("openid", *self._config.scopes))),
            attempt.state,
            nonce=attempt.nonce,
            code_challenge=create_s256_code_challenge(attempt.verifier),
            code_challenge_method="S256",
            prompt="login" if asks_again else None,
        )
        return url

    async def redeem(self, attempt: Attempt, code: str, issuer: str | None) -> Person:
        """Returns whom the code stands for. The provider's tokens are not kept."""
        await self._discovery.refresh()
        metadata = self._discovery.current()[0]
        if issuer not in (None, metadata["issuer"]):
            raise GatewayError(401, "unauthorized", "The answer is another provider's.")
        offered = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        method = "client_secret_basic" if "client_secret_basic" in offered else "client_secret_post"
        client = AsyncOAuth2Client(
            self._config.client_id,
            self._secret,
            method if self._secret else "none",
            redirect_uri=self._redirect_uri,
            timeout=TIMEOUT_S,
        )
        try:
            async with asyncio.timeout(3 * TIMEOUT_S), client:
                tokens = await client.fetch_token(metadata["token_endpoint"], code=code, code_verifier=attempt.verifier)
                claims = await self._id_claims(tokens, attempt.nonce)
                is_whole = "email" in claims and groups_in(claims, self._config.groups_claim) is not None
                if not is_whole and "userinfo_endpoint" in metadata:
                    claims = _joined(claims, await fetch_json(client, metadata["userinfo_endpoint"]))
        except AuthlibBaseError as error:
            hint = " Check client_id and RUNFOLD_OIDC_CLIENT_SECRET." * (error.error == "invalid_client")
            raise GatewayError(401, "unauthorized", f"The provider refused: {error.error!s:.100}.{hint}") from None
        except (*FAULTS, TypeError) as error:
            logger.warning("A sign-in got no usable answer from %s: %s", self._config.issuer, type(error).__name__)
            raise unavailable() from None
        return person_of(self._config, claims)

    async def _id_claims(self, tokens: Mapping[str, Any], nonce: str) -> dict[str, Any]:
        await self.fetch_key_of(id_token := str(tokens.get("id_token")))
        token = self._verified(id_token, self._config.client_id)
        expected = {"nonce": nonce, "client_id": self._config.client_id, "access_token": tokens.get("access_token")}
        try:
            CodeIDToken(token.claims, token.header, None, expected).validate(leeway=LEEWAY_S)
        except JoseError as error:
            raise _refusal(error, {}) from None
        return token.claims

    def is_for_us(self, text: str) -> bool:
        """Returns whether the text says that it is a token of this issuer for runfold. It verifies nothing."""
        claims = _unverified(text)[1]
        audiences = claims["aud"] if isinstance(claims.get("aud"), list) else [claims.get("aud")]
        is_issuers = str(claims.get("iss")).rstrip("/") == self._config.issuer
        return is_issuers and any(each in audiences for each in (self._config.audience, self._config.client_id) if each)

    async def fetch_key_of(self, text: str) -> None:
        """Gets what `holder` needs. A token that is plainly not for runfold causes no fetch."""
        if self.is_for_us(text):
            await self._discovery.refresh(_unverified(text)[0].get("kid"))

    def holder(self, token: str, headers: Mapping[str, str]) -> Caller:
        """Returns the caller whose access token it is, or raises a `GatewayError`."""
        if self._config.audience is None:
            raise GatewayError(
                401, "unauthorized", "The provider's tokens are not taken: RUNFOLD_OIDC has no audience."
            )
        if not self.is_for_us(token):
            wanted = f"Its iss must be {self._config.issuer!r}, and its aud {self._config.audience!r}."
            raise GatewayError(
                401, "unauthorized", f"The token is refused: it has another issuer or audience. {wanted}"
            )
        claims = self._verified(token, self._config.audience).claims
        if "at_hash" in claims:
            raise GatewayError(401, "unauthorized", "That is an ID token. Send an access token.")
        if "cnf" in claims:
            raise GatewayError(401, "unauthorized", "The token is bound to a key, and only bearer tokens are taken.")
        return caller_of(self._config, person_of(self._config, claims), headers)

    def _verified(self, text: str, audience: str) -> jwt.Token:
        metadata, keys = self._discovery.current()
        rules = jwt.JWTClaimsRegistry(
            leeway=LEEWAY_S,
            iss={"essential": True, "value": metadata["issuer"]},
            aud={"essential": True, "value": audience},
            exp={"essential": True},
        )
        try:
            token = jwt.decode(text, keys, registry=_REGISTRY)
            rules.validate(token.claims)
        except _MALFORMED as error:
            may_be_new = isinstance(error, InvalidKeyIdError) and self._discovery.is_down
            wanted = {"iss": metadata["issuer"], "aud": audience}
            raise unavailable() if may_be_new else _refusal(error, wanted) from None
        return token


def _refusal(error: Exception, wanted: Mapping[str, str]) -> GatewayError:
    cause = error.error.replace("_", " ") if isinstance(error, JoseError) else "it is malformed"
    if isinstance(error, ExpiredTokenError):
        cause = "it has expired"
    elif claim := getattr(error, "claim", None):
        cause += f" {claim}, which must be {wanted[claim]!r}" if claim in wanted else f" {claim}"
    return GatewayError(401, "unauthorized", f"The token is refused: {cause}.")


def _unverified(text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a JWT's header and claims, which are empty for any other text."""
    if len(text) < _MIN_TOKEN_CHARS or text.count(".") != 2:
        return {}, {}
    try:
        signed = jws.extract_compact(text.encode(), registry=_REGISTRY)
        return dict(signed.headers()), dict(json.loads(signed.payload))
    except _MALFORMED:
        return {}, {}


def _joined(claims: dict[str, Any], userinfo: dict[str, Any]) -> dict[str, Any]:
    """Fills in what the ID token lacks. An address and its `email_verified` always have one source."""
    if userinfo.get("sub") != claims["sub"]:
        raise GatewayError(401, "unauthorized", "The provider described another person than it signed in.")
    source = claims if "email" in claims else userinfo
    return userinfo | claims | {"email_verified": source.get("email_verified")}
