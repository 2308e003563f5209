"""The types of notification. To add one, give it a row here and `queue` it where it becomes true."""

from collections.abc import Mapping
from typing import Final, NamedTuple

from runfold.projections.store.notifications import APPROVAL_OPENED, ROLLED_BACK, UNKNOWN_TYPE
from runfold.projections.store.spend import CAP_REACHED

WRITE_DUPLICATED: Final = "write.duplicated"
WRITE_IN_DOUBT: Final = "write.in_doubt"
RUN_FAILED: Final = "run.failed"
TEST: Final = "notification.test"


class NotificationType(NamedTuple):
    one: str
    many: str
    """The headline of a group, after its count."""
    page: str
    """The console's page for one. The fields of its data fill the braces."""
    list_page: str


TYPES: Final[Mapping[str, NotificationType]] = {
    WRITE_DUPLICATED: NotificationType(
        "A write had more than one effect", "writes had more than one effect", "operations?run={run_id}", "operations"
    ),
    ROLLED_BACK: NotificationType(
        "A candidate was rolled back",
        "candidates were rolled back",
        "rollout?workflow={workflow}&scripted={scripted}",
        "rollouts",
    ),
    APPROVAL_OPENED: NotificationType(
        "An approval is waiting", "approvals are waiting", "approvals?run={run_id}", "approvals"
    ),
    WRITE_IN_DOUBT: NotificationType(
        "A write may or may not have happened", "writes are in doubt", "operations?run={run_id}", "operations"
    ),
    "handler.gave_up": NotificationType(
        "A handler gave up on a run", "runs were given up by their handlers", "handlers?run={run_id}", "handlers"
    ),
    CAP_REACHED: NotificationType(
        "A tenant has reached its daily spend cap",
        "tenants have reached their daily spend caps",
        "runs?tenant={tenant}",
        "runs",
    ),
    UNKNOWN_TYPE: NotificationType(
        "A new unknown type is in quarantine",
        "new unknown types are in quarantine",
        "quarantine?type={unknown_type}",
        "quarantine",
    ),
    RUN_FAILED: NotificationType("A run failed", "runs failed", "run?id={run_id}", "runs?state=failed"),
    TEST: NotificationType("This is a test of runfold's notifications", "tests", "runs", "runs"),
}
"""In the order in which they are sent, so a storm of one type holds up none above it."""
