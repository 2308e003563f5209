"""Takes the current run into threads, pools and greenlets, by wrapping the methods that start work.

Each wrapper calls what it found in its place, so other libraries can wrap the same methods before or after. Only
runfold's own variables are passed on. A pool starts its workers outside any run, and each task gets its submitter's.
"""

import asyncio
import concurrent.futures
import functools
import importlib
import inspect
import multiprocessing.pool
import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from types import MethodType
from typing import Any, Final

from runfold.producers.context import current, processes, spans
from runfold.producers.context.current import run_with
from runfold.producers.recording import failover
from runfold.producers.recording.spend import call_limit
from runfold.producers.recording.turns import listener

Function = Callable[..., Any]

_POOL_METHODS: Final = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_NO_RUN: Final[dict[ContextVar[Any], Any]] = {current.links: (), spans.scopes: ()}

task_watchers: Final[ContextVar[tuple[Callable[[concurrent.futures.Future[Any]], None], ...]]] = ContextVar(
    "runfold_task_watchers", default=()
)
"""Each is given the future of every task that is submitted to an executor from here."""

task_variables: Final[list[ContextVar[Any]]] = [failover.current, listener, task_watchers, call_limit]
"""What a task gets besides the run. They belong to one call or operation, which a thread may long outlive."""

_wrapped: Final[set[tuple[type, str]]] = set()


def install() -> None:
    """Wraps the methods that start threads and tasks, for the life of the process.

    Outside any run a wrapper only calls through.
    """
    _wrap(threading.Thread, "start", _start_thread)
    if "start" in vars(threading.Timer):  # OpenTelemetry gives it one, which calls Thread's as it was then.
        _wrap(threading.Timer, "start", _start_thread)
    _wrap(concurrent.futures.ThreadPoolExecutor, "submit", _submit_to_threads)
    _wrap(concurrent.futures.ProcessPoolExecutor, "submit", _submit_to_processes)
    _wrap(concurrent.futures.Future, "add_done_callback", _add_done_callback)
    _wrap(multiprocessing.pool.Pool, "__init__", _outside_runs)
    for name in _POOL_METHODS:
        _wrap(multiprocessing.pool.Pool, name, _submit_to_pool)


def install_for_entry() -> None:
    """Adds the wrappers that depend on the libraries in use, and those that only generators need."""
    if greenlet := getattr(sys.modules.get("gevent"), "Greenlet", None):
        greenlet.add_spawn_callback(_start_greenlet)  # It keeps a set.
    if current.is_any_held_by_generator():
        _wrap(asyncio.BaseEventLoop, "create_task", _create_task)
        if loop := getattr(sys.modules.get("uvloop"), "Loop", None):
            _wrap(loop, "create_task", _create_task)
        backend = importlib.import_module("anyio._backends._asyncio").AsyncIOBackend
        _wrap(backend, "run_sync_in_worker_thread", _run_in_anyio_thread)


def _wrap(owner: type, name: str, wrapper: Function) -> None:
    if (owner, name) in _wrapped:
        return
    found = inspect.getattr_static(owner, name)
    is_class_method = isinstance(found, classmethod)

    @functools.wraps(getattr(owner, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = found.__get__(None, self) if is_class_method else found.__get__(self, type(self))
        if not current.links.get() and not current.held_by_generators:
            return original(*args, **kwargs)
        return wrapper(original, self, *args, **kwargs)

    setattr(owner, name, classmethod(method) if is_class_method else method)
    _wrapped.add((owner, name))


def _as_task(function: Function) -> Function:
    _correct_context_of(function)
    values = {variable: value for variable in task_variables if (value := variable.get(None)) is not None}
    values[current.links], values[spans.scopes] = current.current_links(), spans.current_scopes()
    return functools.partial(run_with, values, current.for_generator(function))


def _correct_context_of(function: object) -> None:
    """Corrects the copied context whose `run` method is the function, if it is one.

    `asyncio.to_thread` and many frameworks hand over the `run` method of a context that they have just copied.
    """
    if current.is_any_held_by_generator():
        method = function.func if isinstance(function, functools.partial) else function
        if inspect.isbuiltin(method) and isinstance(method.__self__, Context):
            current.correct(method.__self__)


def _outside_runs(original: Function, _: object, /, *args: Any, **kwargs: Any) -> Any:
    return run_with(_NO_RUN, original, *args, **kwargs)


def _start_thread(start: Function, thread: threading.Thread, /) -> Any:
    if thread.name.startswith("runfold-"):  # runfold's own threads serve every run.
        return run_with(_NO_RUN, start)
    links = current.links_for_thread(is_one_task=type(thread) is threading.Timer)
    if not links or thread.ident is not None:
        return start()
    _correct_context_of(getattr(thread, "_target", None))
    run, attributes, span_scopes = thread.run, vars(thread), spans.current_scopes()
    had_own_run = "run" in attributes

    def run_in_run(_: threading.Thread) -> None:
        if getattr(attributes.get("run"), "__func__", None) is run_in_run:  # Or the thread would stay in a cycle.
            del attributes["run"]
            if had_own_run:
                attributes["run"] = run
        current.links.set(links)
        spans.scopes.set(span_scopes)
        run()

    attributes["run"] = MethodType(run_in_run, thread)  # Sentry calls its `__func__` with the thread.
    return start()


def _start_greenlet(greenlet: Any) -> None:
    if greenlet.gr_context is not None:
        if current.is_any_held_by_generator():
            current.correct(greenlet.gr_context)
    elif links := current.links_for_thread():
        greenlet.gr_context = Context()
        greenlet.gr_context.run(current.links.set, links)
        greenlet.gr_context.run(spans.scopes.set, spans.current_scopes())


def _submit_to_threads(submit: Function, _: object, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(run_with(_NO_RUN, submit, _as_task(function), *args, **kwargs))


def _submit_to_processes(submit: Function, _: object, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(run_with(_NO_RUN, submit, processes.as_task(function), *args, **kwargs))


def _watched(future: concurrent.futures.Future[Any]) -> concurrent.futures.Future[Any]:
    for watch in task_watchers.get():
        watch(future)
    return future


def _add_done_callback(add: Function, _: object, /, fn: Function) -> Any:
    return add(_as_task(fn))


def _submit_to_pool(submit: Function, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    """Submits a task to a pool, with the current run. Callbacks are called in this process, whatever the pool."""
    bound = inspect.signature(submit).bind(*args, **kwargs)
    as_task = _as_task if isinstance(pool, multiprocessing.pool.ThreadPool) else processes.as_task
    for name, carried in (("func", as_task), ("callback", _as_task), ("error_callback", _as_task)):
        if bound.arguments.get(name) is not None:
            bound.arguments[name] = carried(bound.arguments[name])
    return submit(*bound.args, **bound.kwargs)


def _create_task(create: Function, _: object, /, *args: Any, **kwargs: Any) -> Any:
    """Creates a task in the run that is current here.

    A task copies its creator's context, which does not say whether that was a generator or its reader.
    """
    if not current.is_any_held_by_generator():
        return create(*args, **kwargs)
    if kwargs.get("context") is not None:
        current.correct(kwargs["context"])
        return create(*args, **kwargs)
    here: dict[ContextVar[Any], Any] = {current.links: current.current_links(), spans.scopes: spans.current_scopes()}
    return run_with(here, create, *args, **kwargs)


def _run_in_anyio_thread(run: Function, _: object, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return run(_as_task(function) if current.is_any_held_by_generator() else function, *args, **kwargs)
