"""Node programs, with their pinned packages."""

import shutil
import subprocess
from pathlib import Path

import infra
from tests.conftest import skipped_without_server


def installed(name, tmp_path_factory):
    """Returns a copy of that folder, after `npm ci`."""
    folder = shutil.copytree(Path(__file__).with_name(name), tmp_path_factory.mktemp(name) / "app")
    with skipped_without_server():
        if not shutil.which("npm"):
            raise infra.ServerUnavailable("Node.js and npm are not installed.")
        done = subprocess.run(["npm", "ci", "--no-audit", "--ignore-scripts"], cwd=folder, capture_output=True)
        if done.returncode:
            raise infra.ServerUnavailable(f"npm could not install the SDKs: {done.stderr[-300:]!r}")
    return folder
