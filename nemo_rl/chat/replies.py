"""Choosing the parser of a model's turns, among ours, transformers' and vLLM's.

Nobody needs to name the parser. The chat template writes some hard calls, and the first parser that reads them back
unchanged is it.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.base.streams import warn
from nemo_rl.chat.call_formats import HARMONY, TEXT_FIELD, Tools, call_formats, response_templates
from nemo_rl.chat.call_syntax import CallSyntax
from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.messages import Conversation, Message
from nemo_rl.chat.reply_parser import PROMPT_TAIL, ReplyParser, map_strings
from nemo_rl.chat.template import Template, TemplateError
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.errors import UserError, first_line, nearest

NO_PARSER = (
    "No parser reads back unchanged the tool calls that this chat template writes. Install the vllm extra, which has "
    "more parsers, or set env.tool_parser to the name of one of those or to a JSON file with a response template."
)


def _tool(name: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": "What."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": "Weather.", "parameters": parameters}}


def _calling(*calls: tuple[str, dict[str, Any]]) -> Message:
    made = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


_TOOLS = [
    _tool("get_rain", city="string", days="integer"),
    _tool(
        "sky-log.write", code="string", digits="string", blank="string", where="object", hours="array", dry="boolean"
    ),
]
_QUESTION: Message = {"role": "user", "content": "Rain?"}
_ANSWER: Message = {"role": "assistant", "content": "It is dry."}
_THOUGHT = "I know this."
_RAIN = "get_rain", {"city": "La Paz", "days": 17}
_HARD_ARGUMENTS = {
    "code": '\n    if a < b & c:\n\t\tsay("it\'s", {\'x\': [1]}, "\\n \\d")  # Zürich, 東京 🌧\n\n ',
    "digits": "007",
    "blank": "",
    "where": {"near-by": {"name": " São Tomé ", "wet": True}, "height": -1.5, "none": None},
    "hours": [1, [2, "3"], {}],
    "dry": False,
}
_EASY_ANSWERS = [_ANSWER, _calling(_RAIN), _calling(_RAIN, ("get_rain", {"city": "Oslo", "days": 2}))]
_HARD_ANSWERS = [_calling(("sky-log.write", _HARD_ARGUMENTS)), _calling(("get_rain", {}))]


@dataclass(frozen=True)
class _Example:
    """A message, as the chat template writes it."""

    prompt: list[int]
    tokens: list[int]
    message: Message


def find_parser(encoder: Encoder, wants_calls: bool, named: str | None = None) -> ReplyParser:
    """The parser for this chat template. Its `name` is empty if it finds no calls.

    Args:
        encoder: Has the tokenizer and the chat template.
        wants_calls: Whether the model may be given tools.
        named: The value of env.tool_parser.
    """
    tokenizer = encoder.tokenizer
    if template := getattr(tokenizer, "response_template", None):
        plain = _from_template(tokenizer, template, "the tokenizer's response template")
    else:
        plain = _for_reasoning(encoder)
    easy = list(_examples(encoder, _EASY_ANSWERS)) if wants_calls else []
    syntax = _syntax(encoder, easy)
    if syntax is None:  # the template writes no calls
        return _named(plain, named) if named else plain
    hard = map_strings(_HARD_ANSWERS, partial(_encodable, tokenizer))
    examples = [*easy, *_examples(encoder, hard)]
    if named:
        parser = _named(plain, named)
        if not _reads(parser, examples):
            warn(f"env.tool_parser={named} does not read back the tool calls that the chat template writes.")
        return replace(parser, syntax=syntax) if _reads(parser, easy) else parser
    for parser in _candidates(plain):
        if _reads(parser, examples):
            return replace(parser, syntax=syntax)
    return replace(plain, name="")


def check_writes_tools(encoder: Encoder, tools: Tools) -> None:
    """Raise unless the chat template shows the model these tools, its calls and their results."""
    call = _calling((tools[0]["function"]["name"], {}))["tool_calls"][0]
    result = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": "Dry."}
    messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    try:
        template = Template.of(encoder, Conversation(messages, tools), "an episode")
        template.check_whole(template.render(add_generation_prompt=True))
    except TemplateError as error:
        raise UserError(
            f"{error.problem} Set {encoder.section}.tokenizer.chat_template to one with tools, such as "
            "examples/tool_task/template.jinja."
        ) from error


def _from_template(tokenizer: Any, template: Any, name: str) -> ReplyParser:
    try:
        load_response_template(template)
    except (ValueError, TypeError) as error:
        raise UserError(f"transformers cannot use {name} ({first_line(error)}).") from error
    return ReplyParser(tokenizer, template, name=name * ("tool_calls" in template["fields"]))


def _named(plain: ReplyParser, name: str) -> ReplyParser:
    if name.lower().endswith(".json"):
        try:
            template = json.loads(Path(name).expanduser().read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read env.tool_parser={name} ({first_line(error)}).") from error
        return _from_template(plain.tokenizer, template, f"env.tool_parser={name}")
    if (parsers := _vllm_parsers()) is None:
        raise UserError(f"env.tool_parser={name} names a parser of vLLM, which needs the vllm extra.")
    if name not in (known := parsers.list_registered()):
        raise UserError(
            f"env.tool_parser={name} is no parser of vLLM, and no .json file. Did you mean {nearest(name, known)}?"
        )
    return replace(_without_calls(plain), vllm_parser=parsers.get_tool_parser(name), name=f"vLLM's {name}")


def _for_reasoning(encoder: Encoder) -> ReplyParser:
    """Reasoning gets a field of its own if the chat template renders that field. Otherwise it stays in the content."""
    examples = list(_examples(encoder, [_ANSWER | dict.fromkeys(REASONING_FIELDS, _THOUGHT)]))
    if examples and _THOUGHT in encoder.tokenizer.decode(examples[0].tokens):
        for template in response_templates().values():
            content = template["fields"]["content"] if template is HARMONY else TEXT_FIELD
            fields = {"reasoning_content": template["fields"]["reasoning_content"], "content": content}
            if _reads(parser := ReplyParser(encoder.tokenizer, template | {"fields": fields}), examples):
                return parser
    return ReplyParser(encoder.tokenizer)


def _candidates(plain: ReplyParser) -> Iterator[ReplyParser]:
    yield plain
    for known in call_formats():
        base = plain.template or known.template | {"fields": {"content": TEXT_FIELD}}
        template = base | {"fields": base["fields"] | {"tool_calls": known.template["fields"]["tool_calls"]}}
        name = f"transformers, in the format of {known.family}"
        yield replace(plain, template=template, reader=known.reader, name=name)
    plain = _without_calls(plain)
    parsers = _vllm_parsers()
    for name in parsers.list_registered() if parsers else ():
        try:
            found = parsers.get_tool_parser(name)
        except Exception:  # some need further packages
            continue
        yield replace(plain, vllm_parser=found, name=f"vLLM's {name}")


def _vllm_parsers() -> Any:
    if find_spec("vllm") is None:
        return None
    with heavy_imports():
        from vllm.tool_parsers import ToolParserManager

    for name in ("vllm.tool_parsers", "vllm.parser"):  # they log a traceback for any text that they cannot read
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return ToolParserManager


def _encodable(tokenizer: Any, text: str) -> str:
    """Leave out the characters that a small vocabulary lacks, which no parser could bring back."""

    def is_kept(character: str) -> bool:
        return character in tokenizer.decode(tokenizer.encode(f"a{character}a"))

    return "".join(filter(is_kept, text))


def _without_calls(parser: ReplyParser) -> ReplyParser:
    """Leave the calls in the content, for a parser of vLLM."""
    if parser.template is None:
        return parser
    fields = {name: field for name, field in parser.template["fields"].items() if name != "tool_calls"}
    return replace(parser, template=parser.template | {"fields": fields} if fields else None)


def _examples(encoder: Encoder, answers: list[Message]) -> Iterator[_Example]:
    """The answers that the template can write."""
    ends = {encoder.tokenizer.convert_tokens_to_ids(end) for end in (*encoder.turn_ends.stops, encoder.eos) if end}
    for answer in answers:
        called = {call["function"]["name"] for call in answer.get("tool_calls", ())}
        tools = [tool for tool in _TOOLS if tool["function"]["name"] in called]
        conversation = Conversation([_QUESTION, answer], tools or None)
        with suppress(ValueError):
            encoded = encode_answers(encoder, conversation, "an example")
            start = encoded.weights.index(1)
            tokens = [token for token, weight in zip(encoded.ids, encoded.weights, strict=True) if weight]
            yield _Example(encoded.ids[:start][-PROMPT_TAIL:], tokens[: -1 if tokens[-1] in ends else None], answer)


def _syntax(encoder: Encoder, examples: list[_Example]) -> CallSyntax | None:
    call = next((example for example in examples if "tool_calls" in example.message), None)
    if call is None:
        return None
    decode, (name, arguments) = encoder.tokenizer.decode, _RAIN
    answers = _examples(encoder, [_ANSWER, _ANSWER | dict.fromkeys(REASONING_FIELDS, _THOUGHT)])
    without_calls = "".join(decode([*answer.prompt, *answer.tokens]) for answer in answers)
    return CallSyntax.of(encoder, decode(call.tokens), name, list(map(str, arguments.values())), without_calls)


def _reads(parser: ReplyParser, examples: list[_Example]) -> bool:
    def calls_of(message: Message) -> str:
        """As JSON, in which false is not 0."""
        return json.dumps([call["function"] for call in message.get("tool_calls", ())], sort_keys=True)

    def is_read(example: _Example) -> bool:
        parsed, written = parser.parse(example.prompt, example.tokens, _TOOLS), example.message
        if _THOUGHT in written.values():
            return parsed.get("reasoning_content") == _THOUGHT and parsed["content"] == written["content"]
        return calls_of(parsed) == calls_of(written) and written["content"] in parsed["content"]

    try:
        return all(map(is_read, examples))
    except ValueError:
        return False
