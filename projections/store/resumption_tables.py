"""Which runs a handler may have to resume, and who is doing so. It is no projection: a rebuild only adds to it.

A row says only that its run is worth a look. The run's own events say whether there is cause to call the handler.
Times are microseconds since 1970 by the database's clock.
"""

from typing import Final

import sqlalchemy as sa

metadata: Final = sa.MetaData()

_GIVEN_UP: Final = sa.text("gave_up_at IS NOT NULL")

resumptions: Final = sa.Table(
    "runfold_resumptions",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("workflow", sa.Text, nullable=False),
    sa.Column("due_at", sa.BigInteger),
    sa.Column("hints", sa.Integer, nullable=False, server_default="0"),
    sa.Column("holder", sa.Text),
    sa.Column("held_until", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("causes", sa.Text, nullable=False, server_default="[]"),
    sa.Column("tries", sa.Integer, nullable=False, server_default="0"),
    sa.Column("retry_at", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("error", sa.Text),
    sa.Column("gave_up_at", sa.BigInteger),
    sa.Column("revision", sa.BigInteger),
    sa.Index("runfold_resumptions_by_due", "workflow", "due_at"),
    sa.Index("runfold_resumptions_given_up", "gave_up_at", sqlite_where=_GIVEN_UP, postgresql_where=_GIVEN_UP),
)
"""`hints` counts the reasons for a look, so that a holder can tell that one came meanwhile. `causes` is a JSON list of
all that the `tries` were for. `retry_at` ends the back-off, which holds against a hint too. `error` is the class of
what the last try raised. Once the handler has given up, `due_at` is null and `revision` is the run's at that time."""

handlers: Final = sa.Table(
    "runfold_handlers",
    metadata,
    sa.Column("workflow", sa.Text, primary_key=True),
    sa.Column("since", sa.BigInteger, nullable=False),
)
"""A cause from before `since` resumes nothing. It is set when the workflow's handler is first deployed."""
