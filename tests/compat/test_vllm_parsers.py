import json
from importlib.util import find_spec

import pytest

from nemo_rl.compat import vllm_parsers
from tests.support.data import tokenizer

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="needs the vllm extra")


def test_a_parser_runs_outside_the_server_and_logs_under_a_silenced_name():
    parser_class = vllm_parsers.parser_registry().get_tool_parser("llama3_json")
    assert parser_class.__module__.startswith(vllm_parsers.NOISY_LOGGERS)

    llama_tokenizer = tokenizer()
    llama_tokenizer.add_tokens(["<|python_tag|>"])
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    text = '{"name": "add", "parameters": {"a": 1}}'
    content, (call,) = vllm_parsers.extract_tool_calls(parser_class, llama_tokenizer, text, tools)
    assert (content, call["name"], json.loads(call["arguments"])) == ("", "add", {"a": 1})
