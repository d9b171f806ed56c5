"""Rows as plain dicts, for an algorithm that chooses its columns itself, such as KTO with its `label`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from nemo_rl.base import plain_json
from nemo_rl.base.image import Image
from nemo_rl.chat.image_views import replace_images
from nemo_rl.data.columns import ColumnKeys
from nemo_rl.data.converter import Converted, Converter, json_record
from nemo_rl.data.rows import Row


@dataclass(frozen=True)
class PlainRowConverter(Converter[dict[str, Any]]):
    """Prepares each row as the dict of its columns, unchanged.

    Nothing is tokenised, renamed or dropped. Values are as the file holds them, so every cell of a CSV file is text.
    Two rows are duplicates if all their columns are equal. Holding out validation rows never separates duplicates.
    If the model takes images, a row's images are checked, and decoded to Pillow images when the row is taken.
    """

    reads_usual_columns: ClassVar[bool] = False
    model_takes_images: bool = False

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        return Converted(json_record(row.columns, row), length=0, identity=row.canonical_bytes())

    def decode(self, record: bytes) -> dict[str, Any]:
        columns: dict[str, Any] = plain_json.loads(record)
        return replace_images(columns, Image.open) if b'"image"' in record else columns
