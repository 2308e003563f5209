"""The business key of an operation, as text."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runfold.workflows.arguments import defaults
from runfold.workflows.arguments.canonical_json import CanonicalEncoder, former_spelling, hashed, text_of
from runfold.workflows.arguments.signatures import Arguments, SchemaMismatchError, Signature
from runfold.workflows.arguments.type_hints import Place, place_of

Form = Literal["plain", "sha256", "scrypt"]


@dataclass(frozen=True)
class KeyParts:
    """What a key is made of. A part goes by its parameter's name, or by its position if a function picked it."""

    values: dict[str, Any] = field(default_factory=dict, repr=False)
    """In canonical form. They hold the secrets."""
    forms: dict[str, Form] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    at_default: tuple[defaults.Path, ...] = ()
    left_out: tuple[defaults.Path, ...] = ()


class Key(NamedTuple):
    text: str
    """The same for equal values. A part that holds anything which its JSON would hide is a hash."""
    former: str | None
    """As runfold 0.1 spelt these very values."""
    masked: str | None = None
    """Set if runfold 0.1 spelt other keys alike. It is the same for all of those."""
    has_hash: bool = False
    parts: KeyParts = KeyParts()

    @property
    def shown(self) -> str:
        """Returns the key for a policy, which can do nothing with a hash."""
        return self.former if self.has_hash and self.former is not None else self.text


def key_from(
    parts: Sequence[Any], names: Sequence[str] | None, arguments: Arguments, signature: Signature, tool: str
) -> Key:
    """Returns the key that the parts make. `names` are their parameters, unless a function picked them.

    As a part, 1042 and "1042" are one key, so that a change of type does not make an operation new.
    """
    places = {id(value): signature.places.get(name, Place()) for name, value in arguments.values.items()}
    texts, masked, is_empty, is_ambiguous, has_hash = [], [], True, False, False
    parts = [signature.key_part(part) for part in parts]
    labels = names or [str(number) for number in range(len(parts))]
    values: dict[str, Any] = {}
    forms: dict[str, Form] = {}
    for label, part in zip(labels, parts, strict=True):
        encoder, place = CanonicalEncoder(), places.get(id(part), Place())
        usual = functools.partial(former_spelling, part)
        spelt = encoder.spell(part, place, usual)
        is_empty &= spelt in (None, "")
        is_ambiguous |= encoder.met_secret or encoder.met_excluded or (encoder.met_custom and not arguments.is_whole)
        has_hash |= encoder.met_secret or encoder.met_custom
        values[label] = spelt
        forms[label] = "scrypt" if encoder.met_secret else "sha256" if encoder.met_custom else "plain"
        texts.append(part_text(text_of(spelt), forms[label], tool))
        masked.append(text_of(CanonicalEncoder(reveals=False).spell(part, place, usual)))
    if is_empty:
        raise SchemaMismatchError("invalid_arguments", "The arguments are invalid. The operation's key is empty.")
    try:
        former = joined([text_of(former_spelling(part)) for part in parts])
    except (ValueError, OverflowError):  # That release refused the call.
        former = None
    if names:
        at_default = tuple(path for path in arguments.at_default if path[0] in names)
        left_out = tuple(path for path in arguments.left_out if path[0] in names)
    else:
        picked = dict(zip(labels, parts, strict=True))
        at_default = defaults.always_at_default(
            found
            for label, part in picked.items()
            for found in defaults.fields_in(part, places.get(id(part)) or place_of(type(part)), (label,))
        )
        left_out = defaults.left_out(picked, at_default)
    made_of = KeyParts(values, forms, dict(zip(labels, texts, strict=True)), at_default, left_out)
    return Key(joined(texts), former, joined(masked) if is_ambiguous else None, has_hash, made_of)


def part_text(text: str, form: Form, tool: str) -> str:
    return text if form == "plain" else f"{form}:{hashed(text, secret_of=tool if form == 'scrypt' else None)[:32]}"


def joined(texts: Sequence[str]) -> str:
    return texts[0] if len(texts) == 1 else json.dumps(texts)
