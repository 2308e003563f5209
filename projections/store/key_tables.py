"""The keys that the processes of one ledger sign with, and its sessions. A rebuild leaves them alone."""

from typing import Final

import sqlalchemy as sa

metadata: Final = sa.MetaData()

keys: Final = sa.Table(
    "runfold_keys",
    metadata,
    sa.Column("purpose", sa.Text, primary_key=True),
    sa.Column("key", sa.LargeBinary, nullable=False),
)

sign_ins: Final = sa.Table(
    "runfold_sign_ins",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("person", sa.Text, nullable=False),
    sa.Column("opened_at", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.BigInteger, nullable=False),
)
"""The console's sessions. Times are in seconds since 1970."""
