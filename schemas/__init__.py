"""Event types, their versioned Avro schemas, and the codec."""

from runfold.schemas.errors import RunfoldError
from runfold.schemas.events import Draft, Event, ModelEvent, Quarantined, RunEvent, RunSnapshot
from runfold.schemas.payloads import (
    Act,
    Closing,
    Detail,
    Entry,
    Expiry,
    Fault,
    HostedTool,
    Outcome,
    Reply,
    Request,
    Tool,
    Unknown,
    Usage,
    UsageShare,
)
from runfold.schemas.vocabulary import Api, Ending, Kind, Purpose, Reason, State

__all__ = [
    "Act",
    "Api",
    "Closing",
    "Detail",
    "Draft",
    "Ending",
    "Entry",
    "Event",
    "Expiry",
    "Fault",
    "HostedTool",
    "Kind",
    "ModelEvent",
    "Outcome",
    "Purpose",
    "Quarantined",
    "Reason",
    "Reply",
    "Request",
    "RunEvent",
    "RunSnapshot",
    "RunfoldError",
    "State",
    "Tool",
    "Unknown",
    "Usage",
    "UsageShare",
]
