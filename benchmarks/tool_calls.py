"""Tool calls under each chat template that TRL ships: `uv run --group benchmark benchmarks/tool_calls.py`.

The template writes calls, and the parser that a run would choose must return their names and arguments unchanged. It
must report each broken call, and run none that stands in reasoning. The parser was chosen on other examples. Each
prompt of a long episode, most of which come from an excerpt, must be what the template renders for all messages.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from templates import TOOLS, make_message, template_files, tokenizer_for, tool_result

from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.messages import Conversation
from nemo_rl.chat.parser_choice import check_writes_tools, find_parser
from nemo_rl.chat.reasoning import unclosed_reasoning_tag
from nemo_rl.chat.rendering import EpisodeRenderer
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.errors import UserError

type Call = tuple[str, dict[str, Any]]

NAMES = ["web-search", "math.factorial", "mcp__files__read_2", "Get.User-Name"]
TEXTS = [
    *("    return 1\n", "\n", " ", "\n\nx\n\n", "\ttab\t", "a\r\nb\r\n", 'say "hi"', "it's", "'''\"\"\"", "C:\\new\\"),
    *(
        "\\u00e9 \\n",
        "naïve Привет 你好 🙂",
        "\u00a0x\u3000",
        "42",
        "1.50",
        "true",
        "null",
        "None",
        '{"a": 1}',
        "[1, 2]",
    ),
    *("}{ ) ] ,", "a=1, b=2", "k:v,x:y", "<b>bold</b> &amp; &lt;", "```json\n{}\n```", "{{ x }} {% y %}"),
    *("<think>a</think>b", "a</think>", "<thinking>"),
]
VALUES = [
    *(0, -7, 2**40, 0.25, -1e-07, True, False, [], {}, ["a b ", ""], [[1, 2], [3]], [True, None]),
    *({"Content-Type": "a/b", "größe": 1, "two words": [" x\n"]}, {"a": {"b": {"c": [{"d": "e\"'f"}]}}}),
]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
HARD: dict[str, list[list[Call]]] = {
    "names": [[(name, {"x": "y"})] for name in NAMES],
    "text": [[("look", {"x": text, "y": "z"})] for text in TEXTS],
    "other values": [[("look", {"x": value})] for value in VALUES],
    "keys": [[("look", {key: "y"})] for key in ("name", "arguments", "file_path2", "camelCase", "from")],
    "two calls": [[("look", {"x": " a\n"}), ("web-search", {"x": "b"})]],
}
SOUND_CALL: Call = "look", {"x": "VALUE", "y": "OTHER"}
TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


def tools_for(calls: list[Call]) -> list[dict[str, Any]]:
    """Make the schemas of tools that take the arguments of these calls."""
    tools = []
    for name, arguments in dict(calls).items():
        properties = {key: {"type": TYPES[type(value)], "description": "x"} for key, value in arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": []}
        tools.append({"type": "function", "function": {"name": name, "description": "x", "parameters": parameters}})
    return tools


def write_calls(encoder: Encoder, calls: list[Call]) -> tuple[list[int], str]:
    """Return the end of the prompt, and the text of a turn with these calls. Raises if the template cannot write it."""
    tool_calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    messages = [make_message("user", "Go."), make_message("assistant", "") | {"tool_calls": tool_calls}]
    encoded = encode_answers(encoder, Conversation(messages, tools_for(calls)), "the row")
    tokens = [token for token, weight in zip(encoded.ids, encoded.weights, strict=True) if weight]
    return encoded.ids[: encoded.weights.index(1)][-64:], encoder.tokenizer.decode(tokens[:-1])


def broken_variants(text: str, answer: str) -> Iterator[str]:
    """Spoil the `text` of `SOUND_CALL` in several ways. `answer` is a conversation without calls."""
    reasoning, closing_tag, call = text.rpartition("</think>")
    head = reasoning + closing_tag
    value_start = call.index("VALUE")
    cut = call[: value_start + 2]
    yield head + cut
    yield head + call + cut  # after a sound call
    yield head + call[: call.index("OTHER") + 2]
    tags = list(TAG.finditer(call))
    is_between_tags = tags and tags[0].end() <= call.index("look") and tags[-1].start() > value_start
    if is_between_tags and tags[0][0] not in answer:
        opening = call[: tags[0].end()]
        closing = call[tags[-1].start() :]
        for body in ("", "look up VALUE, please", '{"tool": "look", "x": VALUE', "look\n{'x': 'VALUE'"):
            yield head + opening + body + closing
        yield head + cut + closing
        if '"name"' not in call:
            yield head + opening + '\n{"name": "look", "arguments": {"x": "VALUE"}}\n' + closing


def outcomes(encoder: Encoder, parser: Any) -> Iterator[tuple[str, str, str]]:
    """Parse every example. Yield its kind, its outcome, and its text with what was parsed."""

    def read(prompt: list[int], text: str, calls: list[Call]) -> str | None:
        """Return the parsed calls as JSON, or None if the parser reports a broken call."""
        try:
            message = parser.parse(prompt, encoder.tokenizer.encode(text, add_special_tokens=False), tools_for(calls))
        except ValueError:
            return None
        functions = [call["function"] for call in message.get("tool_calls", ())]
        return json.dumps([(function["name"], function["arguments"]) for function in functions], sort_keys=True)

    for kind, examples in HARD.items():
        for calls in examples:
            try:
                prompt, text = write_calls(encoder, calls)
            except UserError:
                yield kind, "the template cannot write it", ""
                continue
            found = read(prompt, text, calls)
            wrong = "WRONG: reported as broken" if found is None else "WRONG: changed"
            yield kind, "unchanged" if found == json.dumps(calls, sort_keys=True) else wrong, f"{text!r} -> {found}"
    prompt, text = write_calls(encoder, [SOUND_CALL])
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "No."}]
    for spoilt in broken_variants(text, encoder.tokenizer.apply_chat_template(messages, tokenize=False)):
        found = read(prompt, spoilt, [SOUND_CALL])
        yield "broken calls", "reported" if found is None else "WRONG: not reported", f"{spoilt!r} -> {found}"
    opening = "" if unclosed_reasoning_tag(encoder.tokenizer.decode(prompt)) else "<think>"
    thought = f"{opening}Perhaps {text.rpartition('</think>')[2]}</think>It is 3."
    if "<|channel|>" in text:  # a call's header cannot stand inside a message
        thought = "<|channel|>analysis<|message|>Perhaps to=functions.look {}<|end|><|start|>assistant"
        thought += "<|channel|>final<|message|>It is 3."
    found = read(prompt, thought, [SOUND_CALL])
    yield "calls in reasoning", "not run" if found == "[]" else "WRONG: taken for a call", f"{thought!r} -> {found}"


def long_episode(encoder: Encoder) -> str:
    """Compare the prompts of 60 turns with the template's. Some turns reason, and some are answered by the user."""
    renderer = EpisodeRenderer(encoder, stand_in=lambda message: message)
    messages = [make_message("user", "Use look.")]
    for turn in range(60):
        thought = {"reasoning_content": "Hm.", "thinking": "Hm."} if turn in (1, 30, 31, 44) else {}
        if turn in (12, 27, 42, 57):
            messages = [*messages, make_message("assistant", "So."), make_message("user", "Go on.")]
        else:
            messages = [*messages, make_message("assistant", "", turn % 10, **thought), tool_result(turn % 10)]
        conversation = Conversation(messages, TOOLS)
        expected = Template.of(encoder, conversation, "the row").render(add_generation_prompt=True)
        if renderer.render(conversation) != expected:
            return "WRONG: another prompt"
    return "exact"


def main() -> None:
    parsers = Counter[str]()
    counts: dict[str, Counter[str]] = {}  # of each outcome, by the kind of example
    for file in template_files():
        encoder = Encoder(tokenizer_for(file.read_text("utf-8")))
        try:
            check_writes_tools(encoder, TOOLS)
        except UserError:
            continue
        parser = find_parser(encoder, wants_calls=True)
        parsers[parser.name or "none, so tools are refused"] += 1
        if not parser.name:
            print(f"{file.name}: no parser reads its calls")
            continue
        for kind, outcome, text in [*outcomes(encoder, parser), ("long episodes", long_episode(encoder), "")]:
            counts.setdefault(kind, Counter())[outcome] += 1
            if outcome.startswith("WRONG"):
                print(f"{file.name}, {kind}: {outcome}: {text}")
    print(f"{parsers.total()} templates have tools. Their parsers:")
    for name, count in parsers.most_common():
        print(f"{count:5} {name}")
    for kind, found in counts.items():
        print(f"{kind:20}" + "; ".join(f"{count} {outcome}" for outcome, count in sorted(found.items())))


if __name__ == "__main__":
    main()
