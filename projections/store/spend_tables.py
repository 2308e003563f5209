"""What has been counted against spend caps. It is no projection: a rebuild, pruning and `forget` leave it alone."""

from typing import Final

import sqlalchemy as sa

metadata: Final = sa.MetaData()

totals: Final = sa.Table(
    "runfold_spend",
    metadata,
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("spent", sa.BigInteger, nullable=False),
    sa.Column("cap", sa.BigInteger),
    sa.Column("enclosing", sa.Text, nullable=False),
)
"""A row for each capped run, and for each day of a capped tenant. `scope` names either only by a digest. Amounts are in
billionths of a dollar, and `spent` includes the holds. A run has its `cap`, and the scopes of the capped runs around it
with spaces between. An evaluation has two rows under its id, of which one counts tokens."""

holds: Final = sa.Table(
    "runfold_spend_holds",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("scopes", sa.Text, nullable=False),
    sa.Column("amount", sa.BigInteger, nullable=False),
    sa.Column("job", sa.Text),
    sa.Column("day", sa.Text, nullable=False),
    sa.Index("runfold_spend_holds_by_job", "job"),
)
"""A row for each call that is counted by its estimate, until its cost is known.
`job` is a digest of the provider's id for it, or of the key of its WebSocket."""
