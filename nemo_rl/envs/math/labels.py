"""Reading and comparing "labels": the words beside a number, such as its unit or its month.

Once the math grader has found two numbers equal, it checks here that their labels agree: 5 km is not 5 cm.
A "function word" only links other words, as "of" and "is" do, and so is no unit or name.
"""

import re
from dataclasses import dataclass, replace
from itertools import takewhile

from nemo_rl.envs.math.expressions import Span
from nemo_rl.envs.math.notation import CLOSE, OPEN
from nemo_rl.envs.math.qualifiers import is_function_word
from nemo_rl.envs.math.units import CURRENCY_NAMES, is_unit, same_word

_REACH = 100  # how many characters are read on each side of the number
_WORD = r"[^\W\d_]+(?:\^-?\d)?"
_WORDS = re.compile(rf"[ (/-]*({_WORD}(?:[ /'-]{_WORD})*)")
# The last word before a number. `opens` matches if the word begins the answer, and `box` if the number is boxed.
_WORD_BEFORE = re.compile(rf"(?P<opens>(?:\A|[\n:#{OPEN}]|\bis) ?)?\b(?P<word>[^\W\d_]{{2,}}) (?P<box>{OPEN} ?)?\Z")
_PLURAL = re.compile(r"(?i)\w[^su]s\Z")
_ORDINAL = re.compile(r"\A ?(?:\^\{? ?)?(?:st|nd|rd|th)\b ?\}?")


@dataclass(frozen=True)
class Label:
    """The words beside one number. A field is empty if the text has no such word."""

    before: str  # "May", of "It is May 3"
    after: tuple[str, ...]  # the rest of the clause: "km/h", "at" and "noon", of "5 km/h at noon."
    possible_name: str = ""  # "march", of "It falls on march 3"
    currency: str = ""  # "euro", of "€5"


def label_of(text: str, span: Span) -> Label:
    """Return the words on each side of the expression at `span` in a normalised text."""
    start = span.start + len(OPEN) if text.startswith(OPEN, span.start) else span.start
    before = text[max(start - _REACH, 0) : start]
    after = text[span.end : span.end + _REACH]
    return Label(before=_word_before(before), after=_words_after(after), possible_name=_possible_name(before))


def labels_agree(gold: Label, given: Label) -> bool:
    """Whether two labels agree. They disagree only if both have words: a bare 5 passes for 5 cm, but 5 km does not."""
    gold, given = _with_currency_word(gold, given), _with_currency_word(given, gold)
    if gold.before and given.before and not same_word(gold.before, given.before):
        return False
    if gold.after and given.after and not _same_clause(gold.after, given.after):
        return False
    if not _same_currency(gold, given):
        return False
    # A name may stand on either side: "May 3" is "3 May", and is not "3 March".
    if gold.before and not given.before and not gold.after:
        name = _first_content_word(given.after) or given.possible_name
        return not (name and gold.before[0].isupper()) or same_word(gold.before, name)
    if given.before and not gold.before and not given.after:
        name = _first_content_word(gold.after)
        return not name[:1].isupper() or same_word(name, given.before)
    return True


def _word_before(prose: str) -> str:
    """Return the word before a number if it is capitalised or begins the answer, and otherwise "".

    Any other word is just part of a sentence, as in "She has 5".
    """
    match = _WORD_BEFORE.search(prose)
    if not match or is_function_word(match["word"]):
        return ""
    opens_answer = match["opens"] is not None and not match["box"]
    return match["word"] if opens_answer or match["word"][0].isupper() else ""


def _possible_name(prose: str) -> str:
    """Return the last word, unless it is a function word or ends like a verb, as in "She has 5" or "She earned 5"."""
    match = _WORD_BEFORE.search(prose)
    if not match or match["box"] or is_function_word(match["word"]) or match["word"].endswith(("s", "ed")):
        return ""
    return match["word"]


def _words_after(prose: str) -> tuple[str, ...]:
    """Return the words up to the next number or punctuation, with compound units spelled as "km/h" and "ft^2".

    If a box has words inside it, the words after the box are left out.
    """
    prose = _ORDINAL.sub("", prose.removeprefix(" ").removeprefix(CLOSE))
    prose = re.sub(r"\b([^\W\d_])\.([^\W\d_])\b\.?", r"\1\2", prose)  # p.m.
    prose = re.sub(r" ?\^ ?\{?(-?\d)\}?", r"^\1", prose)
    prose = re.sub(r"(?i)\bsq(?:uare|\.)? ([^\W\d_]+)|\b([^\W\d_]+) squared\b", r"\1\2^2", prose)
    prose = re.sub(r"(?i)\bcu(?:bic|\.)? ([^\W\d_]+)|\b([^\W\d_]+) cubed\b", r"\1\2^3", prose)
    prose = re.sub(r" ?/ ?| per ", "/", prose)
    match = _WORDS.match(prose)
    return tuple(re.split(r"[ ]|(?<!\^)-", match[1])) if match else ()


def _same_clause(gold: tuple[str, ...], given: tuple[str, ...]) -> bool:
    """Whether two clauses agree word for word, until one ends or turns into prose.

    So "5 apples in all" passes for "5 apples left".
    """
    adjectives = _count_adjectives(gold, given)
    if adjectives:
        gold = gold[adjectives:]
    else:
        given = given[_count_adjectives(given, gold) :]
    for index, (gold_word, given_word) in enumerate(zip(gold, given, strict=False)):
        if _is_rate_of(gold_word, given_word):
            return _same_rate(gold_word, given[index + 1 :])
        if _is_rate_of(given_word, gold_word):
            return _same_rate(given_word, gold[index + 1 :])
        if not same_word(gold_word, given_word):
            return _begins_prose(gold_word, gold) or _begins_prose(given_word, given)
    return True


def _is_rate_of(rate: str, word: str) -> bool:
    """Whether `rate` is `word` per something, as in "dollars/day". False for units: "km/h" differs from "km"."""
    counted, per, _ = rate.partition("/")
    is_symbol = len(counted) <= 3
    return bool(per) and not is_symbol and same_word(counted, word) and not is_unit(counted)


def _same_rate(rate: str, rest: tuple[str, ...]) -> bool:
    """Whether `rest`, the other clause's remainder, names no other period: "dollars/day" is not "dollars a week"."""
    period = rate.partition("/")[2]
    if len(rest) < 2 or not is_function_word(rest[0]) or is_function_word(rest[1]):
        return True
    return same_word(period, rest[1])


def _with_currency_word(label: Label, other: Label) -> Label:
    """If the other label spells out the currency, spell out the sign too: "$5 today" becomes "5 dollars today"."""
    if label.currency and other.after and same_word(label.currency, other.after[0].partition("/")[0]):
        return replace(label, after=(label.currency, *label.after))
    return label


def _same_currency(gold: Label, given: Label) -> bool:
    """Whether two labels agree in their currency.

    A currency sign must match the other label's sign, or the thing that the other number counts: "$5" is not "5 cents".
    """
    if not (gold.currency or given.currency):
        return True
    if gold.after and given.after and _first_content_word(gold.after) and same_word(gold.after[0], given.after[0]):
        return not (gold.currency and given.currency) or gold.currency == given.currency
    gold_words = _counted_things(gold)
    given_words = _counted_things(given)
    if not gold_words or not given_words:
        return True
    return any(same_word(gold_word, given_word) for gold_word in gold_words for given_word in given_words)


def _counted_things(label: Label) -> list[str]:
    """Return the currency, or else the plurals and units among the next two words, as in "5 US dollars"."""
    if label.currency:
        return [label.currency]
    words = [word.partition("/")[0] for word in takewhile(lambda word: not is_function_word(word), label.after[:2])]
    names = CURRENCY_NAMES.values()
    return [word for word in words if _PLURAL.search(word) or word.casefold() in names or is_unit(word)]


def _count_adjectives(clause: tuple[str, ...], other: tuple[str, ...]) -> int:
    """Count the words, up to two, that `clause` has before the first word of `other`.

    Return 0 if that word is a unit: "red apples" are apples, but "nautical miles" are not miles.
    """
    for count, word in enumerate(clause[1:3], start=1):
        if same_word(word, other[0]):
            return 0 if is_unit(other[0]) else count
        if is_function_word(word):
            break
    return 0


def _begins_prose(word: str, clause: tuple[str, ...]) -> bool:
    """Whether the label ends at this word of the clause, and ordinary prose begins."""
    # "5 in" is a length and "5 in^2" is an area, but "5 in all" is neither.
    is_symbol = (len(clause) == 1 and len(word) <= 2) or not word.replace("'", "").isalpha()
    return is_function_word(word) and not is_symbol


def _first_content_word(clause: tuple[str, ...]) -> str:
    """Return the word right after the number, or after "of" as in "the 3rd of May". Return "" if prose follows."""
    word = next((word for word in clause[:2] if word != "of"), "")
    return "" if is_function_word(word) else word
