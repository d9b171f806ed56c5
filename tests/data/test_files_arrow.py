import json
import pickle
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.data.config import DataConfig
from nemo_rl.data.converter import LengthLimit
from nemo_rl.data.prepare import prepare
from nemo_rl.data.problems import ProblemConverter
from nemo_rl.data.sources import read_file
from nemo_rl.errors import UserError
from tests.support.data import VOCABULARY, load, shown, tokenizer

FAR, FAR_VALUE = pa.array([2**62], pa.timestamp("us")), {"timestamp[us]": 2**62}
NUMBERS = pa.array([1, 2])


def one_map(keys, values=NUMBERS):
    return pa.MapArray.from_arrays([0, len(keys)], keys, values)


def saved(path, **columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write(table)
    return path


# A column of one row, and the value that it is read as.
COLUMNS = {
    "far timestamp": (FAR, FAR_VALUE),
    "far date": (pa.array([2**31 - 1], pa.date32()), {"date32[day]": 2**31 - 1}),
    "long duration": (pa.array([2**62], pa.duration("s")), {"duration[s]": 2**62}),
    "unknown zone": (pa.array([1], pa.timestamp("ns", "Mars/Gale")), {"timestamp[ns, tz=Mars/Gale]": 1}),
    "nested timestamp": (pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1], FAR)], "t"), {"t": [FAR_VALUE]}),
    "extension": (pa.ExtensionArray.from_storage(pa.opaque(FAR.type, "a", "b"), FAR), FAR_VALUE),
    "map to timestamps": (one_map(["a"], FAR), {"a": FAR_VALUE}),
    "repeated keys": (one_map(["a", "a"]), {"a": 2}),
    "date keys": (one_map([date(2020, 1, 2), date(2020, 1, 1)]), {"2020-01-02": 1, "2020-01-01": 2}),
    "decimal keys": (one_map([Decimal("1.5"), Decimal("2.5")]), {"1.5": 1, "2.5": 2}),
    "list keys": (one_map([[1], [2]]), {"[1]": 1, "[2]": 2}),
    "nested binary keys": (one_map(["a"], one_map([b"x", b"y"])), {"a": {"b'x'": 1, "b'y'": 2}}),
    "number keys": (one_map([10, 2]), {10: 1, 2: 2}),
    "float keys": (one_map([1.5, 0.5]), {1.5: 1, 0.5: 2}),
    "binary": (pa.array([{"checksum": b"\x89\0"}]), {"checksum": b"\x89\0"}),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", COLUMNS)
def test_an_unused_column_of_any_type_stops_neither_sft_nor_rl(tmp_path, case):
    column, value = COLUMNS[case]
    converter = ProblemConverter(Encoder(tokenizer()), LengthLimit.stated(100), len(VOCABULARY))
    for name in ("a.parquet", "a.arrow"):
        path = saved(tmp_path / name, question=["a"], answer=["b"], extra=column)
        assert shown(load(path)) == ["<s>u:a</s>a:[b</s>]"]
        (problem,) = prepare(DataConfig(train={"data_path": str(path)}), lambda _: converter).train
        assert problem.row.columns == {"question": "a", "answer": "b", "extra": value}


def test_an_interval_can_be_pickled_and_digested(tmp_path):
    (row,) = read_file(saved(tmp_path / "a.arrow", span=pa.array([(1, 2, 3)], pa.month_day_nano_interval())))
    assert json.dumps(pickle.loads(pickle.dumps(row)).columns) == '{"span": [1, 2, 3]}'


def test_a_time_out_of_range_changes_no_value_beside_it(tmp_path):
    kind = pa.list_(pa.struct({"content": pa.string(), "sent": FAR.type}))
    turns = pa.array([[{"content": "a", "sent": 2**62}, {"content": None, "sent": 0}], None], kind)
    assert [row.columns["turns"] for row in read_file(saved(tmp_path / "a.parquet", turns=turns))] == [
        [{"content": "a", "sent": FAR_VALUE}, {"content": None, "sent": datetime(1970, 1, 1)}],
        None,
    ]


def test_a_time_out_of_range_is_not_learned_as_a_reply(tmp_path):
    with pytest.raises(UserError, match="row 1: 'answer' must be text"):
        load(saved(tmp_path / "a.parquet", question=["a"], answer=FAR))
