"""Whether two words name the same thing or the same unit. What is known of units comes from SymPy."""

import re
from functools import lru_cache
from importlib import import_module
from types import ModuleType


def same_word(one: str, other: str) -> bool:
    """In any letter case, in the singular or the plural, and as a unit's name or symbol. "km/h" has two parts."""
    ones, others = re.split("([/^])", one), re.split("([/^])", other)
    return len(ones) == len(others) and all(map(_same_part, ones, others))


def is_unit(word: str) -> bool:
    return bool(_units(word))


def differ_by_unit_case(one: str, other: str) -> bool:
    """Whether two texts have the same letters, but a unit's symbol in another case: "5 mW" and "5 MW"."""
    pairs = zip(re.findall("[a-zA-Z]+", one), re.findall("[a-zA-Z]+", other), strict=False)
    return any(left.casefold() == right.casefold() and not same_word(left, right) for left, right in pairs)


def _singulars(word: str) -> set[str]:
    """The word, and what it may be the plural of. "ms" is not that of "m"."""
    word = word.casefold()
    stems = {word.removesuffix("s"), re.sub("(?<=[hosxz])es$", "", word), re.sub("ies$", "y", word)}
    return {word} | {stem for stem in stems if len(stem) > 1}


def _same_part(one: str, other: str) -> bool:
    if one == other:
        return True
    if one.casefold() == other.casefold():
        return not _case_changes_unit(one, other)
    if _singulars(one) & _singulars(other) or _units(one) & _units(other):
        return True
    return _abbreviates(one, other) or _abbreviates(other, one)


def _case_changes_unit(one: str, other: str) -> bool:
    """Of two spellings that differ only in letter case: "mW" is not "MW", and "Mb" is not "MB". But "CM" is "cm"."""
    if not 2 <= len(one) <= 3 or not {one[0], other[0]} <= _sympy_units().prefixes.PREFIXES.keys():
        return False
    if one[1:] == other[1:]:
        return bool(_named(one[1:]))
    return len(one) == 2 and one[0] == other[0] and one[0].isupper() and not _named(one.casefold())


def _abbreviates(short: str, unit: str) -> bool:
    """Whether it is the first three letters of a unit's name, or the first and the last: "min", "hrs".

    The first two will do if no other unit begins with them: "in".
    """
    name, letters = unit.casefold().removesuffix("s"), short.casefold().removesuffix("s")
    if len(name) <= 3 or letters not in (name[:2], name[:3], name[0] + name[-1]) or _units(short) or not _units(unit):
        return False
    if letters == name[:2]:
        return all(_named(known) <= _units(unit) for known in dir(_sympy_units()) if known.startswith(letters))
    return True


@lru_cache(maxsize=1024)
def _units(word: str) -> frozenset[object]:
    """The unit of this name, so that "ft" is "feet", "metres" are "meters", and "kW" is "kilowatts"."""
    names = {word} if len(word) == 1 else {word} | {re.sub("tre$", "ter", name) for name in _singulars(word)}
    found = {unit for name in names for unit in _named(name)}
    if found:
        return frozenset(found)
    for symbol, prefix in _sympy_units().prefixes.PREFIXES.items():
        full = str(prefix.name)
        stems = {name.removeprefix(full) for name in names if name.startswith(full)}
        if len(word) <= 3 and word.startswith(symbol):
            stems.add(word.removeprefix(symbol))
        found |= {(full, unit) for stem in stems for unit in _named(stem)}
    return frozenset(found)


def _named(name: str) -> set[object]:
    unit = getattr(_sympy_units(), name, None)
    return {unit} if isinstance(unit, _sympy_units().Quantity) else set()


def _sympy_units() -> ModuleType:
    return import_module("sympy.physics.units")  # which takes a while, and few answers need
