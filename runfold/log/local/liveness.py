"""Tells whether a process that wrote to this folder, or a piece of its work, is still alive.

Each holds a lock on one byte of an empty file, which the system frees when the process ends, however it ends. A process
id would not do: ids are reused, and containers that share the folder do not see each other's.

Without POSIX locks, as on Windows, another process's state is unknown, as if it were on another machine.
"""

import contextlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Final

from runfold.util.private_files import make_private_folder

try:
    import fcntl
except ImportError:
    _HAS_LOCKS = False
else:
    _HAS_LOCKS = True

_FILE_NAME: Final = "processes.lock"
_MAX_OPEN_FILES: Final = 32

_descriptors: Final[dict[str, int]] = {}
"""By the file's identity. Closing any descriptor of a file frees this process's locks on it, so each has only one."""

_bytes: Final[dict[int, int]] = {}
"""By process id, so that a forked child takes its own."""

_held: Final[set[tuple[int, int]]] = set()
"""The process id and the byte of each `hold`. The system would tell a process that its own locks are free."""


def announce(folder: Path) -> str | None:
    """Returns this process's name in the folder, or None where locks cannot be had."""
    try:
        identity, descriptor = _file_in(folder)
        _lock(descriptor, _own_byte(), "exclusive")
    except OSError:
        return None
    return f"{identity}:{_own_byte()}"


def hold(folder: Path) -> tuple[str, Callable[[], None]]:
    """Returns a name that is alive until the process ends, and the function that ends it sooner."""
    held = _, byte = os.getpid(), 1 + secrets.randbits(60)
    _held.add(held)
    identity = ""
    with contextlib.suppress(OSError):
        found, descriptor = _file_in(folder)
        _lock(descriptor, byte, "exclusive")
        identity = found

    def release() -> None:
        with contextlib.suppress(OSError, KeyError):
            _lock(_descriptors[identity], byte, "none")
        _held.discard(held)

    return f"{identity}:{byte}", release


def is_alive(folder: Path, process: str) -> bool | None:
    """Returns whether the named process or work is alive, or None if that is unknown, as in a copy of the folder."""
    named, _, byte = process.rpartition(":")
    if byte.isdecimal() and (os.getpid(), int(byte)) in _held:
        return True
    try:
        identity, descriptor = _file_in(folder)
        if named != identity or not byte.isdecimal():
            return None
        if int(byte) == _own_byte():
            return True
        try:
            _lock(descriptor, int(byte), "shared")
        except (BlockingIOError, PermissionError):
            return True
        _lock(descriptor, int(byte), "none")
    except (OSError, OverflowError):
        return None
    return False


def _own_byte() -> int:
    return _bytes.get(os.getpid()) or _bytes.setdefault(os.getpid(), 1 + secrets.randbits(60))


def _file_in(folder: Path) -> tuple[str, int]:
    if not _HAS_LOCKS:
        raise OSError("This system has no POSIX locks.")
    path = f"{folder}{os.sep}{_FILE_NAME}"  # Every entry comes here, and a Path would double the cost.
    with contextlib.suppress(FileNotFoundError, KeyError):
        identity = _identity(os.stat(path))
        return identity, _descriptors[identity]
    make_private_folder(folder)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    identity = _identity(os.fstat(descriptor))
    if len(_descriptors) >= _MAX_OPEN_FILES:
        with contextlib.suppress(KeyError):
            os.close(_descriptors.pop(next(iter(_descriptors.copy()))))
    return identity, _descriptors.setdefault(identity, descriptor)


def _identity(status: os.stat_result) -> str:
    """Returns what identifies the lock file.

    Nothing writes to the file, so its change time tells it from a copy that got the same inode.
    """
    return f"{status.st_ino}-{status.st_ctime_ns}"


def _lock(descriptor: int, byte: int, mode: str) -> None:
    how = {"exclusive": fcntl.LOCK_EX, "shared": fcntl.LOCK_SH, "none": fcntl.LOCK_UN}[mode]
    fcntl.lockf(descriptor, how | fcntl.LOCK_NB * (mode != "none"), 1, byte)
