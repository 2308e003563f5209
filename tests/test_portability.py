"""What a user on Windows meets, as far as Linux can play it."""

import os
import re
import shutil
import subprocess
import sys

from tests.paths import ROOT


def test_every_module_but_the_workers_imports_and_a_write_happens_once_without_unix(tmp_path):
    command = [sys.executable, "-m", "tests.without_unix", tmp_path]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "completed 1 1 True False\n"), done.stderr


def test_a_clone_without_symlinks_is_mended_by_the_commands_that_it_prints(tmp_path):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    shutil.copytree(ROOT / "runfold/util", origin / "runfold/util", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "runfold/__init__.py", origin / "runfold")
    links = [each for each in (ROOT / "runfold").iterdir() if each.is_symlink()]
    for link in links:
        (origin / "runfold" / link.name).symlink_to(link.readlink())

    def run(command, folder=clone):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        return subprocess.run(command.split(), cwd=folder, env=environment, capture_output=True, text=True)

    for command in ("init", "add .", "-c user.name=A -c user.email=a@example.com commit --no-gpg-sign -m A"):
        run(f"git {command}", origin).check_returncode()
    run("git clone -c core.symlinks=false origin clone", tmp_path).check_returncode()

    error = subprocess.run([sys.executable, "-c", "import runfold"], cwd=clone, capture_output=True, text=True).stderr
    for command in re.findall(r"git [^,\n]+", error.splitlines()[-1]):
        run(command).check_returncode()

    assert "symbolic links" in error
    assert [(clone / "runfold" / link.name).is_symlink() for link in links] == [True] * 5
