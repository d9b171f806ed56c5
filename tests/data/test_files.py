import csv
import gzip
import io
import json
import os
import pickle
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.data.formats.delimited import TableOptions
from nemo_rl.data.formats.npy import read_npy
from nemo_rl.data.sources import find_files, read_file
from nemo_rl.errors import UserError
from tests.support.data import load, shown, write

PAIRS = [('é, "q";\n\tnext\u2028', "7"), ("b", "007"), ("c €", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [f"<s>u:{question}</s>a:[{answer}</s>]" for question, answer in PAIRS]
TYPED = [ROWS[0] | {"answer": 7}, *ROWS[1:]]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TYPED)


def table(delimiter=",", header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows([header, *PAIRS])
    return text.getvalue()


def crlf(text):
    return text.replace("\n", "\r\n")


FILES = {
    "lines.jsonl": LINES.encode(),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES.encode(),
    "list.json": json.dumps(TYPED).encode(),
    "indented.json": json.dumps(TYPED, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": TYPED}).encode(),
    "commas.csv": table().encode(),
    "commas.csv.gz": gzip.compress(table().encode()),
    "tabs.tsv": table("\t").encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf and blank lines.jsonl": LINES.replace("\n", "\r\n \r\n").encode(),
    "no last newline [1].txt": LINES.strip().encode(),
    "excel utf8.CSV": crlf(table()).encode("utf-8-sig"),
    "excel unicode.txt": crlf(table("\t")).encode("utf-16"),
    "semicolons.csv": table(";").encode(),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "sep line.csv": ("sep=;\n" + table(";")).encode(),
    "capitals.csv": table(header=("Question", "ANSWER ")).encode(),
    "title.csv": ("Questions, answers and more;\n;\n" + table(";") + ";\n\n").encode(),
    "title that names a column.csv": ("Text,\n" + table()).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_text_format_as_people_save_it_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert shown(load(tmp_path / name)) == EXPECTED


def test_parquet_and_saved_data_sets_give_the_same_tokens(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=2)
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(test=rows.select([1]), train=rows).save_to_disk(tmp_path / "splits")
    assert [shown(load(tmp_path / name)) for name in ("a.parquet", "saved", "splits")] == [EXPECTED] * 3
    validation = {"data_path": str(tmp_path / "splits")}
    assert len(load(tmp_path / "splits", validation=validation, allow_validation_overlap=True).validation) == 1


def test_quotes_in_an_unquoted_tsv_are_text_and_a_cell_is_never_taken_for_the_header(tmp_path):
    pairs = [['"To be', "1"], ["b", "2"], ["c", '11"'], ['"Hi," she said', "4"], ["e", "5"]]
    (tmp_path / "a.tsv").write_text("question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in pairs))
    assert [
        list(row.columns.values()) for row in read_file(tmp_path / "a.tsv", tables=TableOptions(["question"]))
    ] == pairs
    (tmp_path / "a.csv").write_text('text\n"a\n| Input | Output |\nb"\n')
    assert shown(load(tmp_path / "a.csv")) == ["a[\n| Input | Output |\nb</s>]"]


def test_a_long_list_on_one_line_is_read_across_every_buffer_boundary(tmp_path):
    rows = [{"a": "é\\" * (n % 50), "b": [1.5e-3, True, None, -n]} for n in range(5000)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert [row.columns for row in read_file(tmp_path / "a.json")] == rows


def test_a_folder_or_a_glob_is_read_in_the_order_of_names(tmp_path):
    for name in ("b.jsonl", "a.jsonl", "notes.txt", ".hidden.jsonl"):
        (tmp_path / name).touch()
    expected = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    assert find_files(str(tmp_path)) == find_files(str(tmp_path / "*.jsonl")) == expected
    with pytest.raises(UserError, match="No data file at"):
        find_files(str(tmp_path / "c.jsonl"))


def test_a_folder_is_refused_if_it_would_train_on_its_test_split(tmp_path):
    for name in ("sums_training.jsonl", "sums_test1.jsonl"):
        write(tmp_path / name, ROWS)
    with pytest.raises(UserError, match=r"sums_test1\.jsonl among other files"):
        load(tmp_path)


BROKEN = {
    "cut.jsonl": (LINES.encode() + b'\n{"question": "cut\n' + LINES.encode(), "line 5 is not JSON"),
    "list.jsonl": (LINES.encode() + b"[1, 2]", "line 4 holds a list"),
    "mixed encodings.jsonl": (LINES.encode() + '{"question": "é"}'.encode("cp1252"), "line 4 is not valid utf-8"),
    "surrogate.jsonl": (b'{"question": "\\ud800"}', "line 1 is not valid Unicode"),
    "deep.jsonl": (LINES.encode() + b'{"a":' + b"[" * 10**6, "line 4 is nested more than 64"),
    "just too deep.jsonl": (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "line 1 is nested more than 64"),
    "no column.jsonl": (LINES.encode() + b'{"question": "q"}', "line 4 has 'question' but no reply"),
    "past vocabulary.jsonl": (LINES.encode() + b'{"input_ids": [1, 5000]}', "line 4 has token id 5000"),
    "negative id.jsonl": (b'{"input_ids": [1, -100]}', "line 1 has token id -100"),
    "cut.json": (b"[\n" + json.dumps(ROWS[0]).encode() + b",\n", "line 3 is not JSON: the file ends inside"),
    "extra cell.csv": (table().encode() + b"a,b,c\n", "line 6 has 3 cells"),
    "short row.csv": (table().encode() + b"Total\n", "line 6 has 'question' but no reply"),
    "open quote.csv": (table().encode() + b'"a,b\nc,d\n', "line 6 has a stray or unclosed quote"),
    "twice.csv": (b"question,answer,Answer\n", "line 1 names the column 'answer' twice"),
    "unknown columns.csv": (b"a,b\n1,2\n", "line 2 has no known shape: its columns are 'a', 'b'"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(UserError, match=f"{name}, {BROKEN[name][1]}"):
        load(tmp_path / name)


def test_a_json_file_of_several_splits_is_refused(tmp_path):
    with pytest.raises(UserError, match="splits train and test"):
        load(write(tmp_path / "a.json", [{"train": ROWS, "test": ROWS}]))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.xlsx", "a.npy"])
def test_a_file_that_is_not_what_it_says_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(LINES.encode())[:-20] if "gz" in name else b"PK\3\4\0\0")
    with pytest.raises(UserError, match=name):
        load(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_row_past_the_size_limit_is_refused(tmp_path, name):
    text = "x" * (2**25 + 1)
    if name == "a.parquet":
        pq.write_table(pa.table({"text": ["x", text]}), tmp_path / name)
    else:
        (tmp_path / name).write_text(f"text\n{text}" if name == "a.csv" else f'{{"text": "x"}}\n{{"text": "{text}"}}')
    with pytest.raises(UserError, match=rf"{name}, \w+ 2 has more than 33,554,432 characters"):
        load(tmp_path / name)


A, B, C, D, E = range(14, 19)  # the letters a to e
PACK = {"input_ids": [A, B, C, D, E], "loss_mask": [0, 1, 1, 1, 0], "seq_start_id": [0, 3]}


@pytest.mark.parametrize("convert", [list, np.array, lambda values: list(np.array(values, dtype=">i4"))])
def test_nemos_packs_are_read_under_either_alignment_and_no_target_crosses_a_boundary(tmp_path, convert):
    np.save(tmp_path / "a.npy", np.array([{name: convert(values) for name, values in PACK.items()}] * 2))
    assert shown(load(tmp_path / "a.npy")) == ["ab[c]|d[e]"] * 2
    assert shown(load(tmp_path / "a.npy", packed_loss_mask="token")) == ["a[bc]|de"] * 2
    assert shown(load(tmp_path / "a.npy", inter_document_masking=False)) == ["ab[c]d[e]"] * 2
    assert shown(load(tmp_path / "a.npy", max_length=2, overlong="drop")) == ["d[e]"] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seq_start_id": [0, 3, 3]}, "must begin at 0, rise"), ({"loss_mask": [1]}, "1 values for 5 tokens")],
)
def test_a_bad_pack_is_named(tmp_path, change, message):
    np.save(tmp_path / "a.npy", np.array([PACK, PACK | change]))
    with pytest.raises(UserError, match=f"pack 2: .*{message}"):
        load(tmp_path / "a.npy")


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "a.npy", np.array([PACK | {"note": MakesAFolder()}]))
    with pytest.raises(UserError, match=r"asks for \w+\.mkdir"):
        load(tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(MakesAFolder()))
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("convert", [list, np.array])
def test_packs_are_read_one_at_a_time(tmp_path, convert):
    def peak(count):
        packs = [{"input_ids": [1000 + n] * 200, "loss_mask": [1] * 200, "seq_start_id": [0]} for n in range(count)]
        np.save(
            tmp_path / "a.npy", np.array([{key: convert(values) for key, values in pack.items()} for pack in packs])
        )
        tracemalloc.start()
        try:
            assert all(row.columns == pack for row, pack in zip(read_npy(tmp_path / "a.npy"), packs, strict=True))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1001) < 1.5 * peak(100)


def test_packs_that_share_a_list_are_all_read_once(tmp_path):
    packs = [PACK | {"input_ids": [n] * 5, "loss_mask": [1] * 5, "seq_start_id": [0]} for n in range(4)]
    packs[3]["loss_mask"] = packs[0]["loss_mask"]
    np.save(tmp_path / "a.npy", np.array(packs))
    assert [row.columns for row in read_npy(tmp_path / "a.npy")] == packs
