"""What kind of error a provider's status and words stand for, whichever API gave them."""

import re
from enum import StrEnum
from typing import Final


class ErrorKind(StrEnum):
    AUTHENTICATION = "authentication"
    PERMISSION = "permission"
    NOT_FOUND = "not_found"
    INVALID_REQUEST = "invalid_request"
    TOO_LONG = "too_long"
    QUOTA = "quota"
    RATE_LIMIT = "rate_limit"
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    CONNECTION = "connection"
    PROVIDER = "provider"


_BY_STATUS: Final = {
    401: ErrorKind.AUTHENTICATION,
    402: ErrorKind.QUOTA,
    403: ErrorKind.PERMISSION,
    404: ErrorKind.NOT_FOUND,
    408: ErrorKind.TIMEOUT,
    413: ErrorKind.TOO_LONG,
    429: ErrorKind.RATE_LIMIT,
    503: ErrorKind.UNAVAILABLE,
    504: ErrorKind.TIMEOUT,
    529: ErrorKind.UNAVAILABLE,
}
# Where the status is 200, or says too little: Gemini answers a bad key with 400, and OpenAI an empty account with 429.
_BY_WORDS: Final = {
    ErrorKind.TOO_LONG: re.compile(r"context_length_exceeded|prompt is too long|input token count .*exceeds", re.I),
    ErrorKind.QUOTA: re.compile(r"insufficient_quota|billing_error|credit balance is too low", re.I),
    ErrorKind.AUTHENTICATION: re.compile(r"API key not valid|API key expired", re.I),
    ErrorKind.NOT_FOUND: re.compile(r"model_not_found|previous_response_not_found"),
    ErrorKind.RATE_LIMIT: re.compile(r"rate_limit_e|resource_exhausted", re.I),
    ErrorKind.UNAVAILABLE: re.compile(r"overloaded_error|server_is_overloaded"),
}


def error_kind(status: int | None, type: str | None, code: str | None, message: str) -> ErrorKind:
    words = f"{type} {code} {message[:2000]}"
    otherwise = ErrorKind.INVALID_REQUEST if 300 <= (status or 0) < 500 else ErrorKind.PROVIDER
    return next(
        (kind for kind, said in _BY_WORDS.items() if said.search(words)), _BY_STATUS.get(status or 0, otherwise)
    )
