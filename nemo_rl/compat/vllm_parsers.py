"""vLLM's parsers of tool calls, used outside its server. `nemo_rl.chat` falls back on them.

vLLM 0.35 has no offline interface to them, so they are called as its server calls them. vLLM is imported on demand.
"""

import logging
from importlib.util import find_spec
from typing import Any

from nemo_rl.base.interpreter import heavy_imports

# The parsers log a traceback for any text that they cannot read, and a model in training writes much of that.
NOISY_LOGGERS = ("vllm.tool_parsers", "vllm.parser")


def parser_registry() -> Any:
    """Return vLLM's `ToolParserManager` with its parsers' loggers silenced, or None if vLLM is not installed."""
    if find_spec("vllm") is None:
        return None
    with heavy_imports():
        from vllm.tool_parsers import ToolParserManager

    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return ToolParserManager


def extract_tool_calls(
    parser_class: Any, tokenizer: Any, text: str, tools: list[dict[str, Any]]
) -> tuple[str, list[dict[str, str]]]:
    """Run a parser on a turn's text. Return the text outside the calls, and each call's `name` and JSON `arguments`."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    request = ChatCompletionRequest.model_validate({"messages": [], "tools": tools, "tool_choice": "auto"})
    result = parser_class(tokenizer, request.tools).extract_tool_calls(text, request)
    calls = [{"name": call.function.name, "arguments": call.function.arguments} for call in result.tool_calls]
    return result.content or "", calls
