"""Works out which earlier call a request goes on from, and so what it adds to the conversation.

Digests and the provider's ids link most calls without any content. Of a chain that digests link, only the last
request is read. Histories are compared only where nothing else links them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

from runfold.conversation import comparison
from runfold.conversation.comparison import Overlap, key_of
from runfold.conversation.memory import Calls, EarlierCall, tag
from runfold.conversation.models import Absence, Change
from runfold.conversation.window import Beginning, Recorded, Window
from runfold.producers.adapters.messages import Input, Message
from runfold.schemas import Request

_SIDE_CALLS: Final = 8
_REQUESTS_AT_ONCE: Final = 32


@dataclass(slots=True)
class Link:
    parent: EarlierCall | None = None
    messages: list[Message] = field(default_factory=list)
    """Those that have not been shown."""
    input: Input | None = None
    """The call's own, if its instructions may be new."""
    change: Change | None = None
    dropped: int = 0
    shortened: int = 0
    restored: int = 0
    replaces_instructions: bool = False
    """A system message among its `messages` takes the place of an earlier one."""
    leaves_parent: bool = False
    """It takes the place of its parent's last turns, which a later call may go back to."""
    goes_back: bool = False
    """Its parent is on a branch that the thread had left."""
    absent: Absence | None = None
    is_held: bool = False
    """It goes on from a history at the provider."""


def digest_of(request: Request) -> int:
    return tag(request.input_digest or request.fingerprint)


def tag_of(message: Message) -> int:
    return tag(repr(key_of(message)))


def opening_of(given: Input) -> int:
    return next(map(tag_of, given.messages(0, 1)), 0)


def _distance(earlier: Request, later: Request) -> int | None:
    """Returns how many points before the end of the later input the earlier one ended."""
    points = later.earlier_inputs
    return len(points) - points.index(earlier.input_digest) if earlier.input_digest in points else None


class Linker:
    """Links the calls of one window, in their order. The functions read an earlier call's request and reply."""

    def __init__(
        self,
        window: Window,
        calls: Calls,
        input_of: Callable[[EarlierCall], Input | None],
        reply_of: Callable[[EarlierCall], Message | None],
    ) -> None:
        self._window, self._calls, self._input_of, self._reply_of = window, calls, input_of, reply_of
        self._chain_ends: dict[str, tuple[str, int]] = {}
        """By stream id: a request that goes on from it, and how many points before that one's end it ends."""

    def link(self, number: int, begun: Beginning, horizon: int) -> Link:
        """Links the call that begins at this number in the window. About `horizon` more calls will be asked for."""
        request = begun.request
        if repeated := self._repeated(request):
            return Link(repeated, change="repeated")
        if request.continues:
            return self._held(begun, self._own_request(number, begun, horizon))
        points = [tag(each) for each in reversed(request.earlier_inputs)]
        parents = ((at, each) for at, point in enumerate(points, 1) for each in self._with_digest(point))
        distance, parent = next(parents, (0, None))
        if parent and not parent.is_extended:
            return self._extension(number, begun, horizon, parent, distance)

        own = self._own_request(number, begun, horizon)
        link, keeps_reply = self._by_content(number, own.input) if own.input else (None, False)
        if not (parent or keeps_reply):
            older = ((at, each) for at, point in enumerate(points, 1) if (each := self._calls.older(point)))
            distance, parent = next(older, (0, None))
        if parent and not (link and (parent.is_extended or keeps_reply)):
            link = self._extension(number, begun, 0, parent, distance)
            link.change = "edited" if parent.is_extended else link.change
        return link or Link(None, own.input.messages() if own.input else [], own.input, absent=own.absent)

    def _with_digest(self, digest: int) -> Iterator[EarlierCall]:
        return (each for each in self._calls.latest() if digest and each.digest == digest)

    def _repeated(self, request: Request) -> EarlierCall | None:
        """Returns a call with the same input. In a conversation at the provider, the same words again are new."""
        found = next(self._with_digest(digest := digest_of(request)), None)
        found = found or (self._calls.older(digest) if request.attempt else None)
        return found if found and (found.has_failed or not request.conversation) else None

    def _own_request(self, number: int, begun: Beginning, horizon: int) -> Recorded:
        def unlinked() -> Iterator[str]:
            digests = {begun.request.input_digest}
            for each in self._window.calls_after(number, min(horizon, _REQUESTS_AT_ONCE)):
                if digests.isdisjoint([each.request.input_digest, *each.request.earlier_inputs]):
                    yield each.stream_id
                digests.add(each.request.input_digest)

        return self._window.input(begun.stream_id, unlinked())

    def _held(self, begun: Beginning, own: Recorded) -> Link:
        """Links a request whose history the provider holds."""
        named = tag(begun.request.continues)
        parents = (each for each in self._calls.latest() if named in (each.object_id, each.conversation_id))
        parent = next(parents, None) or self._calls.older(named)
        link = Link(parent, own.input.messages() if own.input else [], own.input, absent=own.absent, is_held=True)
        if parent and parent.is_extended:
            link.change = "edited"
        elif parent and link.messages and link.messages[0].role == "assistant":
            self._drop_echo(link.messages, parent)
        return link

    def _extension(self, number: int, begun: Beginning, horizon: int, parent: EarlierCall, distance: int) -> Link:
        """Links a request whose digests show that it begins with all of its parent's input."""
        if begun.stream_id not in self._chain_ends:
            self._follow_chain(number, begun, horizon)
        source, end = self._chain_ends.pop(begun.stream_id)
        read = self._window.input(source)
        if read.input is None or read.may_lack_texts:
            read, end = self._window.input(begun.stream_id), 0
        if read.input is None:
            return Link(parent, absent=read.absent)
        messages = None if read.may_lack_texts else read.input.between(end + distance, end)
        if messages is None:
            earlier, own = self._input_of(parent), self._window.input(begun.stream_id).input or read.input
            messages = comparison.overlap_of(earlier, None, own).added if earlier else own.messages()
        link = Link(parent, messages)
        is_rewritten = messages and messages[0].role == "assistant" and not self._drop_echo(messages, parent)
        if is_rewritten and self._reply_of(parent):
            link.change = "edited"
        return link

    def _follow_chain(self, number: int, begun: Beginning, horizon: int) -> None:
        last, ends = begun, {begun.stream_id: 0}
        for each in self._window.calls_after(number, horizon):
            if (distance := _distance(last.request, each.request)) and each.request.api == last.request.api:
                last, ends[each.stream_id] = each, ends[last.stream_id] + distance
        self._chain_ends |= {name: (last.stream_id, ends[last.stream_id] - end) for name, end in ends.items()}

    def _drop_echo(self, messages: list[Message], parent: EarlierCall) -> bool:
        """Takes the parent's reply from the start of the messages, and returns whether it was there.

        A tool call that was put behind the reply, to carry a result that came late, stays.
        """
        if self._is_echo(messages[0], parent):
            del messages[0]
            return True
        said, last = messages[0].contents[:-1], messages[0].contents[-1:]
        if said and last[0].type == "tool_call" and self._is_echo(Message("assistant", said), parent):
            messages[0] = Message("assistant", last)
            return True
        return False

    def _is_echo(self, message: Message, parent: EarlierCall) -> bool:
        """Returns whether a message is the reply to the parent's input, from any attempt or from all in a row."""
        key, silence = key_of(message), key_of(Message("assistant", []))
        replies: list[Message] = []
        for call in self._with_digest(parent.digest) if parent.digest else [parent]:
            reply = self._reply_of(call)
            if key == (key_of(reply) if reply else silence):
                return True
            replies[:0] = [reply] if reply else []
        return key == key_of(Message("assistant", [each for reply in replies for each in reply.contents]))

    def _by_content(self, number: int, given: Input) -> tuple[Link | None, bool]:
        """Returns the link that the histories show, if any, and whether this one holds its parent's reply."""
        opening, has_history = opening_of(given), len(given.items) > 1
        leaves = [each for each in self._calls.latest() if not each.is_extended]
        best: tuple[EarlierCall, Input, Overlap] | None = None
        for call in leaves:
            if call.is_left and best and best[2].keeps_reply and not best[2].inserted:
                continue
            if (has_history or (opening and call.opening == opening)) and (earlier := self._input_of(call)):
                reply = self._reply_of(call)
                overlap = comparison.overlap_with_tail(earlier, reply, given) if call.is_held else None
                overlap = overlap or comparison.overlap_of(earlier, reply, given, call.left_out)
                if overlap.kept > (best[2].kept if best else 0):
                    best = call, earlier, overlap
                if overlap.keeps_reply and not (overlap.dropped or overlap.shortened):
                    break
        if best and (link := self._related(number, given, opening, *best)):
            return link, best[2].keeps_reply
        summarised = self._summarised(number, given, leaves)
        return Link(summarised, given.messages(), given, "compacted") if summarised else None, False

    def _summarised(self, number: int, given: Input, leaves: list[EarlierCall]) -> EarlierCall | None:
        """Returns the last call of a conversation that this history replaces, though it keeps none of its turns."""
        start = given.instructions[1:] + given.messages(0, 2)
        instructions = list(map(tag_of, given.instructions[:1]))
        own = [each for each in leaves if not each.is_first and each.instructions[:1] == instructions]
        for call in own if instructions else ():
            if comparison.quotes(start, self._reply_of(call)) and not self._goes_on_later(number, call):
                return call
        return own[0] if own and comparison.has_summary(start) else None

    def _related(
        self, number: int, given: Input, opening: int, call: EarlierCall, earlier: Input, overlap: Overlap
    ) -> Link | None:
        """Returns how a request stands to the call that it has most in common with, unless that is by chance."""
        link = Link(call, overlap.added, given, dropped=overlap.dropped, shortened=overlap.shortened)
        link.restored, link.replaces_instructions = overlap.restored, overlap.replaces_instructions
        link.leaves_parent = not overlap.keeps_reply and bool(overlap.dropped or overlap.replaces_instructions)
        is_alike = comparison.are_alike(given.instructions, earlier.instructions)
        is_alike |= call.is_held and not earlier.instructions
        has_summary = comparison.has_summary(overlap.added)
        if not (overlap.added or overlap.dropped or overlap.keeps_reply):
            link.change = "repeated" if is_alike or call.has_failed else "branched"
            return link if link.change == "repeated" or len(given.items) > 1 else None
        if not (opening == call.opening or overlap.keeps_reply or (overlap.keeps_any_reply and overlap.kept > 1)):
            return None
        if not overlap.dropped:
            is_side_call = not is_alike and (not overlap.keeps_reply or self._goes_on_later(number, call))
            link.change = "branched" if is_side_call else "edited" if overlap.inserted else None
            if not is_side_call and not overlap.keeps_reply and self._rewrites_reply(overlap, call):
                link.change = "edited"
            link.change = link.change or ("compacted" if overlap.shortened else None)
        elif not is_alike or (call.is_first and not (overlap.keeps_reply or has_summary)):
            link.change = "branched"
        elif has_summary or (overlap.keeps_reply and overlap.dropped > overlap.inserted):
            link.change = "compacted"
        else:
            link.change = "edited" if overlap.keeps_any_reply or overlap.kept > 1 or not overlap.added else "branched"
        return link if overlap.added or link.change != "branched" or len(given.items) > 1 else None

    def _rewrites_reply(self, overlap: Overlap, call: EarlierCall) -> bool:
        if not (overlap.added and overlap.added[0].role == "assistant"):
            return False
        return not self._drop_echo(overlap.added, call) and self._reply_of(call) is not None

    def _goes_on_later(self, number: int, call: EarlierCall) -> bool:
        """Returns whether one of the next calls goes on from this one, under its instructions."""
        later = self._window.calls_after(number, _SIDE_CALLS)
        return any(call.digest in map(tag, each.request.earlier_inputs) for each in later)
