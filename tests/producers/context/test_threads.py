"""The current run in threads, pools and greenlets."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

from runfold import carry
from runfold.producers.context import threads
from runfold.workflows import HostedPolicy, HostedToolError, ToolRefusedError, WorkflowError, current_operation
from tests.restricted import as_read_only

AGENT = {"tenant": "west", "principal": "agent"}


def joined(thread):
    thread.start()
    thread.join()


def in_subclass(work):
    class Worker(threading.Thread):
        def run(self):
            work()

    joined(Worker())


def in_executor(use):
    def start(work):
        with ThreadPoolExecutor(1) as pool:
            use(pool, work)

    return start


def in_pool(use):
    def start(work):
        with ThreadPool(1) as pool:
            use(pool, work)

    return start


def in_callback(pool, work):
    added = threading.Event()
    pool.submit(added.wait).add_done_callback(lambda _: work())
    added.set()


def in_loop_executor(work):
    async def main():
        await asyncio.get_running_loop().run_in_executor(None, work)

    asyncio.run(main())


WAYS = {
    "thread": lambda work: joined(threading.Thread(target=work)),
    "subclass": in_subclass,
    "timer": lambda work: joined(threading.Timer(0, work)),
    "nested": lambda work: joined(threading.Thread(target=in_subclass, args=(work,))),
    "submit": in_executor(lambda pool, work: pool.submit(work).result()),
    "map": in_executor(lambda pool, work: list(pool.map(lambda _: work(), [1]))),
    "callback": in_executor(in_callback),
    "run_in_executor": in_loop_executor,
    "apply": in_pool(lambda pool, work: pool.apply(func=work)),
    "starmap": in_pool(lambda pool, work: pool.starmap(work, [()])),
    "imap": in_pool(lambda pool, work: list(pool.imap_unordered(lambda _: work(), [1]))),
    "pool callback": in_pool(lambda pool, work: pool.apply_async(int, callback=lambda _: work()).get()),
}


@pytest.fixture
def consumer():
    """A thread that starts with the first job that it is given, and serves until the test ends."""
    jobs = queue.SimpleQueue()

    def serve():
        for work, future in iter(jobs.get, None):
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    thread = threading.Thread(target=serve)

    def do(work):
        if thread.ident is None:
            thread.start()
        jobs.put((work, future := Future()))
        return future.result()

    yield do
    jobs.put(None)
    thread.join()


def read_only(ledger, run_id):
    return as_read_only(ledger.run("w", run_id=run_id, **AGENT))


@pytest.mark.parametrize("way", WAYS)
def test_a_cut_call_counts_wherever_the_run_sends_it(ledger, ask, said, way):
    with ledger.run("w", run_id="r"):
        WAYS[way](lambda: ask("cut"))
    assert (said("r"), said()) == (["cut"], [])
    assert ledger.wait("r").state != "completed"


@pytest.mark.parametrize("make", [ThreadPoolExecutor, ThreadPool])
def test_a_task_belongs_to_the_run_that_submitted_it(ledger, ask, said, make):
    both = threading.Barrier(2)

    def work(name):
        with ledger.run("w", run_id=name):
            both.wait()
            list(pool.map(ask, [name] * 3))

    with contextlib.ExitStack() as stack:
        with ledger.run("w", run_id="first", capture="metadata"):
            pool = stack.enter_context(make(1))
            list(pool.map(int, [1]))
        with ThreadPoolExecutor(2) as requests:
            list(requests.map(work, "ab"))
        list(pool.map(ask, ["alone"]))
    assert (said("a"), said("b"), said()) == (["a"] * 3, ["b"] * 3, ["alone"])
    assert ledger.wait("first").call_count == 0


def test_a_task_that_is_still_queued_when_the_run_is_left_joins_it(ledger, ask, said):
    left = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with ledger.run("w", run_id="r"):
            pool.submit(left.wait)
            pool.submit(ask, "cut")
        left.set()
    assert (said("r"), ledger.wait("r").state != "completed") == (["cut"], True)


def test_a_guarded_tool_works_in_a_pool_and_a_read_only_run_cannot_write_there(ledger, shop):
    refund = shop.refund_tool()
    with ThreadPoolExecutor(1) as pool:
        with ledger.run("w", **AGENT):
            pool.submit(refund, "1", 100).result()
        with read_only(ledger, "shadow"):
            assert pool.submit(refund, "2", 100).exception().result.error == "read_only"
    assert shop.sends == 1


def test_a_task_of_a_tool_knows_its_operation(ledger, shop):
    seen = []
    shop.before.append(lambda: WAYS["submit"](lambda: seen.append(current_operation().id)))
    with ledger.run("w", **AGENT):
        shop.refund_tool()("1", 100)
    assert seen == [shop.refunds[0][0]]


def test_a_timer_outlives_the_entry_but_the_next_that_it_sets_does_not(ledger, ask, said):
    def tick():
        left.wait()
        ask("first")
        joined(threading.Timer(0, ask, ["next"]))

    left, timer = threading.Event(), threading.Timer(0, tick)
    with ledger.run("w", run_id="r"):
        timer.start()
    left.set()
    timer.join()
    assert (said("r"), said()) == (["first"], ["next"])


def test_a_thread_that_outlives_its_run_passes_nothing_to_later_work(ledger, ask, said, inherited, consumer, shop):
    def job():
        with ledger.run("w", run_id="later"):
            ask("own")

    with ledger.run("w", run_id="r", **AGENT):
        consumer(lambda: ask("during"))
    consumer(lambda: ask("after"))
    consumer(job)
    with pytest.raises(WorkflowError, match="outside any run"):
        consumer(lambda: shop.refund_tool()("1", 100))
    with ledger.run("w", run_id="carried"):
        consumer(carry(lambda: ask("carried")))
    assert (said("r"), said("later"), said("carried"), said()) == (["during"], ["own"], ["carried"], ["after"])
    assert inherited("later") == (None, None, None)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_late_prompt_of_a_metadata_run_is_not_stored(ledger, ask, consumer, is_nested):
    def child():
        with ledger.run("w"):
            ask("SECRET")

    with ledger.run("outer") if is_nested else contextlib.nullcontext():
        with ledger.run("w", capture="metadata"):
            consumer(int)
        consumer(lambda: ask("SECRET"))
        consumer(child)
        ask("PUBLIC")
    ledger.flush()
    with ledger.subscribe("events", follow=False) as events:
        stored = repr(list(events))
    assert ("SECRET" in stored, "PUBLIC" in stored) == (False, True)


def test_a_late_thread_of_a_read_only_run_has_no_effect(ledger, sdks, provider, consumer, shop):
    refund, server = shop.refund_tool(), {"type": "mcp", "server_label": "s", "server_url": "https://s.example/mcp"}

    def in_own_run():
        with ledger.run("w", **AGENT):
            refund("1", 100)

    with read_only(ledger, "shadow"):
        consumer(int)
    for work in (in_own_run, lambda: refund("1", 100)):
        with pytest.raises(ToolRefusedError, match="read-only"):
            consumer(work)
    create = functools.partial(sdks.openai.responses.create, model="m", input="hi", tools=[server])
    for work in (create, lambda: sdks.openai.responses.delete("resp_1")):
        with pytest.raises(HostedToolError):
            consumer(work)
    assert (shop.sends, provider.requests) == (0, [])


def test_a_late_call_obeys_the_hosted_policy(ledger, sdks, provider, consumer):
    with ledger.run("w", run_id="r", hosted=HostedPolicy()):
        consumer(int)
    with pytest.raises(HostedToolError):
        consumer(lambda: sdks.openai.responses.create(model="m", input="hi", tools=[{"type": "web_search"}]))
    assert (provider.requests, ledger.wait("r").tools) == ([], [])


@pytest.mark.skipif(getattr(sys.flags, "thread_inherit_context", False), reason="Python passes them on itself")
@pytest.mark.parametrize("way", ["thread", "submit", "apply"])
def test_the_variables_of_the_application_are_not_passed_on(ledger, way):
    variable, seen = contextvars.ContextVar("variable", default="unset"), []
    variable.set("set")
    with ledger.run("w"):
        WAYS[way](lambda: seen.append(variable.get()))
    assert seen == ["unset"]


@pytest.mark.parametrize("was_first", [True, False])
def test_another_library_may_wrap_the_same_methods(ledger, ask, said, monkeypatch, was_first):
    start, seen = inspect.unwrap(threading.Thread.start) if was_first else threading.Thread.start, []

    def wrapped_start(thread):
        """As Sentry's does."""
        run = getattr(thread.run, "__func__", thread.run)
        thread.run = lambda: (seen.append(thread.name), run(thread))
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", wrapped_start)
    if was_first:
        monkeypatch.setattr(threads, "_wrapped", threads._wrapped - {(threading.Thread, "start")})
        threads.install()
    with ledger.run("w", run_id="r"):
        joined(threading.Thread(target=ask, args=("hi",), name="mine"))
    assert (said("r"), "mine" in seen) == (["hi"], True)


def test_a_timer_whose_start_was_wrapped_first_gets_the_run(ledger, ask, said, monkeypatch):
    monkeypatch.setattr(threading.Timer, "start", inspect.unwrap(threading.Thread.start), raising=False)
    monkeypatch.setattr(threads, "_wrapped", set(threads._wrapped))
    threads.install()
    with ledger.run("w", run_id="r"):
        WAYS["timer"](lambda: ask("hi"))
    assert said("r") == ["hi"]


def test_greenlets_keep_to_the_run_that_spawned_them():
    program = """
        from gevent import monkey
        monkey.patch_all()
        import gevent, gevent.pool
        from runfold import Ledger
        from runfold.producers.context.current import current_entry

        def run_id(_=None):
            gevent.sleep(0)
            return current_entry() and current_entry().owner.run_id

        def request(name):
            with ledger.run("w", run_id=name):
                return gevent.spawn(run_id).get(), *pool.map(run_id, [1])

        with Ledger() as ledger:
            pool = gevent.pool.Pool(2)
            print([each.get() for each in [gevent.spawn(request, name) for name in "ab"]], pool.spawn(run_id).get())
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, check=True)
    assert done.stdout == "[('a', 'a'), ('b', 'b')] None\n"
