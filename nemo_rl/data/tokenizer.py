"""Loading the tokenizer, and encoding text with it."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from nemo_rl.data.config import TokenizerConfig
from nemo_rl.errors import UserError, first_line

# For a model without a template. Turns are parted by a line feed unless they bring their own space, and a prompt
# gets no suffix: so a prompt is what the user wrote, and is the same in SFT and GRPO.
PLAIN_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{% if not loop.first and loop.previtem.role != 'assistant' and not loop.previtem.content[-1:].isspace() "
    "and not message.content[:1].isspace() %}{{ '\\n' }}{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% if message.role == 'assistant' and eos_token %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)


def load_tokenizer(config: TokenizerConfig, model_name: str) -> PreTrainedTokenizerBase:
    """It always has a chat template."""
    name = config.name or model_name
    remedy = "Set policy.tokenizer.name to a model id or folder that has one."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot load a tokenizer from {name} ({first_line(error)}). {remedy}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one of missing files
        raise UserError(f"{name} has no tokenizer files. {remedy}")
    if (template := config.chat_template) is not None:
        try:
            is_jinja = "{" in template
            tokenizer.chat_template = template if is_jinja else Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"policy.tokenizer.chat_template is neither Jinja nor a readable file ({first_line(error)})."
            ) from error
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Of the template and the vocabulary. Checkpoints store it, so it must never change, nor the plain template."""
    return hashlib.sha256(
        json.dumps([tokenizer.chat_template, tokenizer.get_vocab()], sort_keys=True).encode()
    ).hexdigest()


class Encoder:
    """Text to ids, with exactly one BOS for a model whose tokenizer would add one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer: Any = tokenizer
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        self.eos: str | None = self.tokenizer.eos_token
        added = {token: index for token, index in self.tokenizer.get_added_vocab().items() if token.strip()}
        self.control_tokens, self.control_ids = tuple(added), frozenset(added.values())

    def encode(self, text: str) -> list[int]:
        return self._with_bos(self._ids(text))

    def encode_spans(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        """Ids, and for each whether it overlaps one of these ranges of characters."""
        if self.tokenizer.is_fast:
            encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
            # Some tokenizers leave a token's spaces out of its offsets, so a token begins where the last one ended.
            ends = [end for _, end in offsets]
            ranges = [(bisect_right(ends, start), bisect_right(ends, _last_end(ends, end))) for start, end in spans]
        else:
            ids = self._ids(text)
            ranges = [(common_length(self._ids(text[:a]), ids), len(self._ids(text[:b]))) for a, b in spans]
        mask = [False] * len(ids)
        for first, stop in ranges:
            mask[first:stop] = [True] * len(mask[first:stop])
        whole = self._with_bos(ids)
        return whole, [False] * (len(whole) - len(ids)) + mask

    def identity(self) -> str:
        """Changes whenever an encoding could."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = (type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.special_tokens_map, self._bos)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _ids(self, text: str) -> list[int]:
        # A template writes its own special tokens, so the tokenizer must not add them again.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids


def check_vocabulary(ids: Sequence[int], size: int, origin: str) -> None:
    if ids and not 0 <= (beyond := min(ids) if min(ids) < 0 else max(ids)) < size:
        raise UserError(
            f"{origin} has token id {beyond}, but the model's vocabulary is 0 to {size - 1}. "
            "Use the model's own tokenizer, for the data and in policy.tokenizer.name."
        )


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    """How far the two agree from their start."""
    differing = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))


def _last_end(ends: list[int], position: int) -> int:
    """The end of the token that holds the character before `position`. All bytes of a character have the same."""
    return ends[min(bisect_left(ends, position), len(ends) - 1)]
