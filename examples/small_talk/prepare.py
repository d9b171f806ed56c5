"""Write the rows of the small-talk task, and make a tiny model for it: `python prepare.py [FOLDER]`.

The model knows only the task's words. It is first taught the form of the conversation: it replies with one digit, which
is the user's digit about one time in four. Nothing is downloaded.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TURNS = 8
QUIZ_TURN = 1  # the second. The later the quiz, the fewer turns `turn_returns` can rule out as its cause
ROWS = 2000
DIGITS = "0123456789"
SPECIAL_TOKENS = ["<|end|>", "<|pad|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COPIED_SHARE = 1 / 6  # of the replies that the model is taught. The others are random digits
TEACHING_STEPS = 400


def draw_row() -> dict[str, Any]:
    script = [f"{'repeat' if turn == QUIZ_TURN else 'chat'} {random.choice(DIGITS)}" for turn in range(TURNS)]
    return {"prompt": script[0], "script": script, "quiz": QUIZ_TURN}


def make_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each of the two words, and one for each ASCII character."""
    tokens = [*SPECIAL_TOKENS, "chat ", "repeat ", *map(chr, range(32, 127)), "\n", "\ufffd"]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="\ufffd"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"chat |repeat |."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE, eos_token="<|end|>", pad_token="<|pad|>"
    )


def draw_conversation(copied_share: float) -> list[dict[str, str]]:
    messages = []
    for text in draw_row()["script"]:
        reply = text[-1] if random.random() < copied_share else random.choice(DIGITS)
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
    return messages


def make_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, TEACHING_STEPS)
    for step in range(TEACHING_STEPS):
        copied_share = 1 if step < TEACHING_STEPS / 4 else COPIED_SHARE  # rare copies alone would not teach it to copy
        conversations = [draw_conversation(copied_share) for _ in range(32)]
        tokens = tokenizer.apply_chat_template(conversations, return_tensors="pt", return_dict=False)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def main(folder: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(draw_row()) + "\n" for _ in range(ROWS)))
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder / "model")
    make_model(tokenizer).save_pretrained(folder / "model")
    print(f"Wrote {folder / 'train.jsonl'} and {folder / 'model'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results/small_talk"))
