"""Explains what a run's handler has done, and what it is yet to do."""

from runfold.ops.explain.context import ExplanationContext, command_line, count, when


def describe_handler(context: ExplanationContext) -> None:
    if (resumption := context.resumption) is None or not (resumption.tries or resumption.gave_up_at):
        return
    what = f"{count(resumption.tries, 'time')}, for {', '.join(resumption.causes)}"
    last = f"The last call raised {resumption.error}." if resumption.error else None
    if resumption.gave_up_at is None:
        context.add_detail(f"Its handler has been called {what}.", last)
        return
    context.add_detail(
        f"Its handler gave up at {when(resumption.gave_up_at)}. It was called {what}.",
        last or "The last call died, or returned with that work not done.",
    )
    context.add_step(
        "Mend the cause, and have the handler try again.", command_line("handlers retry", resumption.run_id)
    )
