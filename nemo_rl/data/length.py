"""The most tokens that a sequence may have, and what to tell the user about rows that have more."""

from dataclasses import dataclass
from typing import Self

KEY = "policy.max_total_sequence_length"
DEFAULT_WINDOW = 1024  # tokens of joined documents, whose length no row decides
MOST_WITHOUT_POSITIONS = 131_072  # for a model that states no limit, such as a recurrent one
MOST_FOR_EPISODES = 32_768  # an engine reserves memory for the longest sequence, and may not start with far more


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    name: str  # as messages call it
    is_stated: bool = True  # if not, it is the model's or a default, and sequences are as long as the data needs

    @classmethod
    def stated(cls, tokens: int, key: str = KEY) -> Self:
        return cls(tokens, f"{key}={tokens}")

    @classmethod
    def by_default(cls, tokens: int) -> Self:
        return cls(tokens, f"the default {KEY}={tokens}", is_stated=False)

    @classmethod
    def of_model(cls, positions: int | None, role: str = "model") -> Self:
        if positions is None:
            return cls.by_default(MOST_WITHOUT_POSITIONS)
        return cls(positions, f"the {role}'s {positions:,} positions", is_stated=False)

    @property
    def key(self) -> str | None:
        """The config key that raises the limit. None if the limit is a model's."""
        return self.name.partition("=")[0].split()[-1] if "=" in self.name else None

    @property
    def window(self) -> int:
        return self.tokens if self.is_stated else min(self.tokens, DEFAULT_WINDOW)

    def refusal(self, cause: str, truncation: str | None = "cut off their ends") -> "TooLong":
        """`cause` goes between "rows" and the limit's name. `truncation` is what that choice would do, if it helps."""
        more_room = f"Raise {self.key}" if self.key else "Shorten them"
        truncate = f", or data.overlong=truncate to {truncation}" if truncation else ""
        return TooLong(f"{cause} {self.name}", f"{more_room}, or set data.overlong=drop to leave them out{truncate}.")


@dataclass(frozen=True)
class TooLong:
    """Why a row is refused. The run stops once all such rows are counted."""

    cause: str
    remedy: str
