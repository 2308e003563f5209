"""A scripted provider on loopback that the real OpenAI, Anthropic and Gemini SDKs talk to, with faults on demand."""

from runfold.testing.provider import ScriptedProvider
from runfold.testing.renderer import render
from runfold.testing.request import Request
from runfold.testing.script import (
    UNKNOWN_TYPE,
    Answer,
    Batch,
    Embeddings,
    HttpError,
    Raw,
    Reply,
    Stall,
    Stop,
    ToolCall,
    Usage,
    WebSearch,
)

__all__ = [
    "UNKNOWN_TYPE",
    "Answer",
    "Batch",
    "Embeddings",
    "HttpError",
    "Raw",
    "Reply",
    "Request",
    "ScriptedProvider",
    "Stall",
    "Stop",
    "ToolCall",
    "Usage",
    "WebSearch",
    "render",
]
