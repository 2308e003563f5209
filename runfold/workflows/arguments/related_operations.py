"""Finds the operations to which other code gave this call's key under another id.

A deploy may add or remove an optional part of a key, change its default, or make it a secret. The code that has the
part works out the ids that the key has without it. It also files them as the operation's aliases, since the code that
lacks the part cannot work out anything.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, Final

import sqlalchemy as sa

from runfold.projections.store.authority_tables import operations
from runfold.projections.store.key_aliases import is_filed, operations_under
from runfold.workflows.arguments import defaults
from runfold.workflows.arguments.canonical_json import hashed, text_of
from runfold.workflows.arguments.keys import Form, Key, joined, part_text
from runfold.workflows.authority.store import Authority, Phase, Row
from runfold.workflows.contracts import ToolContract

_MAX_FORMS: Final = 16
"""How many mixes of plain and hashed parts are tried for one key."""


class RelatedOperations:
    def __init__(self, contract: ToolContract, tenant: str | None, key: Key) -> None:
        self._id_of = functools.partial(contract.operation_id, tenant)
        self._tool, self._tenant, self._parts = contract.name, tenant, key.parts
        self._own = self._id_of(key.text)
        self._part_text = functools.cache(functools.partial(part_text, tool=contract.name))
        self._shorter = list(self._shorter_values())
        texts = (joined([self._text(name, value) for name, value in each.items()]) for each in self._shorter)
        self.keys = {self._id_of(text): text for text in (key.text, *texts)}
        """The key as it is, and without some of its defaults, by the id that each gives."""

    def _shorter_values(self) -> Iterator[dict[str, Any]]:
        parts = self._parts
        is_slow = any(parts.forms[path[0] or ""] == "scrypt" for path in parts.at_default if path[1:])
        limit = defaults.MAX_SLOW_SHORT_DIGESTS if is_slow else defaults.MAX_SHORT_DIGESTS
        for choice in filter(None, [parts.left_out, *defaults.choices(parts.at_default, limit)]):
            if values := defaults.without(parts.values, choice):
                yield values

    def _text(self, name: str, value: Any, form: Form | None = None) -> str:
        if form in (None, self._parts.forms[name]) and value == self._parts.values[name]:
            return self._parts.texts[name]
        return self._part_text(text_of(value), form or self._parts.forms[name])

    def _alias(self, *words: object) -> str:
        return _alias(self._tenant, self._tool, *words)

    @functools.cached_property
    def _as_asked(self) -> list[str]:
        """The alias of the key as the caller gave it, which no default and no order of its names changes."""
        if not self._parts.left_out and len(self._parts.values) == 1:
            return []
        values = defaults.without(self._parts.values, self._parts.left_out)
        return [self._alias("asked", {name: self._text(name, value) for name, value in values.items()})]

    def aliases(self, operation_id: str, key: str) -> tuple[str, ...]:
        """Returns what to file an operation under. None of it is a fast hash of a secret."""
        aliases = [self._alias("id", each) for each in self.keys if each != operation_id] + self._as_asked
        forms = enumerate(self._parts.forms.values())
        aliases += [self._alias("secret", number) for number, form in forms if form == "scrypt"]
        if self._id_of(key) != operation_id:  # This code cannot spell the operation's key, and sends its own.
            aliases.append(self._alias("respelt", operation_id))
        return tuple(aliases)

    def same_key(self, db: sa.Connection) -> set[str]:
        """Returns the other ids that this key may have. One may be a fast hash of a secret, so store no new one."""
        elsewhere_secret = {  # Any other part is spared the slow hash.
            name
            for number, (name, form) in enumerate(self._parts.forms.items())
            if form != "scrypt" and is_filed(db, self._alias("secret", number))
        }
        whole = set(self._in_any_form(self._parts.values, elsewhere_secret))
        shorter = {each for values in self._shorter for each in self._in_any_form(values, set())}
        longer = operations_under(db, [self._alias("id", each) for each in whole])
        return (whole | shorter | longer) - {self._own}

    def _in_any_form(self, values: Mapping[str, Any], elsewhere_secret: set[str]) -> Iterator[str]:
        options = []
        for name, value in values.items():
            forms: list[Form] = [self._parts.forms[name], "plain"]
            forms += ["sha256"] if isinstance(value, dict | list) else []
            forms += ["scrypt"] if name in elsewhere_secret else []
            options.append([self._text(name, value, form) for form in dict.fromkeys(forms)])
        return (self._id_of(joined(each)) for each in itertools.islice(itertools.product(*options), _MAX_FORMS))

    def sent_as_asked(self, db: sa.Connection) -> Row | None:
        """Returns a write whose caller gave the same key, to code with other defaults or another order of its parts."""
        return _sent(db, operations_under(db, self._as_asked) - {self._own})

    def rival(self, db: sa.Connection, operation_id: str) -> Row | None:
        """Returns another operation that was claimed for this call. Of two that ask after their claims, one sees it."""
        ids = self.same_key(db) | operations_under(db, self._as_asked) | {self._own}
        return _sent(db, ids - {operation_id})

    def knows_key_of(self, db: sa.Connection, operation: Row) -> bool:
        """Returns whether the key that it was sent with is known, by which `reconcile` may look for its effect."""
        if operation.key is not None:
            return True
        return operation.id in self.keys and not is_filed(db, self._alias("respelt", operation.id))


def knows_sent_key(authority: Authority, operation: Row, key: str | None) -> bool:
    """Returns whether `key` is what an operation was sent with. One restored from the log has not stored it."""
    if key is None or operation.key is not None:
        return key is not None
    with authority.transaction() as (db, _):
        return not is_filed(db, _alias(operation.tenant, operation.tool, "respelt", operation.id))


def _alias(*words: object) -> str:
    return hashed(json.dumps(words, sort_keys=True))[:24]


def _sent(db: sa.Connection, ids: set[str]) -> Row | None:
    if not ids:
        return None
    query = operations.select().where(operations.c.id.in_(sorted(ids)), operations.c.state != Phase.ABSENT)
    return db.execute(query.order_by(operations.c.id).limit(1)).first()
