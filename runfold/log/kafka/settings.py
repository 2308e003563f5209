"""Everything that any Kafka client of ours needs to know."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Final, Literal, Self, get_args

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

Role = Literal["events", "webhooks", "quarantine", "runs", "control", "schemas", "evaluations"]
"""What a topic is for."""

Compression = Literal["zstd", "gzip", "none"]

ROLES: Final[tuple[Role, ...]] = get_args(Role)

_NAME: Final = r"^[A-Za-z0-9._-]{1,200}$"
_CALLBACK: Final = re.compile(r"\w+(?:\.\w+)*:\w+(?:\.\w+)*")
_ADDRESS: Final = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?", re.ASCII)
_REGISTRY_URL: Final = re.compile(
    r"https?://(?:[^/?#@\s\0-\x1f]+@)?(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?(?:/[\w./~%-]*)?", re.ASCII
)


class KafkaSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="RUNFOLD_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    kafka: str | None = None
    """Bootstrap servers, as HOST:PORT with commas between. Without them the log is embedded."""
    kafka_tls: bool | None = None
    """Whether to connect over TLS. By default yes, if a certificate or SASL is set."""
    kafka_ca_file: Path | None = None
    """PEM certificates of the authorities to trust. By default the system's."""
    kafka_cert_file: Path | None = None
    """The client's PEM certificate, for mutual TLS."""
    kafka_key_file: Path | None = Field(None, repr=False)
    """Its PEM key, unless that is in the same file."""
    kafka_key_password: SecretStr | None = None
    """Of that key, if it is encrypted."""
    kafka_sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    """The SASL mechanism: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER."""
    kafka_username: str | None = None
    """For PLAIN and SCRAM."""
    kafka_password: SecretStr | None = None
    """For PLAIN and SCRAM."""
    kafka_password_file: Path | None = Field(None, repr=False)
    """A file that holds the password instead. Each new client reads it again."""
    kafka_token_callback: Annotated[Callable[[], object] | str | None, NoDecode] = Field(None, repr=False)
    """For OAUTHBEARER: a function that returns a token, or its name as MODULE:FUNCTION."""
    kafka_linger: float = Field(0, ge=0, le=10)
    """Seconds that events may wait in the spool, to reach Kafka in batches that compress better."""
    kafka_compression: Compression = "zstd"
    """The first to try of zstd, gzip and none. If the broker refuses it, the next is used."""
    create_topics: bool = True
    """Whether applications and workers try to create missing topics."""
    topic_prefix: str = Field("runfold", pattern=_NAME)
    """Topics are named PREFIX.events and so on."""
    topic_names: Annotated[dict[Role, Annotated[str, Field(pattern=_NAME)]], NoDecode] = {}
    """Names that do not follow the prefix, as in events=llm-events,runs=llm-runs."""
    partitions: int = Field(6, ge=1, le=10_000)
    """Of the events, webhooks and runs topics, when runfold creates them. At most this many workers have work."""
    replication: int | None = Field(None, ge=1, le=32_767)
    """Of the topics that runfold creates. The default is 3, or the number of brokers if that is less."""
    topic_retention_days: float = Field(30, gt=0, le=365_000)
    """Of the events, webhooks and quarantine topics, when runfold creates them."""
    group: str | None = Field(None, pattern=_NAME)
    """The consumer group of the workers that share a database. The default is PREFIX.workers."""
    session_timeout: float = Field(10, ge=1, le=300)
    """Seconds until a dead worker's partitions go to the others. Brokers refuse less than 6 by default."""
    registry_url: str | None = Field(None, repr=False)
    """A Confluent-compatible schema registry, as https://USER:PASSWORD@HOST. Values then have its wire format."""

    @model_validator(mode="before")
    @classmethod
    def _trimmed(cls, given: dict[str, object]) -> dict[str, object]:
        """Trims the given values.

        What is blank counts as unset. A password keeps its spaces, and loses only a line end.
        """
        values = {
            name: value.strip("\r\n" if name.endswith("_password") else None) if isinstance(value, str) else value
            for name, value in given.items()
        }
        return {name: value for name, value in values.items() if value != "" or name not in cls.model_fields}

    @field_validator("registry_url")
    @classmethod
    def _one_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        # A "/" in a password would put the rest of it in the path, which errors show.
        if not (match := _REGISTRY_URL.fullmatch(url)) or not 0 < int(match[1] or 80) < 2**16:
            raise ValueError(
                "It is one URL, as https://HOST:PORT or https://USER:PASSWORD@HOST. "
                "In a user or password, write / ? # and @ as %2F %3F %23 and %40"
            )
        return url

    @field_validator("kafka")
    @classmethod
    def _addresses(cls, servers: str | None) -> str | None:
        if not servers:
            return None
        addresses = [address.strip() for address in servers.split(",")]
        for address in addresses:
            if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[1] or 9092) < 2**16:
                raise ValueError("Bootstrap servers are HOST:PORT with commas between, and have no scheme")
        return ",".join(addresses)

    @field_validator("kafka_sasl", mode="before")
    @classmethod
    def _in_capitals(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value

    @field_validator("kafka_ca_file", "kafka_cert_file", "kafka_key_file", "kafka_password_file")
    @classmethod
    def _present(cls, path: Path | None) -> Path | None:
        if path is not None and not os.path.isfile(path := Path(os.path.expanduser(path)).absolute()):
            raise ValueError("There is no such file. Give its path, not its content")
        return path

    @field_validator("kafka_token_callback")
    @classmethod
    def _named(cls, callback: object) -> object:
        if isinstance(callback, str) and not _CALLBACK.fullmatch(callback):
            raise ValueError("It names a function as MODULE:FUNCTION, and is not the token itself")
        return callback

    @model_validator(mode="after")
    def _whole_credentials(self) -> Self:
        """Raises for a credential that is incomplete or would be ignored, so that nobody believes it to be in use."""
        if self.kafka_tls is False and (self.kafka_ca_file or self.kafka_cert_file):
            raise ValueError("A certificate is set, but RUNFOLD_KAFKA_TLS is off")
        if (self.kafka_key_file or self.kafka_key_password) and not self.kafka_cert_file:
            raise ValueError("A client key needs its certificate: set RUNFOLD_KAFKA_CERT_FILE")
        if self.kafka_password and self.kafka_password_file:
            raise ValueError("Set RUNFOLD_KAFKA_PASSWORD or RUNFOLD_KAFKA_PASSWORD_FILE, not both")
        if (self.kafka_sasl == "OAUTHBEARER") != (self.kafka_token_callback is not None):
            raise ValueError("RUNFOLD_KAFKA_SASL=OAUTHBEARER and RUNFOLD_KAFKA_TOKEN_CALLBACK need each other")
        login = (self.kafka_username, self.kafka_password or self.kafka_password_file)
        if self.kafka_sasl in (None, "OAUTHBEARER"):
            if any(login):
                raise ValueError(
                    "A user name or password needs RUNFOLD_KAFKA_SASL=PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"
                )
        elif not all(login):
            raise ValueError(f"{self.kafka_sasl} needs RUNFOLD_KAFKA_USERNAME and RUNFOLD_KAFKA_PASSWORD")
        return self

    @field_validator("topic_names", mode="before")
    @classmethod
    def _paired(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        pairs = [pair.partition("=") for pair in value.split(",")]
        return {role.strip().lower(): name.strip() for role, _, name in pairs}

    @model_validator(mode="after")
    def _distinct_topics(self) -> Self:
        if len({self.topic(role) for role in ROLES}) < len(ROLES):
            raise ValueError("The topic names give one topic two roles")
        return self

    def topic(self, role: Role) -> str:
        return self.topic_names.get(role) or f"{self.topic_prefix}.{role}"

    @property
    def worker_group(self) -> str:
        return self.group or f"{self.topic_prefix}.workers"

    @property
    def uses_tls(self) -> bool:
        is_implied = bool(self.kafka_sasl or self.kafka_ca_file or self.kafka_cert_file)
        return is_implied if self.kafka_tls is None else self.kafka_tls

    @property
    def security_protocol(self) -> str:
        """Returns Kafka's name for the security protocol."""
        return ("SASL_" if self.kafka_sasl else "") + ("SSL" if self.uses_tls else "PLAINTEXT")
