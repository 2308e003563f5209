"""The object store that `RUNFOLD_ARCHIVE_URL` names: a folder, or a bucket through obstore."""

import concurrent.futures
import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Final, TypeVar

from runfold.projections.archive.bodies import ArchiveError
from runfold.util.private_files import private_opener

if TYPE_CHECKING:
    import obstore.store

TIMEOUT_S: Final = 10.0
"""A request that takes longer counts as failed, though it may still take effect."""

LANDS_WITHIN_S: Final = 120
"""An upload that began this long ago has arrived, or never will."""

AT_ONCE: Final = 16

_LIST_TIMEOUT_S: Final = 600.0
_PART: Final = ".part"
_SECRET_NAME: Final = re.compile(r"(?:AWS|AZURE|GOOGLE)_\w*(?:KEY|SECRET|TOKEN)\w*", re.IGNORECASE)
_Result = TypeVar("_Result")


class StoreError(ArchiveError):
    """The object store cannot be used now."""


class StoreRefusedError(StoreError):
    """The object store answers, and refuses. Its URL or the credentials are wrong."""


class ObjectStore:
    """Any thread may use it. No request outlasts its timeout, and after a slow failure the next ones fail at once."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._backend = _Bucket(url) if "://" in url else _Folder(Path(url))
        self._paused: tuple[float, str] = (0.0, "")

    def exists(self) -> bool:
        """Returns False for a folder that is not there. A bucket that is not there fails its requests."""
        return self._ask([self._backend.exists])[0]

    def make_folder(self, folder: str) -> None:
        """Makes a folder, and the store's own if need be, but nothing above that."""
        self._ask([functools.partial(self._backend.make_folder, folder)])

    def put(self, name: str, data: bytes) -> None:
        """Returns once the whole object is durable. No reader ever sees a part of it. Its folder must be made."""
        self._ask([functools.partial(self._backend.put, name, data)])

    def get(self, name: str) -> bytes | None:
        return self._ask([functools.partial(_unless_missing, functools.partial(self._backend.get, name))])[0]

    def read(self, ranges: dict[str, list[range]]) -> dict[str, list[bytes] | None]:
        """Reads ranges of objects, several objects at a time. A missing object gives None."""
        reads = (functools.partial(self._backend.read, *each) for each in ranges.items())
        requests = [functools.partial(_unless_missing, each) for each in reads]
        found = [each for at in range(0, len(requests), AT_ONCE) for each in self._ask(requests[at : at + AT_ONCE])]
        return dict(zip(ranges, found, strict=True))

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of each object in a folder, by its name there."""
        self.get(f"{folder}/-")  # So that a silent store is found out by the shorter timeout.
        return self._ask([functools.partial(self._backend.sizes, folder)], _LIST_TIMEOUT_S)[0]

    def folders(self) -> list[str]:
        return self._ask([self._backend.folders])[0]

    def delete(self, name: str) -> None:
        self._ask([functools.partial(self._backend.delete, name)])

    def pause(self, seconds: float, cause: str) -> None:
        """Has every request fail at once for a while."""
        self._paused = time.monotonic() + seconds, cause

    def _ask(self, requests: Sequence[Callable[[], _Result]], timeout: float | None = None) -> list[_Result]:
        began, (until, cause) = time.monotonic(), self._paused
        if began < until:
            raise StoreError(f"The archive's store {self.url} cannot be used: {cause}")
        deadline = began + (timeout or TIMEOUT_S)
        try:
            return [each.result(deadline - time.monotonic()) for each in list(map(_started, requests))]
        except Exception as error:
            cause = "It does not answer in time." if isinstance(error, TimeoutError) else _without_secrets(error)
            self.pause(min(time.monotonic() - began, TIMEOUT_S), cause)
            kind = StoreRefusedError if self._backend.is_refusal(error) else StoreError
            raise kind(f"The archive's store {self.url} cannot be used: {cause}") from None


def _unless_missing(request: Callable[[], _Result]) -> _Result | None:
    try:
        return request()
    except FileNotFoundError:
        return None


def _started(request: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    """Starts a request in a daemon thread. A pool's threads would keep the process from ending while one hangs."""
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="runfold-store", daemon=True).start()
    except RuntimeError:  # The interpreter is exiting.
        run()
    return future


def _without_secrets(error: Exception) -> str:
    """Returns an error's first line. Queries and the server's own words go, since they may repeat a credential."""
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.split(r"[\n<{]", text)[0]).rstrip(" :.")
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.fullmatch(name):
            text = text.replace(value, "***")
    return f"{text or type(error).__name__}{f' ({code[1]})' if code else ''}."


class _Folder:
    """obstore's own local store neither syncs its files nor keeps them private."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def exists(self) -> bool:
        """Raises if the folder above is missing too, which no new ledger explains."""
        if self._root.exists():
            return True
        if not self._root.parent.is_dir():
            raise NotADirectoryError(f"There is no folder {self._root.parent}. Mount or create it")
        return False

    def make_folder(self, folder: str) -> None:
        for each in (self._root / folder,) if self.exists() else (self._root, self._root / folder):
            if not each.is_dir():
                each.mkdir(0o700, exist_ok=True)
                _sync(each.parent)

    def put(self, name: str, data: bytes) -> None:
        path = self._root / name
        part = path.with_name(f"{path.name}.{os.urandom(4).hex()}{_PART}")
        try:
            with open(part, "wb", opener=private_opener) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
        _sync(path.parent)

    def get(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def read(self, name: str, ranges: list[range]) -> list[bytes]:
        parts = []
        with open(self._root / name, "rb") as file:
            for each in ranges:
                file.seek(each.start)
                parts.append(file.read(len(each)))
        return parts

    def sizes(self, folder: str) -> dict[str, int]:
        """Also deletes what writers that died have left half written."""
        found: dict[str, int] = {}
        if not self.exists():
            return found
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if not entry.name.endswith(_PART):
                        found[entry.name] = entry.stat().st_size
                    elif entry.stat().st_mtime < time.time() - LANDS_WITHIN_S / 2:
                        os.unlink(entry)
        return found

    def folders(self) -> list[str]:
        return [each.name for each in self._root.iterdir() if each.is_dir()] if self.exists() else []

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (path := self._root / name).unlink()
            _sync(path.parent)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, OSError) and not isinstance(error, TimeoutError)


def _sync(folder: Path) -> None:
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Bucket:
    _used_by: ClassVar[int | None] = None
    """The process in which obstore has started its threads. In a fork of that one, each request would hang."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._store: obstore.store.ObjectStore | None = None

    def _opened(self) -> "obstore.store.ObjectStore":
        if _Bucket._used_by not in (None, os.getpid()):
            raise StoreError("This process was forked from one that had used a bucket, which obstore does not allow.")
        _Bucket._used_by = os.getpid()
        if self._store is None:
            from obstore.store import from_url

            # With `client_options`, obstore would pass over variables such as AWS_ALLOW_HTTP.
            self._store = from_url(self._url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)})
        return self._store

    def exists(self) -> bool:
        return True

    def make_folder(self, folder: str) -> None:
        """Does nothing, because a bucket has only names."""

    def put(self, name: str, data: bytes) -> None:
        self._opened().put(name, data, use_multipart=False)  # No listing shows the parts of an abandoned upload.

    def get(self, name: str) -> bytes:
        return bytes(self._opened().get(name).bytes())

    def read(self, name: str, ranges: list[range]) -> list[bytes]:
        starts, ends = [each.start for each in ranges], [each.stop for each in ranges]
        return list(map(bytes, self._opened().get_ranges(name, starts=starts, ends=ends, coalesce=256 << 10)))

    def sizes(self, folder: str) -> dict[str, int]:
        listed = (each for some in self._opened().list(folder, chunk_size=1000) for each in some)
        return {each["path"].removeprefix(f"{folder}/"): each["size"] for each in listed}

    def folders(self) -> list[str]:
        return list(self._opened().list_with_delimiter()["common_prefixes"])

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._opened().delete(name)

    def is_refusal(self, error: Exception) -> bool:
        from obstore.exceptions import PermissionDeniedError, UnauthenticatedError

        if isinstance(error, FileNotFoundError | PermissionDeniedError | UnauthenticatedError):
            return True
        is_unusable = self._store is None and not isinstance(error, TimeoutError | StoreError)
        return is_unusable or re.search(r"BadScheme|status code: 40[0-5]|redirect without", str(error)) is not None
