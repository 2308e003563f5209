"""`runfold notifications`."""

import secrets
import time
from typing import TYPE_CHECKING, Annotated, Final

import typer

from runfold.cli import options
from runfold.cli.context import open_reader, refuse_in_playback
from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, table
from runfold.cli.output.terminal import Line
from runfold.schemas import RunfoldError

if TYPE_CHECKING:
    from runfold.consumers.notifications.status import NotificationView

app = typer.Typer(name="notifications", help="Test notifications, and see what was sent.", no_args_is_help=True)

_COLUMNS: Final = (
    Column("TYPE"),
    Column("RUN"),
    Column("STATE"),
    Column("AGE", numeric=True),
    Column("TRIES", numeric=True),
    Column("MESSAGE", optional=True),
)
_COLORS: Final = {"pending": "yellow", "failing": "red", "sent": "green"}


@app.command("list")
def list_notifications(
    unsent: Annotated[bool, typer.Option("--unsent", help="Only those that are pending or failing.")] = False,
    run_id: options.OnlyRun = None,
    message_id: Annotated[
        str | None, typer.Option("--message", metavar="ID", callback=options.name, help="Only those of one message.")
    ] = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
) -> None:
    """List the notifications of the last 7 days, the latest first, and say why any are not being sent."""
    from runfold.consumers.notifications.status import delivery_status, latest_notifications

    with open_reader() as reader:
        with reader.runtime().database.transaction() as connection:
            status = delivery_status(connection)
            found = latest_notifications(
                connection, only_unsent=unsent, run_id=run_id, message_id=message_id, limit=limit + 1
            )
        if as_json:
            listed = [each.model_dump(mode="json") for each in found[:limit]]
            terminal.print_json(status.model_dump(mode="json") | {"notifications": listed})
            return
        if found:
            table(_COLUMNS, map(_row, found[:limit]))
        if not status.is_on:
            terminal.say("Notifications are off. They turn on when a process with RUNFOLD_NOTIFY_URL starts.")
        elif status.unsent:
            terminal.say(f"Unsent: {phrases.count(status.unsent, 'notification')}. {status.error or ''}".strip())
        else:
            terminal.say("Nothing is unsent.")
        if status.is_stopped:
            terminal.say("Sending has stopped. Change RUNFOLD_NOTIFY_URL, or run: runfold notifications retry")
        if len(found) > limit:
            terminal.note_more(limit)


@app.command()
def test() -> None:
    """Send one test message to RUNFOLD_NOTIFY_URL. It exits with 1 unless the receiver takes it."""
    from runfold.consumers.notifications.formats import Item, Message
    from runfold.consumers.notifications.receiver import Receiver
    from runfold.consumers.notifications.types import TEST
    from runfold.settings import Settings

    refuse_in_playback("sent")
    receiver, id = Receiver(Settings.load()), f"msg_{secrets.token_hex(12)}"
    if failure := receiver.post(Message(id, TEST, [Item(id, time.time_ns() // 1000, {"run_id": None})])):
        raise RunfoldError(f"{failure.error} Notifications go out as {receiver.format.name}.")
    terminal.say(f"The receiver took the test. Notifications go out as {receiver.format.name}.")


@app.command()
def retry() -> None:
    """End every pause, even after a 410, so that the processes with RUNFOLD_NOTIFY_URL try again at once."""
    from runfold.consumers.notifications.queue import clear_failures
    from runfold.consumers.notifications.status import delivery_status

    refuse_in_playback("retried")
    with open_reader() as reader, reader.runtime().database.transaction(writes=True) as connection:
        clear_failures(connection)
        unsent = delivery_status(connection).unsent
    terminal.say(f"Due now: {phrases.count(unsent, 'notification')}.")


@app.command()
def off() -> None:
    """Stop queueing notifications, and drop those that are unsent.

    First take RUNFOLD_NOTIFY_URL from every process, since any that has it turns them on again.
    """
    from runfold.consumers.notifications.status import turn_off

    refuse_in_playback("turned off")
    with open_reader() as reader, reader.runtime().database.transaction(writes=True) as connection:
        dropped = turn_off(connection)
    terminal.say(f"Notifications are off. Dropped unsent: {phrases.count(dropped, 'notification')}.")


def _row(each: "NotificationView") -> list[Line]:
    state, age = (each.state, _COLORS[each.state]), phrases.age(each.occurred_at)
    return [each.type, each.run_id or "", state, age, str(each.attempts), each.message_id or ""]
