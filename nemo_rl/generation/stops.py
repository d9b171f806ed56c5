"""When a completion ends, for every engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Stops:
    ids: frozenset[int]
    strings: Sequence[str]
    tokenizer: PreTrainedTokenizerBase

    def end(self, tokens: list[int]) -> bool:
        """Whether the last of these tokens ends the completion."""
        # A token has at least one byte, and the extra one keeps a leading space from being stripped.
        return tokens[-1] in self.ids or any(
            stop in self.tokenizer.decode(tokens[-len(stop.encode()) - 1 :]) for stop in self.strings
        )
