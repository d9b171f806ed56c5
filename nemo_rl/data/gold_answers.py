"""A row's gold answer: decoding the answers that it accepts, and refusing one that the math reward would misread.

A gold answer is always kept as text. Several accepted answers are a JSON list of strings. `problems.py` checks each
answer when the data is prepared, and the math grader decodes it. The grader's processes import this module, so it
imports no heavy library.
"""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from nemo_rl.chat.values import as_text, is_blank
from nemo_rl.data.columns import ANSWER_COLUMNS
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError

# A list, an object or a string, as JSON or Python writes it. A list or an object must be empty or open with a quote,
# since [1, 2] and {1, 2} are mathematics: an interval, a vector or a set.
_ENCODED = re.compile(r"""[\[{][\[{\s]*["'].*[\]}]|"[^"]*"|\[\s*(?:null|None|NaN|nan)?\s*\]|\{\s*\}""", re.DOTALL)
# What spreadsheets, pandas, R and databases write where they have no value.
_NO_VALUE = re.compile(r"(?i:-?nan|n/a|null|<na>|err:\d+)|NA|NaT|None|\\N|#[^\W\d][\w/.]*[!?]|#[A-Z]/[A-Z]|[-?#.]+")
# A LaTeX command whose backslash is doubled, or was read as an escape, as when \frac becomes a form feed and "rac".
_BROKEN_LATEX = re.compile(r"[\a\b\f\v\t\r][a-z]|\\\\[a-z]{3}")
# Numbers that the grader may misread. Each may have a currency or a unit around it.
# Such as 3,5 or 1.234,5.
_DECIMAL_COMMA = re.compile(r"(?P<before>[^\d(\[{]{0,5})(?P<whole>\d+(?:[. ]\d{3})*),(?P<places>\d+)(?P<after>\D*)")
# Such as 1,234.
_COMMA_AS_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2},\d{3}\D*")
# Such as 1.234.
_POINT_AS_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}\.\d{3}\D*")
# Such as 1.234.567, 1'234 or 12,34,567.
_OTHER_GROUPING = re.compile(r"\D{0,5}(?:\d+(?:\.\d+){2,}|\d+(?:['\u2019_]\d{3})+(?:\.\d+)?|\d\d?(?:,\d\d)+,\d{3})\D*")
# Such as 4-Mar.
_SPREADSHEET_DATE = re.compile(r"\d\d?-[A-Z][a-z]{2}")
_NUMBERS_IN_BRACKETS = re.compile(r"\[[-\d.\s]+(?:,[-\d.\s]+)+\]")

# Notes for the printed summary of the data. Each is printed after the number of rows that it applies to.
_READ_AS_ONE = (
    'with an answer like [1, 2], which is read as one interval or vector; ["1", "2"] would accept either number'
)
_READ_AS_SEVERAL = "with several accepted answers, any one of which earns the reward"


def gold_text(value: Any) -> str | None:
    """Convert a column's value to a gold answer. None if it is blank, or is neither text nor a list of answers."""
    if isinstance(value, list | dict):
        with suppress(ValueError):
            return _encode_answers(accepted_answers(value))
    return None if is_blank(value) else as_text(value)


def accepted_answers(gold: Any) -> list[str]:
    """List the answers that earn the reward, any one of which is enough.

    Args:
        gold: Text, a number, a list of answers, or an object with one key such as `target`. A list or an object may
            be written as JSON, or as Python prints it.

    Raises:
        ValueError: `gold` is none of these. The message says what to write instead.
    """
    if isinstance(gold, str) and _ENCODED.fullmatch(gold.strip()):
        return accepted_answers(_decode(gold.strip()))
    if isinstance(gold, dict):
        return accepted_answers(_only_answer(gold))
    if not isinstance(gold, list | tuple):
        text = None if is_blank(gold) else as_text(gold)
        if text is None:
            raise ValueError("has no value. Fill or remove the row")
        if _BROKEN_LATEX.search(text) and "\n" not in text.strip() and "\\begin" not in text:
            raise ValueError("has LaTeX with a backslash too few or too many. In JSON, write each backslash twice")
        return [text]
    if not gold:
        raise ValueError("is an empty list. Fill or remove the row")
    if len(gold) > 1 and any(isinstance(member, list | tuple | dict) for member in gold):
        raise ValueError('is a list of lists or objects. Write each accepted answer as one string, as in ["(1, 2)"]')
    return list(dict.fromkeys(answer for member in gold for answer in accepted_answers(member)))


def first_accepted_answer(gold: str) -> str:
    """Return the first answer that earns the reward, or `gold` itself if it cannot be decoded."""
    with suppress(ValueError):
        return accepted_answers(gold)[0]
    return gold


def checked_gold(gold: str, row: Row) -> tuple[str, list[str]]:
    """Return the gold answer as the math reward should read it, and notes for the data's summary.

    Raises:
        UserError: The reward would misread the answer.
    """
    answers = []
    try:
        for answer in accepted_answers(gold):
            answers += _interpretations(answer, row.delimiter)
    except ValueError as error:
        raise UserError(f"{row.origin}: the answer {gold!r:.80} {error}.") from None
    if len(answers) > 1:
        return _encode_answers(answers), [_READ_AS_SEVERAL]
    notes = [_READ_AS_ONE] if _NUMBERS_IN_BRACKETS.fullmatch(answers[0].strip()) else []
    return answers[0], notes


def _encode_answers(answers: list[str]) -> str:
    return answers[0] if len(answers) == 1 else json.dumps(answers, ensure_ascii=False)


def _decode(text: str) -> Any:
    """Decode text that matches `_ENCODED`, as JSON or else as Python prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str)  # so that no digit is lost
    if text.startswith('"'):  # not JSON, but plain text in quotation marks
        return text[1:-1]
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of an unknown escape sequence
        value = ast.literal_eval(text)
        # Python would join the strings of ['1' '2'], which is how NumPy prints an array.
        if isinstance(value, list | dict) and repr(value).replace(" ", "") == text.replace(" ", ""):
            return value
    raise ValueError('looks like a list or an object, but is not valid JSON. Write it like ["\\\\sqrt{2}", "1.414"]')


def _only_answer(fields: dict[Any, Any]) -> Any:
    """Return the content of a message, or the value of an object's only key."""
    if "content" in fields:
        return fields["content"]
    filled = {key: value for key, value in fields.items() if value is not None}
    if len(filled) != 1 or str(*filled).lower().removesuffix("s") not in ANSWER_COLUMNS:
        raise ValueError(
            'is an object with other keys than one answer. Write it like {"target": ["1/2", "half"]}, '
            "or set env.reward to a function that reads it"
        )
    return next(iter(filled.values()))


def _interpretations(answer: str, delimiter: str) -> list[str]:
    """List what an answer can mean, or raise ValueError if it is too ambiguous.

    `delimiter` is the delimiter of the CSV or TSV file that the answer comes from, or "" for another source.
    Spreadsheets use ";" in locales that write decimals with a comma.
    """
    text = unicodedata.normalize("NFKC", answer).strip()
    if "\n" in text:  # a worked solution
        return [answer]
    answer = answer.replace("\N{FULLWIDTH COMMA}", ",").replace("\N{IDEOGRAPHIC COMMA}", ", ")
    if _NO_VALUE.fullmatch(text):
        raise ValueError(f"marks a missing value. Fill or remove the row, or write \\text{{{text}}} if it is meant")
    if _OTHER_GROUPING.fullmatch(text):
        raise ValueError("would be read as several numbers. Write one number like 1234.5, or a list like 1, 2, 3")
    if delimiter and _SPREADSHEET_DATE.fullmatch(text):
        raise ValueError("is what a spreadsheet makes of a fraction such as 3/4. Format the column as text")
    if delimiter == ";" and _POINT_AS_THOUSANDS.fullmatch(text):
        raise ValueError("may have a point between its thousands. Remove the point, or add a 0 at the end of a decimal")
    number = _DECIMAL_COMMA.fullmatch(text)
    if not number or (_COMMA_AS_THOUSANDS.fullmatch(text) and delimiter != ";"):
        return [answer]
    decimal = f"{number['before']}{re.sub('[. ]', '', number['whole'])}.{number['places']}{number['after']}"
    if delimiter:
        raise ValueError(
            f"may have a decimal comma. Write {decimal} for a decimal, a whole number without commas, "
            "and a list with a space after each comma"
        )
    # Published data sets write the two roots 1 and 3 as "1,3". Accept both that list and the decimal 1.3, since no
    # question has both as plausible answers.
    return [answer, decimal]
