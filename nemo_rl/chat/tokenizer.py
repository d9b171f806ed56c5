"""Loading the tokenizer, and encoding text with it."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.chat.literal import BREAK, LiteralTokenizer
from nemo_rl.chat.long_text import PIECE_CHARACTERS, TokensWithEnds, encode_in_pieces
from nemo_rl.chat.messages import check_template_options
from nemo_rl.chat.processor import processor_template
from nemo_rl.chat.turn_ends import TurnEnds, any_of, common_length
from nemo_rl.errors import UserError, first_line, nearest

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


def load_tokenizer(config: TokenizerConfig, model_name: str, section: str = "policy") -> PreTrainedTokenizerBase:
    """Load the tokenizer with a chat template: the configured one, its own, or else `PLAIN_TEMPLATE`."""
    name = config.name or model_name
    remedy = f"Set {section}.tokenizer.name to a model id or folder that has one."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(f"Cannot load a tokenizer from {name} ({first_line(error)}). {remedy}") from error
    # Without the vocabulary's files, transformers makes a tokenizer of the added tokens alone, which drops all text.
    added = tokenizer.get_added_vocab()
    if not any(token.isalnum() and (len(token) == 1 or token not in added) for token in tokenizer.get_vocab()):
        raise UserError(f"{name} has no tokenizer files with a vocabulary, such as tokenizer.json. {remedy}")
    if (template := config.chat_template) is not None:
        try:
            is_jinja = "{" in template
            tokenizer.chat_template = template if is_jinja else Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"{section}.tokenizer.chat_template is neither Jinja nor a readable file ({first_line(error)})."
            ) from error
    tokenizer.chat_template = tokenizer.chat_template or processor_template(name, section) or PLAIN_TEMPLATE
    check_template_options(config.chat_template_kwargs, f"{section}.tokenizer")
    for option in config.chat_template_kwargs:
        if option not in (words := _words(tokenizer)):
            raise UserError(
                f"{section}.tokenizer.chat_template_kwargs.{option} would be ignored: the chat template never reads "
                f"it. The nearest word in it is {nearest(option, words or ['none'])}."
            )
    return tokenizer


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash the template and vocabulary. Checkpoints store it, so neither this nor `PLAIN_TEMPLATE` may change."""
    text = json.dumps([tokenizer.chat_template, tokenizer.get_vocab()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class Encoder:
    """Text to ids, with exactly one BOS for a model whose tokenizer would add one."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any] | None = None, section: str = "policy"
    ) -> None:
        """`options` are the run's keyword arguments for the chat template."""
        self.tokenizer: Any = tokenizer
        self.section = section
        self.options, self.eos = dict(options or {}), self.tokenizer.eos_token
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        self._literal = LiteralTokenizer(tokenizer)
        self.template_words = _words(tokenizer)
        self.turn_ends = ends = TurnEnds.of(tokenizer, self.options)
        self.stop_pattern = any_of(ends.stops or filter(None, [self.eos]))
        self.inner_pattern = any_of(ends.inner)
        self.end_pattern = any_of(filter(None, [*ends.stops, *ends.inner, self.eos]))

        added = [token for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        delimiters = [*ends.delimiters, *filter(None, [self.eos, self.tokenizer.bos_token, self.tokenizer.pad_token])]
        # Without a template of the model's, special tokens in the prompt are the only way to give it structure.
        special = [token.content for token in added if token.special and tokenizer.chat_template != PLAIN_TEMPLATE]
        in_template = [token.content for token in added if token.content in _source(tokenizer)]
        self._delimiters, self._in_user_text = any_of(delimiters), any_of([*delimiters, *ends.headers, *special])
        self._in_tool_text = any_of([*delimiters, *ends.headers, *special, *in_template])

    def stays_text(self, role: str) -> re.Pattern[str]:
        """A pattern of the special tokens that stay plain text when a message of this role spells them."""
        if role in ("assistant", "system", "developer"):
            return self._delimiters
        return self._in_user_text if role == "user" else self._in_tool_text

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenise `text`. It may stop early, once it has more than `limit` tokens."""
        return self.encode_spans(text, [], 0, limit)[0]

    def encode_after(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenise the rest of a sequence, which gets neither a BOS nor the space that some tokenizers put first."""
        opening = self.encode(self.eos or "")
        return self.encode((self.eos or "") + text, limit and limit + len(opening))[len(opening) :]

    def encode_spans(
        self, text: str, spans: Sequence[tuple[int, int, float]], rest: float, limit: int | None = None
    ) -> tuple[list[int], list[float]]:
        """Tokenise `text`, and give each token the weight of the span of characters that it overlaps, or `rest`."""
        if self.tokenizer.is_fast:
            ids, ends = encode_in_pieces(self._literal if BREAK in text else self._with_ends, text, limit)
            # Some tokenizers leave a token's spaces out of its offsets, so a token begins where the last one ended.
            ranges = [(bisect_right(ends, start), bisect_right(ends, _last_end(ends, end))) for start, end, _ in spans]
        else:
            size = PIECE_CHARACTERS if limit else len(text)
            while len(ids := self._slowly(text[:size])) < 2 * (limit or 0) and size < len(text):
                size *= 4
            ranges = [
                (common_length(self._slowly(text[: min(start, size)]), ids), len(self._slowly(text[: min(end, size)])))
                for start, end, _ in spans
            ]
        weights = [rest] * len(ids)
        for (first, stop), (*_, weight) in zip(ranges, spans, strict=True):
            weights[first:stop] = [weight] * len(weights[first:stop])
        bos = [] if list(ids[: len(self._bos)]) == self._bos else self._bos
        return [*bos, *ids], [rest] * len(bos) + weights

    def identity(self) -> str:
        """Hash all that decides how a text is encoded, for the key of the token cache."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = (type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.special_tokens_map, self._bos)
        return hashlib.sha256(repr((parts, self.options)).encode()).hexdigest()

    def _with_ends(self, text: str) -> TokensWithEnds:
        # A template writes its own special tokens, so the tokenizer must not add them again.
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoding["input_ids"], [end for _, end in encoding["offset_mapping"]]

    def _slowly(self, text: str) -> list[int]:
        """Tokenise with a slow tokenizer, which gives no offsets."""
        parts = (self.tokenizer.encode(part, add_special_tokens=False, verbose=False) for part in text.split(BREAK))
        return [index for part in parts for index in part]


def _words(tokenizer: Any) -> frozenset[str]:
    """The names in the template's code. `think` in its text is none."""
    try:
        return frozenset(value for _, kind, value in Environment().lex(_source(tokenizer)) if kind == "name")
    except TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja ({first_line(error)}).") from error


def _source(tokenizer: Any) -> str:
    """Return the source of the chat template, or of all of them joined if the tokenizer has several."""
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else template


def check_vocabulary(ids: Sequence[int], size: int, origin: str, section: str = "policy") -> None:
    if ids and not 0 <= (beyond := min(ids) if min(ids) < 0 else max(ids)) < size:
        raise UserError(
            f"{origin} has token id {beyond}, but the model's vocabulary is 0 to {size - 1}. "
            f"Use the model's own tokenizer, for the data and in {section}.tokenizer.name."
        )


def _last_end(ends: Sequence[int], position: int) -> int:
    """The end of the token that holds the character before `position`. All bytes of a character have the same."""
    return ends[min(bisect_left(ends, position), len(ends) - 1)]
