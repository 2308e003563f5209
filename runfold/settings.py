"""Settings come from arguments, else from RUNFOLD_* variables. docs/reference/settings.md lists them.

A misspelt variable is refused, because it would leave a default in force.
"""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import NoDecode

from runfold.log.kafka.settings import KafkaSettings
from runfold.schemas import RunfoldError
from runfold.schemas.terms import MAX_SPEND_CAP
from runfold.util.durations import seconds_in

PREFIX: Final = "RUNFOLD_"

_READ_ELSEWHERE: Final = (
    "TOKENS",
    "GEMINI_WEBHOOK_PUBLIC_KEY",
    "GEMINI_WEBHOOK_JWKS_URL",
    *(
        f"{provider}_{name}"
        for provider in ("OPENAI", "ANTHROPIC", "GEMINI")
        for name in ("URL", "API_KEY", "WEBHOOK_SECRET")
    ),
)
_FAMILIES: Final = re.compile(r"UPSTREAM_\w+_(?:URL|API_KEY)|TEST_\w*")
_BUCKETS: Final = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_KUBERNETES: Final = re.compile(r"(?:\w+_)?(?:SERVICE_HOST|PORT(?:_\w+)?)")
"""What a pod gets for each service whose name starts with runfold."""


def misspellings(variables: Iterable[str], settings: Iterable[str]) -> Iterator[str]:
    """Yields a sentence for each variable that has the prefix and that nothing reads."""
    known = [*map(str.upper, settings), *_READ_ELSEWHERE]
    for variable in sorted(each for each in variables if each.upper().startswith(PREFIX)):
        name = variable.upper().removeprefix(PREFIX)
        if name not in known and not _FAMILIES.fullmatch(name) and not _KUBERNETES.fullmatch(name):
            yield f"{variable}: There is no such setting. The nearest is {PREFIX}{_nearest(name, known)}."


def _nearest(name: str, known: list[str]) -> str:
    if upstream := re.match(r"UPSTREAM_[^_]+", name):
        known = [f"{upstream[0]}_URL", f"{upstream[0]}_API_KEY"]
    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


def _is_address(url: str, rest: str) -> bool:
    match = re.fullmatch(r"(?i:https?)://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?" + rest, url, re.ASCII)
    return match is not None and 0 < int(match[1] or 1) < 2**16


Capture = Literal["full", "metadata"]


class SettingsError(RunfoldError, ValueError):
    """A setting has a value that cannot be used."""


class Settings(KafkaSettings):
    dir: Path = Field(Path(".runfold"), validate_default=True)
    """The folder of the embedded log or the spool, and of the default database."""
    database_url: str | None = Field(None, repr=False)
    """Of projections, operations and approvals: postgresql://... or sqlite:///PATH. By default SQLite in `dir`."""
    capture: Capture = "full"
    """With `metadata`, no prompt, reply, argument or error message is stored."""
    allow: Annotated[frozenset[str], NoDecode] = frozenset()
    """Unknown types that stop no consequential run, with commas between."""
    expire_after: float = Field(300, ge=0.1, le=30 * 86400)
    """Seconds of silence after which an open run's writer counts as dead."""
    log_timeout: float = Field(10, gt=0, le=3600)
    """Seconds that entering a consequential run, and closing the ledger, wait for the log of record."""
    spool_max_mb: float = Field(1024, gt=0, le=1e9)
    """The most disk that events waiting for Kafka may take. Beyond it, loss is counted and shows as a gap."""
    metrics_address: str | None = None
    """HOST:PORT, or a port on loopback, at which a worker or a relay serves /healthz and /metrics."""
    policy: Path | None = None
    """A Cedar file that says which tools may run. Without a policy none does."""
    policy_entities: Path | None = None
    """A JSON file of Cedar entities for that policy, such as principals and their scopes."""
    approval_timeout: float | None = Field(None, ge=0.001, le=366 * 86400)
    """Seconds after which an approval that nobody has decided on expires, unless its run says. By default, never."""
    mcp: Path | None = None
    """A TOML file of the MCP servers that `runfold serve` fronts, and the contracts of their tools."""
    prices: Path | None = None
    """A TOML file of prices that outrank the bundled ones, for the process that folds."""
    run_cap: float | None = Field(None, ge=0, le=MAX_SPEND_CAP)
    """The spend cap, in US dollars, of a run that is given none. A header can only lower it. By default, none."""
    tenant_daily_cap: float | None = Field(None, ge=0, le=MAX_SPEND_CAP)
    """The spend cap, in US dollars, of each tenant's day, unless `runfold caps` has set one. By default, none."""
    unpriced_call_usd: float = Field(0.1, ge=0, le=MAX_SPEND_CAP)
    """What a paid request whose usage is not read, such as for an image, counts for against a spend cap."""
    unpriced_batch_usd: float = Field(10, ge=0, le=MAX_SPEND_CAP)
    """What a batch counts for against a spend cap, until its results are read."""
    retention_days: float | None = Field(None, gt=0, le=36500)
    """Days after its last event that an ended run leaves the database, archive and embedded log. By default, never."""
    archive_url: str | None = None
    """Where the archive's bodies lie: a folder, or file://, s3://, gs:// or az://. By default, in the database."""
    reply_secret: SecretStr | None = Field(None, min_length=32)
    """Signs reply tokens, if the application and the server share no database. By default, a key in the database."""
    notify_url: SecretStr | None = None
    """Where notifications are posted: your own endpoint, or a Slack-style incoming webhook."""
    notify_secret: SecretStr | None = None
    """Signs them as Standard Webhooks: whsec_ and base64, or several with spaces between. Unset, they are chat text."""
    console_url: str = "http://127.0.0.1:8400"
    """The address at which people reach `runfold serve`, for signing in and the links in notifications."""
    oidc: Path | None = None
    """A TOML file of the OpenID Connect provider that people sign in with, and the roles of its groups."""
    oidc_client_secret: SecretStr | None = None
    """The secret of runfold's client at that provider. Unset, it is a public client."""
    replay: str | None = None
    """The address of `runfold replay --serve`. Calls are then answered from a recorded run, and no tool runs."""
    service: str | None = Field(None, max_length=256)
    """The application's name, for every entry and call."""
    release: str | None = Field(None, max_length=256)
    """The application's version, likewise."""

    @field_validator("dir", "policy", "policy_entities", "mcp", "oidc", "prices")
    @classmethod
    def _anchored(cls, path: Path | None) -> Path | None:
        """Makes the path absolute, since the application may change its working directory."""
        return path and Path(os.path.expanduser(path)).absolute()

    @field_validator("archive_url", mode="before")
    @classmethod
    def _as_a_folder_or_bucket(cls, value: object) -> object:
        """Returns an absolute path or a bucket's URL. No message repeats the value, which may hold a credential."""
        if not isinstance(value, str | Path):
            return value
        if not (text := str(value).strip()):
            return None
        if not re.match(r"[A-Za-z][\w+.-]*:", text) and "://" not in text:
            return os.path.abspath(os.path.expanduser(text))
        url = urlsplit(text)
        if url.query or url.fragment or url.password or (url.username and not url.scheme.startswith("abfs")):
            raise ValueError("It takes no credentials and no query. Give those in the store's own variables")
        if url.scheme == "file":
            if url.netloc not in ("", "localhost") or not url.path.startswith("/"):
                raise ValueError("A folder's URL has three slashes, as in file:///var/lib/archive")
            return os.path.abspath(unquote(url.path))
        if url.scheme not in _BUCKETS or not url.hostname or ":" in url.netloc:
            raise ValueError(
                "It is a folder, or file:///FOLDER, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX. "
                "The address of another S3 server goes in AWS_ENDPOINT_URL"
            )
        return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"

    @field_validator("notify_url", "notify_secret", "oidc_client_secret", mode="before")
    @classmethod
    def _stripped(cls, value: object) -> object:
        return value.strip() or None if isinstance(value, str) else value

    @field_validator("notify_url")
    @classmethod
    def _as_an_address(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not _is_address(url.get_secret_value(), r"(?:[/?][^\s\0-\x1f\x7f#]*)?"):
            raise ValueError("It is https://HOST/PATH or http://HOST/PATH, without a user, a password or a fragment")
        return url

    @field_validator("notify_secret")
    @classmethod
    def _as_signing_keys(cls, secrets: SecretStr | None) -> SecretStr | None:
        for secret in secrets.get_secret_value().split() if secrets else ():
            from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

            try:
                Webhook(secret)
            except (ValueError, EmptyWebhookSecretError):
                raise ValueError('It is whsec_ and base64. Make one: echo "whsec_$(openssl rand -base64 32)"') from None
        return secrets

    @field_validator("console_url")
    @classmethod
    def _as_a_base_of_links(cls, url: str) -> str:
        if not _is_address(url := url.strip(), r"(?:/[\w./~%-]*)?"):
            raise ValueError("It is https://HOST or https://HOST/PATH, without a user, a query or a fragment")
        parts = urlsplit(url)
        return parts._replace(path=parts.path.rstrip("/").removesuffix("/console")).geturl()

    @field_validator("capture", mode="before")
    @classmethod
    def _in_lower_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator(
        *(
            "expire_after",
            "approval_timeout",
            "log_timeout",
            "session_timeout",
            "kafka_linger",
            "retention_days",
            "topic_retention_days",
        ),
        mode="before",
    )
    @classmethod
    def _in_its_unit(cls, value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str) or (seconds := seconds_in(value)) is None:
            return value
        return seconds / 86_400 if str(info.field_name).endswith("_days") else seconds

    @field_validator("allow", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return {name.strip() for name in value.split(",")} - {""} if isinstance(value, str) else value

    @classmethod
    def load(cls, **arguments: Any) -> Self:
        if problems := list(misspellings((name for name in os.environ if os.environ[name].strip()), cls.model_fields)):
            raise SettingsError(" ".join(problems))
        try:
            return cls(**arguments)
        except ValidationError as error:
            for each in error.errors():
                name = str(each["loc"][0]) if each["loc"] else ""
                label = name if name in arguments or not name else f"RUNFOLD_{name.upper()}"
                message = "There is no such setting" if each["type"] == "extra_forbidden" else each["msg"]
                problems.append(f"{label}{': ' if label else ''}{message.removeprefix('Value error, ').rstrip('.')}.")
            raise SettingsError(" ".join(problems)) from None

    @property
    def projections_url(self) -> str:
        from sqlalchemy import URL

        return self.database_url or URL.create("sqlite", database=str(self.dir / "ledger.db")).render_as_string()
