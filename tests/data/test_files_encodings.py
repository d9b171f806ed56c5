import gzip

import pytest
from pydantic import ValidationError

from nemo_rl.data.config import DataConfig
from nemo_rl.data.formats.delimited import TableOptions
from nemo_rl.data.sources import find_files, read_file
from nemo_rl.errors import UserError
from tests.support.data import load, open_train, open_validation, shown


def saved(tmp_path, content, name="a.csv"):
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return tmp_path / name


def texts(path, **data):
    return [row.columns["text"] for row in open_train(DataConfig(train={"data_path": str(path)}, **data)).rows()]


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1250", "Łódź"), ("Windows-1251", "жизнь"), ("shift_jis", "日本語"), ("utf-16-le", "é")]
)
def test_a_stated_encoding_gives_the_right_letters_for_training_and_validation(tmp_path, capsys, encoding, text):
    source = {"data_path": str(saved(tmp_path, f"text\r\n{text}\r\n".encode(encoding)))}
    config = DataConfig(train=source, validation=source, encoding=encoding)
    for opened in (open_train(config), open_validation(config)):
        assert [row.columns for row in opened.rows()] == [{"text": text}]
    assert ("is read as" in capsys.readouterr().err) != encoding.startswith("utf")


def test_a_note_on_how_a_file_was_read_is_repeated_from_the_cache(tmp_path, capsys):
    path = saved(tmp_path, "text\nŁódź".encode("cp1250"))
    for _ in range(2):
        texts(path, encoding="cp1252")
        assert 'has "£ódŸ"' in capsys.readouterr().err


def test_the_token_cache_notices_another_encoding(tmp_path):
    path = saved(tmp_path, b"text\na\x88\n")
    assert shown(load(path, encoding="cp1251")) == ["a[€</s>]"]
    assert shown(load(path, encoding="cp1252")) == ["a[<unk></s>]"]


@pytest.mark.parametrize("name", ["klingon", "base64", "rot13", ""])
def test_an_encoding_must_be_one_for_text(name):
    with pytest.raises(ValidationError, match="name a text encoding that Python knows"):
        DataConfig(encoding=name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
def test_a_byte_order_mark_is_never_text(tmp_path, encoding):
    assert texts(saved(tmp_path, "\ufeffé".encode(encoding), "a.txt"), encoding=encoding) == ["é"]


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_comes_before_the_stated_encoding(tmp_path, marked):
    assert texts(saved(tmp_path, "text\nthé".encode(marked)), encoding="cp1252") == ["thé"]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_utf8_file_is_not_garbled_by_a_stated_code_page(tmp_path, name):
    with pytest.raises(UserError, match=r"is UTF-8.*remove data\.encoding.*byte-order mark"):
        texts(saved(tmp_path, f"text\n{'x' * 2**17}\nthé".encode(), name), encoding="cp1252")
    assert texts(saved(tmp_path, b"text\ntea", name), encoding="cp1252") == ["tea"]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("before", [0, 2**16 - 7, 2**20])
def test_unicode_needs_no_setting_wherever_its_first_accent_comes(tmp_path, capsys, name, encoding, before):
    cell = "x" * before + "é€"[before > 0]
    assert texts(saved(tmp_path, f"text\n{cell}".encode(encoding), name)) == [cell]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Łódź"),
        ("cp1251", "жизнь"),
        ("cp1252", "café"),
        ("cp1253", "ζωή"),
        ("cp1254", "ağaç"),
        ("gbk", "你好"),
        ("shift_jis", "こんにちは"),
        ("mac_roman", "café"),
    ],
)
def test_a_code_page_is_refused_with_its_line_until_it_is_stated(tmp_path, encoding, text):
    path = saved(tmp_path, f"text\nplain\n{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"a\.csv, line 3 .*data\.encoding.*cp1252"):
        texts(path)
    assert texts(path, encoding=encoding) == ["plain", text]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.xlsx", b"PK\3\4\x14\0\x81"), ("a.xls", b"\xd0\xcf\x11\xe0\0"), ("renamed.csv", b"PK\3\4\x14\0\x81")],
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_a_workbook_is_refused_as_one_of_excel(tmp_path, name, content, by_folder):
    path = saved(tmp_path, content, name)
    with pytest.raises(UserError, match=r'Excel.*"CSV UTF-8"') as refusal:
        texts(tmp_path if by_folder else path)
    assert "data.encoding" not in str(refusal.value)


LINES = "text\n" + "déjà vu\n" * 5000
UNDECODABLE = {
    "damaged late": (LINES.replace("\n", "\r").encode() + b"\xff\n", None, 5002),
    "damaged beside an accent": ("text\né ".encode() + b"\xe9", None, 2),
    "damaged before any accent": (b"text\ncaf\xe9\n" + LINES.encode(), None, 2),
    "cut inside a character": (LINES.encode() + b"\xe2\x82", None, 5002),
    "half a pair": (LINES.replace("\n", "\r\n").encode("utf-16") + b"\0\xd8a\0", None, 5002),
    "not in Windows-1252": (LINES.encode("cp1252") + b"\x81", "cp1252", 5002),
    "not as stated": (b"text\nplain\ncaf\xe9\n", "utf-8", 3),
}


@pytest.mark.parametrize("case", UNDECODABLE)
def test_undecodable_bytes_are_named_by_file_and_line_with_the_key(tmp_path, case):
    content, encoding, line = UNDECODABLE[case]
    with pytest.raises(UserError, match=rf"a\.csv, line {line} is not valid .*data\.encoding"):
        texts(saved(tmp_path, content), encoding=encoding)


@pytest.mark.parametrize("content", ["text\né".encode("utf-16-le"), "text\né".encode("utf-32"), b"\x7fELF\0\0\x81\x8d"])
def test_bytes_that_are_no_usual_text_are_refused_with_the_key(tmp_path, content):
    with pytest.raises(UserError, match=r"not a text file in a known format.*data\.encoding"):
        texts(saved(tmp_path, content))


def test_notes_spell_out_an_escape_character_in_a_name_or_a_line(tmp_path, capsys):
    saved(tmp_path, b"", "\x1b[2J.log")
    saved(tmp_path, b"A title\ntext,n\n\x1b[31m\xe9,1\n", "\x1b[1m.csv")
    list(read_file(*find_files(str(tmp_path)), encoding="cp1252", tables=TableOptions(["text"])))
    notes = capsys.readouterr().err
    assert notes.count("Note:") == 3 and notes.count("\\x1b[") == 4 and "\x1b" not in notes
