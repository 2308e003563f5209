"""How each API spells a reply: a module per API, none of which does I/O."""

from typing import Final

from runfold.testing.dialects.anthropic_messages import AnthropicMessages
from runfold.testing.dialects.base import Dialect
from runfold.testing.dialects.bedrock_converse import BedrockConverse
from runfold.testing.dialects.gemini_generate_content import GeminiGenerateContent
from runfold.testing.dialects.gemini_interactions import GeminiInteractions
from runfold.testing.dialects.openai_chat import OpenAIChat
from runfold.testing.dialects.openai_responses import OpenAIResponses

DIALECTS: Final[dict[str, type[Dialect]]] = {
    dialect.api: dialect
    for dialect in (
        OpenAIResponses,
        OpenAIChat,
        AnthropicMessages,
        GeminiInteractions,
        GeminiGenerateContent,
        BedrockConverse,
    )
}
