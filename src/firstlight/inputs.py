"""Where scripts written for vLLM look for these names."""

from firstlight.offline.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
