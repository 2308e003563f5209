"""The provider's endpoints and signing keys, fetched seldom and kept through its outages."""

import asyncio
import io
import json
import logging
import math
import time
from typing import Any, Final

import httpx2
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from runfold.producers.gateway.errors import GatewayError
from runfold.server.oidc.config import DISCOVERY_PATH, is_protected

TIMEOUT_S: Final = 5
FETCH_GAP_S: Final = 10
FRESH_S: Final = 300
USABLE_S: Final = 86_400
MAX_DOCUMENT_BYTES: Final = 1 << 20

FAULTS: Final = (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError, RecursionError)
"""What a request to the provider may raise."""

logger: Final = logging.getLogger("runfold")

_ENDPOINTS: Final = ("authorization_endpoint", "token_endpoint", "jwks_uri")


def unavailable() -> GatewayError:
    return GatewayError(503, "provider_unavailable", "The sign-in provider gives no usable answer. Try again.")


async def fetch_json(client: httpx2.AsyncClient, url: str) -> dict[str, Any]:
    """Raises one of FAULTS unless the answer is a JSON object of bounded size. It follows no redirect."""
    body = io.BytesIO()
    async with client.stream("GET", url, headers={"accept": "application/json"}) as response:
        if response.status_code != 200:
            raise ValueError(f"{url} answered with status {response.status_code}")
        async for chunk in response.aiter_bytes():
            if body.tell() + len(chunk) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"{url} sent more than {MAX_DOCUMENT_BYTES:,} bytes")
            body.write(chunk)
    if not isinstance(document := json.loads(body.getvalue()), dict):
        raise ValueError(f"{url} sent no JSON object")
    return document


class Discovery:
    """However many requests come, it has one fetch open, and starts one every FETCH_GAP_S at most."""

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._found: tuple[dict[str, Any], KeySet] | None = None
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self.is_down = False
        """Whether the latest fetch failed."""

    def current(self) -> tuple[dict[str, Any], KeySet]:
        """Returns the provider's metadata and keys, or raises a 503."""
        if self._found is None or time.monotonic() - self._fetched_at > USABLE_S:
            raise unavailable()
        return self._found

    async def refresh(self, key_id: object = None) -> None:
        """Fetches again if what it has is old, or lacks that key. During an outage, what it has serves at once."""
        now = time.monotonic()
        age, keys = now - self._fetched_at, self._found[1].keys if self._found else []
        will_do = age <= USABLE_S and (key_id is None or any(key.kid == key_id for key in keys))
        if will_do and age < FRESH_S:
            return
        if (self._fetching is None or self._fetching.done()) and now - self._tried_at >= FETCH_GAP_S:
            self._tried_at, self._fetching = now, asyncio.create_task(self._fetch())
        if self._fetching is not None and not (will_do and self.is_down):
            await asyncio.shield(self._fetching)

    async def _fetch(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S), httpx2.AsyncClient(timeout=TIMEOUT_S) as client:
                metadata = await fetch_json(client, self._issuer + DISCOVERY_PATH)
                if str(named := metadata.get("issuer")).rstrip("/") != self._issuer:
                    raise ValueError(f"It calls itself {named!r:.200}. Give that as `issuer`")
                for name in (*_ENDPOINTS, *({"userinfo_endpoint"} & metadata.keys())):
                    if not is_protected(metadata.get(name)):
                        raise ValueError(f"Its {name} is no https address")
                keys = KeySet.import_key_set({"keys": (await fetch_json(client, metadata["jwks_uri"]))["keys"]})
        except (*FAULTS, JoseError, KeyError, TypeError) as error:
            if not self.is_down:
                logger.warning("The sign-in provider %s cannot be used: %r", self._issuer, error)
            self.is_down = True
        else:
            self._found, self._fetched_at, self.is_down = (metadata, keys), time.monotonic(), False
