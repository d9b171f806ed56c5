"""Rows as plain dicts, for an algorithm that reads columns of its own choosing, such as KTO's `label`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from nemo_rl.base import plain_json
from nemo_rl.data.prepare import Converted
from nemo_rl.data.rows import Row
from nemo_rl.data.shapes import ColumnKeys
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class PlainRowConverter:
    """A `Converter` that prepares each row as the dict of its columns, unchanged.

    Nothing is tokenised, renamed or dropped. Values are as the file holds them, so every cell of a CSV file is text.
    Two rows are duplicates, which a hold-out keeps on one side, if all their columns are equal.
    """

    encoder: ClassVar[None] = None
    reads_usual_columns: ClassVar[bool] = False

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        try:
            record = plain_json.dumps(row.columns)
        except TypeError as error:
            raise UserError(f"{row.origin} has a value that is no plain data ({error}). Remove its column.") from error
        return Converted(record, length=0, identity=row.canonical_bytes())

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        return iter(converted)

    def decode(self, record: bytes) -> dict[str, Any]:
        columns: dict[str, Any] = plain_json.loads(record)
        return columns
