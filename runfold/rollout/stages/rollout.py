"""`Rollout`, which joins the application's side of a rollout and the operator's."""

import functools
import os
from typing import TYPE_CHECKING

from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.admin import RolloutAdmin
from runfold.rollout.stages.application import RolloutApplication
from runfold.rollout.stages.assignment import Assigner, PlaybackAssigner
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import RolloutError
from runfold.rollout.stages.watcher import Watcher
from runfold.rollout.targets import Clients
from runfold.runtime.access import runtime_of
from runfold.schemas.names import checked_name

if TYPE_CHECKING:
    from runfold.ledger import Ledger


class Rollout(RolloutApplication, RolloutAdmin):
    """A workflow's rollout. Make one for each workflow in a process: threads and tasks may share it.

    Bundles come from the log. So with the `workflow`'s name no file is needed to serve, or to flag, kill or roll back.
    `scripted` selects a rehearsal: a rollout apart from the real one, and the only kind that takes scripted evidence.
    With `watch`, a process that serves it also has its runs judged, and rolls a bad candidate back.
    """

    def __init__(
        self,
        ledger: "Ledger",
        folder: str | os.PathLike[str] = ".",
        *,
        workflow: str | None = None,
        clients: Clients | None = None,
        scripted: bool = False,
        watch: bool = True,
    ) -> None:
        folder = os.path.abspath(folder)
        self.workflow = Manifest.load(folder).workflow if workflow is None else checked_name("workflow", workflow)
        rollout_log = RolloutLog(ledger, self.workflow, scripted=bool(scripted))
        clients = clients or Clients(ledger)
        manifest = functools.partial(_manifest_of, self.workflow, folder)
        playback = runtime_of(ledger).recorder.playback
        assigner = PlaybackAssigner(rollout_log, playback, manifest) if playback else Assigner(rollout_log)
        self.watcher = Watcher(rollout_log, manifest, clients, is_on=watch)
        RolloutApplication.__init__(self, rollout_log, clients, assigner)
        RolloutAdmin.__init__(self, rollout_log, clients, manifest)


def _manifest_of(workflow: str, folder: str) -> Manifest:
    """Reads the manifest. That is done anew for each action, so that a changed requirement counts at once."""
    manifest = Manifest.load(folder)
    if manifest.workflow != workflow:
        raise RolloutError(f"{manifest.path} is of the workflow {manifest.workflow!r}, not {workflow!r}.")
    return manifest
