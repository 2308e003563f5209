"""Everything that any Kafka client of ours needs to know."""

import re
from typing import Annotated, Any, Final, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

Role = Literal["events", "webhooks", "quarantine", "runs", "control", "schemas"]
"""What a topic is for."""

ROLES: Final[tuple[Role, ...]] = get_args(Role)

_NAME: Final = r"^[A-Za-z0-9._-]{1,200}$"
_ADDRESS: Final = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?", re.ASCII)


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
    topic_prefix: str = Field("runfold", pattern=_NAME)
    """Topics are named PREFIX.events and so on."""
    topic_names: Annotated[dict[Role, Annotated[str, Field(pattern=_NAME)]], NoDecode] = {}
    """Names that do not follow the prefix, as in events=llm-events,runs=llm-runs."""
    partitions: int = Field(6, ge=1, le=10_000)
    """Of the events, webhooks and runs topics, when runfold creates them. At most this many workers have work."""
    replication: int | None = Field(None, ge=1, le=32_767)
    """Of the topics that runfold creates. The default is 3, or the number of brokers if that is less."""
    retention_days: float = Field(30, gt=0, le=365_000)
    """Of the events, webhooks and quarantine topics, when runfold creates them."""
    group: str | None = Field(None, pattern=_NAME)
    """The consumer group of the workers that share a database. The default is PREFIX.workers."""
    session_timeout: float = Field(10, ge=1, le=300)
    """Seconds until a dead worker's partitions go to the others. Brokers refuse less than 6 by default."""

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

    @field_validator("topic_names", mode="before")
    @classmethod
    def _paired(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        pairs = [pair.partition("=") for pair in value.split(",")]
        return {role.strip(): name.strip() for role, _, name in pairs}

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

    def client_options(self, purpose: str) -> dict[str, Any]:
        """How to reach the cluster, for every aiokafka producer, consumer and admin client, and for faust's."""
        return {"bootstrap_servers": self.kafka, "client_id": f"runfold-{purpose}", "retry_backoff_ms": 50}
