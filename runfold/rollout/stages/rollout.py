"""A workflow's rollout, from both sides."""

import functools
import os
from typing import TYPE_CHECKING

from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.assigning import Assigner
from runfold.rollout.stages.book import Book
from runfold.rollout.stages.events import RolloutError
from runfold.rollout.stages.operating import Operating
from runfold.rollout.stages.replaying import ReplayingAssigner
from runfold.rollout.stages.serving import Serving
from runfold.rollout.targets import Clients
from runfold.schemas.names import checked_name

if TYPE_CHECKING:
    from runfold.ledger import Ledger


class Rollout(Serving, Operating):
    """One for each workflow in a process: threads and tasks may share it.

    Bundles come from the log. So with the `workflow`'s name no file is needed to serve, or to flag, kill or roll back.
    `scripted` selects a rehearsal: a rollout apart from the real one, and the only kind that takes scripted evidence.
    """

    def __init__(
        self,
        ledger: "Ledger",
        folder: str | os.PathLike[str] = ".",
        *,
        workflow: str | None = None,
        clients: Clients | None = None,
        scripted: bool = False,
    ) -> None:
        folder = os.path.abspath(folder)
        self.workflow = Manifest.load(folder).workflow if workflow is None else checked_name("workflow", workflow)
        book = Book(ledger, self.workflow, scripted=bool(scripted))
        clients = clients or Clients(ledger)
        manifest, playback = functools.partial(_manifest_of, self.workflow, folder), ledger._core.recorder.playback
        Serving.__init__(
            self, book, clients, ReplayingAssigner(book, playback, manifest) if playback else Assigner(book)
        )
        Operating.__init__(self, book, clients, manifest)


def _manifest_of(workflow: str, folder: str) -> Manifest:
    """Read anew for each act, so that a changed requirement counts at once."""
    manifest = Manifest.load(folder)
    if manifest.workflow != workflow:
        raise RolloutError(f"{manifest.path} is of the workflow {manifest.workflow!r}, not {workflow!r}.")
    return manifest
