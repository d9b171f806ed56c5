"""The formats of tool calls that can be read without vLLM. `parser_choice.py` tries each of them on a chat template.

A *response template* is transformers' description of where a turn's content, reasoning and calls are. Where
transformers would change or drop an argument, the response template only cuts out each call's text, and a *reader*
function in this file parses that text.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from transformers.utils.chat_parsing.content_parsers import parse_content

from nemo_rl.chat.messages import Tools
from nemo_rl.compat.transformers_chat import coerce_argument, response_templates_by_family

type Function = dict[str, Any]  # a call's `name` and `arguments`
type CallReader = Callable[[str, Tools], list[Function]]  # raises ValueError for text that is not a valid call
type Schema = dict[str, Any]  # a JSON schema

# A field of a response template that holds plain text.
TEXT_FIELD = {"content": "text", "repeats": True, "join": "\n"}
# gpt-oss's format, for which transformers has no response template. A call's recipient is before or after its channel.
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
# Matches an unquoted key that is followed by a value or by the end of the text.
_GEMMA_KEY = re.compile(r'(?<=[{,])\s*([^{}\[\],"\s][^{}\[\],"]*?)\s*:(?=\s*(?:[-\d\[{]|true|false|null|None|\Z))')
_GEMMA_QUOTE = '<|"|>'
_JSON_STRING_OR_NONE = re.compile(r'("(?:\\.|[^"\\])*")|\bNone\b')

# JSON Schema's name for each Python type.
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
    "nonetype": "null",
}
_ALL_TYPES = tuple(_JSON_TYPES.values())


@dataclass(frozen=True)
class CallFormat:
    """How one model family writes tool calls."""

    family: str
    template: dict[str, Any]  # a response template with a field `tool_calls`
    reader: CallReader | None = None  # parses each call, if `tool_calls` yields only the call's raw text


def response_templates() -> dict[str, dict[str, Any]]:
    """Return all known response templates, by model family."""
    return response_templates_by_family() | {"gpt_oss": HARMONY}


def call_formats() -> list[CallFormat]:
    """List the known formats of tool calls, in the order in which to try them."""
    templates = response_templates()

    def delimited(family: str, opening: str, closing: str, reader: CallReader) -> CallFormat:
        """Describe a format whose calls are between two patterns."""
        calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True, "content": "text"}
        template = templates.get(family, templates["qwen2"]) | {"fields": {"tool_calls": calls}}
        return CallFormat(family, template, reader)

    glm_closing = r"(?<=(?:</arg_value>|<tool_call>[^\s<]{1,200})\s*)</tool_call>"
    return [
        CallFormat("qwen2", templates["qwen2"]),
        CallFormat("gpt_oss", HARMONY),
        delimited("qwen3_5", r"\s*<tool_call>", r"(?<=</function>\s*)</tool_call>", _read_xml),
        delimited("glm", r"\s*<tool_call>", glm_closing, _read_glm),
        delimited("gemma4", r"<\|tool_call>", r"<tool_call\|>", _read_gemma),
        delimited("lfm2", r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _read_python_list),
        delimited("olmo3", "<function_calls>", "</function_calls>", _read_python_lines),
        delimited("pythonic", r"(?<=\A|>)\s*\[(?=[\w.-]+\((?:[\w.-]+\s*=|\)))", r"\]\s*\Z", _read_python_lines),
    ]


def _read_xml(text: str, tools: Tools) -> list[Function]:
    """Read a call such as `<function=add><parameter=a>1</parameter></function>`."""
    call = _XML_FUNCTION.fullmatch(text)
    if not call:
        raise ValueError("A call is <function=NAME>, then its parameters, and then </function>.")
    syntax = "An argument is <parameter=NAME>, then its value, and then </parameter>."
    return [_read_tagged_call(name=call[1], body=call[2], pattern=_XML_PARAMETER, syntax=syntax, tools=tools)]


def _read_glm(text: str, tools: Tools) -> list[Function]:
    """Read a call such as `add<arg_key>a</arg_key><arg_value>1</arg_value>`."""
    call = _GLM_CALL.fullmatch(text)
    if not call:
        raise ValueError("A call is a tool's name, and then its arguments.")
    syntax = "An argument is <arg_key>NAME</arg_key><arg_value>VALUE</arg_value>."
    return [_read_tagged_call(name=call[1], body=call[2], pattern=_GLM_ARGUMENT, syntax=syntax, tools=tools)]


def _read_tagged_call(name: str, body: str, pattern: re.Pattern[str], syntax: str, tools: Tools) -> Function:
    """Read a call whose `body` is one argument after another, each between tags.

    `pattern` captures an argument's name and value. `syntax` is the error that the model sees if one is malformed.
    """
    functions = [tool["function"] for tool in tools if tool["function"]["name"] == name]
    parameters = (functions[0].get("parameters") or {}) if functions else {}
    arguments: dict[str, Any] = {}
    position = 0
    while position < len(body):
        argument = pattern.match(body, position)
        if not argument:
            raise ValueError(syntax)
        key, value = argument.groups()
        arguments[key] = read_argument(value, key, parameters)
        position = argument.end()
    return {"name": name, "arguments": arguments}


def _read_gemma(text: str, tools: Tools) -> list[Function]:
    """Read Gemma 4's variant of JSON: keys are unquoted, and strings are between `<|"|>` tokens with no escapes."""
    call = _GEMMA_CALL.fullmatch(text)
    if not call:
        raise ValueError("A call is call:NAME{ARGUMENTS}.")
    json_parts = []
    for index, part in enumerate(call[2].split(_GEMMA_QUOTE)):
        is_string = index % 2 == 1
        if is_string:
            json_parts.append(json.dumps(part))
        else:
            with_quoted_keys = _GEMMA_KEY.sub(lambda key: json.dumps(key[1]) + ":", part)
            json_parts.append(_JSON_STRING_OR_NONE.sub(lambda found: found[1] or "null", with_quoted_keys))
    return [{"name": call[1], "arguments": json.loads("".join(json_parts))}]


def _read_python_list(text: str, tools: Tools) -> list[Function]:
    """Read calls such as `[add(a=1), add(a=2)]`."""
    return list(parse_content(text, "python-call-list", {}))


def _read_python_lines(text: str, tools: Tools) -> list[Function]:
    """Read calls such as `add(a=1)`, separated by commas or line feeds."""
    separated = re.sub(r"\)\s*\n", "),", text)  # a string has no bare line feed
    return _read_python_list(f"[{separated}]", tools)


def read_argument(text: str, name: str, parameters: Schema) -> Any:
    """Read an argument in a format that writes every value as text, so that only its schema tells 7 from "7".

    Args:
        text: The value, as the model wrote it.
        name: The parameter's name.
        parameters: The schema of all of the tool's parameters.

    Raises:
        ValueError: The parameter takes a list or an object, and the text is neither.
    """
    schema = (parameters.get("properties") or {}).get(name, parameters.get("additionalProperties"))
    types: list[str] = []
    for alternative in _alternatives(schema, root=parameters, followed=()):
        if "enum" not in alternative:
            types += _declared_types(alternative)
        elif text in alternative["enum"]:
            return text
        else:
            types += [_json_type(value) for value in alternative["enum"] if not isinstance(value, str)]
    if "string" in types:
        return _exact_value_or_text(text, types)
    value = coerce_argument(text, tuple(types))
    if isinstance(value, str) and ("object" in types or "array" in types):
        try:  # some templates write lists and objects as Python prints them
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError):
            raise ValueError(f"{text!r:.80} is no {' or '.join(types)}.") from None
    return value


def _alternatives(schema: Any, root: Schema, followed: tuple[str, ...]) -> Iterator[Schema]:
    """Flatten a schema's references and unions. Each result has a `type`, an `enum`, or neither if it allows anything.

    `root` is the schema that a `$ref` points into. `followed` lists the references already taken, to stop at a cycle.
    """
    if not isinstance(schema, dict):
        yield {}
        return
    if schema.get("nullable"):  # which is how transformers marks an Optional
        yield {"type": "null"}
    reference = schema.get("$ref")
    union = schema.get("anyOf") or schema.get("oneOf")
    if "const" in schema:
        yield {"enum": [schema["const"]]}
    elif isinstance(schema.get("enum"), list):
        yield {"enum": schema["enum"]}
    elif schema.get("type"):
        yield {"type": schema["type"]}
    elif isinstance(reference, str):
        if reference not in followed:
            yield from _alternatives(_resolve(reference, root), root, (*followed, reference))
    elif isinstance(union, list):
        for member in union:
            yield from _alternatives(member, root, followed)
    elif isinstance(schema.get("allOf"), list):
        # The value must match every member, so the first member that restricts the value gives its type.
        for member in schema["allOf"]:
            alternatives = list(_alternatives(member, root, followed))
            if {} not in alternatives:
                yield from alternatives
                return
        yield {}
    else:
        yield {}


def _resolve(reference: str, root: Schema) -> Any:
    """Return the part of the tool's schema that a reference such as "#/$defs/Point" names, or None."""
    document, *path = unquote(reference).split("/")
    target: Any = root if document == "#" else None
    for step in path:
        if isinstance(target, list):
            target = {str(index): member for index, member in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")  # the escapes of JSON Pointer
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _declared_types(schema: Schema) -> list[str]:
    """List the JSON types that a schema allows.

    Some data sets give Python's names, such as "int" or "List[str]". An unknown type is taken as text.
    """
    declared = schema.get("type", "any")
    types: list[str] = []
    for written in declared if isinstance(declared, list) else [declared]:
        name = re.split(r"\W", str(written).lower())[0]
        name = _JSON_TYPES.get(name, name)
        if name == "any":
            types += _ALL_TYPES
        else:
            types.append(name if name in _ALL_TYPES else "string")
    return types


def _json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value).__name__.lower(), "string")


def _exact_value_or_text(text: str, types: list[str]) -> Any:
    """Read an argument whose schema allows a string.

    The result has another of `types` only if `text` is exactly how JSON or Python prints such a value.
    """
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(text), allow_nan=False))
            json_type = _json_type(value)
            is_allowed = json_type in types or (json_type == "integer" and "number" in types)
            if is_allowed and json_type != "string" and text in (json.dumps(value, ensure_ascii=False), str(value)):
                return value
    return text
