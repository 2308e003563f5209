"""Every use of the private parts of botocore and aiobotocore. Both are optional."""

import importlib
import importlib.util
from typing import Any, Final

SENDS: Final = "_send"
"""The method by which an endpoint sends one signed attempt."""

_ENDPOINTS: Final = {"botocore": "Endpoint", "aiobotocore": "AioEndpoint"}


def endpoint_classes() -> list[type]:
    """Returns the endpoint class of each library that is installed."""
    installed = (library for library in _ENDPOINTS if importlib.util.find_spec(library))
    return [getattr(importlib.import_module(f"{library}.endpoint"), _ENDPOINTS[library]) for library in installed]


def endpoint_of(client: Any) -> Any:
    return getattr(client, "_endpoint", None)


def is_bedrock_runtime(endpoint: Any) -> bool:
    return getattr(endpoint, "_endpoint_prefix", None) == "bedrock-runtime"
