"""Each provider's body for embeddings."""

from runfold.testing.dialects.base import Json
from runfold.testing.request import Request
from runfold.testing.script import Embeddings


def embeddings_body(answer: Embeddings, request: Request) -> Json:
    vectors, tokens = [list(vector) for vector in answer.vectors], answer.tokens
    if request.path.endswith("/embeddings"):
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        usage = {} if tokens is None else {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return {"object": "list", "data": data, "model": request.model or "scripted-model", **usage}
    embeddings: list[Json] = [{"values": each} for each in vectors]
    if request.path.endswith(":predict"):
        for index, embedding in enumerate(embeddings if tokens is not None else ()):
            share, rest = divmod(tokens or 0, len(embeddings))
            embedding["statistics"] = {"truncated": False, "token_count": share + (index < rest)}
        return {"predictions": [{"embeddings": each} for each in embeddings]}
    usage = {} if tokens is None else {"usageMetadata": {"promptTokenCount": tokens}}
    if request.path.endswith(":batchEmbedContents"):
        return {"embeddings": embeddings, **usage}
    if request.path.endswith(":embedContent"):
        return {"embedding": embeddings[0], **usage}
    raise ValueError("Embeddings need the path of an embeddings API.")
