"""The words beside a number, such as its unit or its month, and whether those of two answers agree."""

import re
from dataclasses import dataclass
from importlib import import_module

from nemo_rl.rewards.grading.expressions import Span
from nemo_rl.rewards.grading.notation import CLOSE, OPEN
from nemo_rl.rewards.grading.qualifiers import is_function_word

_REACH = 100  # characters
_WORD = r"[^\W\d_]+(?:\^-?\d)?"
_WORDS = re.compile(rf"[ (/-]*({_WORD}(?:[ /'-]{_WORD})*)")
_WORD_BEFORE = re.compile(rf"(?P<opens>(?:\A|[\n:#{OPEN}]|\bis) ?)?\b(?P<word>[^\W\d_]{{2,}}) (?P<box>{OPEN} ?)?\Z")
_ORDINAL = re.compile(r"\A ?(?:\^\{? ?)?(?:st|nd|rd|th)\b ?\}?")


@dataclass(frozen=True)
class Label:
    before: str  # "May", of "It is May 3"
    after: tuple[str, ...]  # the rest of the clause: "km/h", "at" and "noon", of "5 km/h at noon."


def label_of(text: str, span: Span) -> Label:
    """The words on each side of the expression at `span`."""
    start = span.start + text.startswith(OPEN, span.start)
    return Label(_word_before(text[max(start - _REACH, 0) : start]), _words_after(text[span.end : span.end + _REACH]))


def labels_agree(gold: Label, given: Label) -> bool:
    """False only if both have words, and those differ. So a bare 5 passes for 5 cm, and 5 km does not."""
    if gold.before and given.before and not _same_word(gold.before, given.before):
        return False
    if gold.after and given.after and not _same_clause(gold.after, given.after):
        return False
    # A name may stand on either side: "May 3" is "3 May", and is not "3 March".
    if gold.before and not given.before and not gold.after:
        name = _first_content_word(given.after)
        return not (name and gold.before[0].isupper()) or _same_word(gold.before, name)
    if given.before and not gold.before and not given.after:
        name = _first_content_word(gold.after)
        return not name[:1].isupper() or _same_word(name, given.before)
    return True


def _word_before(prose: str) -> str:
    """The last word, if it has a capital or opens the answer. Any other is part of a sentence: "She has 5"."""
    match = _WORD_BEFORE.search(prose)
    if not match or is_function_word(match["word"]):
        return ""
    opens_answer = match["opens"] is not None and not match["box"]
    return match["word"] if opens_answer or match["word"][0].isupper() else ""


def _words_after(prose: str) -> tuple[str, ...]:
    """The words up to the next number or punctuation. Where a box has words inside, those after it are prose."""
    prose = _ORDINAL.sub("", prose.removeprefix(" ").removeprefix(CLOSE))
    prose = re.sub(r"\b([^\W\d_])\.([^\W\d_])\b\.?", r"\1\2", prose)  # p.m.
    prose = re.sub(r" ?\^ ?\{?(-?\d)\}?", r"^\1", prose)
    prose = re.sub(r" ?/ ?| per ", "/", prose)
    match = _WORDS.match(prose)
    return tuple(re.split(r"[ ]|(?<!\^)-", match[1])) if match else ()


def _same_clause(gold: tuple[str, ...], given: tuple[str, ...]) -> bool:
    """Whether they agree word for word, until one ends or turns into prose: "5 apples in all" for "5 apples left"."""
    if _has_adjective(gold, given):
        gold = gold[1:]
    elif _has_adjective(given, gold):
        given = given[1:]
    for gold_word, given_word in zip(gold, given, strict=False):
        if not _same_word(gold_word, given_word):
            return _begins_prose(gold_word, gold) or _begins_prose(given_word, given)
    return True


def _has_adjective(clause: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Whether it has one more word before the other's noun. "Red apples" are apples, but "square feet" are no feet."""
    return len(clause) > 1 and _same_word(clause[1], other[0]) and not _units(other[0])


def _begins_prose(word: str, clause: tuple[str, ...]) -> bool:
    is_symbol = len(clause) == 1 and len(word) <= 2  # "5 in" is a length, and "5 in all" is not
    return is_function_word(word) and not is_symbol


def _first_content_word(clause: tuple[str, ...]) -> str:
    """The word that follows the number at once, or after "of" as in "the 3rd of May". It is empty if prose follows."""
    word = next((word for word in clause[:2] if word != "of"), "")
    return "" if is_function_word(word) else word


def _same_word(one: str, other: str) -> bool:
    """In any letter case, in the singular or the plural, and as a unit's name or symbol. "km/h" has two parts."""
    ones, others = re.split("[/^]", one), re.split("[/^]", other)
    return len(ones) == len(others) and all(map(_same_part, ones, others))


def _same_part(one: str, other: str) -> bool:
    if _singulars(one) & _singulars(other) or _units(one) & _units(other):
        return True
    return _abbreviates(one, other) or _abbreviates(other, one)


def _abbreviates(short: str, unit: str) -> bool:
    """Whether it is the first three letters of a unit's name, or the first and the last: "min", "hrs"."""
    name = unit.casefold().removesuffix("s")
    fits = len(name) > 3 and short.casefold().removesuffix("s") in (name[:3], name[0] + name[-1])
    return fits and bool(_units(unit)) and not _units(short)


def _singulars(word: str) -> set[str]:
    """The word, and what it may be the plural of. "ms" is not that of "m"."""
    word = word.casefold()
    stems = {word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word)}
    return {word} | {stem for stem in stems if len(stem) > 1}


def _units(word: str) -> set[object]:
    """The unit that SymPy knows by this name, so that "ft" is "feet"."""
    units = import_module("sympy.physics.units")  # which takes a while, and few answers need
    found = (getattr(units, name, None) for name in ({word} if len(word) == 1 else {word} | _singulars(word)))
    return {unit for unit in found if isinstance(unit, units.Quantity)}
