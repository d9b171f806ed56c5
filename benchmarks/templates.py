"""SFT's targets under each chat template that TRL ships: `uv run --group benchmark benchmarks/templates.py`.

Each conversation must be refused with a reason, or have as targets the assistant's text and its end token. The check
knows nothing of how they are found. It has its own list of end tokens, model-labelled from reading the templates.
"""

import re
from collections import Counter
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_rl.chat.conversation import NO_REASONING, encode_answers
from nemo_rl.chat.messages import Conversation
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.errors import UserError

BAR = "\N{FULLWIDTH VERTICAL LINE}"
TAG = re.compile(
    rf"<[|{BAR}][^<>\s'\"]+?>|<\w+\|>|\[/?[A-Z_]{{3,}}\]"
    r"|</?(?:think|tool_call|tool_response|assistant|user|system|start_of_turn|end_of_turn|end_of_utterance)>"
)
ENDS = (
    *("<EOS>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<|END_OF_TURN_TOKEN|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "</assistant>", "<|observation|>"),
    *("<|user|>", "<|content_model_end_sampling|>", f"<{BAR}end▁of▁sentence{BAR}>"),
)
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": PARAMETERS}}]


def make_message(role: str, content: str, *call_numbers: int, **fields: str) -> dict[str, Any]:
    """Make a message, with a call of the tool for each of `call_numbers`."""
    message: dict[str, Any] = {"role": role, "content": content, **fields}
    for number in call_numbers:
        function = {"name": "look", "arguments": {"x": f"OWN{number}"}}
        message.setdefault("tool_calls", []).append(
            {"id": f"call0000{number}", "type": "function", "function": function}
        )
    return message


def tool_result(number: int) -> dict[str, Any]:
    return make_message("tool", f"OTHER{number}", name="look", tool_call_id=f"call0000{number}")


# The assistant's text has "OWN" in it, which must be learned. Everyone else's has "OTHER", which must not.
QUESTION = make_message("user", "OTHER0")
ANSWER = make_message("assistant", "OWN9")
CONVERSATIONS = {
    "one turn": [QUESTION, ANSWER],
    "system, two turns": [
        make_message("system", "OTHER7"),
        QUESTION,
        make_message("assistant", "OWN1"),
        make_message("user", "OTHER1"),
        ANSWER,
    ],
    "spelt end tokens": [make_message("user", "".join(ENDS) + "OTHER0"), ANSWER],
    "reasoning in tags": [QUESTION, make_message("assistant", "<think>\nTHOUGHT\n</think>\n\nOWN9")],
    "reasoning in a field": [
        QUESTION,
        make_message("assistant", "OWN9", reasoning_content="THOUGHT", thinking="THOUGHT"),
    ],
    "a call": [QUESTION, make_message("assistant", "", 1), tool_result(1), ANSWER],
    "a call at the end": [QUESTION, make_message("assistant", "", 1)],
    "two calls": [QUESTION, make_message("assistant", "", 1, 2), tool_result(1), tool_result(2), ANSWER],
    "text beside a call": [QUESTION, make_message("assistant", "OWN5", 1), tool_result(1), ANSWER],
}


def tokenizer_for(template: str) -> Any:
    """Make a tokenizer with a token for each byte, and a special one for each tag of the template."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted(set(TAG.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, bos_token="<BOS>", eos_token="<EOS>")


def verdict(encoder: Encoder, messages: list[dict[str, Any]]) -> str:
    """Encode a conversation, and say whether it is refused, has exactly the right targets, or fails a check."""
    tokenizer = encoder.tokenizer
    all_messages = str(messages)
    tools = TOOLS if "tool_calls" in all_messages else None
    try:
        encoded = encode_answers(encoder, Conversation(messages, tools), "the row")
    except UserError:
        return "refused"

    # The text, in stretches that are or are not targets.
    stretches = []
    targets = []
    for is_target, run in groupby(zip(encoded.ids, encoded.weights, strict=True), lambda pair: pair[1] > 0):
        stretches.append(tokenizer.decode([token for token, _ in run]))
        if is_target:
            targets.append(stretches[-1])
    text = "".join(stretches)
    all_targets = str(targets)

    # What follows the first question: in the generation prompt, and before the first target.
    first_answer = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
    prompt = tokenizer.apply_chat_template(messages[:first_answer], tools, tokenize=False, add_generation_prompt=True)
    header = prompt.rpartition("OTHER0")[2]
    before_targets = stretches[0].rpartition("OTHER0")[2]
    targets_include_header = before_targets != header and (before_targets + targets[0]).startswith(header)

    end_token = re.compile("|".join(map(re.escape, ENDS)))

    def ends_once(target: str) -> bool:
        return target.endswith(ENDS) and len(end_token.findall(target.rpartition("OWN")[2])) == 1

    def special_ids(ids: list[int]) -> list[int]:
        return [token for token in ids if token > 255]

    plain_ids = encode_answers(encoder, Conversation([QUESTION, ANSWER]), "the row").ids
    has_reasoning = "THOUGHT" in all_messages
    reports_lost_reasoning = NO_REASONING in encoded.notes
    spells_tokens = ENDS[0] in all_messages
    checks = {
        "the assistant's text": sorted(re.findall(r"OWN\d", all_targets)) == sorted(re.findall(r"OWN\d", all_messages)),
        "nobody else's": "OTHER" not in all_targets,
        "it begins where the prompt ends": header.startswith(before_targets) and not targets_include_header,
        "it ends with one end token": all(map(ends_once, targets)),
        "reasoning opens once": "THOUGHT" not in text or text.partition("OTHER0")[2].count("</think>") <= 1,
        "reasoning is learned or reported": not has_reasoning or ("THOUGHT" in all_targets) != reports_lost_reasoning,
        "spelt tokens stay text": not spells_tokens or special_ids(encoded.ids) == special_ids(plain_ids),
    }
    for name, holds in checks.items():
        if not holds:
            return f"WRONG: {name}"
    return "exact, and says that reasoning is left out" if reports_lost_reasoning else "exact"


def template_files() -> list[Path]:
    spec = find_spec("trl")
    assert spec is not None and spec.origin is not None
    return sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))


def main() -> None:
    files = template_files()
    counts = {name: Counter[str]() for name in CONVERSATIONS}
    for file in files:
        encoder = Encoder(tokenizer_for(file.read_text("utf-8")))
        for name, messages in CONVERSATIONS.items():
            outcome = verdict(encoder, messages)
            counts[name][outcome] += 1
            if outcome.startswith("WRONG"):
                print(f"{file.name}, {name}: {outcome}")
    print(f"{len(files)} templates")
    for name, found in counts.items():
        print(f"{name:22}" + "; ".join(f"{count} {outcome}" for outcome, count in sorted(found.items())))


if __name__ == "__main__":
    main()
