"""What a request's method and path say, and the routes that belong to no model API."""

import re
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple
from urllib.parse import unquote

from runfold.producers.adapters.wire.shapes import label
from runfold.schemas import AgentApi, Api, Purpose


class SessionPath(NamedTuple):
    """What a request asks of an agent session."""

    action: Literal["create", "send", "stream", "retrieve", "list"]
    session_id: str | None = None
    cursor: str | None = None
    descending: bool = False
    filtered: bool = False
    """The reply may leave out the session's latest turn."""

    @property
    def purpose(self) -> Purpose:
        return {"create": Purpose.CREATE, "send": Purpose.CREATE, "stream": Purpose.RESUME}.get(
            self.action, Purpose.POLL
        )


@dataclass(frozen=True, slots=True)
class Route:
    """What the request line says. `harmless` requests start no model and no tool."""

    api: Api | AgentApi | None = None
    purpose: Purpose = Purpose.OTHER
    model: str | None = None
    target_id: str | None = None
    cursor: str | None = None
    streamed: bool = False
    harmless: bool = False
    compaction: bool = False
    session: SessionPath | None = None
    """It holds the id, because a request with a `target_id` may leave a run that was stopped."""
    batch: bool = False
    """It creates a batch of model calls."""

    @property
    def is_read(self) -> bool:
        """Returns whether the reply's body is looked at."""
        return self.api is not None or self.purpose is Purpose.EMBED


_HARMLESS: Final = re.compile(
    r"""(?:
        /(?:moderations|tokenize|detokenize|responses/input_tokens|messages/count_tokens)
      | /(?:files|uploads|uploads/[^/]+/(?:parts|complete|cancel))
      | :(?:countTokens|computeTokens|asyncBatchEmbedContent)
      | :(?:uploadToFileSearchStore|fetchPredictOperation)
      | /model/.+/count-tokens
      | /model/(?:[\w-]+\.)?(?:amazon\.titan-embed|cohere\.embed)[^/]*/invoke
      | /guardrail/.+/version/[^/]+/apply
      | /guardrail-checks/invoke
      | /models/count-tokens:rawPredict
    )$""",
    re.VERBOSE,
)

_EMBEDS: Final = re.compile(
    r"""(?:
        (?:/deployments/(?P<deployment>[^/]+))?/embeddings
      | /(?P<model>[^/]+):(?:embedContent|batchEmbedContents)
      | /models/(?P<predictor>[^/]*embedding[^/]*):predict
    )$""",
    re.VERBOSE,
)

_BATCH: Final = re.compile(r"(?:/batches|:batchGenerateContent|/batchPredictionJobs|/model-invocation-job)$")


_UNREAD_MODEL_CALLS: Final = re.compile(
    r"""(?:
        /model/.+/(?:invoke|invoke-with-response-stream|invoke-with-bidirectional-stream)
      | /async-invoke
      | /(?:completions|v1/complete)
      | :(?:rawPredict|streamRawPredict)
    )$""",
    re.VERBOSE,
)


def is_unread_model_call(method: str, path: str) -> bool:
    """Returns whether a request that no adapter reads asks a model for an answer all the same."""
    path = unquote(path).rstrip("/")
    return method == "POST" and _UNREAD_MODEL_CALLS.search(path) is not None and not _HARMLESS.search(path)


def other_post(path: str) -> Route | None:
    """Returns the route of a POST that is harmless, creates a batch or asks for embeddings, or else None."""
    if _HARMLESS.search(path):
        return Route(harmless=True)
    if _BATCH.search(path):
        return Route(batch=True)
    if match := _EMBEDS.search(path):
        model = match["deployment"] or match["model"] or match["predictor"]
        return Route(purpose=Purpose.EMBED, model=label(model), harmless=True)
    return None
