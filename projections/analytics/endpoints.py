"""Which requests cost money, among those whose replies no adapter reads."""

import re
from typing import Final
from urllib.parse import unquote

from runfold.projections.analytics import catalog
from runfold.schemas import Request

_PAID: Final = re.compile(
    r"""(?:
        /(?:images/(?:generations|edits|variations)|audio/(?:speech|transcriptions|translations))
      | /videos(?:/edits|/extensions|/generations|/[^/]+/remix)?
      | /realtime/(?:calls(?:/[^/]+/accept)?|(?:transcription_)?sessions|(?:translations/)?client_secrets)
      | /(?:live/sessions(?:/[^/]+/(?:accept|fork))?|chatkit/sessions)
      | /(?:completions|v1/complete|v1/decisions|v1/dreams|v1/containers|batches|cachedContents|rerank|ocr)
      | /(?:batchPredictionJobs|model-invocation-job|tuningJobs|tunedModels)
      | /fine_tuning/(?:jobs(?:/[^/]+/resume)?|alpha/graders/run)
      | /(?:evals/[^/]+/runs|automations/[^/]+/invocations|v1/deployments/[^/]+/run|vector_stores/[^/]+/search)
      | /threads(?:/[^/]+)?/runs(?:/[^/]+/submit_tool_outputs)?
      | /model/.+/(?:invoke|invoke-with-(?:response|bidirectional)-stream|converse|converse-stream)
      | /(?:async-invoke|guardrail/.+/version/[^/]+/apply|guardrail-checks/invoke)
      | (?<!/count-tokens):(?:predict|predictLongRunning|rawPredict|streamRawPredict)
      | :(?:batchGenerateContent|asyncBatchEmbedContent|importFile|uploadToFileSearchStore)
    )/?$""",
    re.VERBOSE,
)
"""Paths that cost money on any host, since the host may be a proxy."""

_FREE: Final = re.compile(
    r"""
        /(?:agents|assistants|compliance|conversations|environments|evals|files|fileSearchStores|memory_stores
          |moderations|organizations?|sessions|skills|threads|tunnels|uploads|user_profiles|vaults|vector_stores
          |voice_consents|webhook_endpoints|webhooks|oauth|v1/deployments|chat/completions)(?:[/:]|$)
      | [/:](?:cancel|pause|archive|hangup|refer|reject|validate|register|token|tokenize|detokenize|input_tokens
          |count_tokens|count-tokens(?::rawPredict)?|countTokens|computeTokens|fetchPredictOperation)/?$
    """,
    re.VERBOSE,
)
"""What only stores, counts or stops something."""

_OTHER_SERVICES: Final = re.compile(
    r"(?<!generativelanguage)(?<!aiplatform)(?<!claude)\.googleapis\.com|\.azure-api\.net|\.modal\.(?:run|direct)"
)
"""The price list takes these for providers, though most of what they serve is no model."""


def is_paid(request: Request) -> bool:
    """Returns whether a request costs money. A POST to a provider's own host does, unless it is known to be free."""
    if request.method != "POST":
        return False
    path = unquote((request.path or "").partition("?")[0])
    if _PAID.search(path):
        return True
    if _FREE.search(path) or _OTHER_SERVICES.search(request.host or ""):
        return False
    return catalog.provider_at(request.host, path, None) is not None
