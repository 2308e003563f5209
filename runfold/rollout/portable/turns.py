"""Puts a conversation in the one order that every API accepts."""

import itertools
from collections.abc import Iterator, Sequence

from runfold.producers.adapters.portable.parts import ID_FOR_ALL, Message, Part, Text, ToolCall, ToolOutput
from runfold.util.config_files import digest


def arranged(messages: Sequence[Message], *, continues: bool) -> tuple[list[Message], list[str]]:
    """Returns the messages in the order that every API accepts, and what is wrong with them.

    Roles alternate, no text is blank, and outputs lead their message in the order of their calls. Each output has its
    tool's name, and each call an id of its own that any API takes. Outputs of calls that a provider holds stay.
    """
    result: list[Message] = []
    faults: list[str] = []
    taken: set[str] = set()
    asked: list[tuple[str, ToolCall]] = []
    for role, parts in _merged(messages):
        if role == "assistant":
            calls = [(part.id, _with_fit_id(part, taken)) for part in parts if isinstance(part, ToolCall)]
            renamed, asked = (call for _, call in calls), calls
            parts = [next(renamed) if isinstance(part, ToolCall) else part for part in parts]
        elif result or not continues:
            parts = [*_outputs(asked, parts, faults), *(part for part in parts if not isinstance(part, ToolOutput))]
            asked = []
        result.append(Message.model_construct(role=role, parts=tuple(parts)))
    _outputs(asked, [], faults)
    if not result:
        faults.append("The request has no message that says anything.")
    elif result[-1].role == "assistant" and not asked:
        faults.append("The conversation ends with the assistant's message. Add the user's next one.")
    if result and result[0].tool_calls and not continues:
        faults.append("The conversation begins with a tool call. Put the user's message before it.")
    return result, faults


def _merged(messages: Sequence[Message]) -> Iterator[tuple[str, list[Part]]]:
    said = [
        (each.role, part) for each in messages for part in each.parts if not isinstance(part, Text) or part.text.strip()
    ]
    for role, group in itertools.groupby(said, key=lambda each: each[0]):
        yield role, [part for _, part in group]


def _with_fit_id(call: ToolCall, taken: set[str]) -> ToolCall:
    """Returns the call with an id that any API takes.

    A new id depends only on what came before, so that a longer conversation keeps its cached prefix.
    """
    if call.id in taken or not ID_FOR_ALL.fullmatch(call.id):
        call = call.model_copy(update={"id": f"call_{digest([call.id, len(taken)])}"})
    taken.add(call.id)
    return call


def _outputs(asked: list[tuple[str, ToolCall]], parts: Sequence[Part], faults: list[str]) -> list[ToolOutput]:
    given, ordered = [part for part in parts if isinstance(part, ToolOutput)], []
    for known_as, call in asked:
        if output := next((each for each in given if each.call_id == known_as), None):
            given.remove(output)
            ordered.append(output.model_copy(update={"call_id": call.id, "name": call.name}))
        else:
            faults.append(f"The call {known_as!r:.60} of {call.name} has no output. Put one in the next message.")
    faults += [f"The output for {each.call_id!r:.60} answers no call of the message before it." for each in given]
    return ordered
