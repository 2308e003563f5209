"""Why a handler is called. docs/guides/resuming.md describes each kind."""

from enum import StrEnum
from typing import NamedTuple, Self


class CauseKind(StrEnum):
    APPROVAL_GRANTED = "approval_granted"
    APPROVAL_DENIED = "approval_denied"
    APPROVAL_EXPIRED = "approval_expired"
    WRITE_SETTLED = "write_settled"
    WRITE_UNSETTLED = "write_unsettled"
    RESULT_UNTOLD = "result_untold"
    JOB_ENDED = "job_ended"
    WRITER_DIED = "writer_died"


class Cause(NamedTuple):
    kind: str
    """A `CauseKind`, or one that a later version has added."""
    id: str
    """Of the approval, the operation, the provider's job or the entry."""
    attempt: int = 0
    """Of a write that was settled, which attempt at it."""

    def __str__(self) -> str:
        """Returns the form in which an entry names it."""
        return f"{self.kind}{f'/{self.attempt}' if self.attempt else ''}:{self.id}"

    @classmethod
    def parse(cls, text: str) -> Self:
        head, _, subject = text.partition(":")
        kind, _, attempt = head.partition("/")
        return cls(kind, subject, int(attempt[:18]) if attempt.isdecimal() else 0)
