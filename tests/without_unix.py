"""A program that takes away what only Unix has, imports every module, and then records a call and guards a write."""

import asyncio
import importlib
import os
import pkgutil
import select
import signal
import socket
import sys
import time
from pathlib import Path

ABSENT = {
    os: "fork forkpty register_at_fork getuid geteuid getgid getegid chown fchown fchmod pread pwrite fdatasync killpg "
    "setsid getpgid mkfifo statvfs uname sysconf getloadavg sched_getaffinity O_DIRECTORY O_NOFOLLOW O_NONBLOCK",
    signal: "SIGHUP SIGKILL SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGPIPE SIGCHLD alarm setitimer pthread_kill",
    select: "poll epoll",
    socket: "MSG_DONTWAIT",
    time: "clock_gettime tzset",
    asyncio.selector_events.selectors: "PollSelector EpollSelector",
    asyncio.SelectorEventLoop: "add_signal_handler remove_signal_handler",
}


def main():
    importlib.import_module("mcp")  # It chooses its own imports by sys.platform, which cannot be played.
    for name in ("fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "syslog", "readline", "curses", "uvloop"):
        sys.modules[name] = None
    asyncio.selector_events.selectors.DefaultSelector = asyncio.selector_events.selectors.SelectSelector
    for owner, names in ABSENT.items():
        for name in set(names.split()) & vars(owner).keys():
            delattr(owner, name)

    import runfold

    for module in pkgutil.walk_packages(runfold.__path__, "runfold."):
        is_script = module.name.endswith(("__main__", "migrations.env", "examples.support.app"))
        if not (is_script or module.name.startswith("runfold.consumers.worker.")):
            importlib.import_module(module.name)

    from runfold.consumers.rebuild.runner import rebuild
    from runfold.consumers.service import until_signal
    from runfold.testing import Reply, ScriptedProvider
    from runfold.util.file_lock import try_lock
    from tests.sdks import Sdks
    from tests.workflows.shop import POLICY, Shop

    (policy := Path(sys.argv[1], "policy.cedar")).write_text(POLICY)
    (archive := Path(sys.argv[1], "archive")).mkdir()
    shop = Shop()
    with ScriptedProvider() as provider, runfold.Ledger(policy=policy, archive_url=str(archive)) as ledger:
        for run_id in ("first", "again"):
            provider.script(Reply("Hi"))
            with ledger.run("refunds", run_id=run_id, principal="agent", consequential=True) as run:
                Sdks(ledger, provider.url).call()
                shop.refund_tool()("7", 900)
                run.verdict("accepted")
            ledger.wait(run_id)
        rebuild(ledger.settings)
        view = ledger.wait("first")
    with try_lock(archive / "lock") as first, try_lock(archive / "lock") as second:
        print(view.state, len(view.calls), shop.sends, first, second)

    async def interrupted():
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()

    asyncio.run(until_signal(interrupted()))


if __name__ == "__main__":
    main()
