"""Units and currencies, for the math grader: whether two words name the same thing, and which currency a number has.

What is known of units comes from SymPy, and the names of currencies come from Unicode.
"""

import re
import unicodedata
from functools import lru_cache
from importlib import import_module
from types import ModuleType

from nemo_rl.envs.math.notation import DECIMAL, SCALE, parse_number

# "€" is the "euro", and "₹" is the "rupee". All but a few historical signs come before U+2100.
CURRENCY_NAMES = {
    sign: unicodedata.name(sign).removesuffix(" SIGN").split()[-1].lower()
    for sign in map(chr, range(0x2100))
    if unicodedata.category(sign) == "Sc"
}
_SIGN = f"[{''.join(CURRENCY_NAMES)}]"
# A number, with any currency sign before or after it.
_AMOUNT = re.compile(
    rf"(?:(?P<before>{_SIGN}) ?(?:\\boxed\{{)?)?(?P<amount>{DECIMAL}(?: {SCALE})?)(?:\}}? ?(?P<after>{_SIGN})(?!\d))?"
)
_MATH_DELIMITER = re.compile(r"(?<!\\)\$")
_SEARCHED_CHARS = 3000  # how many characters at a reply's end are searched for a currency


def currency_of(reply: str, value: object) -> str:
    """Return the name of the currency sign beside the last mention of `value` in a reply, or "" if it has none."""
    text = reply[-_SEARCHED_CHARS:]
    if re.search(r"(?<!\\)\$(?!\d)", text):  # this "$" closes a formula, so only "\$" is a dollar in this text
        text = _MATH_DELIMITER.sub(" ", text)
    for match in reversed(list(_AMOUNT.finditer(text.replace(r"\$", "$")))):
        amount = parse_number(match["amount"])
        if amount is not None and value in (amount, -amount):
            return CURRENCY_NAMES.get(match["before"] or match["after"], "")
    return ""


def same_word(first: str, second: str) -> bool:
    """Whether two words are the same, ignoring letter case, plurals, and whether a unit is written as its symbol.

    A compound such as "km/h" or "m^2" is compared part by part.
    """
    first_parts = re.split("([/^])", first)
    second_parts = re.split("([/^])", second)
    return len(first_parts) == len(second_parts) and all(map(_same_part, first_parts, second_parts))


def is_unit(word: str) -> bool:
    """Whether the word is the name or symbol of a unit that SymPy knows."""
    return bool(_units(word))


def differ_by_unit_case(first: str, second: str) -> bool:
    """Whether two texts have the same letters, but a unit's symbol in another case: "5 mW" and "5 MW"."""
    pairs = zip(re.findall("[a-zA-Z]+", first), re.findall("[a-zA-Z]+", second), strict=False)
    return any(left.casefold() == right.casefold() and not same_word(left, right) for left, right in pairs)


def _singulars(word: str) -> set[str]:
    """Return the word, and each word that it may be the plural of. "ms" is not the plural of "m"."""
    word = word.casefold()
    stems = {word.removesuffix("s"), re.sub("(?<=[hosxz])es$", "", word), re.sub("ies$", "y", word)}
    return {word} | {stem for stem in stems if len(stem) > 1}


def _same_part(first: str, second: str) -> bool:
    if first == second:
        return True
    if first.casefold() == second.casefold():
        return not _case_changes_unit(first, second)
    if _singulars(first) & _singulars(second) or _units(first) & _units(second):
        return True
    return _abbreviates(first, second) or _abbreviates(second, first)


def _case_changes_unit(first: str, second: str) -> bool:
    """Whether two spellings that differ only in letter case are different units.

    "mW" is not "MW", and "Mb" is not "MB". But "CM" is "cm".
    """
    if not 2 <= len(first) <= 3 or not {first[0], second[0]} <= _sympy_units().prefixes.PREFIXES.keys():
        return False
    if first[1:] == second[1:]:  # the prefix differs
        return bool(_lookup(first[1:]))
    return len(first) == 2 and first[0] == second[0] and first[0].isupper() and not _lookup(first.casefold())


def _abbreviates(short: str, unit: str) -> bool:
    """Whether `short` is the first three letters of the word `unit`, or its first and last letter: "min", "hrs".

    The first two letters will do if no other unit begins with them: "in".
    """
    name = unit.casefold().removesuffix("s")
    letters = short.casefold().removesuffix("s")
    if len(name) <= 3 or letters not in (name[:2], name[:3], name[0] + name[-1]) or _units(short) or not _units(unit):
        return False
    if letters == name[:2]:
        return all(_lookup(known) <= _units(unit) for known in dir(_sympy_units()) if known.startswith(letters))
    return True


@lru_cache(maxsize=1024)
def _units(word: str) -> frozenset[object]:
    """Return the units that a word may stand for.

    Spellings of one unit give overlapping sets: "ft" and "feet", "metres" and "meters", or "kW" and "kilowatts".
    A prefixed unit that SymPy has no name for is a pair of the prefix's name and the unit.
    """
    names = {word}
    if len(word) > 1:
        names |= {re.sub("tre$", "ter", name) for name in _singulars(word)}
    found = {unit for name in names for unit in _lookup(name)}
    if found:
        return frozenset(found)
    for symbol, prefix in _sympy_units().prefixes.PREFIXES.items():
        prefix_name = str(prefix.name)
        stems = {name.removeprefix(prefix_name) for name in names if name.startswith(prefix_name)}
        if len(word) <= 3 and word.startswith(symbol):
            stems.add(word.removeprefix(symbol))
        found |= {(prefix_name, unit) for stem in stems for unit in _lookup(stem)}
    return frozenset(found)


def _lookup(name: str) -> set[object]:
    """Return a set with SymPy's unit of exactly this name, or an empty set."""
    unit = getattr(_sympy_units(), name, None)
    return {unit} if isinstance(unit, _sympy_units().Quantity) else set()


def _sympy_units() -> ModuleType:
    return import_module("sympy.physics.units")  # it is slow to import, and few answers need it
