"""What a log holds in place of events that it had to give up."""

import secrets
import time

from runfold.log.records import Bundle, Owner
from runfold.schemas import Kind, RunEvent
from runfold.schemas.codec import encode
from runfold.schemas.vocabulary import RUN_KINDS


def could_vanish(kinds: list[str]) -> bool:
    """Whether their loss might leave no trace. The rest of a call that has started is missed without any help."""
    return any(kind == Kind.CALL_STARTED or kind in RUN_KINDS for kind in kinds)


def gap_in(owner: Owner) -> Bundle:
    """A stream whose first event never comes, so that the run cannot complete.

    The loss alone would not always show: a whole later entry, or a rejection, leaves no hole in any other stream.
    """
    event = RunEvent(owner.run_id, f"lost-{secrets.token_hex(6)}", 1, Kind.HEARTBEAT, time.time_ns() // 1000)
    return Bundle(owner, [event.kind], [encode(event)])
