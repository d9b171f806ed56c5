"""From the tokens of a turn to a message with its calls, by a parser of transformers' or of vLLM's.

Nobody needs to name the parser. The chat template writes some calls, and the first parser that reads them back is it.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from nemo_rl.base.imports import heavy_imports
from nemo_rl.base.streams import warn
from nemo_rl.data.chat import encode_answers
from nemo_rl.data.messages import Conversation, Message, read_turns
from nemo_rl.data.rows import Row, check_depth
from nemo_rl.data.template import REMEDY, Template
from nemo_rl.data.tokenizer import Encoder
from nemo_rl.data.turn_ends import REASONING_FIELDS
from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.rewards.reasoning import left_open

type Tools = list[dict[str, Any]]

NO_PARSER = (
    "No parser of transformers or vLLM reads the tool calls that this chat template writes. Set env.tool_parser to a "
    "JSON file with a response template."
)
PROMPT_TAIL = 64  # tokens, which hold any generation prompt

_FIELDS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "How long."}}
_PARAMETERS = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_TOOLS = [{"type": "function", "function": {"name": "get_rain", "description": "Rain.", "parameters": _PARAMETERS}}]
_CALLS: list[Message] = [
    {"id": f"call0000{days}", "type": "function", "function": {"name": "get_rain", "arguments": arguments}}
    for days in (1, 2)
    for arguments in [{"city": "La Paz", "days": days}]
]
_QUESTION: Message = {"role": "user", "content": "Rain?"}
_ANSWER: Message = {"role": "assistant", "content": "It is dry."}
_THOUGHT = "I know this."
_CONTENT = {"content": "text", "repeats": True, "join": "\n"}
# gpt-oss's format, which transformers has no template for. A call's recipient stands before or after its channel.
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **_CONTENT},
        "content": {"open": "<|channel|>final<|message|>", "close": "<|end|>", **_CONTENT},
        "tool_calls": {
            "open_pattern": r" to=functions\.(?P<name>[^\s<]+).{0,80}?<\|message\|>",
            "close": "<|call|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@dataclass(frozen=True)
class ReplyParser:
    tokenizer: Any
    template: dict[str, Any] | None = None  # a response template
    vllm_parser: Any = None  # a class. It looks for calls in what the template leaves as content
    name: str = ""  # of what finds the calls, if anything does

    def parse(self, prompt: list[int], tokens: list[int], tools: Tools | None) -> Message:
        """`prompt` is only its end. Without `tools`, a call is plain text. Raises ValueError for a malformed one."""
        text = str(self.tokenizer.decode(tokens, skip_special_tokens=False))
        try:
            message = self._by_template(prompt, tokens, tools) if self.template and tokens else {"content": text}
            if self.vllm_parser and tools:
                message |= self._by_vllm(message.get("content") or "", tools)
        except Exception as error:  # each parser fails in its own way
            raise ValueError(str(error).partition("\n")[0]) from error
        check_depth(message, "The call")
        content = str(message.get("content") or "").strip()
        message |= {"role": "assistant", "content": text if text.strip() == content else content}
        return read_turns(Row({"reply": [message]}, "The reply"), "reply", "assistant")[0]

    def _by_template(self, prompt: list[int], tokens: list[int], tools: Tools | None) -> Message:
        assert self.template is not None
        fields = {name: own for name, own in self.template["fields"].items() if tools or name != "tool_calls"}
        template, before = self.template | {"fields": fields}, self.tokenizer.decode(prompt)
        if not load_response_template(template).start_anchor_re.search(before):  # it was written for another family
            before = left_open(before)
        return dict(self.tokenizer.parse_response(tokens, template, prefix=before, tools=tools))

    def _by_vllm(self, text: str, tools: Tools) -> Message:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        request = ChatCompletionRequest.model_validate({"messages": [], "tools": tools, "tool_choice": "auto"})
        found = self.vllm_parser(self.tokenizer, request.tools).extract_tool_calls(text, request)
        calls = [{"name": own.function.name, "arguments": own.function.arguments} for own in found.tool_calls]
        return {"content": found.content, "tool_calls": calls} if calls else {}


def find_parser(encoder: Encoder, wants_calls: bool, named: str | None = None) -> ReplyParser:
    """`named` is env.tool_parser."""
    tokenizer = encoder.tokenizer
    own = getattr(tokenizer, "response_template", None)
    plain = _from_template(tokenizer, own, "the tokenizer's response template") if own else _for_reasoning(encoder)
    answers = [_ANSWER, *({"role": "assistant", "content": "", "tool_calls": _CALLS[:n]} for n in (1, 2))]
    examples = list(_examples(encoder, answers)) if wants_calls else []
    if named:
        if not _reads(parser := _named(plain, named), examples):
            warn(f"env.tool_parser={named} does not read back the tool calls that the chat template writes.")
        return parser
    if len(examples) < 2:  # the template writes no calls
        return plain
    return next((parser for parser in _candidates(plain) if _reads(parser, examples)), plain)


def check_writes_tools(encoder: Encoder, tools: Tools) -> None:
    """Raise unless the chat template shows the model these tools, its calls and their results."""
    call = _CALLS[0] | {"function": {"name": tools[0]["function"]["name"], "arguments": {}}}
    result = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": "Dry."}
    messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    try:
        template = Template.of(encoder, Conversation(messages, tools), "an episode")
        template.check_whole(template.render(add_generation_prompt=True))
    except UserError as error:
        remedy = "Set policy.tokenizer.chat_template to one with tools, such as examples/tool_task/template.jinja."
        raise UserError(str(error).replace(REMEDY, remedy)) from error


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
    return replace(plain, vllm_parser=parsers.get_tool_parser(name), name=f"vLLM's {name}")


def _known_templates() -> dict[str, dict[str, Any]]:
    """By family. transformers 5.25 offers them only by model type, which a fine-tuned template need not follow."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    known = {families[0]: template for families, template in _RESPONSE_TEMPLATE_FALLBACKS.items()}
    return known | {"gpt_oss": _HARMONY}


def _for_reasoning(encoder: Encoder) -> ReplyParser:
    """Reasoning gets a field of its own if the chat template renders that field. Otherwise it stays in the content."""
    examples = list(_examples(encoder, [_ANSWER | dict.fromkeys(REASONING_FIELDS, _THOUGHT)]))
    if examples and _THOUGHT in encoder.tokenizer.decode(examples[0][1]):
        for template in _known_templates().values():
            content = template["fields"]["content"] if template is _HARMONY else _CONTENT
            fields = {"reasoning_content": template["fields"]["reasoning_content"], "content": content}
            if _reads(parser := ReplyParser(encoder.tokenizer, template | {"fields": fields}), examples):
                return parser
    return ReplyParser(encoder.tokenizer)


def _candidates(plain: ReplyParser) -> Iterator[ReplyParser]:
    yield plain
    for family, known in _known_templates().items():
        base = plain.template or known | {"fields": {"content": _CONTENT}}
        template = base | {"fields": base["fields"] | {"tool_calls": known["fields"]["tool_calls"]}}
        yield replace(plain, template=template, name=f"transformers, in the format of {family}")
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


def _examples(encoder: Encoder, answers: list[Message]) -> Iterator[tuple[list[int], list[int], Message]]:
    """The answers that the template can write, each with the tokens of its prompt and its own."""
    ends = {encoder.tokenizer.convert_tokens_to_ids(end) for end in (*encoder.turn_ends.stops, encoder.eos) if end}
    for answer in answers:
        conversation = Conversation([_QUESTION, answer], _TOOLS if "tool_calls" in answer else None)
        with suppress(ValueError):
            encoded = encode_answers(encoder, conversation, "an example")
            start = encoded.weights.index(1)
            tokens = [token for token, weight in zip(encoded.ids, encoded.weights, strict=True) if weight]
            yield encoded.ids[:start][-PROMPT_TAIL:], tokens[: -1 if tokens[-1] in ends else None], answer


def _reads(parser: ReplyParser, examples: list[tuple[list[int], list[int], Message]]) -> bool:
    def is_read(prompt: list[int], tokens: list[int], answer: Message) -> bool:
        parsed = parser.parse(prompt, tokens, _TOOLS)
        found, written = ([call["function"] for call in own.get("tool_calls", ())] for own in (parsed, answer))
        is_apart = _THOUGHT in map(parsed.get, REASONING_FIELDS) and parsed["content"] == answer["content"]
        has_thought = is_apart or _THOUGHT not in answer.values()
        return found == written and answer["content"] in parsed["content"] and has_thought

    try:
        return all(is_read(*example) for example in examples)
    except ValueError:
        return False
