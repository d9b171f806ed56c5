"""Choosing the `ReplyParser` for a model, among this project's formats, transformers' and vLLM's.

The user need not name a parser. The chat template writes some difficult example calls, and the first parser that
reads them back unchanged is chosen. A run does this once, before it starts episodes with tools or agents.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from nemo_rl.base.streams import warn
from nemo_rl.chat.call_formats import HARMONY, TEXT_FIELD, call_formats, response_templates
from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.messages import REASONING_FIELDS, Conversation, Message, Messages, Tools
from nemo_rl.chat.reply_parser import PROMPT_TAIL, CallSyntax, ReplyParser
from nemo_rl.chat.template import Template, TemplateError
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.values import map_strings
from nemo_rl.compat import vllm_parsers
from nemo_rl.errors import UserError, first_line, nearest

NO_PARSER = (
    "No parser reads back unchanged the tool calls that this chat template writes. Install the vllm extra, which has "
    "more parsers, or set env.tool_parser to the name of one of those or to a JSON file with a response template."
)


def _example_tool(name: str, **parameter_types: str) -> dict[str, Any]:
    properties = {key: {"type": json_type, "description": "What."} for key, json_type in parameter_types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(parameter_types)}
    return {"type": "function", "function": {"name": name, "description": "Weather.", "parameters": parameters}}


def _message_with_calls(*calls: tuple[str, dict[str, Any]]) -> Message:
    """Make a message of the assistant from the name and the arguments of each call."""
    tool_calls = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


_TOOLS = [
    _example_tool("get_rain", city="string", days="integer"),
    _example_tool(
        "sky-log.write", code="string", digits="string", blank="string", where="object", hours="array", dry="boolean"
    ),
]
_QUESTION: Message = {"role": "user", "content": "Rain?"}
_ANSWER: Message = {"role": "assistant", "content": "It is dry."}
_THOUGHT = "I know this."
_ANSWER_WITH_REASONING = _ANSWER | dict.fromkeys(REASONING_FIELDS, _THOUGHT)
_EASY_CALL = ("get_rain", {"city": "La Paz", "days": 17})
_HARD_ARGUMENTS = {
    "code": '\n    if a < b & c:\n\t\tsay("it\'s", {\'x\': [1]}, "\\n \\d")  # Zürich, 東京 🌧\n\n ',
    "digits": "007",
    "blank": "",
    "where": {"near-by": {"name": " São Tomé ", "wet": True}, "height": -1.5, "none": None},
    "hours": [1, [2, "3"], {}],
    "dry": False,
}
_EASY_ANSWERS = [
    _ANSWER,
    _message_with_calls(_EASY_CALL),
    _message_with_calls(_EASY_CALL, ("get_rain", {"city": "Oslo", "days": 2})),
]
_HARD_ANSWERS = [_message_with_calls(("sky-log.write", _HARD_ARGUMENTS)), _message_with_calls(("get_rain", {}))]


@dataclass(frozen=True)
class _Example:
    """A message of the assistant, and the tokens that a model would sample for it under the chat template."""

    prompt: list[int]
    tokens: list[int]
    message: Message


def find_parser(encoder: Encoder, wants_calls: bool, named: str | None = None) -> ReplyParser:
    """Choose the parser for a chat template.

    Args:
        encoder: Has the tokenizer and the chat template.
        wants_calls: Whether the model may be given tools.
        named: The value of `env.tool_parser`: a parser of vLLM, or a JSON file with a response template.

    Returns:
        A parser. Its `name` is empty if it cannot find calls; a caller that needs calls then reports `NO_PARSER`.

    Raises:
        UserError: The named parser, or the tokenizer's response template, cannot be loaded.
    """
    tokenizer = encoder.tokenizer
    response_template = getattr(tokenizer, "response_template", None)
    if response_template:
        base = _parser_from_template(tokenizer, response_template, "the tokenizer's response template")
    else:
        base = _reasoning_parser(encoder)

    easy_examples = _render_examples(encoder, _EASY_ANSWERS) if wants_calls else []
    syntax = _learn_syntax(encoder, easy_examples)
    if syntax is None:  # no calls are wanted, or the template writes none
        return _named_parser(base, named) if named else base

    hard_answers = map_strings(_HARD_ANSWERS, lambda text: _only_encodable(tokenizer, text))
    examples = easy_examples + _render_examples(encoder, hard_answers)
    if named:
        parser = _named_parser(base, named)
        if not _reads_back(parser, examples):
            warn(f"env.tool_parser={named} does not read back the tool calls that the chat template writes.")
        return replace(parser, syntax=syntax) if _reads_back(parser, easy_examples) else parser
    for parser in _candidate_parsers(base):
        if _reads_back(parser, examples):
            return replace(parser, syntax=syntax)
    return replace(base, name="")


def check_writes_tools(encoder: Encoder, tools: Tools) -> None:
    """Raise `UserError` unless the chat template shows the model these tools, its calls and their results."""
    name = tools[0]["function"]["name"]
    calling = _message_with_calls((name, {}))
    result = {"role": "tool", "name": name, "tool_call_id": calling["tool_calls"][0]["id"], "content": "Dry."}
    try:
        template = Template.of(encoder, Conversation([_QUESTION, calling, result], tools), "an episode")
        template.check_whole(template.render(add_generation_prompt=True))
    except TemplateError as error:
        raise UserError(
            f"{error.problem} Set {encoder.section}.tokenizer.chat_template to one with tools, such as "
            "examples/tool_task/template.jinja."
        ) from error


def _parser_from_template(tokenizer: Any, template: Any, name: str) -> ReplyParser:
    """Make a parser from a response template of transformers. `name` is what messages call the template."""
    try:
        load_response_template(template)
    except (ValueError, TypeError) as error:
        raise UserError(f"transformers cannot use {name} ({first_line(error)}).") from error
    finds_calls = "tool_calls" in template["fields"]
    return ReplyParser(tokenizer, template, name=name if finds_calls else "")


def _named_parser(base: ReplyParser, name: str) -> ReplyParser:
    """Load the parser that `env.tool_parser` names."""
    if name.lower().endswith(".json"):
        try:
            template = json.loads(Path(name).expanduser().read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read env.tool_parser={name} ({first_line(error)}).") from error
        return _parser_from_template(base.tokenizer, template, f"env.tool_parser={name}")

    registry = vllm_parsers.parser_registry()
    if registry is None:
        raise UserError(f"env.tool_parser={name} names a parser of vLLM, which needs the vllm extra.")
    known = registry.list_registered()
    if name not in known:
        raise UserError(
            f"env.tool_parser={name} is no parser of vLLM, and no .json file. Did you mean {nearest(name, known)}?"
        )
    return _with_vllm_parser(base, registry.get_tool_parser(name), name)


def _reasoning_parser(encoder: Encoder) -> ReplyParser:
    """Make a parser that finds no calls. If the chat template renders reasoning, the parser splits it off."""
    examples = _render_examples(encoder, [_ANSWER_WITH_REASONING])
    if examples and _THOUGHT in encoder.tokenizer.decode(examples[0].tokens):
        for template in response_templates().values():
            content = template["fields"]["content"] if template is HARMONY else TEXT_FIELD
            fields = {"reasoning_content": template["fields"]["reasoning_content"], "content": content}
            parser = ReplyParser(encoder.tokenizer, template | {"fields": fields})
            if _reads_back(parser, examples):
                return parser
    return ReplyParser(encoder.tokenizer)


def _candidate_parsers(base: ReplyParser) -> Iterator[ReplyParser]:
    """Yield `base`, and then `base` with each known way to find calls. vLLM, which is slow to import, comes last."""
    yield base

    for call_format in call_formats():
        template = base.template or call_format.template | {"fields": {"content": TEXT_FIELD}}
        fields = template["fields"] | {"tool_calls": call_format.template["fields"]["tool_calls"]}
        name = f"transformers, in the format of {call_format.family}"
        yield replace(base, template=template | {"fields": fields}, reader=call_format.reader, name=name)

    registry = vllm_parsers.parser_registry()
    if registry is None:
        return
    for name in registry.list_registered():
        try:
            parser_class = registry.get_tool_parser(name)
        except Exception:  # some parsers need further packages
            continue
        yield _with_vllm_parser(base, parser_class, name)


def _with_vllm_parser(base: ReplyParser, parser_class: Any, name: str) -> ReplyParser:
    """Let a parser of vLLM find the calls. The response template must then leave them in the content."""
    template = None
    if base.template is not None:
        fields = {key: field for key, field in base.template["fields"].items() if key != "tool_calls"}
        template = base.template | {"fields": fields} if fields else None
    return replace(base, template=template, vllm_parser=parser_class, name=f"vLLM's {name}")


def _only_encodable(tokenizer: Any, text: str) -> str:
    """Leave out the characters that a small vocabulary lacks, which no parser could bring back."""

    def survives_encoding(character: str) -> bool:
        return character in tokenizer.decode(tokenizer.encode(f"a{character}a"))

    return "".join(filter(survives_encoding, text))


def _render_examples(encoder: Encoder, answers: Messages) -> list[_Example]:
    """Tokenise each of the answers that the chat template can write."""
    end_tokens = filter(None, (*encoder.turn_ends.stops, encoder.eos))
    end_ids = {encoder.tokenizer.convert_tokens_to_ids(token) for token in end_tokens}
    examples = []
    for answer in answers:
        called = {call["function"]["name"] for call in answer.get("tool_calls", ())}
        tools = [tool for tool in _TOOLS if tool["function"]["name"] in called]
        with suppress(ValueError):
            encoded = encode_answers(encoder, Conversation([_QUESTION, answer], tools or None), "an example")
            prompt = encoded.ids[: encoded.weights.index(1)]
            tokens = [token for token, weight in zip(encoded.ids, encoded.weights, strict=True) if weight]
            if tokens[-1] in end_ids:
                tokens.pop()
            examples.append(_Example(prompt[-PROMPT_TAIL:], tokens, answer))
    return examples


def _learn_syntax(encoder: Encoder, easy_examples: list[_Example]) -> CallSyntax | None:
    """Learn how the chat template writes calls, from the first example that has a call. None if none has."""
    with_call = next((example for example in easy_examples if "tool_calls" in example.message), None)
    if with_call is None:
        return None
    decode = encoder.tokenizer.decode
    without_calls = _render_examples(encoder, [_ANSWER, _ANSWER_WITH_REASONING])
    name, arguments = _EASY_CALL
    return CallSyntax.of(
        encoder,
        call_text=decode(with_call.tokens),
        name=name,
        values=[str(value) for value in arguments.values()],
        text_without_calls="".join(decode(example.prompt + example.tokens) for example in without_calls),
    )


def _reads_back(parser: ReplyParser, examples: list[_Example]) -> bool:
    """Whether the parser recovers every example's message from its tokens."""

    def calls_as_json(message: Message) -> str:  # in JSON, unlike in Python, false does not equal 0
        return json.dumps([call["function"] for call in message.get("tool_calls", ())], sort_keys=True)

    def is_recovered(example: _Example) -> bool:
        parsed = parser.parse(example.prompt, example.tokens, _TOOLS)
        written = example.message
        if _THOUGHT in written.values():
            return parsed.get("reasoning_content") == _THOUGHT and parsed["content"] == written["content"]
        return calls_as_json(parsed) == calls_as_json(written) and written["content"] in parsed["content"]

    try:
        return all(map(is_recovered, examples))
    except ValueError:
        return False
