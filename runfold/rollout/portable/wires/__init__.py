"""How each API spells a portable request. None of it does I/O or imports an SDK."""

from typing import Final

from runfold.rollout.portable.wires.anthropic_messages import Messages
from runfold.rollout.portable.wires.base import Wire
from runfold.rollout.portable.wires.gemini import GenerateContent, Interactions
from runfold.rollout.portable.wires.openai_chat import Chat
from runfold.rollout.portable.wires.openai_responses import Responses
from runfold.schemas import Api

WIRES: Final[dict[Api, Wire]] = {
    each.api: each for each in (Responses(), Chat(), Messages(), Interactions(), GenerateContent())
}
