"""Names a person whom an identity provider verified, and decides whether two names are spellings of one."""

import re
import unicodedata
from typing import Final
from urllib.parse import quote, unquote

from runfold.schemas.names import MAX_NAME_CHARS

_BLANK_CATEGORIES: Final = frozenset({"Cc", "Cf", "Zs", "Zl", "Zp"})
_OTHER_BLANKS: Final = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8\U000e0000-\U000e0fff]"
)
"""Unicode's default ignorable code points outside those categories, and the empty Braille cell."""
_MARK: Final = "oidc:"
_EMAIL: Final = re.compile(r"[^\s@():]+@[^\s@():]+")
_VERIFIED: Final = re.compile(rf"(?:(\S+) \()?{_MARK}([^\s()]+)\)?")


def canonical_name(name: str) -> str:
    """Returns a name without case, spaces, invisible characters or compatibility forms."""
    letters = _OTHER_BLANKS.sub("", unicodedata.normalize("NFKD", name))
    visible = "".join(each for each in letters if unicodedata.category(each) not in _BLANK_CATEGORIES)
    # Turkish has a dotless i, which only `upper` joins with the other, and a dotted capital.
    folded = unicodedata.normalize("NFKD", visible).casefold().upper().casefold()
    return unicodedata.normalize("NFKD", folded).replace("i\u0307", "i")


def is_same_person(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and not _spellings(one).isdisjoint(_spellings(other))


def verified_name(subject: str, verified_email: str | None) -> str | None:
    """Returns `EMAIL (oidc:SUBJECT)`, or `oidc:SUBJECT`, or None if the subject is blank or too long."""
    name = _MARK + quote(subject, safe="@|+=", errors="replace")
    if not canonical_name(subject) or len(name) > MAX_NAME_CHARS:
        return None
    is_plain = verified_email and verified_email.isprintable() and _EMAIL.fullmatch(verified_email)
    return whole if is_plain and len(whole := f"{verified_email} ({name})") <= MAX_NAME_CHARS else name


def looks_verified(name: str) -> bool:
    return _MARK in canonical_name(name)


def _spellings(name: str) -> set[str]:
    """An application knows a verified person by address or by subject, and not every token has the address."""
    parts = (match[1], unquote(match[2])) if (match := _VERIFIED.fullmatch(name)) else ()
    return {canonical_name(each) for each in (name, *filter(None, parts))}
