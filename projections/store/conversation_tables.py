"""Which entry is continuing each run's conversation. It is no projection: a rebuild leaves it alone."""

from typing import Final

import sqlalchemy as sa

metadata: Final = sa.MetaData()

leases: Final = sa.Table(
    "runfold_conversation_leases",
    metadata,
    sa.Column("run", sa.Text, primary_key=True),
    sa.Column("entry_id", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("held_until", sa.BigInteger, nullable=False),
)
"""A row lasts for one turn, unless its process dies. `run` is a digest of the run's id, so that such a row names no
run that was forgotten. `held_until` is in microseconds since 1970 by the database's clock.

A turn that ended before the log had it leaves its row, with the holder `spooled` and its last call as `entry_id`.
The MCP gateway has a row for each open call that names no run: `run` is a digest of the call, and `holder` its run."""
