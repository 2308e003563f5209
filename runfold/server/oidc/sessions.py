"""Sessions of the console. They lie in the database, so that every replica knows of a sign-in and of a sign-out."""

import dataclasses
import hashlib
import json
import secrets
import time

import sqlalchemy as sa

from runfold.projections.store.database import Database
from runfold.projections.store.key_tables import sign_ins
from runfold.server.oidc.config import OidcConfig
from runfold.server.oidc.people import Person


class Sessions:
    def __init__(self, database: Database, config: OidcConfig) -> None:
        self._database, self._config = database, config

    def open(self, person: Person) -> str:
        """Returns the new session's secret, of which only a digest is stored."""
        secret, now = secrets.token_urlsafe(32), int(time.time())
        row = {"digest": self._digest(secret), "person": json.dumps(dataclasses.asdict(person)), "opened_at": now}
        with self._database.transaction(writes=True) as connection:
            connection.execute(sign_ins.delete().where(sign_ins.c.expires_at <= now))
            connection.execute(sign_ins.insert(), row | {"expires_at": now + int(self._config.session)})
        return secret

    def find(self, secret: str) -> Person | None:
        """Returns whose the session is, while it lasts. A `session` that was shortened since holds for it too."""
        now = int(time.time())
        lasts = (sign_ins.c.expires_at > now) & (sign_ins.c.opened_at > now - int(self._config.session))
        query = sa.select(sign_ins.c.person).where(sign_ins.c.digest == self._digest(secret), lasts)
        with self._database.reading() as connection:
            found = connection.scalar(query)
        return None if found is None else Person(**json.loads(found))

    def close(self, secret: str) -> None:
        with self._database.transaction(writes=True, synced=True) as connection:
            connection.execute(sign_ins.delete().where(sign_ins.c.digest == self._digest(secret)))

    def _digest(self, secret: str) -> str:
        """It covers the provider, since another one's groups of the same name are other groups."""
        return hashlib.sha256(json.dumps([self._config.issuer, self._config.client_id, secret]).encode()).hexdigest()
