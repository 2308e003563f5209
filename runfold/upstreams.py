"""Where providers are, and the keys that runfold may use there. Both come from settings, and never from a request."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, Self
from urllib.parse import urlsplit

from runfold.producers.providers import PROVIDERS
from runfold.settings import SettingsError

logger: Final = logging.getLogger("runfold")

_NAMED: Final = re.compile(r"RUNFOLD_UPSTREAM_([A-Z0-9][A-Z0-9_]*)_URL")
_TAKEN: Final = frozenset({*PROVIDERS, "api", "webhooks", "healthz", "metrics", "console"})


@dataclass(frozen=True)
class Upstream:
    name: str
    url: str
    """An origin: scheme, host and port."""
    key: str | None = field(default=None, repr=False)
    """For background jobs and a rollout's targets. Otherwise the gateway passes on its caller's key, never this one."""

    @property
    def provider(self) -> str | None:
        """Returns the provider's name, or None for an upstream that is named in settings, whose API the path shows."""
        return self.name if self.name in PROVIDERS else None

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc


class Upstreams(dict[str, Upstream]):
    """The upstreams, by name."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """Reads RUNFOLD_OPENAI_URL and RUNFOLD_OPENAI_API_KEY, and so on; more as RUNFOLD_UPSTREAM_NAME_URL."""
        stems = {name: f"RUNFOLD_{name.upper()}" for name in PROVIDERS}
        for match in filter(None, map(_NAMED.fullmatch, sorted(environment))):
            if (name := match[1].lower().replace("_", "-")) in _TAKEN:
                raise SettingsError(f"{match[0]}: the name {name} is taken. Choose another.")
            if environment[match[0]].strip():
                stems[name] = match[0].removesuffix("_URL")
        return cls(
            {
                name: Upstream(
                    name,
                    _origin(f"{stem}_URL", environment.get(f"{stem}_URL", "").strip() or PROVIDERS[name].url),
                    environment.get(f"{stem}_API_KEY", "").strip() or None,
                )
                for name, stem in stems.items()
            }
        )


def _origin(variable: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or "@" in parts.netloc or not (url.isascii() and url.isprintable()) or " " in url:
        raise SettingsError(f"{variable}: It is an origin such as https://HOST or http://HOST:PORT, without a user.")
    if parts.path.strip("/") or parts.query:
        logger.warning("%s: only its origin is used. Callers give the path, after the upstream's name.", variable)
    return f"{parts.scheme}://{parts.netloc.lower()}"
