"""What `prepare` needs from an algorithm: a converter, from a row of data to a record of bytes and back.

Each kind of row has a converter: `problems.py` for RL, `supervised.py` for SFT, `pairs.py` for preference pairs, and
`plain_rows.py` for rows of any other shape. The first three tokenise, and share the limit on a sequence's length.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Self

from nemo_rl.base import plain_json
from nemo_rl.data.columns import ColumnKeys
from nemo_rl.data.config import LENGTH_KEY
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError

if TYPE_CHECKING:  # plain rows need no transformers
    from nemo_rl.chat.tokenizer import Encoder

# The limits that hold if the user sets none.
DEFAULT_WINDOW_TOKENS = 1024  # the length of the windows into which concatenated documents are cut
MAX_TOKENS_WITHOUT_POSITIONS = 131_072  # for a model that states no limit, such as a recurrent one
MAX_EPISODE_TOKENS = 32_768  # an engine reserves memory for the longest sequence, and may not start with far more


@dataclass(frozen=True)
class TooLong:
    """Why a row is refused for its length. The run stops once all such rows are counted."""

    cause: str  # the words after "3 of 10 rows" in the error message
    remedy: str


@dataclass(frozen=True)
class LengthLimit:
    """The most tokens that a sequence may have, and where that limit comes from."""

    tokens: int
    name: str  # what messages call it
    # Whether the user set the limit. If not, it is the model's or a default, and sequences get the length they need.
    is_stated: bool = True
    key: str | None = None  # the config key that raises it. None for a model's limit

    @classmethod
    def stated(cls, tokens: int, key: str = LENGTH_KEY) -> Self:
        """Make the limit that the user has set in `key`."""
        return cls(tokens, name=f"{key}={tokens}", key=key)

    @classmethod
    def by_default(cls, tokens: int) -> Self:
        """Make a limit that holds until the user sets another."""
        return cls(tokens, name=f"the default {LENGTH_KEY}={tokens}", is_stated=False, key=LENGTH_KEY)

    @classmethod
    def of_model(cls, positions: int | None, role: str = "model") -> Self:
        """Make the limit of a model from its number of positions, if it states one. `role` is what messages call it."""
        if positions is None:
            return cls.by_default(MAX_TOKENS_WITHOUT_POSITIONS)
        return cls(positions, name=f"the {role}'s {positions:,} positions", is_stated=False)

    @property
    def window(self) -> int:
        """The length of the windows into which documents are joined."""
        return self.tokens if self.is_stated else min(self.tokens, DEFAULT_WINDOW_TOKENS)

    def refusal(self, cause: str, truncation: str | None = "cut off their ends") -> TooLong:
        """Explain why rows over this limit are refused.

        Args:
            cause: The words between "rows" and the limit's name, such as "are longer than".
            truncation: What `data.overlong=truncate` would do to them. None if it would not help.
        """
        more_room = f"Raise {self.key}" if self.key else "Shorten them"
        truncate = f", or data.overlong=truncate to {truncation}" if truncation else ""
        return TooLong(f"{cause} {self.name}", f"{more_room}, or set data.overlong=drop to leave them out{truncate}.")


@dataclass(frozen=True)
class Converted:
    """What a converter makes of one row."""

    record: bytes | None  # None if the row is dropped or refused
    length: int  # of the row's longest sequence, in tokens
    notes: Sequence[str] = ()  # the data's summary shows each note after the number of rows that have it
    joinable: bool = False  # the row is a plain document, which `Converter.assemble` joins with others
    unread: Sequence[str] = ()  # the row's columns that had no effect
    too_long: TooLong | None = None  # set if the row is refused for its length
    identity: bytes | None = None  # rows with equal identities are duplicates. None means the record itself
    # What the row asks, whatever system prompt or template its set adds. None means the columns that are read.
    content: bytes | None = None

    @classmethod
    def dropped(cls, note: str) -> Self:
        """Make the result for a row that is left out, and counted under `note`."""
        return cls(record=None, length=0, notes=[note])

    @classmethod
    def refused(cls, too_long: TooLong) -> Self:
        """Make the result for a row that is too long, and will stop the run."""
        return cls(record=None, length=0, too_long=too_long)


class Converter[T](ABC):
    """Converts rows to cached records, and records to the `T` that a training loop takes.

    A converter is pickled and sent to the processes that convert a large source.
    """

    # Whether the converter reads the usual column names, such as `prompt` (see `columns.py`). If not, the built-in task
    # has no rows for it, and those names cannot be relied on to find a table's header.
    reads_usual_columns: ClassVar[bool] = True

    @property
    def model_takes_images(self) -> bool:
        """Whether the rows' images are read before `convert` gets them. See `images.py`."""
        return False

    @property
    def configured_columns(self) -> tuple[str | None, ...]:
        """The columns that the converter's own settings name."""
        return ()

    @abstractmethod
    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        """Convert one row. Raises `UserError` if it cannot be read, or would be misread."""

    @abstractmethod
    def decode(self, record: bytes) -> T:
        """Decode a record that `convert` or `assemble` has made."""

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        """Make the records to train on, from converted rows of which some are `joinable`."""
        return iter(converted)

    def cache_key(self) -> str:
        """Describe every setting that the records depend on. By default this is the repr, which suits a dataclass."""
        return repr(self)


@dataclass(frozen=True)
class TokenizingConverter[T](Converter[T]):
    """The base of the converters that tokenise rows for a model."""

    encoder: "Encoder" = field(repr=False)
    limit: LengthLimit
    vocabulary: int  # the model's number of token ids

    @property
    def model_takes_images(self) -> bool:
        return self.encoder.image_processor is not None

    def cache_key(self) -> str:
        return f"{self!r} {self.encoder.identity()}"

    def check_no_placeholders(self, ids: Iterable[int], row: Row) -> None:
        """Refuse a row that is given as token ids if it has a token that stands for an image."""
        found = self.encoder.placeholder_ids and self.encoder.placeholder_ids.intersection(ids)
        if found:
            raise UserError(
                f"{row.origin} has the token id {min(found)}, which stands for an image, a video or a sound. Give a "
                "row with images as messages, and not as token ids."
            )


def json_record(value: object, row: Row) -> bytes:
    """Serialise a value that has the row's columns in it. `plain_json.loads` decodes the record."""
    try:
        return plain_json.dumps(value)
    except TypeError as error:
        raise UserError(f"{row.origin} has a value that is no plain data ({error}). Remove its column.") from error
