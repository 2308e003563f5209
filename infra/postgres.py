"""A PostgreSQL server from the binaries installed on this machine."""

import glob
import os
import pwd
import re
import secrets
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from infra.errors import ServerUnavailable
from infra.process import LocalServer

# Debian and Red Hat keep the server's programs off PATH, as does Homebrew for a versioned formula.
_USUAL_FOLDERS: Final = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)

NO_SYNC: Final[Mapping[str, str]] = {"fsync": "off", "full_page_writes": "off"}
"""Settings for a server whose commits nobody times. Only a crash of the machine itself would lose them."""


class LocalPostgres(LocalServer):
    """A local server.

    `settings` go over PostgreSQL's defaults. It syncs to disk as usual, so benchmarks pay for their commits.
    """

    name = "PostgreSQL"
    _ready_line = "database system is ready to accept connections"
    _stop_signal = signal.SIGINT
    _kill_signal = signal.SIGQUIT  # No checkpoint is written. Unlike SIGKILL, it takes the backends along.

    def __init__(self, port: int | None = None, *, settings: Mapping[str, str] | None = None) -> None:
        self.programs = _find_programs()
        self._account = unprivileged_account()
        super().__init__(port, **self._account)
        self._password = secrets.token_hex(12)
        self.url = f"postgresql://runfold:{self._password}@127.0.0.1:{self.port}/postgres"
        self.settings = {
            "listen_addresses": "127.0.0.1",
            "port": str(self.port),
            "unix_socket_directories": "",
            "max_connections": "200",
            **(settings or {}),
        }

    def _initialize(self) -> None:
        password_file = self.directory / "password"
        password_file.write_text(self._password)
        if self._account:
            for path in (self.directory, password_file):
                os.chown(path, self._account["user"], self._account["group"])
        login = ["--username=runfold", "--auth=scram-sha-256", f"--pwfile={password_file}"]
        self._run_tool(
            [self.programs / "initdb", "--pgdata=data", "--encoding=UTF8", "--locale=C", "--no-sync", *login]
        )

    def _command(self) -> list[str | Path]:
        return [self.programs / "postgres", "-D", "data", *(f"--{key}={value}" for key, value in self.settings.items())]


def _find_programs() -> Path:
    on_path = [Path(initdb).resolve().parent] if (initdb := shutil.which("initdb")) else []
    usual = [folder for pattern in _USUAL_FOLDERS for folder in glob.glob(pattern)]
    usual.sort(key=lambda folder: [int(number) for number in re.findall(r"\d+", folder)], reverse=True)
    for folder in (*on_path, *map(Path, usual)):
        if (folder / "initdb").exists() and (folder / "postgres").exists():
            return folder
    raise ServerUnavailable(f"PostgreSQL's initdb and postgres are not on PATH or in {', '.join(_USUAL_FOLDERS)}.")


def unprivileged_account() -> dict[str, Any]:
    """Returns the arguments that run a process as another user if need be, as PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
