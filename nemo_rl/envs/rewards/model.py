"""A trained reward model as a reward function, for an entry of `env.reward` that names one. It runs on the CPU."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.messages import Conversation, Messages
from nemo_rl.chat.model_files import processor_template
from nemo_rl.chat.tokenizer import Encoder, load_tokenizer
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained


class RewardModel:
    """A transformers sequence classifier with one label, whose logit is the reward.

    `name` is its folder or its id on the hub. Raises UserError if no such model can be loaded from there.
    """

    def __init__(self, name: str) -> None:
        source = str(Path(name).expanduser())
        if source.startswith(("/", ".")) and not Path(source).is_dir():
            raise UserError(f"env.reward={name} is no folder of a reward model. A function is given as FILE.py:NAME.")
        disable_progress_bar()
        try:
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            if not pretrained.is_classifier(config) or config.num_labels != 1:
                raise ValueError("it is no sequence classifier with one label")
            self._model = AutoModelForSequenceClassification.from_pretrained(
                source, dtype=torch.float32, attn_implementation=pretrained.attention_implementation(config)
            )
            self._tokenizer: Any = load_tokenizer(TokenizerConfig(), source)
            # `load_tokenizer` supplies a template where the model has none, so check the model's files.
            template = AutoTokenizer.from_pretrained(source, trust_remote_code=False).chat_template
            self._encoder = Encoder(self._tokenizer) if template or processor_template(source) else None
        except Exception as error:  # transformers raises different types for each kind of broken file
            raise UserError(f"Cannot load env.reward={name} as a reward model ({first_line(error)}).") from error
        self._max_length = pretrained.max_positions(config)
        if not self._encoder:  # RoBERTa's config counts two positions that no token can have
            self._max_length = min(filter(None, (self._max_length, self._tokenizer.model_max_length)))

    def __call__(self, prompts: list[str | Messages], completions: list[str | Messages]) -> list[float | Exception]:
        """Score each completion. If one is too long for the model, its result is an exception, and so a failure."""
        return [
            self._score(_as_messages(prompt, "user"), _as_messages(completion, "assistant"))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    @torch.no_grad()
    def _score(self, prompt: Messages, completion: Messages) -> float | Exception:
        inputs = self._encode(prompt, completion)
        if self._max_length and len(inputs["input_ids"]) > self._max_length:
            return ValueError(f"the conversation has more tokens than the reward model's {self._max_length} positions")
        tensors = {name: torch.tensor([values]) for name, values in inputs.items()}
        return self._model(**tensors, use_cache=False).logits.item()

    def _encode(self, prompt: Messages, completion: Messages) -> dict[str, list[int]]:
        """Encode with the model's chat template. Without one, encode a text pair: [CLS] prompt [SEP] reply [SEP].

        Either way, text in a completion that looks like a special token is encoded as plain text.
        """
        if self._encoder:
            conversation = Conversation(prompt + completion)
            return {"input_ids": encode_answers(self._encoder, conversation, "a completion", everything=True).ids}
        return dict(self._tokenizer(_as_text(prompt), _as_text(completion), split_special_tokens=True, verbose=False))


def _as_messages(given: Any, role: str) -> Messages:
    return [{"role": role, "content": given}] if isinstance(given, str) else given


def _as_text(messages: Messages) -> str:
    """Put each message, and each of its tool calls, on a line."""
    lines = []
    for message in messages:
        lines.append(message.get("content"))
        lines += [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, lines))
