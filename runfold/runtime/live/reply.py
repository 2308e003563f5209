"""What an end user may see of a run: its replies' text, and how they and the run ended.

Each message is built from named fields, so a new kind of event or a new field never reaches one by itself.
"""

from collections import defaultdict
from typing import Final

from runfold.projections.fold.calls import Call
from runfold.projections.fold.content import Content, pieces_of, whole_texts
from runfold.projections.fold.order import start_of
from runfold.projections.fold.sessions import Session
from runfold.projections.fold.status import RunStatus
from runfold.projections.views.builder import text_of
from runfold.schemas import Ending, Event, Kind, State
from runfold.schemas.vocabulary import BAD_STATES

Message = dict[str, object]

_TYPES: Final = {Kind.TEXT_DELTA: "text", Kind.TEXT_SNAPSHOT: "replace", Kind.REFUSAL: "refusal"}


class Replies:
    """Turns a run's events into messages. Give it every event once, from the start."""

    def __init__(self) -> None:
        self._calls: _Calls | None = None
        self._content: Content = {}
        self._parts: list[Event] = []
        self._started: set[str] = set()
        self._sent: dict[str, str] = {}
        """The text that the client is known to have, of replies whose text is not simply their deltas in order."""

    def doubt_client(self) -> None:
        """Notes that the client got the messages so far from another process, which may have known less."""
        self._sent.clear()

    def messages(self, event: Event, status: RunStatus) -> list[Message]:
        """Returns what the event tells the client. `status` must hold the event, and may hold later ones."""
        if event.kind == Kind.PART:
            self._parts.append(event)
            return []
        parts, self._parts = self._parts, []
        is_text = event.kind in _TYPES
        if not (is_text or event.kind in (Kind.CALL_STARTED, Kind.CALL_CLOSED)):
            return []
        calls = self._calls_of(status)
        if (call := calls.by_stream.get(event.stream_id)) is None:
            return []
        reply, messages = _id_of(call), list[Message]()
        if reply not in self._started:
            self._started.add(reply)
            messages.append({"type": "start", "reply": reply, "discard": calls.replaced_by(call)})
        if is_text and not _is_withheld(call):
            messages += self._text(call, event, parts)
        elif event.kind == Kind.CALL_CLOSED:
            if not (_is_plain(call) or _is_withheld(call)):
                messages += self._whole_text(call)
            state, reason = status.state_of_call(call)
            if state not in (State.IN_PROGRESS, State.CREATED):
                discard = [_id_of(each) for each in calls.rivals(call) if calls.is_void(each)]
                messages.append({"type": "stop", "reply": reply, "state": state, "reason": reason, "discard": discard})
        return messages

    def ending(self, status: RunStatus) -> Message:
        calls = self._calls_of(status)
        discard = [_id_of(call) for call in status.evidence.calls if calls.is_void(call)]
        return {"type": "end", "state": status.state, "reason": status.reason, "discard": discard}

    def _calls_of(self, status: RunStatus) -> "_Calls":
        if self._calls is None or self._calls.status is not status:
            self._calls = _Calls(status)
        return self._calls

    def _text(self, call: Call, event: Event, parts: list[Event]) -> list[Message]:
        pieces = self._content.setdefault(event.stream_id, [])
        is_next = not pieces or pieces[-1][0] < event.seq
        pieces += (added := pieces_of([*parts, event]))
        if event.kind != Kind.REFUSAL and not (is_next and _is_plain(call)):
            return self._whole_text(call)
        self._sent.pop(_id_of(call), None)
        texts = [text for _, _, text in whole_texts(added) if text is not None]
        return [{"type": _TYPES[Kind(event.kind)], "reply": _id_of(call), "text": text} for text in texts]

    def _whole_text(self, call: Call) -> list[Message]:
        """Brings the client to the text that the call's view has, as for a job that is polled or resumed."""
        reply = _id_of(call)
        text = text_of(call, {each.stream.id: self._content.get(each.stream.id, []) for each in call.exchanges})
        sent, self._sent[reply] = self._sent.get(reply), text
        if sent is None or not text.startswith(sent):
            return [{"type": "replace", "reply": reply, "text": text}]
        return [{"type": "text", "reply": reply, "text": text[len(sent) :]}] if text != sent else []


class _Calls:
    """A run's calls at one moment, and which of them take the place of others."""

    def __init__(self, status: RunStatus) -> None:
        self.status, evidence = status, status.evidence
        self.by_stream = {each.stream.id: call for call in evidence.calls for each in call.exchanges}
        self._by_input: defaultdict[str | None, list[Call]] = defaultdict(list)
        for call in evidence.calls:
            self._by_input[_input_of(call)].append(call)
        self._named = {call.request.replaces for call in evidence.calls}
        restarts = [start_of(each.stream) for each in evidence.entry_states if each.entry and each.entry.starts_over]
        self._redone = [
            call
            for call in (evidence.calls if restarts else ())
            if not call.standing and call.end and evidence.timeline.any_after(restarts, call.end)
        ]
        self._redone_ids = set(map(_id_of, self._redone))

    def rivals(self, call: Call) -> list[Call]:
        """Returns the calls with the same input, itself included."""
        return [call] if (digest := _input_of(call)) is None else self._by_input[digest]

    def is_void(self, call: Call) -> bool:
        """Returns whether its text is no part of the answer. One that was cut and then continued still is."""
        if _is_withheld(call) or _id_of(call) in self._named or _id_of(call) in self._redone_ids:
            return True
        return call.outcome.state in BAD_STATES and any(
            each.started_at > call.started_at or each.outcome.state not in BAD_STATES for each in self.rivals(call)
        )

    def replaced_by(self, call: Call) -> list[str]:
        named = self.by_stream.get(call.request.replaces or "")
        others = [*self.rivals(call), *([named] if named else [])]
        others += [] if _id_of(call) in self._redone_ids else self._redone
        return sorted({_id_of(each) for each in others if each.started_at < call.started_at and self.is_void(each)})


def _id_of(call: Call) -> str:
    return call.exchanges[0].stream.id


def _input_of(call: Call) -> str | None:
    return call.written_input or call.request.fingerprint


def _is_plain(call: Call) -> bool:
    return len(call.exchanges) == 1 and not isinstance(call, Session)


def _is_withheld(call: Call) -> bool:
    """Returns whether runfold kept the reply from the application, as a policy or an unknown event may require."""
    return any(each.closing and each.closing.how in (Ending.STOPPED, Ending.WITHHELD) for each in call.exchanges)
