"""Parsing the tokens of a sampled turn into a message with its content, its reasoning and its tool calls.

Episodes with tools or agents call `ReplyParser.parse` after each turn, and `parser_choice.py` makes the parser. The
parsers of transformers and vLLM are lenient: they leave a call in the wrong syntax as text, or return only the part
they understand. So `CallSyntax` checks their result against how the chat template itself writes calls.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from transformers.utils.chat_parsing.response_templates import load_response_template
from transformers.utils.chat_parsing.token_ids import MARKER, TokenIdDecoder

from nemo_rl.chat.call_formats import CallReader
from nemo_rl.chat.messages import REASONING_FIELDS, Conversation, Message, Messages, Tools, read_message
from nemo_rl.chat.reasoning import CLOSING_TAG, REASONING_TAG, reasoning_spans, unclosed_reasoning_tag
from nemo_rl.chat.template import MARK, Template
from nemo_rl.chat.tokenizer import TOKEN_BREAK, Encoder
from nemo_rl.chat.turn_ends import any_of
from nemo_rl.chat.values import check_depth, has_non_finite_number, map_strings
from nemo_rl.compat import vllm_parsers
from nemo_rl.errors import UserError

PROMPT_TAIL = 64  # tokens at the end of a prompt, which are enough to hold any generation prompt

# If ordinary tokens spell a special token, transformers' decoder puts `MARKER` between its characters, so that no
# parser takes them for markup.
_SPELT_TOKEN = re.compile(f"(?:.{MARKER})+.")
_REASONING_PLACEHOLDER = re.compile(rf"{MARK}(\d+){MARK}")
_RESERVED_CHARACTER = re.compile(f"[{MARK}{TOKEN_BREAK}]")
# The keys that a parsed call may have. Any other key is taken for a misplaced argument.
_CALL_KEYS = {"name", "arguments", "parameters", "args", "input", "id", "type"}

# The messages that `render_turn` puts around a turn. The letters "zq" make them unique in the rendered text.
_BEFORE_TURN = "Is it zqasked?"
_AFTER_TURN = "It is zqanswered."
_TAG = re.compile(r'<[^<>="\n]+[>=]|\[/?[A-Z_]+\]')  # such as </tool_call>, <function= or [TOOL_CALLS]
_TOOL_NAME = re.compile(r"[\w.:/-]+")
_WORD = re.compile(r"\\u[0-9a-f]{4}|\\x[0-9a-f]{2}|\b([a-z_]\w*)", re.ASCII)  # an escape sequence is no word
_CONSTANTS = {"none", "null", "true", "false"}  # a template may spell these differently from the model


@dataclass(frozen=True)
class ReplyParser:
    """Parses the turns that one model samples into messages."""

    tokenizer: Any
    template: dict[str, Any] | None = None  # a response template of transformers
    reader: CallReader | None = None  # reads the calls, if the template only cuts out their text
    vllm_parser: Any = None  # a class of vLLM, which looks for calls in what the template leaves as content
    syntax: "CallSyntax | None" = None  # None if the chat template writes no calls that this parser reads
    name: str = ""  # describes the parser of tool calls, for the user. Empty if calls are not parsed

    @property
    def reasoning_field(self) -> str:
        """The key of a parsed message that has its reasoning, if this parser splits reasoning off."""
        fields = self.template["fields"] if self.template else {}
        return next((name for name in REASONING_FIELDS if name in fields), REASONING_FIELDS[0])

    def parse(self, prompt: list[int], tokens: list[int], tools: Tools | None) -> Message:
        """Read one turn as a message of the assistant.

        Args:
            prompt: The last `PROMPT_TAIL` tokens before the turn.
            tokens: The turn, without the token that ends it.
            tools: The tools that the model was offered. Without any, a call is plain text.

        Raises:
            ValueError: A call is malformed, or the chat template could not show it to the model again.
        """
        prompt_text = self.tokenizer.decode(prompt)
        thoughts: list[str] = []
        try:
            text = self._decode(tokens)
            if tools:  # a call that the model only considers in its reasoning must not run
                text, thoughts = self._hide_reasoning(unclosed_reasoning_tag(prompt_text), text, tools)
            message = {"content": text}
            if self.template and text:
                message = self._parse_with_template(prompt_text, text, tools)
            if self.vllm_parser and tools:
                message |= self._parse_with_vllm(message.get("content") or "", tools)
        except Exception as error:  # each parser fails in a different way
            raise ValueError(str(error).partition("\n")[0].replace(MARKER, "")) from error
        check_depth(message, "The call")
        _check_call_keys(message)

        content = str(message.get("content") or "").strip()
        if text.strip() == content:  # nothing was parsed out of the text, so it keeps its whitespace
            content = text
        message |= {"role": "assistant", "content": content}
        message = read_message(message, origin="The reply, message 1 of 'reply'")
        if has_non_finite_number(message.get("tool_calls")):
            raise ValueError("An argument is NaN or infinite. Give a finite number.")
        if tools and self.syntax:
            self.syntax.check(_without_false_tags(text), map_strings(message, _without_false_tags), tools)

        def restore(part: str) -> str:
            with_reasoning = _REASONING_PLACEHOLDER.sub(lambda found: thoughts[int(found[1])], part)
            return with_reasoning.replace(MARKER, "")

        return dict(map_strings(message, restore))

    def has_begun_call(self, prompt: list[int], tokens: list[int], tools: Tools) -> bool:
        """Whether a turn that was cut off has the start of a call outside its reasoning. Arguments as for `parse`."""
        if not self.syntax:
            return False
        prompt_tag = unclosed_reasoning_tag(self.tokenizer.decode(prompt))
        text, _ = self._hide_reasoning(prompt_tag, self._decode(tokens), tools)
        return bool(re.search(self.syntax.call_pattern(tools), _without_false_tags(text)))

    def _decode(self, tokens: list[int]) -> str:
        """Decode a turn, with `MARKER` inside each special token that other tokens only spell."""
        if self.tokenizer.is_fast and (self.template or self.vllm_parser):
            decoder = TokenIdDecoder(self.tokenizer)
            text = decoder.feed(tokens) + decoder.flush()
        else:
            text = self.tokenizer.decode(tokens, skip_special_tokens=False)

        def unmark_reasoning_tag(spelt: re.Match[str]) -> str:
            """Treat a spelt reasoning tag as real, as the grader does, which sees only text."""
            unmarked = spelt[0].replace(MARKER, "")
            return unmarked if REASONING_TAG.fullmatch(unmarked) else spelt[0]

        text = _SPELT_TOKEN.sub(unmark_reasoning_tag, text)
        return _RESERVED_CHARACTER.sub("\ufffd", text)

    def _hide_reasoning(self, prompt_tag: str, text: str, tools: Tools) -> tuple[str, list[str]]:
        """Replace each stretch of reasoning with a numbered placeholder. Return the text and those stretches.

        `prompt_tag` is the tag with which the prompt has opened reasoning, if it has.
        """
        whole = prompt_tag + text
        call_pattern = self.syntax.call_pattern(tools) if self.syntax else None
        parts = []
        thoughts: list[str] = []
        position = len(prompt_tag)
        for start, end in reasoning_spans(whole, call_pattern):
            start = max(start, position)
            thought = whole[start:end].strip()
            if thought:
                start = whole.index(thought, start)
                parts.append(f"{whole[position:start]}{MARK}{len(thoughts)}{MARK}")
                thoughts.append(thought)
                position = start + len(thought)
        text = "".join(parts) + whole[position:]
        if call_pattern:  # a tag of reasoning inside a call belongs to an argument
            text = re.sub(call_pattern, lambda call: REASONING_TAG.sub(_mark_as_spelt, call[0]), text)
        return text, thoughts

    def _parse_with_template(self, prompt_text: str, text: str, tools: Tools | None) -> Message:
        assert self.template is not None
        fields = {name: field for name, field in self.template["fields"].items() if tools or name != "tool_calls"}
        template = self.template | {"fields": fields}
        if not load_response_template(template).start_anchor_re.search(prompt_text):
            # The response template was written for another family, and cannot find where the turn starts.
            prompt_text = unclosed_reasoning_tag(prompt_text)
        message = dict(self.tokenizer.parse_response(text, template, prefix=prompt_text, tools=tools))
        if self.reader and tools:
            calls = []
            for call_text in message.get("tool_calls", ()):
                calls += self.reader(call_text, tools)
            message["tool_calls"] = calls
        return message

    def _parse_with_vllm(self, text: str, tools: Tools) -> Message:
        """Return the `content` and `tool_calls` in the text, or an empty dict if it has no calls."""
        # Some parsers look for a call only at the start of their text, and others drop what comes before it.
        # So they are given only what follows the reasoning.
        first_call = re.search(self.syntax.call_pattern(tools), text) if self.syntax else None
        closing_tags = CLOSING_TAG.finditer(text, 0, first_call.start() if first_call else len(text))
        start = max((tag.end() for tag in closing_tags), default=0)
        content, calls = vllm_parsers.extract_tool_calls(self.vllm_parser, self.tokenizer, text[start:], tools)
        return {"content": text[:start] + content, "tool_calls": calls} if calls else {}


def _mark_as_spelt(tag: re.Match[str]) -> str:
    """Put `MARKER` into a tag, so that parsers take the tag for plain text."""
    return tag[0][0] + MARKER + tag[0][1:]


def _without_false_tags(text: str) -> str:
    """Replace reasoning placeholders and `MARKER` with plain text, so that neither can count as a tag of a call."""
    return _REASONING_PLACEHOLDER.sub("hm", text).replace(MARKER, "_")


def _check_call_keys(message: Message) -> None:
    """Refuse a call such as {"name": "add", "a": 1}, which would run without its argument."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return
    for call in calls:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            continue
        for key in function:
            if key not in _CALL_KEYS:
                raise ValueError(f"{key!r:.80} stands outside the call's arguments.")


def render_turn(encoder: Encoder, message: Message, tools: Tools | None) -> str:
    """Render an assistant's message as it appears once a tool or the user has answered it.

    Raises `UserError` if the chat template refuses the message or loses a part of it.
    """
    calls = [call | {"id": f"call{number:05}"} for number, call in enumerate(message.get("tool_calls", ()))]
    results: Messages = [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": _AFTER_TURN}
        for call in calls
    ]
    # DeepSeek's templates leave it to the prompt to name the tools.
    tool_names = " ".join(tool["function"]["name"] for tool in tools or ())
    messages = [
        {"role": "user", "content": f"{tool_names} {_BEFORE_TURN}"},
        message | {"tool_calls": calls} if calls else message,
        *(results or [{"role": "user", "content": _AFTER_TURN}]),
    ]
    template = Template.of(encoder, Conversation(messages, tools), "the turn")
    text = template.render(add_generation_prompt=True)
    template.check_whole(text)
    return text.partition(_BEFORE_TURN)[2].rpartition(_AFTER_TURN)[0]


@dataclass(frozen=True)
class CallSyntax:
    """How a chat template writes tool calls. It tells a broken call from a valid one, and from a plain answer."""

    encoder: Encoder
    tags: tuple[str, ...]  # the tags that only a call has, in their order
    closing_tag: str | None  # the tag that ends a call, if there is one
    around_name: tuple[str, str] | None  # patterns of the text before and after a call's name, if no tag precedes it
    has_tagged_arguments: bool  # each argument is between tags, as in <parameter=a>1</parameter>

    @classmethod
    def of(cls, encoder: Encoder, call_text: str, name: str, values: list[str], text_without_calls: str) -> Self:
        """Learn the syntax from an example.

        Args:
            encoder: Has the chat template.
            call_text: The text of a turn with one call.
            name: The name of the tool that it calls.
            values: The text of the call's two arguments.
            text_without_calls: The text of turns that have no call.
        """
        call_text = REASONING_TAG.split(call_text)[-1]
        tags = [tag for tag in _TAG.findall(call_text) if tag not in text_without_calls]
        last_value = max(map(call_text.rfind, values))
        closing_tag = tags[-1] if tags and call_text.rfind(tags[-1]) > last_value else None

        before_name, _, after_name = call_text.partition(name)
        around_name = None
        if not any(tag in before_name for tag in tags):
            before_name = before_name[max(before_name.rfind("<"), 0) :]
            # Punctuation alone, as in [add(a=1)], is common in plain answers, so also match what follows the name.
            has_word = re.search(r"\w", before_name)
            after_pattern = "" if has_word else _pattern_with_any_spacing(after_name[:1])
            around_name = (_pattern_with_any_spacing(before_name), after_pattern)
        return cls(
            encoder=encoder,
            tags=tuple(dict.fromkeys(tags)),
            closing_tag=closing_tag,
            around_name=around_name,
            has_tagged_arguments=len(tags) > len(set(tags)),  # each of the two arguments then repeats the tags
        )

    def call_pattern(self, tools: Tools) -> str:
        """Make a pattern that matches from the first sign of a call to its end, whether or not the call is valid."""
        end = rf"{re.escape(self.closing_tag)}|\Z" if self.closing_tag else r"\Z"
        return rf"(?={self._call_sign(tools).pattern})(?s:.*?)(?:{end})"

    def check(self, written: str, message: Message, tools: Tools) -> None:
        """Raise ValueError unless the parsed `message` has every call in the `written` text, and can be rendered."""
        calls = message.get("tool_calls", ())
        call_sign = self._call_sign(tools)
        if not calls:
            if call_sign.search(written):
                raise ValueError("It does not have the syntax of a call.")
            return

        tool_names = {tool["function"]["name"] for tool in tools}
        for call in calls:
            name = call["function"]["name"]
            if name not in tool_names and not _TOOL_NAME.fullmatch(name):
                raise ValueError(f"{name!r:.80} is no name of a tool.")
        try:
            rendered = render_turn(self.encoder, message, tools)
        except UserError:
            raise ValueError("Make only one call in a turn, with plain arguments and no text beside it.") from None

        # If the parser has understood everything, rendering its message gives the same markup again.
        tag_pattern = any_of(self.tags)
        is_complete = Counter(tag_pattern.findall(written)) == Counter(tag_pattern.findall(rendered))
        if self.has_tagged_arguments:  # such a parser skips whatever is between two arguments
            written_calls = " ".join(re.findall(self.call_pattern(tools), written))
            is_complete &= _words(written_calls) <= _words(rendered) | _CONSTANTS
        if not self.tags:
            is_complete &= len(call_sign.findall(written)) <= len(call_sign.findall(rendered))
        if not is_complete or tag_pattern.search(message["content"]):
            raise ValueError("Part of it does not have the syntax of a call.")

    def _call_sign(self, tools: Tools) -> re.Pattern[str]:
        """Make a pattern of what only a call has: one of its tags, or a tool's name where a call would have it."""
        if not self.around_name:
            return any_of(self.tags)
        before, after = self.around_name
        names = any_of(tool["function"]["name"] for tool in tools).pattern
        return re.compile(rf"{any_of(self.tags).pattern}|{before}\s*(?:{names})(?!\w){after}")


def _pattern_with_any_spacing(text: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower())) - {""}
