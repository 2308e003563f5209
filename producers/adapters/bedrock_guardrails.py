"""Amazon Bedrock's guardrails, which report beside a reply of any API and leave its stop reason as it was."""

import re
from collections.abc import Iterator
from typing import Any, Final

from runfold.producers.adapters.wire.shapes import Json

ACTION: Final = "amazon-bedrock-guardrailAction"
TRACE: Final = "amazon-bedrock-trace"

_INTERVENED: Final = ("INTERVENED", "GUARDRAIL_INTERVENED")
_MASK: Final = re.compile(
    r"\{(?:ADDRESS|AGE|EMAIL|NAME|PASSWORD|PHONE|PIN|URL|USERNAME|DRIVER_ID|LICENSE_PLATE|SWIFT_CODE"
    r"|(?:IP|MAC)_ADDRESS|AWS_(?:ACCESS|SECRET)_KEY|CREDIT_DEBIT_CARD_(?:CVV|EXPIRY)|[A-Z_]{2,50}_NUMBER)\}"
)
"""What stands in place of personal data: the name of its type."""


class Guardrail:
    """An intervention is a block, unless the reply shows that it only masked."""

    def __init__(self) -> None:
        self._intervened = self._blocked = self._masked = self._is_body = False

    def read(self, frame: Json, *, is_body: bool) -> None:
        for holder in (frame, frame.get("message"), frame.get("delta"), frame.get("response")):
            if isinstance(holder, dict) and (ACTION in holder or TRACE in holder):
                self.report(holder.get(TRACE), intervened=holder.get(ACTION) in _INTERVENED, is_body=is_body)

    def report(self, trace: Any, *, intervened: bool, is_body: bool) -> None:
        actions = list(_actions(trace))
        self._intervened |= intervened
        self._blocked |= "BLOCKED" in actions
        self._masked |= "ANONYMIZED" in actions
        self._is_body = is_body

    def blocks(self, said: list[str]) -> bool:
        if self._blocked or not self._intervened or self._masked:
            return self._blocked
        # A block replaces all the text of a body, so a mask in it rules one out. A stream can be blocked after a mask.
        return not (self._is_body and any(map(_MASK.search, said)))


def is_only_report(frame: Json) -> bool:
    """Returns whether Bedrock added the whole frame, for its metrics or its guardrail."""
    return bool(frame) and all(key.startswith("amazon-bedrock-") for key in frame)


def _actions(trace: Any) -> Iterator[Any]:
    waiting = [trace]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += value
        elif isinstance(value, dict):
            if value.get("detected") is not False:
                yield value.get("action")
            waiting += value.values()
