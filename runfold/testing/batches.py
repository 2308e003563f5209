"""Serves scripted batches as OpenAI, Anthropic and Gemini do: uploads, polls, cancels and downloads."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Final

from runfold.testing.dialects import DIALECTS
from runfold.testing.dialects.base import CREATED_AT, Json, encode
from runfold.testing.dialects.embeddings import embeddings_body
from runfold.testing.request import Request
from runfold.testing.script import Batch, BatchItem, Embeddings, HttpError, Raw, Reply

Routes = dict[tuple[str, str], Callable[[], Raw]]

_TIME: Final = "2026-01-01T00:00:00Z"
_GEMINI_CREATE: Final = re.compile(r"(?P<root>.*)/(?P<model>models/[^/]+):batchGenerateContent$")


def upload(request: Request, serial: int, url: str) -> Raw | None:
    """Returns the answer to a request that uploads a batch's input, or None if it is no such request."""
    if request.method != "POST" or not request.path.endswith("/files"):
        return None
    command = request.headers.get("x-goog-upload-command")
    if command is None:
        file = {"id": f"file-in{serial}", "object": "file", "bytes": len(request.body), "created_at": CREATED_AT}
        return Raw(encode(file | {"filename": "batch.jsonl", "purpose": "batch", "status": "processed"}))
    headers = {
        "x-goog-upload-url": url + request.path,
        "x-goog-upload-status": "final" if "finalize" in command else "active",
    }
    return Raw(encode({"file": {"name": f"files/in{serial}"}}), headers=headers)


def start(batch: Batch, request: Request, serial: int, url: str) -> tuple[Raw, Routes]:
    """Returns the answer to the request that creates a batch, and what answers the later requests about it."""
    kind: type[_Served]
    if request.method == "POST" and request.path.endswith("/batches"):
        kind = _Anthropic if request.path.endswith("/messages/batches") else _OpenAI
    elif _GEMINI_CREATE.match(request.path):
        kind = _Gemini
    else:
        raise ValueError("A Batch answers only a request that creates one.")
    served = kind(batch, request, serial, url)
    return Raw(encode(served.status(has_ended=False))), served.routes()


class _Served(ABC):
    def __init__(self, batch: Batch, request: Request, serial: int, url: str) -> None:
        self.batch, self.request, self.serial, self.url = batch, request, serial, url
        self.items = list(batch.items.items() if isinstance(batch.items, Mapping) else batch.items)
        self.total = len({name for name, _ in self.items})
        self.ending: str | None = batch.ending

    @abstractmethod
    def status(self, *, has_ended: bool) -> Json: ...

    @abstractmethod
    def routes(self) -> Routes: ...

    def poll(self) -> Raw:
        return Raw(encode(self.status(has_ended=not self.batch.held or self.ending == "cancelled")))

    def cancel(self) -> Raw:
        if self.batch.held:
            self.ending = "cancelled"
            self.items = [(name, "cancelled") for name, _ in self.items]
        return self.poll()

    def download(self, lines: list[Json]) -> Raw:
        body = b"".join(encode(line) + b"\n" for line in lines)
        return self.batch.download(body) if self.batch.download else Raw(body)

    def body(self, item: Reply | Embeddings | HttpError, path: str, model: str | None = None) -> Json:
        """Returns what the item would have been answered with, had it been sent to this path."""
        request = Request("POST", path, {}, {}, encode({"model": model, "input": "text"}))
        if isinstance(item, Embeddings):
            return embeddings_body(item, request)
        dialect = DIALECTS[request.api] if request.api else next(iter(DIALECTS.values()))
        if isinstance(item, HttpError):
            return dialect.error_body(item.status, item.message)
        return dialect(item, request, self.serial).body()


def _has_succeeded(item: BatchItem) -> bool:
    return isinstance(item, Reply | Embeddings) or item == "missing"


class _OpenAI(_Served):
    def status(self, *, has_ended: bool) -> Json:
        good = sum(_has_succeeded(item) for _, item in self.items) if has_ended else 0
        failed = len(self.items) - good if has_ended else 0
        return {
            **self.request.json,
            "id": f"batch_{self.serial}",
            "object": "batch",
            "created_at": CREATED_AT,
            "status": (self.ending or "completed") if has_ended else "in_progress",
            "request_counts": {"total": self.total, "completed": good, "failed": failed},
            "output_file_id": f"file-out{self.serial}" if good else None,
            "error_file_id": f"file-err{self.serial}" if failed else None,
        }

    def routes(self) -> Routes:
        own, files = f"{self.request.path}/batch_{self.serial}", self.request.path.removesuffix("batches") + "files"
        return {
            ("GET", own): self.poll,
            ("POST", f"{own}/cancel"): self.cancel,
            ("GET", f"{files}/file-out{self.serial}/content"): lambda: self._file(good=True),
            ("GET", f"{files}/file-err{self.serial}/content"): lambda: self._file(good=False),
        }

    def _file(self, *, good: bool) -> Raw:
        items = [(name, item) for name, item in self.items if item != "missing" and _has_succeeded(item) == good]
        return self.download(
            [{"id": f"batch_req_{name}", "custom_id": name} | self._result(item) for name, item in items]
        )

    def _result(self, item: BatchItem) -> Json:
        if isinstance(item, str):
            return {"response": None, "error": {"code": f"batch_{item}", "message": f"The batch {item}."}}
        status, body = (
            item.status if isinstance(item, HttpError) else 200,
            self.body(item, self.request.json["endpoint"]),
        )
        return {"response": {"status_code": status, "request_id": f"req_{self.serial}", "body": body}, "error": None}


class _Anthropic(_Served):
    def status(self, *, has_ended: bool) -> Json:
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for item in dict(self.items).values():
            counts[self._type(item) if has_ended else "processing"] += 1
        return {
            "id": f"msgbatch_{self.serial}",
            "type": "message_batch",
            "created_at": _TIME,
            "expires_at": "2026-01-02T00:00:00Z",
            "processing_status": "ended" if has_ended else "in_progress",
            "request_counts": counts,
            "results_url": f"{self.url}{self.request.path}/msgbatch_{self.serial}/results" if has_ended else None,
        }

    def routes(self) -> Routes:
        own = f"{self.request.path}/msgbatch_{self.serial}"
        return {("GET", own): self.poll, ("POST", f"{own}/cancel"): self.cancel, ("GET", f"{own}/results"): self._file}

    @staticmethod
    def _type(item: BatchItem) -> str:
        if _has_succeeded(item):
            return "succeeded"
        return "errored" if isinstance(item, HttpError) else "expired" if item == "expired" else "canceled"

    def _file(self) -> Raw:
        models = {each["custom_id"]: each["params"].get("model") for each in self.request.json["requests"]}
        lines = []
        for name, item in self.items:
            result: Json = {"type": self._type(item)}
            if not isinstance(item, str):
                field = "error" if isinstance(item, HttpError) else "message"
                result[field] = self.body(item, "/v1/messages", models.get(name))
            if item != "missing":
                lines.append({"custom_id": name, "result": result})
        return self.download(lines)


class _Gemini(_Served):
    def status(self, *, has_ended: bool) -> Json:
        state = (self.ending or "succeeded") if has_ended else "running"
        about: Json = {"state": f"BATCH_STATE_{state.upper()}", "batchStats": {"requestCount": str(self.total)}}
        if has_ended and "fileName" in self.request.json["batch"]["inputConfig"]:
            about["output"] = {"responsesFile": f"files/out{self.serial}"}
        elif has_ended:
            inline = [{"metadata": {"key": line.pop("key")}} | line for line in self._lines()]
            about["output"] = {"inlinedResponses": {"inlinedResponses": inline}}
        return {"name": f"batches/b{self.serial}", "metadata": about, "done": has_ended}

    def routes(self) -> Routes:
        root = _GEMINI_CREATE.sub(r"\g<root>", self.request.path)
        own, file = f"{root}/batches/b{self.serial}", f"{root}/files/out{self.serial}:download"
        return {
            ("GET", own): self.poll,
            ("POST", f"{own}:cancel"): lambda: self.cancel() and Raw(b"{}"),
            ("GET", file): lambda: self.download(self._lines()),
        }

    def _lines(self) -> list[Json]:
        path, lines = self.request.path.replace(":batchGenerateContent", ":generateContent"), list[Json]()
        for name, item in self.items:
            if isinstance(item, HttpError):
                lines.append({"key": name, "error": {"code": item.status, "message": item.message}})
            elif not isinstance(item, str):
                lines.append({"key": name, "response": self.body(item, path)})
            elif item != "missing":
                lines.append({"key": name, "error": {"code": 4 if item == "expired" else 1, "message": item}})
        return lines
