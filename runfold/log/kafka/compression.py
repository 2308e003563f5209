"""Which compression a cluster takes. No request asks that, so a process learns it from the first refusal."""

import logging
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar, get_args

from runfold.log.kafka.errors import CompressionError
from runfold.log.kafka.settings import Compression, KafkaSettings

logger: Final = logging.getLogger("runfold")

_Result = TypeVar("_Result")
_BEST_FIRST: Final[tuple[Compression, ...]] = get_args(Compression)
_refused: Final[set[tuple[str | None, Compression]]] = set()
"""With the cluster's bootstrap servers."""


def compression_for(settings: KafkaSettings) -> Compression:
    candidates = _BEST_FIRST[_BEST_FIRST.index(settings.kafka_compression) :]
    return next((each for each in candidates if (settings.kafka, each) not in _refused), "none")


def note_refusal(settings: KafkaSettings, refused: Compression) -> None:
    """Makes this process's later producers use the next best."""
    if (settings.kafka, refused) not in _refused:
        _refused.add((settings.kafka, refused))
        lead = "Kafka at %s refuses %s compression, so this process uses %s."
        logger.info(lead, settings.kafka, refused, compression_for(settings))


async def with_fallback(attempt: Callable[[], Awaitable[_Result]]) -> _Result:
    """Repeats an attempt while its compression is refused. After a failure, the attempt must make a new producer."""
    while True:
        try:
            return await attempt()
        except CompressionError:
            continue
