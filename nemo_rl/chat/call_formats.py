"""The formats of tool calls that are read without vLLM.

A response template of transformers finds the calls in a turn. Where transformers would change or drop an argument,
the template only cuts out each call's text, and a function here reads it.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing.content_parsers import parse_content

from nemo_rl.chat.text_arguments import read_argument

type Tools = list[dict[str, Any]]
type Function = dict[str, Any]  # a call's name and arguments
type CallReader = Callable[[str, Tools], list[Function]]

TEXT_FIELD = {"content": "text", "repeats": True, "join": "\n"}
# gpt-oss's format, which transformers has no template for. A call's recipient stands before or after its channel.
HARMONY: dict[str, Any] = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **TEXT_FIELD},
        "content": {"open": "<|channel|>final<|message|>", "close": "<|end|>", **TEXT_FIELD},
        "tool_calls": {
            "open_pattern": r" to=functions\.(?P<name>[^\s<]+).{0,80}?<\|message\|>",
            "close": "<|call|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}

_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*(.*)</function>", re.DOTALL)
# One line feed on each side of a value is markup. Any other space belongs to the value.
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_GLM_CALL = re.compile(r"([^\s<]+)\s*(.*)", re.DOTALL)
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)
_GEMMA_CALL = re.compile(r"call:([^\s{]+)\s*(\{.*\})", re.DOTALL)
_GEMMA_KEY = re.compile(r'(?<=[{,])\s*([^{}\[\],"\s][^{}\[\],"]*?)\s*:(?=\s*(?:[-\d\[{]|true|false|null|None|\Z))')
_GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class CallFormat:
    family: str
    template: dict[str, Any]  # a response template with a field `tool_calls`
    reader: CallReader | None = None  # if that field is only text


def response_templates() -> dict[str, dict[str, Any]]:
    """By family. transformers offers them only by model type, which a fine-tuned chat template need not follow."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    known = {families[0]: template for families, template in _RESPONSE_TEMPLATE_FALLBACKS.items()}
    return known | {"gpt_oss": HARMONY}


def call_formats() -> list[CallFormat]:
    known = response_templates()

    def between(family: str, opening: str, closing: str, reader: CallReader) -> CallFormat:
        calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True, "content": "text"}
        return CallFormat(family, known.get(family, known["qwen2"]) | {"fields": {"tool_calls": calls}}, reader)

    return [
        CallFormat("qwen2", known["qwen2"]),
        CallFormat("gpt_oss", HARMONY),
        between("qwen3_5", r"\s*<tool_call>", r"(?<=</function>\s*)</tool_call>", _read_xml),
        between("glm", r"\s*<tool_call>", r"(?<=(?:</arg_value>|<tool_call>[^\s<]{1,200})\s*)</tool_call>", _read_glm),
        between("gemma4", r"<\|tool_call>", r"<tool_call\|>", _read_gemma),
        between("lfm2", r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _read_python_list),
        between("olmo3", "<function_calls>", "</function_calls>", _read_python_lines),
        between("pythonic", r"(?<=\A|>)\s*\[(?=[\w.-]+\((?:[\w.-]+\s*=|\)))", r"\]\s*\Z", _read_python_lines),
    ]


def _read_xml(text: str, tools: Tools) -> list[Function]:
    if not (call := _XML_FUNCTION.fullmatch(text)):
        raise ValueError("A call is <function=NAME>, then its parameters, and then </function>.")
    syntax = "An argument is <parameter=NAME>, then its value, and then </parameter>."
    return [_with_text_arguments(call[1], call[2], _XML_PARAMETER, syntax, tools)]


def _read_glm(text: str, tools: Tools) -> list[Function]:
    if not (call := _GLM_CALL.fullmatch(text)):
        raise ValueError("A call is a tool's name, and then its arguments.")
    syntax = "An argument is <arg_key>NAME</arg_key><arg_value>VALUE</arg_value>."
    return [_with_text_arguments(call[1], call[2], _GLM_ARGUMENT, syntax, tools)]


def _with_text_arguments(name: str, body: str, pattern: re.Pattern[str], syntax: str, tools: Tools) -> Function:
    """The call whose `body` is a row of arguments. `pattern` matches one, and `syntax` describes it to the model."""
    schemas = [tool["function"].get("parameters") or {} for tool in tools if tool["function"]["name"] == name]
    arguments: dict[str, Any] = {}
    position = 0
    while position < len(body):
        if not (argument := pattern.match(body, position)):
            raise ValueError(syntax)
        key, value = argument.groups()
        arguments[key] = read_argument(value, key, schemas[0] if schemas else {})
        position = argument.end()
    return {"name": name, "arguments": arguments}


def _read_gemma(text: str, tools: Tools) -> list[Function]:
    """Gemma 4 writes JSON with bare keys, and strings that have a token for a quote and no escapes."""
    if not (call := _GEMMA_CALL.fullmatch(text)):
        raise ValueError("A call is call:NAME{ARGUMENTS}.")
    parts = call[2].split(_GEMMA_QUOTE)
    for index, part in enumerate(parts):
        if index % 2:
            parts[index] = json.dumps(part)
        else:
            quoted = _GEMMA_KEY.sub(lambda key: json.dumps(key[1]) + ":", part)
            parts[index] = re.sub(r'("(?:\\.|[^"\\])*")|\bNone\b', lambda found: found[1] or "null", quoted)
    return [{"name": call[1], "arguments": json.loads("".join(parts))}]


def _read_python_list(text: str, tools: Tools) -> list[Function]:
    return list(parse_content(text, "python-call-list", {}))


def _read_python_lines(text: str, tools: Tools) -> list[Function]:
    separated = re.sub(r"\)\s*\n", "),", text)  # a string has no bare line feed
    return _read_python_list(f"[{separated}]", tools)
