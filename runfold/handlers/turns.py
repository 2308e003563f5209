"""Lets the application's own entry wait for a handler that is in its run, so that the two do not both answer."""

import contextlib
import functools
import time
from typing import Final

from runfold.projections.store.database import DatabaseError
from runfold.projections.store.resumption_tables import resumptions
from runfold.runtime.runtime import Runtime
from runfold.workflows.leases import holder_of

LONGEST_WAIT_S: Final = 30.0
_POLL_S: Final = 0.05


def wait_for_handler(runtime: Runtime, run_id: str) -> None:
    """Returns once no process holds the run, or after `LONGEST_WAIT_S`. Call it with the entry already open.

    The entry reaches the log before the lease is read, and a holder reads the log after it has taken the lease. So at
    least one of the two sees the other.
    """
    query = functools.partial(holder_of, runtime.database, runtime.settings.dir, resumptions.c.run_id, run_id)
    deadline = time.monotonic() + LONGEST_WAIT_S
    with contextlib.suppress(DatabaseError):  # Without the database no handler is called either.
        if runtime.look_up(query)[1] is None:  # The run is not even marked for a look.
            return
        runtime.flush(min(runtime.settings.log_timeout, 2.0), deferred_of=())
        while runtime.look_up(query)[1] and time.monotonic() < deadline:
            time.sleep(_POLL_S)
