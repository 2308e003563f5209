"""Keeps with an exception what may not be stored of it, wherever it is raised next.

An exception outlives the tool or the run in which it arose, and the spans and entries above know nothing of either.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Final

from runfold.producers.privacy.secret_patterns import MASK

_SECRETS: Final = "_runfold_secrets"
_IS_WITHHELD: Final = "_runfold_is_withheld"
_MIN_CHARS_INSIDE: Final = 4

_in_use: Final[ContextVar[frozenset[str]]] = ContextVar("runfold_secrets", default=frozenset())


class _Secrets(set[str]):
    """It shows nothing when its exception is printed or pickled."""

    def __repr__(self) -> str:
        return MASK

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return set, ()


@contextlib.contextmanager
def using_secrets(secrets: Iterable[str]) -> Iterator[None]:
    """Masks the secrets in each exception that is recorded within, or that leaves."""
    token = _in_use.set(_in_use.get().union(secrets))
    try:
        yield
    except BaseException as error:
        attach_secrets(error)
        raise
    finally:
        _in_use.reset(token)


def secrets_in_use() -> frozenset[str]:
    return _in_use.get()


def attach_secrets(error: BaseException | None) -> None:
    """Has the secrets that are in use here masked wherever the error is recorded."""
    if secrets := _in_use.get():
        for each in _related(error, with_context=False):
            vars(each)[_SECRETS] = _Secrets(secrets.union(vars(each).get(_SECRETS, ())))


def secrets_of(error: BaseException) -> frozenset[str]:
    """Returns the secrets that the error may quote, or have taken from one behind it."""
    return _in_use.get().union(*(vars(each).get(_SECRETS, ()) for each in _related(error, with_context=True)))


def masked(text: str, secrets: Iterable[str]) -> str:
    """Returns the text without the secrets, as they are or as `repr` and JSON write them."""
    forms = {form for each in secrets if each for form in (each, repr(each)[1:-1], json.dumps(each)[1:-1])}
    forms |= {json.dumps(each, ensure_ascii=False)[1:-1] for each in forms}
    present = sorted((form for form in forms if form in text), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, present)), MASK, text) if present else text


def masked_in(value: Any, secrets: Collection[str]) -> Any:
    """Returns a JSON value without the secrets. One so short that any text may hold it must be all of a string."""
    if not secrets:
        return value
    inside = [each if len(each) >= _MIN_CHARS_INSIDE else json.dumps(each) for each in secrets]
    if isinstance(value, dict):
        return {masked(name, inside): masked_in(each, secrets) for name, each in value.items()}
    if isinstance(value, list):
        return [masked_in(each, secrets) for each in value]
    if isinstance(value, str):
        return MASK if value and value in secrets else masked(value, inside)
    return MASK if type(value) is int and str(value) in inside else value


def masked_result(text: str, secrets: Collection[str]) -> str:
    """Returns a tool's result or message without the secrets. JSON stays JSON, and is unchanged if it holds none."""
    if not secrets:
        return text
    try:
        value = json.loads(text)
    except ValueError:
        return masked(text, secrets)
    shown = masked_in(value, secrets)
    return text if shown == value else json.dumps(shown, ensure_ascii=False, separators=(",", ":"))


def withhold(error: BaseException | None) -> None:
    """Marks an error of a run that stores no content."""
    for each in _related(error, with_context=False):
        vars(each)[_IS_WITHHELD] = True


def is_withheld(error: BaseException) -> bool:
    """Returns whether the error, or one behind it that it may quote, is of a run that stores no content."""
    return any(_IS_WITHHELD in vars(each) for each in _related(error, with_context=True))


def _related(error: BaseException | None, *, with_context: bool) -> Iterator[BaseException]:
    waiting, met = [error], set[int]()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in met:
            met.add(id(each))
            yield each
            waiting += (each.__cause__, each.__context__ if with_context else None)
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
