"""Alembic migrations of the projections. `runfold.projections.database` applies them."""
