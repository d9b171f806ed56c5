"""Loading a model's tokenizer, and encoding text with it.

`Encoder` is what the rest of the project uses. Beyond the plain tokenizer, it gives each token a loss weight, keeps
special tokens that a message merely spells as ordinary text, and encodes very long texts in bounded memory.
"""

import hashlib
import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from nemo_rl.base.image import Image, Images
from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.chat.image_style import ImageStyle
from nemo_rl.chat.messages import check_template_options
from nemo_rl.chat.model_files import processor_files, processor_template
from nemo_rl.chat.turn_ends import TurnEnds, any_of, common_prefix_length, takes_only_parts
from nemo_rl.chat.values import map_strings
from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.nn.image_processor import ImageProcessor, placeholder_ids

# The chat template for a model that has none. A line feed separates two turns unless whitespace already does, and a
# prompt gets no suffix. So a prompt is what the user wrote, and is the same in SFT and GRPO.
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

# This character goes between the characters of a special token, to keep them from being encoded as that token. It
# gets no token itself. Unicode reserves this code point for a program's internal use.
TOKEN_BREAK = "\ufdd1"

# A longer text is encoded in pieces of this size, as a tokenizer needs about 170 bytes of memory per character.
PIECE_CHARACTERS = 2**18
_OVERLAP_TOKENS = 256  # how many tokens at the end of a piece the next piece encodes again
_MATCHING_TOKENS = 32  # two pieces must agree on this many tokens on each side of the point where they are joined

type TokensWithEnds = tuple[Sequence[int], Sequence[int]]  # token ids, and the text position at which each ends
type WeightedSpan = tuple[int, int, float]  # the start and end of some characters, and their loss weight


def load_tokenizer(config: TokenizerConfig, model_name: str, section: str = "policy") -> PreTrainedTokenizerBase:
    """Load a tokenizer, and give it a chat template: the configured one, the model's, or else `PLAIN_TEMPLATE`.

    Args:
        config: The model's `tokenizer` section.
        model_name: The hub id or folder to load from, unless `config` names another.
        section: The model's config section, from which error messages build their keys.

    Raises:
        UserError: There is no usable tokenizer or template, or the template would ignore a configured option.
    """
    name = config.name or model_name
    key = f"{section}.tokenizer"
    remedy = f"Set {key}.name to a model id or folder that has one."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(f"Cannot load a tokenizer from {name} ({first_line(error)}). {remedy}") from error

    # Without the vocabulary's files, transformers makes a tokenizer of the added tokens alone, which drops all text.
    added = tokenizer.get_added_vocab()
    if not any(token.isalnum() and (len(token) == 1 or token not in added) for token in tokenizer.get_vocab()):
        raise UserError(f"{name} has no tokenizer files with a vocabulary, such as tokenizer.json. {remedy}")

    if config.chat_template is not None:
        tokenizer.chat_template = _read_template(config.chat_template, key)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(name, section) or PLAIN_TEMPLATE

    check_template_options(config.chat_template_kwargs, key)
    for option in config.chat_template_kwargs:
        identifiers = _template_identifiers(tokenizer)
        if option not in identifiers:
            raise UserError(
                f"{key}.chat_template_kwargs.{option} would be ignored: the chat template never reads it. "
                f"The nearest word in it is {nearest(option, identifiers or ['none'])}."
            )
    return tokenizer


def _read_template(jinja_or_path: str, key: str) -> str:
    if "{" in jinja_or_path:
        return jinja_or_path
    try:
        return Path(jinja_or_path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{key}.chat_template is neither Jinja nor a readable file ({first_line(error)}).") from error


def _template_source(tokenizer: Any) -> str:
    """Return the source of the chat template, or of all of them joined if the tokenizer has several."""
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else template


def _template_identifiers(tokenizer: Any) -> frozenset[str]:
    """Collect the names in the chat template's code. Words in the text that it outputs are not among them."""
    try:
        return frozenset(value for _, kind, value in Environment().lex(_template_source(tokenizer)) if kind == "name")
    except TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja ({first_line(error)}).") from error


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash the chat template and the vocabulary.

    Checkpoints store the hash, so neither this function nor `PLAIN_TEMPLATE` may change.
    """
    text = json.dumps([tokenizer.chat_template, tokenizer.get_vocab()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def check_vocabulary(ids: Sequence[int], size: int, origin: str, section: str = "policy") -> None:
    """Refuse token ids outside a model's vocabulary of `size` tokens. `origin` says where the ids are from."""
    if not ids:
        return
    lowest = min(ids)
    extreme = lowest if lowest < 0 else max(ids)
    if not 0 <= extreme < size:
        raise UserError(
            f"{origin} has token id {extreme}, but the model's vocabulary is 0 to {size - 1}. "
            f"Use the model's own tokenizer, for the data and in {section}.tokenizer.name."
        )


def escape_special_tokens(value: Any, tokens: re.Pattern[str]) -> Any:
    """Copy a JSON-like value, with `TOKEN_BREAK` between the characters of each match of `tokens` in its strings."""

    def escape(text: str) -> str:
        return tokens.sub(lambda match: TOKEN_BREAK.join(match[0]), text)

    return map_strings(value, escape)


class Encoder:
    """A tokenizer with what is known about its chat template. It encodes text that the template has rendered.

    A sequence gets exactly one BOS if the tokenizer would add one, whether or not the template writes it.

    Args:
        tokenizer: From `load_tokenizer`.
        options: The run's keyword arguments for the chat template.
        section: The model's config section, from which error messages build their keys.
        image_processor: The model's, if it takes images.
        uses_processor_template: Whether conversations with images get the chat template of the model's processor,
            where it has another than the tokenizer. This is false if the user has chosen a template or a tokenizer.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, Any] | None = None,
        section: str = "policy",
        image_processor: ImageProcessor | None = None,
        uses_processor_template: bool = True,
    ) -> None:
        self.image_processor = image_processor
        self._uses_processor_template = uses_processor_template
        self.tokenizer: Any = tokenizer
        self.options = dict(options or {})
        self.section = section
        self.eos = self.tokenizer.eos_token
        self.template_identifiers = _template_identifiers(tokenizer)
        self.takes_only_parts = takes_only_parts(tokenizer, self.options)
        self._escaped_text_tokenizer = _EscapedTextTokenizer(tokenizer)

        bos_id = tokenizer.bos_token_id
        adds_bos = bos_id is not None and tokenizer.encode("a")[:1] == [bos_id]
        self._bos = [bos_id] if adds_bos else []

        ends = TurnEnds.of(tokenizer, self.options)
        eos = [self.eos] if self.eos else []
        self.turn_ends = ends
        self.stop_pattern = any_of(ends.stops or eos)
        self.inner_end_pattern = any_of(ends.inner)
        self.any_end_pattern = any_of([*ends.stops, *ends.inner, *eos])

        self.placeholder_ids = frozenset(placeholder_ids(image_processor.config) if image_processor else ())
        placeholders = list(filter(None, self.tokenizer.convert_ids_to_tokens(sorted(self.placeholder_ids))))
        self._placeholder_pattern = any_of(placeholders)

        added = [token for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        delimiters = [*ends.delimiters, *filter(None, [self.eos, self.tokenizer.bos_token, self.tokenizer.pad_token])]
        # Under `PLAIN_TEMPLATE`, special tokens are not escaped: they are the only way to structure a prompt.
        special = [token.content for token in added if token.special and tokenizer.chat_template != PLAIN_TEMPLATE]
        in_template = [token.content for token in added if token.content in _template_source(tokenizer)]
        self._escaped_in_any_text = any_of([*delimiters, *placeholders])
        self._escaped_in_user_text = any_of([*delimiters, *placeholders, *ends.headers, *special])
        self._escaped_in_tool_text = any_of([*delimiters, *placeholders, *ends.headers, *special, *in_template])

    def tokens_to_escape(self, role: str) -> re.Pattern[str]:
        """Return a pattern of the special tokens that stay plain text when a message of this role spells them.

        The tokens that delimit turns, and the placeholders of images, are escaped in every message. In a user's
        message, the other special tokens are escaped too. In a tool's result, so is every added token that the template
        uses.
        """
        if role in ("assistant", "system", "developer"):
            return self._escaped_in_any_text
        return self._escaped_in_user_text if role == "user" else self._escaped_in_tool_text

    def escape_placeholders[T](self, value: T) -> T:
        """Copy a text or a JSON-like value, so that the placeholder tokens that it spells stay plain text."""
        return escape_special_tokens(value, self._placeholder_pattern) if self.placeholder_ids else value

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenise `text`. With a `limit`, this may stop early once it has more than that many tokens."""
        ids, _ = self.encode_with_weights(text, spans=[], default_weight=0, limit=limit)
        return ids

    def encode_after(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenise the rest of a sequence, which gets neither a BOS nor the space that some tokenizers put first."""
        prefix = self.eos or ""
        prefix_length = len(self.encode(prefix))
        return self.encode(prefix + text, limit and limit + prefix_length)[prefix_length:]

    def encode_with_weights(
        self, text: str, spans: Sequence[WeightedSpan], default_weight: float, limit: int | None = None
    ) -> tuple[list[int], list[float]]:
        """Tokenise `text`, and return the ids with a loss weight for each.

        A token gets the weight of the span that it overlaps, or else `default_weight`. `limit` is as for `encode`.
        """
        if self.tokenizer.is_fast:
            ids, token_ranges = self._encode_fast(text, spans, limit)
        else:
            ids, token_ranges = self._encode_slow(text, spans, limit)
        weights = [default_weight] * len(ids)
        for (first, stop), (_, _, weight) in zip(token_ranges, spans, strict=True):
            weights[first:stop] = [weight] * len(weights[first:stop])
        has_bos = list(ids[: len(self._bos)]) == self._bos
        bos = [] if has_bos else self._bos
        return [*bos, *ids], [default_weight] * len(bos) + weights

    def image_inputs(self, images: Sequence[Image], origin: str) -> Images:
        """Describe a sequence's images for the model. Raises `UserError` if it cannot read them."""
        if len(images) > 1 and not self.processor_for(origin).takes_several_images:
            raise UserError(
                f"{origin} has {len(images)} images. The {self.section}'s processor treats an image differently when "
                "there are several, so this model takes only one in a conversation."
            )
        return tuple(self.processor_for(origin).image_input(image, origin) for image in images)

    def processor_for(self, origin: str) -> ImageProcessor:
        """The image processor, for a conversation that has images. Raises `UserError` if the model takes none."""
        if self.image_processor is None:
            raise UserError(
                f"{origin} has an image, but the {self.section} reads only text. Set {self.section}.model_name to an "
                "image-text model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return self.image_processor

    def image_style(self, origin: str, has_tools: bool) -> ImageStyle:
        """Choose the template for a conversation that has images. Raises `UserError` if the model takes none.

        As in vLLM's server, a conversation with tools keeps the tokenizer's template, as a processor's may have none.
        """
        self.processor_for(origin)
        return self._tokenizer_style if has_tools else self._processor_style

    @cached_property
    def _tokenizer_style(self) -> ImageStyle:
        return self._probe_style(template=None)

    @cached_property
    def _processor_style(self) -> ImageStyle:
        assert self.image_processor is not None
        template = self._uses_processor_template and processor_template(self.image_processor.name, self.section)
        is_another = template and template != self.tokenizer.chat_template
        return self._probe_style(str(template)) if is_another else self._tokenizer_style

    def _probe_style(self, template: str | None) -> ImageStyle:
        assert self.image_processor is not None
        marker = self.image_processor.marker
        # Qwen's models expect these two tokens around an image, and their processors leave that to the template.
        frame_ids = [getattr(self.image_processor.config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        framed = marker if None in frame_ids else marker.join(self.tokenizer.convert_ids_to_tokens(frame_ids))
        return ImageStyle.of(self.tokenizer, template, self.options, marker, framed)

    def identity(self) -> str:
        """Hash all that decides how texts and images are encoded, for the key of the token cache."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = (type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.special_tokens_map, self._bos)
        images = None
        if processor := self.image_processor:  # by its files, so that data without images does not load it
            files = processor_files(processor.name)
            images = (files, processor.options, processor.config.to_json_string(), self._uses_processor_template)
        return hashlib.sha256(repr((parts, self.options, images)).encode()).hexdigest()

    def _encode_fast(
        self, text: str, spans: Sequence[WeightedSpan], limit: int | None
    ) -> tuple[Sequence[int], list[tuple[int, int]]]:
        """Return the ids, and the range of tokens that each span overlaps, from a fast tokenizer's offsets."""
        encode = self._escaped_text_tokenizer.encode if TOKEN_BREAK in text else self._encode_with_ends
        ids, token_ends = encode_in_pieces(encode, text, limit)
        # Some tokenizers leave a token's spaces out of its offsets, so only the tokens' ends are used.
        token_ranges = []
        for start, end, _ in spans:
            # The end of the token with the span's last character. If that character's bytes are several tokens,
            # they all have this end.
            last_end = token_ends[min(bisect_left(token_ends, end), len(token_ends) - 1)]
            token_ranges.append((bisect_right(token_ends, start), bisect_right(token_ends, last_end)))
        return ids, token_ranges

    def _encode_with_ends(self, text: str) -> TokensWithEnds:
        # The template has written the special tokens, so the tokenizer must not add them again.
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoding["input_ids"], [end for _, end in encoding["offset_mapping"]]

    def _encode_slow(
        self, text: str, spans: Sequence[WeightedSpan], limit: int | None
    ) -> tuple[Sequence[int], list[tuple[int, int]]]:
        """Return the ids, and the range of tokens that each span overlaps, with a slow tokenizer.

        A slow tokenizer gives no offsets, so the text up to each span's edge is encoded too.
        """
        size = PIECE_CHARACTERS if limit else len(text)
        ids = self._slow_ids(text[:size])
        while limit and len(ids) < 2 * limit and size < len(text):
            size *= 4
            ids = self._slow_ids(text[:size])
        token_ranges = []
        for start, end, _ in spans:
            first = common_prefix_length(self._slow_ids(text[: min(start, size)]), ids)
            stop = len(self._slow_ids(text[: min(end, size)]))
            token_ranges.append((first, stop))
        return ids, token_ranges

    def _slow_ids(self, text: str) -> list[int]:
        ids = []
        for part in text.split(TOKEN_BREAK):
            ids += self.tokenizer.encode(part, add_special_tokens=False, verbose=False)
        return ids


class _EscapedTextTokenizer:
    """Encodes text that has `TOKEN_BREAK` in it, as a fast tokenizer would if it did not know the escaped tokens.

    It uses a copy of that tokenizer, which looks for added tokens first, and only then drops each `TOKEN_BREAK`.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> TokensWithEnds:
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = []
        ends = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._added_tokens and TOKEN_BREAK in text[start:end]:
                # The vocabulary's merges have put the special token together again, so spell it out.
                for character in self._added_tokens[token_id]:
                    for token in self._backend.model.tokenize(character):
                        ids.append(token.id)
                        ends.append(end)
            else:
                ids.append(token_id)
                ends.append(end)
        return ids, ends

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self._tokenizer.get_added_vocab().items() if token.strip()}

    @cached_property
    def _backend(self) -> Any:
        rules = json.loads(self._tokenizer.backend_tokenizer.to_str())
        normalizers = [{"type": "Replace", "pattern": {"String": TOKEN_BREAK}, "content": ""}]
        if rules["normalizer"]:
            normalizers.append(rules["normalizer"])
        rules["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in rules["added_tokens"]:
            token["normalized"] = False  # so that it is looked for while the breaks are still there
        return Tokenizer.from_str(json.dumps(rules | {"truncation": None, "padding": None}))


def encode_in_pieces(
    encode: Callable[[str], TokensWithEnds], text: str, limit: int | None = None, size: int = PIECE_CHARACTERS
) -> TokensWithEnds:
    """Compute `encode(text)` from overlapping pieces of `size` characters, to bound the tokenizer's memory.

    Two pieces are joined in the middle of their overlap. If they disagree there, encoding restarts with larger
    pieces. With a `limit`, this may stop early once it has more than that many tokens.
    """
    if len(text) <= size:
        return encode(text)
    first_ids, first_ends = encode(text[:size])
    ids = array("q", first_ids)
    ends = array("q", first_ends)
    encoded_up_to = size
    while encoded_up_to < len(text):
        if limit is not None and len(ids) - _OVERLAP_TOKENS > limit:
            return ids[:-_OVERLAP_TOKENS], ends[:-_OVERLAP_TOKENS]
        tokens_are_very_long = len(ids) < _OVERLAP_TOKENS or ends[-_OVERLAP_TOKENS] + size // 2 < encoded_up_to
        if tokens_are_very_long:
            return encode_in_pieces(encode, text, limit, 4 * size)

        start = ends[-_OVERLAP_TOKENS]
        encoded_up_to = start + size
        piece_ids, piece_ends = encode(text[start:encoded_up_to])

        join_position = ends[-_OVERLAP_TOKENS // 2]
        join_in_ids = bisect_right(ends, join_position)
        join_in_piece = bisect_right(piece_ends, join_position - start)
        known = ids[join_in_ids - _MATCHING_TOKENS : join_in_ids + _MATCHING_TOKENS]
        repeated = piece_ids[max(0, join_in_piece - _MATCHING_TOKENS) : join_in_piece + _MATCHING_TOKENS]
        if list(known) != list(repeated):
            return encode_in_pieces(encode, text, limit, 4 * size)
        ids[join_in_ids:] = array("q", piece_ids[join_in_piece:])
        ends[join_in_ids:] = array("q", [start + end for end in piece_ends[join_in_piece:]])
    return ids, ends
