"""Portable requests in Chat Completions."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.openai_chat.reply_writer import ChatWriter
from runfold.producers.adapters.portable.form import (
    COMMON_IMAGES,
    Capability,
    PortableRequest,
    function_of,
    given,
    url_of,
)
from runfold.producers.adapters.portable.parts import (
    Audio,
    Document,
    Image,
    Message,
    Part,
    Text,
    ToolOutput,
)
from runfold.producers.adapters.portable.shared_forms import OpenAIForm
from runfold.producers.adapters.portable.transcript import (
    CITATIONS,
    REASONING,
    NotPortableError,
    Transcript,
    as_items,
)
from runfold.producers.adapters.wire.shapes import Json, dig, objects

_AUDIO_FORMATS: Final = {"audio/wav": "wav", "audio/mpeg": "mp3"}


class ChatForm(OpenAIForm):
    writer = ChatWriter
    capabilities = frozenset({Capability.HOSTED_SEARCH, Capability.CITATIONS, Capability.PROMPT_CACHING})
    media_types = {"image": COMMON_IMAGES, "audio": tuple(_AUDIO_FORMATS), "document": ("application/pdf",)}
    reserved = {
        "response_format": "output_schema",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "functions": "tools",
    }
    gated = {"web_search_options": Capability.HOSTED_SEARCH}
    undoing = {"tool_choice": ("none",), "function_call": ("none",)}
    shows_searches = False
    max_stop_sequences = 4
    storing_option = "store"

    def arguments(self, request: PortableRequest, model: str) -> Json:
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        schema = request.output_schema
        return given(
            model=model,
            messages=[*system, *(each for message in request.messages for each in self._messages(message))],
            tools=[{"type": "function", "function": function_of(tool)} for tool in request.tools],
            response_format=None
            if schema is None
            else {"type": "json_schema", "json_schema": self.output_format(schema)},
            max_completion_tokens=request.max_output_tokens,
            stop=list(request.stop),
            **self.controls(request, {"function": {"name": request.required_tool}}),
        ) | ({"web_search_options": {}} if Capability.HOSTED_SEARCH in request.capabilities else {})

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        yield from super().limits(request, options)
        for kind in sorted({part.type for part in request.media if part.url and part.type != "image"}):
            yield f"takes no {kind} by URL. Give its data."

    def _messages(self, message: Message) -> Iterator[Json]:
        if message.role == "assistant":
            calls = [
                {
                    "type": "function",
                    "id": call.id,
                    "function": {"name": call.name, "arguments": self.arguments_text(call)},
                }
                for call in message.tool_calls
            ]
            text = "\n\n".join(part.text for part in message.parts if isinstance(part, Text))
            yield given(role="assistant", content=text or None, tool_calls=calls)
            return
        for part in message.parts:
            if isinstance(part, ToolOutput):
                yield {"role": "tool", "tool_call_id": part.call_id, "content": self.output_text(part)}
        if content := list(filter(None, map(_content, message.parts))):
            # Some servers take only a string.
            yield {"role": "user", "content": content[0].get("text", content) if len(content) == 1 else content}

    def read(self, transcript: Transcript, body: Json) -> None:
        transcript.set_instructions(None)
        for message in as_items(body.get("messages")):
            read_message(transcript, message)


def _content(part: Part) -> Json | None:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Image():
            return {"type": "image_url", "image_url": {"url": url_of(part)}}
        case Audio():
            audio = {"data": part.base64, "format": _AUDIO_FORMATS.get(part.media_type or "")}
            return {"type": "input_audio", "input_audio": audio}
        case Document():
            return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": url_of(part)}}
    return None


def read_message(transcript: Transcript, message: Json) -> None:
    if message.get("role") in ("tool", "function"):
        transcript.add_output(message.get("tool_call_id"), message.get("name"), message.get("content"))
        return
    if message.get("audio"):
        raise NotPortableError("the model's own audio")
    transcript.read_item({"role": message.get("role"), "content": message.get("content") or message.get("refusal")})
    transcript.left_behind += ["The names of those who speak are left out."] * bool(message.get("name"))
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    for call in objects(message.get("tool_calls")) + legacy:
        if "function" not in call:
            raise NotPortableError(f"a tool call of type {call.get('type')}")
        transcript.add_call(call.get("id"), dig(call, "function", "name"), dig(call, "function", "arguments"))
        transcript.left_behind += [REASONING] * bool(call.get("extra_content"))
    transcript.left_behind += [REASONING for key, value in message.items() if key.startswith("reasoning") and value]
    transcript.left_behind += [CITATIONS] * bool(message.get("annotations"))
