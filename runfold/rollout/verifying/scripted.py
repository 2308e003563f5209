"""Answers the probes as a capable model would, from what each request holds. For tests and examples."""

import base64
import hashlib
import json
import re
import uuid
import zlib
from dataclasses import replace
from typing import Final

from runfold.rollout.verifying.samples import COLOURS, STRIPE_PIXELS
from runfold.testing import Raw, Reply, ToolCall, Usage, WebSearch, render
from runfold.testing.dialects import DIALECTS
from runfold.testing.request import Request

_WORD: Final = "([a-z]{8})"
_PIXELS_START: Final = 41
_MEDIA: Final = re.compile(r'(?:"|base64,)((?:iVBOR|JVBER|UklGR)[\w+/=-]+)"')


class ProbeResponder:
    """A responder for `ScriptedProvider`. It returns None for a request that is no probe."""

    def __init__(self) -> None:
        self._stored: dict[str, Reply] = {}
        self._cached: set[bytes] = set()

    def __call__(self, request: Request) -> Reply | Raw | None:
        if request.api is None:
            return None
        if (reply := self._stored.get(request.object_id) if request.object_id else self._reply(request)) is None:
            return None
        if request.path.endswith("/cancel"):
            reply = replace(reply, text=(), stop="cancelled")
        reply_id = request.object_id or f"probe_{uuid.uuid4().hex}"
        reply = self._stored[reply_id] = replace(reply, id=reply_id, model=reply.model or request.model)
        if b"SHA-256" in request.body:
            body = json.loads(render(reply, request.api, streamed=False)[0])
            DIALECTS[request.api].add_code_execution(body, "print(digest)", str(reply.text))
            return Raw(json.dumps(body).encode(), headers={"content-type": "application/json"})
        begins_job = not request.object_id and request.json.get("background")
        if request.streamed and (begins_job or request.object_id):
            frames = DIALECTS[request.api].with_cursors(render(reply, request.api, streamed=True))
            return Raw(frames[1:] if request.object_id else frames, headers={"content-type": "text/event-stream"})
        return replace(reply, text=(), stop="in_progress") if begins_job else reply

    def _reply(self, request: Request) -> Reply | None:
        said, body = request.body.decode(), request.json
        if found := _MEDIA.search(said):
            return _about(base64.b64decode(found[1] + "==", b"-_"), said)
        if "Search the web for the latest release of Python" in said:
            return Reply("It is on python.org.", search=WebSearch("latest release of Python"))
        if "Reply with the codeword again" in said:
            return self._stored.get(body.get("previous_response_id") or body.get("previous_interaction_id"))
        if found := re.search(f"The codeword is {_WORD}", said):
            is_cached = "Shelf 1 holds" in said and request.body in self._cached
            self._cached.add(request.body)
            return Reply(found[1], usage=Usage(5000, cached=4096) if is_cached else Usage())
        if found := re.search(f"Call look_up once with the key {_WORD}", said):
            return Reply(tool_calls=[ToolCall("look_up", {"key": found[1]})])
        if "Answer in JSON." in said and (found := re.search(rf'"enum": ?\["{_WORD}"', said)):
            return Reply(json.dumps({"answer": found[1]}))
        if found := re.search(f"SHA-256 of the ASCII text {_WORD}", said):
            return Reply(hashlib.sha256(found[1].encode()).hexdigest())
        return Reply("One.") if "Describe any sound" in said or "Count from 1 to 300" in said else None


def _about(media: bytes, said: str) -> Reply | None:
    if "Describe any sound" in said:
        return Reply("A steady tone.", usage=Usage(10 + len(media) // 1000))
    if "Name the four stripes" in said:
        row = zlib.decompressobj().decompress(media[_PIXELS_START:])[1:]
        names = {bytes(pixel): name for name, pixel in COLOURS.items()}
        return Reply(", ".join(names[row[at * STRIPE_PIXELS * 3 :][:3]] for at in range(4)))
    found = re.search(f"The codeword is {_WORD}", media.decode("latin-1"))
    return Reply(found[1], search=WebSearch("codeword") if '"citations"' in said else None) if found else None
