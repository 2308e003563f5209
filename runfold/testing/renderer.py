"""From what a test scripted to bytes and waits, faults included. No I/O."""

from dataclasses import replace
from typing import assert_never

from runfold.schemas import Api
from runfold.testing.dialects import DIALECTS
from runfold.testing.dialects.base import Delta, Dialect, Json, encode
from runfold.testing.dialects.bedrock import BedrockMessages
from runfold.testing.dialects.embeddings import embeddings_body
from runfold.testing.dialects.gemini_generate_content import GeminiGenerateContent
from runfold.testing.dialects.openai_responses import OpenAIResponses
from runfold.testing.request import Request
from runfold.testing.script import Embeddings, HttpError, Raw, Reply, Stall

_Chunks = list[bytes | Stall | float]


def render(reply: Reply, api: Api | str, streamed: bool = True) -> list[bytes]:
    """Returns the reply's SSE frames, or its JSON body as the only item. Waits and compression are left out."""
    chunks = _chunks(DIALECTS[Api(api)], reply, streamed)
    return [chunk for chunk in chunks if isinstance(chunk, bytes)]


def to_raw(answer: Reply | Embeddings | HttpError | Raw, request: Request, serial: int) -> Raw:
    """Returns the answer in the API of `request`. `serial` keeps made-up ids apart."""
    dialect = _dialect(request)
    headers = {dialect.request_id_header: f"req_{serial}"} if dialect.request_id_header else {}
    match answer:
        case Raw():
            return answer
        case HttpError():
            if answer.retry_after is not None:
                # The SDKs read a wait of zero as none given, and then back off for half a second.
                headers["retry-after"] = f"{answer.retry_after:g}"
                headers["retry-after-ms"] = str(max(1, round(answer.retry_after * 1000)))
            body = encode(dialect.error_body(answer.status, answer.message))
            return Raw(body, answer.status, {**headers, **dialect.error_headers(answer.status), **answer.headers})
        case Embeddings():
            return Raw(encode(embeddings_body(answer, request)), 200, headers, gzip=answer.gzip)
        case Reply():
            if request.api is None:
                raise ValueError("A Reply needs the path of a model API. Script a Raw for any other.")
            headers["content-type"] = dialect.stream_type if request.streamed else "application/json"
            chunks = _chunks(dialect, answer, request.streamed, request, serial)
            return Raw(chunks, 200, {**headers, **answer.headers}, drop=answer.drop, gzip=answer.gzip)
        case _:
            assert_never(answer)


def _dialect(request: Request) -> type[Dialect]:
    if request.path.endswith(("/invoke", "/invoke-with-response-stream")):
        return BedrockMessages
    if request.path.endswith((":embedContent", ":batchEmbedContents", ":predict")):
        return GeminiGenerateContent
    return DIALECTS[request.api] if request.api else OpenAIResponses


def _chunks(
    dialect: type[Dialect], reply: Reply, streamed: bool, request: Request | None = None, serial: int = 1
) -> _Chunks:
    if streamed:
        return _stream(dialect(reply, request, serial))
    # A body has no events, so anything unknown in it is an item.
    return _body(dialect(replace(reply, unknown="item") if reply.unknown else reply, request, serial))


def _body(dialect: Dialect) -> _Chunks:
    reply = dialect.reply
    body = encode(dialect.body() if reply.error is None else dialect.failed_body(reply.error))
    chunks: _Chunks = [reply.stall] if reply.stall else []
    if reply.delay:
        chunks.append(reply.delay * sum(isinstance(event, Delta) for event in dialect.content()))
    return [*chunks, body[: len(body) // 2] if reply.cut or reply.drop else body]


def _stream(dialect: Dialect) -> _Chunks:
    reply = dialect.reply
    content = list(dialect.content())
    fault_at = _fault_position(content, reply.after)
    events: list[Json | Stall] = [*dialect.opening(), *content[:fault_at]]
    if reply.unknown == "event":
        events.append(dialect.unknown_event())
    if reply.stall:
        events.append(reply.stall)
    ends_well = not (reply.cut or reply.drop or reply.error is not None)
    if ends_well:
        events += [*content[fault_at:], *dialect.ending()]
    elif reply.error is not None:
        events += dialect.failure(reply.error)

    chunks: _Chunks = []
    position = 0
    for event in events:
        if isinstance(event, Stall):
            chunks.append(event)
            continue
        if reply.delay and isinstance(event, Delta):
            chunks.append(reply.delay)
        chunks.append(dialect.frame(event, position))
        position += 1
    if ends_well and dialect.trailer:
        chunks.append(dialect.trailer)
    return chunks


def _fault_position(content: list[Json], after: int | None) -> int:
    if after is None:
        return len(content)
    positions = [0, *(index + 1 for index, event in enumerate(content) if isinstance(event, Delta))]
    if after >= len(positions):
        raise ValueError(f"after={after}, but the reply has only {len(positions) - 1} deltas.")
    return positions[after]
