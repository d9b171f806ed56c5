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


def said(role: str, content: str, *calls: int, **more: str) -> dict[str, Any]:
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "look", "arguments": {"x": f"OWN{n}"}}}
        for n in calls
    ]
    return {"role": role, "content": content, **more, **({"tool_calls": made} if made else {})}


def result(number: int) -> dict[str, Any]:
    return said("tool", f"OTHER{number}", name="look", tool_call_id=f"call0000{number}")


ASKS, ANSWERS = said("user", "OTHER0"), said("assistant", "OWN9")
CONVERSATIONS = {
    "one turn": [ASKS, ANSWERS],
    "system, two turns": [said("system", "OTHER7"), ASKS, said("assistant", "OWN1"), said("user", "OTHER1"), ANSWERS],
    "spelt end tokens": [said("user", "".join(ENDS) + "OTHER0"), ANSWERS],
    "reasoning in tags": [ASKS, said("assistant", "<think>\nTHOUGHT\n</think>\n\nOWN9")],
    "reasoning in a field": [ASKS, said("assistant", "OWN9", reasoning_content="THOUGHT", thinking="THOUGHT")],
    "a call": [ASKS, said("assistant", "", 1), result(1), ANSWERS],
    "a call at the end": [ASKS, said("assistant", "", 1)],
    "two calls": [ASKS, said("assistant", "", 1, 2), result(1), result(2), ANSWERS],
    "text beside a call": [ASKS, said("assistant", "OWN5", 1), result(1), ANSWERS],
}


def tokenizer_for(template: str) -> Any:
    """A token for each byte, and a special one for each tag of the template."""
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted(set(TAG.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, bos_token="<BOS>", eos_token="<EOS>")


def verdict(encoder: Encoder, messages: list[dict[str, Any]]) -> str:
    tokenizer, tools = encoder.tokenizer, TOOLS if "tool_calls" in str(messages) else None
    try:
        encoded = encode_answers(encoder, Conversation(messages, tools), "the row")
    except UserError:
        return "refused"
    runs = groupby(zip(encoded.ids, encoded.weights, strict=True), lambda pair: pair[1] > 0)
    parts = [(is_target, tokenizer.decode([token for token, _ in run])) for is_target, run in runs]
    targets, text = [part for is_target, part in parts if is_target], "".join(part for _, part in parts)
    first = next(n for n, message in enumerate(messages) if message["role"] == "assistant")
    prompt = tokenizer.apply_chat_template(messages[:first], tools, tokenize=False, add_generation_prompt=True)
    header = prompt.rpartition("OTHER0")[2]
    before = parts[0][1].rpartition("OTHER0")[2]
    ends = re.compile("|".join(map(re.escape, ENDS)))
    plain = encode_answers(encoder, Conversation([ASKS, ANSWERS]), "the row").ids
    checks = {
        "the assistant's text": sorted(re.findall(r"OWN\d", str(targets)))
        == sorted(re.findall(r"OWN\d", str(messages))),
        "nobody else's": "OTHER" not in str(targets),
        "it begins where the prompt ends": header.startswith(before)
        and not (before != header and (before + targets[0]).startswith(header)),
        "it ends with one end token": all(
            run.endswith(ENDS) and len(ends.findall(run.rpartition("OWN")[2])) == 1 for run in targets
        ),
        "reasoning opens once": "THOUGHT" not in text or text.partition("OTHER0")[2].count("</think>") <= 1,
        "reasoning is learned or reported": "THOUGHT" not in str(messages)
        or ("THOUGHT" in str(targets)) != (NO_REASONING in encoded.notes),
        "spelt tokens stay text": ENDS[0] not in str(messages)
        or [i for i in encoded.ids if i > 255] == [i for i in plain if i > 255],
    }
    if failed := [name for name, holds in checks.items() if not holds]:
        return f"WRONG: {failed[0]}"
    return "exact, and says that reasoning is left out" if NO_REASONING in encoded.notes else "exact"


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
            counts[name][outcome := verdict(encoder, messages)] += 1
            if outcome.startswith("WRONG"):
                print(f"{file.name}, {name}: {outcome}")
    print(f"{len(files)} templates")
    for name, found in counts.items():
        print(f"{name:22}" + "; ".join(f"{count} {outcome}" for outcome, count in sorted(found.items())))


if __name__ == "__main__":
    main()
