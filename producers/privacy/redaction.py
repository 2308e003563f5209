"""Applies a user's redaction hook to content, before any of it is written."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Callable, Sequence
from typing import Final

from msgspec import structs

from runfold.schemas import Detail, Draft, Kind
from runfold.schemas.kinds import KindRole, kinds_with
from runfold.schemas.text import joined

logger: Final = logging.getLogger("runfold")

Redactor = Callable[[str], str]

_APPENDED_KINDS: Final = tuple(kind for kind in Kind if kind in kinds_with(KindRole.DELTA))
_JSON_KINDS: Final = kinds_with(KindRole.JSON)
_JSON_OR_SSE: Final = re.compile(r"[\s\ufeff]*+(?:[\[\]{,]|(?:data|event|id|retry)?:)")
_STRING_OR_LONG_NUMBER: Final = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?<![\w.+-])\d{7,}+(?![\w.])', re.DOTALL)
_NESTED_JSON: Final = re.compile(r'\s*+[\[{"]')
_MAX_LAYERS: Final = 8
_PIECE: Final = re.compile(
    r'"(?:index|output_index)":\s*+(?P<index>\d++)'
    r'|"(?P<field>content|delta|text|thinking|reasoning(?:_content)?|refusal|transcript|arguments|input|partial_json'
    r'|stringValue|token)":\s*+(?P<string>"(?:[^"\\]++|\\.)*+")'
)


def amend(draft: Draft, text: str | None, raw: bytes | None) -> None:
    """Gives a draft other content, and marks it if that differs."""
    if (text, raw) != (draft.text, draft.raw):
        draft.text, draft.raw = text, raw
        draft.detail = structs.replace(draft.detail or Detail(), redacted=True)


def redact(drafts: Sequence[Draft], hook: Redactor) -> None:
    """Applies the hook to the drafts, in place.

    Give it a whole reply: what the hook looks for may be split between deltas.

    Frames would still hold such a text in pieces, so a stream in which the hook changed any text keeps none.
    If the hook fails, no content is kept.
    """
    try:
        _redact(drafts, functools.cache(functools.partial(_checked, hook)))
    except Exception as error:
        logger.error("The redaction hook raised %s, so the content was left out.", type(error).__name__)
        for draft in drafts:
            amend(draft, None, None)


def redacted_reason(reason: str, hook: Redactor | None) -> str | None:
    """Returns an operator's reason as the control log may keep it, or None if nothing is left of it."""
    draft = Draft(Kind.VERDICT, reason)
    if hook:
        redact([draft], hook)
    return draft.text or None


def _checked(hook: Redactor, text: str) -> str:
    result: object = hook(text) if text else text
    if not isinstance(result, str):
        raise TypeError("The hook must return a string.")
    return result


def _redact(drafts: Sequence[Draft], hook: Redactor) -> None:
    before = [draft.text for draft in drafts]
    spans_pieces = False
    for kind in _APPENDED_KINDS:
        pieces = [draft for draft in drafts if draft.kind == kind]
        whole = joined([draft.text or "" for draft in pieces])
        if (redacted := _in_text(whole, hook)) != whole:
            spans_pieces |= len(pieces) > 1
            for draft in pieces:
                amend(draft, redacted if draft is pieces[0] else "", draft.raw)
    for draft in drafts:
        if draft.text and draft.kind not in _APPENDED_KINDS:
            amend(draft, (_in_json if _holds_json(draft) else _in_text)(draft.text, hook), draft.raw)

    frames = [draft for draft in drafts if draft.raw]
    keeps_frames = not spans_pieces and (len(frames) == 1 or before == [draft.text for draft in drafts])
    keeps_frames = keeps_frames and not _is_split_in(frames, hook, has_changed=before != [d.text for d in drafts])
    for draft in frames:
        amend(draft, draft.text, _in_frame(draft.raw or b"", hook) if keeps_frames else None)


def _is_split_in(frames: Sequence[Draft], hook: Redactor, *, has_changed: bool) -> bool:
    """Returns whether something that the hook removes is split between frames.

    Frames also hold pieces that make no draft: other choices, audio transcripts and the tokens of logprobs.
    """
    lanes: dict[tuple[str, str | None], list[str]] = {}
    for draft in frames:
        matches = list(_PIECE.finditer((draft.raw or b"").decode("utf-8", "replace")))
        index = next((match["index"] for match in matches if match["index"]), None)
        for match in matches:
            if match["field"] == "token" and has_changed:  # Its alternatives lie between one token and the next.
                return True
            if match["field"] and len(frames) > 1:
                with contextlib.suppress(ValueError):
                    lanes.setdefault((match["field"], index), []).append(json.loads(match["string"], strict=False))
    return any(
        _in_text(joined(pieces), hook) != joined([_in_text(piece, hook) for piece in pieces])
        for pieces in lanes.values()
        if len(pieces) > 1
    )


def _holds_json(draft: Draft) -> bool:
    """Returns whether the draft's text is JSON.

    The receipt of a failure, and an operator's, hold a message instead of a result.
    """
    attempt = draft.detail.attempt if draft.detail else None
    return draft.kind in _JSON_KINDS and not (attempt and (attempt.receipt != "succeeded" or attempt.actor))


def _in_frame(raw: bytes, hook: Redactor) -> bytes:
    text = raw.decode("utf-8", "surrogateescape")
    return (_in_json(text, hook) if _JSON_OR_SSE.match(text) else hook(text)).encode("utf-8", "surrogateescape")


def _in_text(text: str, hook: Redactor, layer: int = 0) -> str:
    """Applies the hook to a text.

    Arguments and tool results are JSON inside a string, whose escapes would hide a match.
    """
    if layer < _MAX_LAYERS and "\\" in text and _NESTED_JSON.match(text):
        text = _in_json(text, hook, layer + 1)
    return hook(text)


def _in_json(text: str, hook: Redactor, layer: int = 0) -> str:
    """Applies the hook to the strings of a JSON text.

    The hook sees each string unescaped, and cannot break the JSON around it.
    """

    def redacted(match: re.Match[str]) -> str:
        try:
            value = str(json.loads(match[0], strict=False))
        except ValueError:  # The frame was cut inside this string.
            return hook(match[0])
        kept = _in_text(value, hook, layer)
        return match[0] if kept == value else json.dumps(kept)

    return _STRING_OR_LONG_NUMBER.sub(redacted, text)
