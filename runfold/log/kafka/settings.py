"""Everything that any Kafka client of ours needs to know."""

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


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
    topic_prefix: str = Field("runfold", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    """Topics are named PREFIX.events and so on."""
