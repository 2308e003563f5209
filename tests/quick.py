"""Spares tests the costs of starting up. A test that is about those is marked `cold_start`."""

import contextlib
import functools
import gc
import os
import tempfile
from pathlib import Path

import certifi
import pytest
import typer.testing

from runfold.projections.store.database import Database
from tests.quick_children import sitecustomize

_migrate = Database._migrate
_init = Database.__init__

# At import, so that xdist's workers have these too.
_CHILDREN = str(Path(sitecustomize.__file__).parent)
_USUAL_PATH = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", _CHILDREN)]
os.environ["PYTHONPATH"] = os.pathsep.join([_CHILDREN, *_USUAL_PATH])
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # None is installed, and the search reads every package's metadata.


def migrate(url):
    """Runs the real migrations, and leaves no connection open."""
    with contextlib.closing(Database(url)) as database:
        _migrate(database)
    return database


@functools.cache
def _migrated():
    """The bytes of an empty SQLite database that the real migrations made."""
    with tempfile.TemporaryDirectory() as folder:
        migrate(f"sqlite:///{folder}/empty.db")
        return Path(folder, "empty.db").read_bytes()


def _copy_or_migrate(database):
    if database.is_sqlite and not (path := Path(database.url.database)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as copy, contextlib.suppress(FileExistsError):
            copy.write(_migrated())
            copy.flush()
            path.hardlink_to(copy.name)  # Another thread or process sees all of it, or none.
    _migrate(database)


class _Statements(dict):
    """Compiled SQL for all engines. SQLAlchemy's key begins with the engine's own dialect object."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


_statements = _Statements()


def _init_with_shared_statements(database, url):
    _init(database, url)
    database._engine.update_execution_options(compiled_cache=_statements)


@pytest.fixture(autouse=True, scope="session")
def quick_start(tmp_path_factory):
    """A new SQLite database is a copy, and SQL and the commands are built once.

    Clients, which speak plain HTTP here, load only one certificate.
    """
    roots = tmp_path_factory.getbasetemp() / "one-root.pem"
    roots.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----\n")[:2]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "_migrate", _copy_or_migrate)
        patch.setattr(Database, "__init__", _init_with_shared_statements)
        patch.setattr(typer.testing, "_get_command", functools.cache(typer.testing._get_command))
        patch.setenv("SSL_CERT_FILE", str(roots))
        yield


@pytest.fixture(autouse=True)
def cold_start(request, monkeypatch):
    if request.node.get_closest_marker("cold_start"):
        monkeypatch.setattr(Database, "_migrate", _migrate)
        monkeypatch.setattr(Database, "__init__", _init)
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(_USUAL_PATH))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """So that the collector does not walk the SDKs' classes again and again."""
    gc.collect()  # Or the last module's garbage would be kept, with its open files.
    gc.freeze()
