"""The business key of an operation, as text."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from runfold.workflows.arguments.canonical_json import CanonicalEncoder, former_spelling, hashed, text_of
from runfold.workflows.arguments.signatures import Arguments, SchemaMismatchError, Signature
from runfold.workflows.arguments.type_hints import Place


class Key(NamedTuple):
    text: str
    """The same for equal values. A part that holds anything which its JSON would hide is a hash."""
    former: str | None
    """As runfold 0.1 spelt these very values."""
    masked: str | None = None
    """Set if runfold 0.1 spelt other keys alike. It is the same for all of those."""
    has_hash: bool = False

    @property
    def shown(self) -> str:
        """Returns the key for a policy, which can do nothing with a hash."""
        return self.former if self.has_hash and self.former is not None else self.text


def key_from(parts: Sequence[Any], arguments: Arguments, signature: Signature, tool: str) -> Key:
    """Returns the key that the parts make.

    As a part, 1042 and "1042" are one key, so that a change of type does not make an operation new.
    """
    places = {id(value): signature.places.get(name, Place()) for name, value in arguments.values.items()}
    texts, masked, is_empty, is_ambiguous, has_hash = [], [], True, False, False
    parts = [signature.key_part(part) for part in parts]
    for part in parts:
        encoder, place = CanonicalEncoder(), places.get(id(part), Place())
        usual = functools.partial(former_spelling, part)
        spelt = encoder.spell(part, place, usual)
        is_empty &= spelt in (None, "")
        is_ambiguous |= encoder.met_secret or encoder.met_excluded or (encoder.met_custom and not arguments.is_whole)
        has_hash |= encoder.met_secret or encoder.met_custom
        if encoder.met_secret:
            texts.append("scrypt:" + hashed(text_of(spelt), secret_of=tool)[:32])
        else:
            texts.append("sha256:" + hashed(text_of(spelt))[:32] if encoder.met_custom else text_of(spelt))
        masked.append(text_of(CanonicalEncoder(reveals=False).spell(part, place, usual)))
    if is_empty:
        raise SchemaMismatchError("invalid_arguments", "The arguments are invalid. The operation's key is empty.")
    try:
        former = _joined([text_of(former_spelling(part)) for part in parts])
    except (ValueError, OverflowError):  # That release refused the call.
        former = None
    return Key(_joined(texts), former, _joined(masked) if is_ambiguous else None, has_hash)


def _joined(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else json.dumps(texts)
