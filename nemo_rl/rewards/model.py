"""A reward model as a reward function. It runs in a reward process, on the CPU."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification
from transformers.utils.logging import disable_progress_bar

from nemo_rl.data.chat import encode_answers
from nemo_rl.data.config import TokenizerConfig
from nemo_rl.data.messages import Conversation, Messages
from nemo_rl.data.tokenizer import Encoder, load_tokenizer
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained


class RewardModel:
    def __init__(self, name: str) -> None:
        source = str(Path(name).expanduser())
        if any(Path(source, file).exists() for file in ("run.json", "checkpoint.json")):
            raise UserError(f"env.reward={name} is a run. Make a model of it first: nemo-rl export {name} OUT")
        if source.startswith(("/", ".")) and not Path(source).is_dir():
            raise UserError(f"env.reward={name} is no folder of a reward model. A function is given as FILE.py:NAME.")
        disable_progress_bar()
        try:
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            if not pretrained.is_classifier(config) or config.num_labels != 1:
                raise ValueError("it is no sequence classifier with one label")
            self._model = AutoModelForSequenceClassification.from_pretrained(
                source, dtype=torch.float32, attn_implementation=pretrained.own_attention(config)
            )
            self._encoder = Encoder(load_tokenizer(TokenizerConfig(), source))
        except Exception as error:  # each file has exceptions of its own
            raise UserError(f"Cannot load env.reward={name} as a reward model ({first_line(error)}).") from error
        self._limit = pretrained.max_positions(config)

    def __call__(self, prompts: list[str | Messages], completions: list[str | Messages]) -> list[float | Exception]:
        turns = zip(prompts, completions, strict=True)
        return [self._score(_messages(prompt, "user") + _messages(own, "assistant")) for prompt, own in turns]

    @torch.no_grad()
    def _score(self, messages: Messages) -> float | Exception:
        """Tokenised as in its training, so a special token that a completion spells stays text."""
        ids = encode_answers(self._encoder, Conversation(messages), "a completion", everything=True).ids
        if len(ids) > (self._limit or len(ids)):
            return ValueError(f"the conversation has more tokens than the reward model's {self._limit} positions")
        return self._model(torch.tensor([ids]), use_cache=False).logits.item()


def _messages(given: Any, role: str) -> Messages:
    return [{"role": role, "content": given}] if isinstance(given, str) else given
