"""PgBouncer in transaction mode, from the program installed on this machine."""

import shutil
import signal
from pathlib import Path

from sqlalchemy import make_url

from infra.errors import ServerUnavailable
from infra.postgres import unprivileged_account
from infra.process import LocalServer


class LocalPgBouncer(LocalServer):
    """A pooler in front of the database at `server_url`. Its `url` names that database through it.

    Its clients share `pool_size` connections in rotation, so whatever a session keeps soon reaches another client.
    """

    name = "PgBouncer"
    _ready_line = "process up"
    _stop_signal = signal.SIGTERM
    _kill_signal = signal.SIGKILL

    def __init__(self, server_url: str, port: int | None = None, *, pool_size: int = 2) -> None:
        if not (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
            raise ServerUnavailable("pgbouncer is not on PATH or in /usr/sbin.")
        self._program, self._account = program, unprivileged_account()
        super().__init__(port, **self._account)
        self._server, self._pool_size = make_url(server_url), pool_size
        self.url = self._server.set(host="127.0.0.1", port=self.port, query={}).render_as_string(hide_password=False)

    def _initialize(self) -> None:
        server = self._server
        login = {"host": server.host, "port": server.port, "user": server.username, "password": server.password}
        lines = [
            "[databases]",
            "* = " + " ".join(f"{name}='{_escaped(value)}'" for name, value in login.items() if value),
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            f"default_pool_size = {self._pool_size}",
            "server_round_robin = 1",
        ]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        if self._account:
            for path in (self.directory, self.directory / "pgbouncer.ini"):
                shutil.chown(path, self._account["user"], self._account["group"])

    def _command(self) -> list[str | Path]:
        return [self._program, "pgbouncer.ini"]


def _escaped(value: object) -> str:
    return str(value).replace("'", "''")
