import csv
import gzip
import io
import json
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from nemo_rl.data.formats.delimited import TableOptions
from nemo_rl.data.sources import read_file
from nemo_rl.errors import UserError

NAMES = ["question", "answer"]
# The encoding that a file is written in, and the one that the user states.
ENCODINGS = [("utf-8", None), ("utf-8-sig", None), ("utf-16", None)]
ENCODINGS += [(name, name) for name in ("utf-8", "utf-16-be", "cp1250", "cp1251", "cp1252")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@cache
def texts(encoding):
    """Without what a reader changes or refuses by design: a carriage return, a byte-order mark, and NUL."""
    if encoding.startswith("cp"):
        letters = st.sampled_from(bytes(range(1, 256)).decode(encoding, "ignore").replace("\r", ""))
    else:
        letters = st.characters(codec="utf-8", exclude_characters="\r\ufeff\0")
    return st.text(letters | st.sampled_from('\n\t ,;|"\\'), max_size=12)


def json_values(text):
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
        max_leaves=4,
    )


def read_back(folder, data, name, text, encoding, stated):
    content = text.replace("\n", data.draw(st.sampled_from(["\n", "\r\n", "\r"]))).encode(encoding)
    if encoding == "cp1252" and not content.decode(errors="ignore").isascii():  # in part, it is UTF-8 as well
        assume(content.decode(errors="ignore").encode() != content)  # if all of it is, the file is refused
        stated = encoding
    path = folder / (name + data.draw(st.sampled_from(["", ".gz"])))
    path.write_bytes(gzip.compress(content) if data.draw(st.booleans()) else content)
    return [row.columns for row in read_file(path, encoding=stated, tables=TableOptions(NAMES))]


@given(st.data(), st.sampled_from(ENCODINGS), st.sampled_from(["a.json", "a.jsonl", "a.txt", "a"]), st.booleans())
def test_json_reads_back_the_same(folder, data, encodings, name, escaped):
    values = json_values(texts(encodings[0]))
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(NAMES, values)), min_size=1, max_size=3))
    forms = [json.dumps(whole, ensure_ascii=escaped, indent=n) for whole in (rows, {"data": rows}) for n in (None, 1)]
    lines = "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    read = read_back(folder, data, name, data.draw(st.just(lines) | st.sampled_from(forms)), *encodings)
    assert repr(read) == repr(rows)  # NaN does not equal itself


@given(st.data(), st.sampled_from(ENCODINGS), st.sampled_from(["a.csv", "a.tsv", "a.txt"]), st.sampled_from(",;\t|"))
def test_a_table_reads_back_the_same(folder, data, encodings, name, delimiter):
    cell = texts(encodings[0])
    records = data.draw(st.lists(st.tuples(cell.filter(str.strip), cell), min_size=1, max_size=4))
    file, quoting = io.StringIO(), data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([NAMES, *records])
    read = read_back(folder, data, name, file.getvalue(), *encodings)
    assert read == [{"question": question, "answer": answer} for question, answer in records]


@given(st.data(), st.sampled_from(ENCODINGS))
def test_prose_reads_back_whole(folder, data, encodings):
    text = "Well, then\n" + "".join(data.draw(st.lists(texts(encodings[0]))))
    assert read_back(folder, data, "a.txt", text, *encodings) == [{"text": text}]


@given(
    st.lists(st.fixed_dictionaries({"a": st.none() | st.text(), "b": st.lists(st.integers(-(2**63), 2**63 - 1))})),
    st.sampled_from([pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream]),
    st.integers(1, 5),
    st.sampled_from([1, 70]),
)
def test_parquet_and_arrow_read_back_the_same(folder, rows, writer, group, copies):
    table = pa.Table.from_pylist(rows * copies, pa.schema({"a": pa.string(), "b": pa.list_(pa.int64())}))
    with writer(folder / "a.arrow", table.schema) as file:
        file.write_table(table, group * copies)
    assert [row.columns for row in read_file(folder / "a.arrow")] == rows * copies


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


LINES = '{"question": "é", "answer": [1e3]}\n' * 2
WHOLE = {
    "a.jsonl": LINES.encode(),
    "a.json.gz": gzip.compress(LINES.encode("utf-16"), mtime=0),
    "a.csv": 'question,answer\n"é, a",1\n'.encode("cp1252"),
    "a.txt": "question\tanswer\né\t1\n".encode("utf-16"),
    "a.parquet": written(lambda file: pq.write_table(pa.table({"text": ["é"]}), file)),
    "a.npy": written(lambda file: np.save(file, [{"input_ids": [1], "loss_mask": [1], "seq_start_id": [0]}])),
}
NOISE = st.lists(st.binary(max_size=4) | st.sampled_from([*(bytes([c]) for c in b'{}[]",\t\n\r'), b"text", b"PAR1"]))


@pytest.mark.parametrize("name", WHOLE)
@given(st.data(), NOISE, st.sampled_from([None, None, "utf-8", "utf-16", "shift_jis"]))
def test_any_bytes_give_rows_or_a_message(folder, name, data, noise, stated):
    whole = WHOLE[name]
    start = data.draw(st.integers(0, len(whole)))
    end = data.draw(st.sampled_from([start + len(b"".join(noise)), len(whole)]))
    (folder / name).write_bytes(whole[:start] + b"".join(noise) + whole[end:])
    with suppress(UserError):
        assert all(
            isinstance(row.columns, dict)
            for row in read_file(folder / name, encoding=stated, tables=TableOptions(NAMES))
        )
