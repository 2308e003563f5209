"""Notes the ids of the items in a file that is uploaded to OpenAI, for the batch that will name it as its input."""

import codecs
from typing import Final

import msgspec

from runfold.producers.adapters import MAX_FRAME_BYTES
from runfold.producers.adapters.wire.shapes import dig, label
from runfold.producers.recording.batches.exchanges import BatchExchange
from runfold.producers.recording.batches.known import KnownBatches
from runfold.producers.recording.request import OutgoingRequest
from runfold.schemas import Ending
from runfold.schemas.batches import digest_of, sum_of
from runfold.schemas.payloads import Batch

_MAX_FORM_LINE_BYTES: Final = 1024


class _Item(msgspec.Struct, gc=False):
    custom_id: str


def is_upload(outgoing: OutgoingRequest) -> bool:
    is_form = outgoing.headers.get("content-type", "").startswith("multipart/form-data")
    return is_form and outgoing.method == "POST" and (outgoing.path or "").endswith("/files")


class BatchUpload(BatchExchange):
    """Give the form to `sent`. It holds one line at a time, and gives up on a file that is no batch's input."""

    def __init__(self, batches: KnownBatches, outgoing: OutgoingRequest) -> None:
        super().__init__(batches, outgoing)
        self.begin()

    def begin(self) -> None:
        """Starts over, since a transport may send a body again."""
        self._line: bytearray | None = bytearray()
        self._total, self._ids = 0, sum_of(())

    def sent(self, chunk: bytes) -> None:
        if self._line is None:
            return
        *ends, rest = bytes(chunk).split(b"\n")
        for end in ends:
            if not self._read(self._line + end):
                self._line = None
                return
            self._line.clear()
        self._line += rest
        if len(self._line) > MAX_FRAME_BYTES:
            self._line = None

    def _read(self, line: bytearray) -> bool:
        """Returns whether the line is an item, or may be the form's own."""
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line.startswith(b"{"):
            return len(line) <= _MAX_FORM_LINE_BYTES
        try:
            item = msgspec.json.decode(line, type=_Item)
        except (ValueError, RecursionError):
            return False
        self._total, self._ids = self._total + 1, sum_of([self._ids, digest_of(item.custom_id)])
        return True

    def _record(self, how: Ending, error: BaseException | None) -> None:
        is_stored = how == Ending.EOF and self._reply is not None and self._reply.status < 300
        if not is_stored or self._line is None or not self._total:
            return
        if file_id := label(dig(msgspec.json.decode(self._body.view()), "id")):
            self._batches.remember_input(self._outgoing.host, file_id, Batch(total=self._total, ids=self._ids))
