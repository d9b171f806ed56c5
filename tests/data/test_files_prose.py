import gzip

import pytest

from nemo_rl.data.config import DataConfig, SFTDataConfig
from nemo_rl.data.rows import MAX_ROW_CHARACTERS
from nemo_rl.data.sources import find_files
from nemo_rl.errors import UserError
from tests.support.data import load, open_train, shown


def read(path, config=SFTDataConfig, **keys):
    return [row.columns for row in open_train(config(train={"data_path": str(path), **keys})).rows()]


PROSE = [
    "One line",
    '\n\nIt was late, and cold.\n"Well," she said, "go.\n\n\tThey went; nobody spoke.\n\n',
    "Question\nWhat is life?\nNobody knows.\n",
    "Question\n\nWhat is life, really?\n\nAnswer\n\nNobody knows.\n",
    "Text\n\nA title that names a column.\n",
    "[Chapter 1]\nIt began.\n",
    "[1] A footnote.\n",
    "{name} is a placeholder.\n",
    "Dear Ann, hello\nYours, Bob\n",
    "There is one more\nproblem, and it is\nlarge, they say.\n",
    "Input, output, and errors are streams.\n",
    "He paid her about 1,000 pounds\nShe paid him about 2,000 pounds\n",
    "# Sums\n\n| Question | Answer |\n| --- | --- |\n| 1 + 1 | 2 |\n",
    "A table looks like this:\n\nquestion,answer\n1 + 1,2\n\nSave it.\nThen train.\n",
]


@pytest.mark.parametrize("text", PROSE)
def test_a_file_of_prose_is_one_whole_document(tmp_path, capsys, text):
    for name in ("a.txt", "a.MD", "a.text"):
        (tmp_path / name).write_text(text)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    assert read(tmp_path) == read(tmp_path / "*") == [{"text": text}] * 4
    assert not capsys.readouterr().err


def test_every_token_of_prose_is_learned(tmp_path):
    (tmp_path / "a.txt").write_text("Well, yes.\n\nNo.")
    assert shown(load(tmp_path / "a.txt")) == ["W[ell, yes.\n\nNo.</s>]"]


PAIR = {"question": "a, b", "answer": "1"}
NOT_PROSE = {
    '\n{"question": "a, b", "answer": "1"}\n': [PAIR],
    '[\n  {\n    "question": "a, b", "answer": "1"}]': [PAIR],
    "question\tanswer\na, b\t1\n": [PAIR],
    'My sums\n\nquestion,answer\n"a, b",1\n': [PAIR],
    'question, answer\n"a, b", 1\n': [PAIR],
    "question;answer;note\na, b;1\n": [PAIR],
    "text\none\ntwo\n": [{"text": "one"}, {"text": "two"}],
    "Text\none\ntwo\n": [{"Text": "one"}, {"Text": "two"}],
    "text\n\none\n\ntwo\n": [{"text": "one"}, {"text": "two"}],
    "Frage\tAntwort\nWie?\tSo.\n": [{"Frage": "Wie?", "Antwort": "So."}],
    "q,a\nx,1\n": [{"q": "x", "a": "1"}],
}


@pytest.mark.parametrize("text", NOT_PROSE)
def test_json_or_a_table_in_a_txt_file_is_not_prose(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read(tmp_path / "a.txt") == NOT_PROSE[text]


def test_a_single_column_is_a_table_where_it_is_enough_for_a_row(tmp_path):
    path, text = tmp_path / "a.txt", "Question\nWhy?\nHow?\n"
    path.write_text(text)
    assert read(path, DataConfig) == read(path, input_key="question") == [{"Question": "Why?"}, {"Question": "How?"}]
    assert read(path) == [{"text": text}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"text": "cut\n', "line 1 is not JSON"),
        ("{'text': 'a'}\n", "line 1 is not JSON"),
        ('# My rows\n{"text": "a"}\n{"text": "b"}\n', "line 1 is not JSON"),
        ("question,answer\na,b,c\n", "line 2 has 3 cells"),
    ],
)
def test_broken_rows_in_a_txt_file_are_refused_and_not_learned_as_prose(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("first", "second"),
    [("a\n\nb\n\n", "c\nd " + "e" * 20), ("a\nb\n", "c " + "d" * 20), (" a b ", "c" * 20), ("a" * 15, "b")],
)
def test_a_file_past_the_row_limit_is_cut_at_its_last_paragraph_line_or_word(tmp_path, first, second):
    first = "x" * (MAX_ROW_CHARACTERS - 15) + first
    (tmp_path / "a.txt").write_text(first + second)
    texts = [row["text"] for row in read(tmp_path / "a.txt")]
    assert [(len(text), text[-30:]) for text in texts] == [(len(first), first[-30:]), (len(second), second)]


def test_a_folder_gives_its_prose_only_if_it_has_no_other_data_and_never_its_readme(tmp_path):
    for name in ("README.md", "LICENSE.txt"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="No data file"):
        find_files(str(tmp_path))
    for name in ("a.txt", "b.jsonl"):
        (tmp_path / name).touch()
        assert find_files(str(tmp_path)) == [tmp_path / name]
