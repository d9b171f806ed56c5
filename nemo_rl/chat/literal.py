"""Keeping the characters of a special token, where a message spells one, from becoming that token.

They get a `BREAK` between them before the template renders them. The tokenizer then finds no added token there, and
drops the break before it encodes the characters.
"""

import json
import re
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

BREAK = "\ufdd1"  # Unicode reserves it for a program's internal use


def broken(value: Any, tokens: re.Pattern[str]) -> Any:
    """Copy `value`, with `BREAK` between the characters of each match of `tokens` in any string inside it."""
    if isinstance(value, str):
        return tokens.sub(lambda match: BREAK.join(match[0]), value)
    if isinstance(value, dict):
        return {broken(key, tokens): broken(item, tokens) for key, item in value.items()}
    return [broken(item, tokens) for item in value] if isinstance(value, list) else value


class LiteralTokenizer:
    """Encodes text that has breaks, as the given fast tokenizer would if it did not know the broken tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> tuple[list[int], list[int]]:
        """Return the token ids, and the position in `text` at which each token ends."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        pairs: list[tuple[int, int]] = []
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in self._added and BREAK in text[start:end]:
                # The vocabulary's own merges have put the token together again.
                letters = self._added[index]
                pairs += [(token.id, end) for letter in letters for token in self._backend.model.tokenize(letter)]
            else:
                pairs.append((index, end))
        return [index for index, _ in pairs], [end for _, end in pairs]

    @cached_property
    def _added(self) -> dict[int, str]:
        return {index: token for token, index in self._tokenizer.get_added_vocab().items() if token.strip()}

    @cached_property
    def _backend(self) -> Any:
        rules = json.loads(self._tokenizer.backend_tokenizer.to_str())
        drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        rules["normalizer"] = {"type": "Sequence", "normalizers": [drop, *filter(None, [rules["normalizer"]])]}
        for token in rules["added_tokens"]:
            token["normalized"] = False  # so that they are looked for while the breaks are still there
        return Tokenizer.from_str(json.dumps(rules | {"truncation": None, "padding": None}))
