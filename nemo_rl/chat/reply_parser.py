"""From the tokens of a turn to a message with its reasoning and its calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template
from transformers.utils.chat_parsing.token_ids import MARKER, TokenIdDecoder

from nemo_rl.chat.call_formats import CallReader, Tools
from nemo_rl.chat.call_syntax import CallSyntax
from nemo_rl.chat.literal import BREAK
from nemo_rl.chat.messages import Message, read_turns
from nemo_rl.chat.reasoning import CLOSING_TAG, REASONING_TAG, left_open, reasoning_spans
from nemo_rl.chat.template import MARK
from nemo_rl.data.rows import Row, check_depth

PROMPT_TAIL = 64  # tokens, which hold any generation prompt

_SPELT_TOKEN = re.compile(f"(?:.{MARKER})+.")
_PLACEHOLDER = re.compile(rf"{MARK}(\d+){MARK}")
_RESERVED = re.compile(f"[{MARK}{BREAK}]")
_CALL_KEYS = {"name", "arguments", "parameters", "args", "input", "id", "type"}


@dataclass(frozen=True)
class ReplyParser:
    tokenizer: Any
    template: dict[str, Any] | None = None  # a response template
    reader: CallReader | None = None  # reads the calls, if the template only cuts out their text
    vllm_parser: Any = None  # a class. It looks for calls in what the template leaves as content
    syntax: CallSyntax | None = None  # None if the chat template writes no calls that this parser reads
    name: str = ""  # of what finds the calls, if anything does

    def parse(self, prompt: list[int], tokens: list[int], tools: Tools | None) -> Message:
        """Read one turn.

        Args:
            prompt: The last `PROMPT_TAIL` tokens before the turn.
            tokens: The turn, without the token that ends it.
            tools: Without any, a call is plain text.

        Raises:
            ValueError: A call is malformed, or the chat template could not show it to the model again.
        """
        before, thoughts = self.tokenizer.decode(prompt), list[str]()
        try:
            text = self._decode(tokens)
            if tools:
                text, thoughts = self._without_reasoning(left_open(before), text, tools)
            message = self._by_template(before, text, tools) if self.template and text else {"content": text}
            if self.vllm_parser and tools:
                message |= self._by_vllm(message.get("content") or "", tools)
        except Exception as error:  # each parser fails in its own way
            raise ValueError(str(error).partition("\n")[0].replace(MARKER, "")) from error
        check_depth(message, "The call")
        _check_keys(message)
        content = str(message.get("content") or "").strip()
        message |= {"role": "assistant", "content": text if text.strip() == content else content}
        message = read_turns(Row({"reply": [message]}, "The reply"), "reply", "assistant")[0]
        if tools and self.syntax:
            # Neither the reasoning nor a token that is only spelt may count as a tag of a call.
            def inert(part: str) -> str:
                return _PLACEHOLDER.sub("hm", part).replace(MARKER, "_")

            self.syntax.check(inert(text), map_strings(message, inert), tools)

        def restored(part: str) -> str:
            return _PLACEHOLDER.sub(lambda found: thoughts[int(found[1])], part).replace(MARKER, "")

        return dict(map_strings(message, restored))

    def _decode(self, tokens: list[int]) -> str:
        """The text, with `MARKER` inside each special token that other tokens only spell. That is no markup."""
        if self.tokenizer.is_fast and (self.template or self.vllm_parser):
            decoder = TokenIdDecoder(self.tokenizer)
            text = decoder.feed(tokens) + decoder.flush()
        else:
            text = self.tokenizer.decode(tokens, skip_special_tokens=False)

        def as_the_grader_reads_it(spelt: re.Match[str]) -> str:
            plain = spelt[0].replace(MARKER, "")
            return plain if REASONING_TAG.fullmatch(plain) else spelt[0]

        return _RESERVED.sub("\ufffd", _SPELT_TOKEN.sub(as_the_grader_reads_it, text))

    def _without_reasoning(self, opened: str, text: str, tools: Tools) -> tuple[str, list[str]]:
        """The text with a numbered placeholder for each stretch of reasoning, and those stretches."""
        whole, call_pattern = opened + text, self.syntax.call_pattern(tools) if self.syntax else None
        parts, thoughts, position = [], list[str](), len(opened)
        for start, end in reasoning_spans(whole, call_pattern):
            start = max(start, position)
            if thought := whole[start:end].strip():
                start = whole.index(thought, start)
                parts.append(f"{whole[position:start]}{MARK}{len(thoughts)}{MARK}")
                thoughts.append(thought)
                position = start + len(thought)
        text = "".join(parts) + whole[position:]
        if call_pattern:  # a tag of reasoning inside a call belongs to an argument
            text = re.sub(call_pattern, lambda call: REASONING_TAG.sub(_as_spelt, call[0]), text)
        return text, thoughts

    def _by_template(self, before: str, text: str, tools: Tools | None) -> Message:
        assert self.template is not None
        fields = {name: field for name, field in self.template["fields"].items() if tools or name != "tool_calls"}
        template = self.template | {"fields": fields}
        if not load_response_template(template).start_anchor_re.search(before):  # it was written for another family
            before = left_open(before)
        message = dict(self.tokenizer.parse_response(text, template, prefix=before, tools=tools))
        if self.reader and tools:
            message["tool_calls"] = [
                call for part in message.get("tool_calls", ()) for call in self.reader(part, tools)
            ]
        return message

    def _by_vllm(self, text: str, tools: Tools) -> Message:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        request = ChatCompletionRequest.model_validate({"messages": [], "tools": tools, "tool_choice": "auto"})
        # Some parsers look for a call only at the start of their text, and others drop what stands before it.
        first_call = re.search(self.syntax.call_pattern(tools), text) if self.syntax else None
        closings = CLOSING_TAG.finditer(text, 0, first_call.start() if first_call else len(text))
        start = max((tag.end() for tag in closings), default=0)
        found = self.vllm_parser(self.tokenizer, request.tools).extract_tool_calls(text[start:], request)
        calls = [{"name": call.function.name, "arguments": call.function.arguments} for call in found.tool_calls]
        return {"content": text[:start] + (found.content or ""), "tool_calls": calls} if calls else {}


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each string and each key changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list) else value


def _as_spelt(tag: re.Match[str]) -> str:
    return tag[0][0] + MARKER + tag[0][1:]


def _check_keys(message: Message) -> None:
    """Refuse {"name": "add", "a": 1}, which would run without its argument."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and (stray := [key for key in function if key not in _CALL_KEYS]):
            raise ValueError(f"{stray[0]!r:.80} stands outside the call's arguments.")
