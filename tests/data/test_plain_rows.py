import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.data.config import DataConfig
from nemo_rl.data.plain_rows import PlainRowConverter
from nemo_rl.data.prepare import prepare
from nemo_rl.data.rows import MemoryRows
from nemo_rl.data.sources import UserData
from nemo_rl.errors import UserError
from tests.support.data import load, write

ROWS = [
    {"prompt": f"q{number}", "completion": "" if number else "a", "Label": number % 2 == 0, "tags": [{"a": None}]}
    for number in range(10)
]


def plain(path, given=None, **train):
    config = DataConfig(train={"data_path": str(path), **train})
    objects = UserData({"data.train": MemoryRows(given, "data")} if given else {})
    return prepare(config, lambda _: PlainRowConverter(), objects=objects)


def test_rows_are_unchanged_from_every_source(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    for path in (write(tmp_path / "a.jsonl", ROWS), tmp_path / "a.json", tmp_path / "a.parquet"):
        assert list(plain(path).train) == ROWS
    dated = [{"day": date(2020, 1, 2), "raw": b"\xff", "by_number": {1: 2.5}}]
    assert list(plain(FROM_PYTHON, dated).train) == dated


def test_digest_and_hold_out_are_those_of_other_converters(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a" * size} for size in range(1, 11)])
    rows = plain(path, split_validation_size=3)
    examples = load(path, keys={"split_validation_size": 3})
    assert rows.summaries["data.train"].digest == examples.summaries["data.train"].digest
    assert [len(row["completion"]) + 1 for row in rows.validation] == [
        example.mask.sum() for example in examples.validation
    ]


def test_copies_of_a_row_stay_on_one_side(tmp_path):
    reordered = [dict(reversed(row.items())) for row in ROWS]
    rows = plain(write(tmp_path / "a.jsonl", ROWS + reordered), split_validation_size=6)
    assert len(rows.validation) == 6
    assert not any(row in list(rows.train) for row in rows.validation)


def test_the_built_in_task_is_refused():
    with pytest.raises(UserError, match=r"Set data\.train\.data_path"):
        prepare(DataConfig(), lambda _: PlainRowConverter())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("kind,rating\nquestion,1\n", {"kind": "question", "rating": "1"}),
        ("Ratings,\nprompt,label\nq,true\n", {"prompt": "q", "label": "true"}),
        ("word\ntext\n", {"word": "text"}),
    ],
)
def test_a_cell_with_a_usual_column_name_is_not_taken_for_the_header(tmp_path, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert list(plain(tmp_path / "a.csv").train) == [expected]
