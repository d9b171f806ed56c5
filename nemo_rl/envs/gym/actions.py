"""Reading an action from the model's turn, and telling the model how to write one."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from nemo_rl.errors import UserError

MAX_NUMBERS = 64  # in one action
_MAX_LISTED_ACTIONS = 10  # more are given as a range
_MAX_LISTED_CHARACTERS = 100  # a larger character set is not spelled out
# The ways in which a turn may set its action apart from other text.
_MARKED_ACTION = re.compile(
    r"<action>([^<]*)</action>|\\boxed\{([^{}]*)\}|\baction[*_]{0,2} ?:[\s*_]*([^\n]*)", re.IGNORECASE
)
_DECORATION = " \t\r\n*_`'\"$[]()"
_SEPARATORS = re.compile(r"[\s,;\[\]()]+")
_NUMBER = re.compile(r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,3})?", re.ASCII)
_NUMBER_AND_NAME = re.compile(r"(-?\d{1,30})[\s:.,()=-]+(\D+)", re.ASCII)
_WORD = re.compile(r"[^\W_]+")
# For a sentence that announces its action, as in "I choose 2" or "I will go left".
_NUMBER_IN_PROSE = re.compile(r"-?\d+(?:[.,]\d+)*")
_ANNOUNCED_NUMBER = re.compile(
    r"(?i)\b(?:(?:action|answer|choice|move|number)(?: is| will be| would be)?|choose|pick|take)"
    r"[\s:*_`'\"(\[]{1,9}(-?\d{1,9})\b"
)
_ANNOUNCED_WORD = re.compile(r"(?i)\b(?:move|go|choose|pick|take) (?:to the )?(\w+)")
_DOUBT = re.compile(r"(?i)\b(?:not|no|never|avoid|cannot|instead|or|if)\b|n['\u2019]t\b|\?")
_FILLER_WORDS = {"move", "go", "the", "to", "a"}


class UnreadableAction(Exception):
    """The turn has no action of the space. The message is for the model."""


class ActionFormat(Protocol):
    @property
    def instruction(self) -> str:
        """Tells the model how to write an action."""

    def read(self, text: str) -> Any:
        """Return the action in a turn that has no reasoning. Raises `UnreadableAction`."""


def action_format(space: spaces.Space[Any], names: Mapping[int, str]) -> ActionFormat:
    """Return the format of a space's actions. `names` are those of a discrete space's actions, where they are known.

    Raises:
        UserError: The space's actions cannot be written as text.
    """
    if isinstance(space, spaces.Text):
        return _TextFormat(space)
    slots: list[_Slot] = []
    for slot in _slots(space):
        slots.append(slot)
        if len(slots) > MAX_NUMBERS:
            raise UserError(
                f"An action of env.gym has more than {MAX_NUMBERS} numbers, which is too many for a model to write. "
                "Give it a smaller space with a gymnasium.ActionWrapper."
            )
    return _NumberFormat(space, slots, names if isinstance(space, spaces.Discrete) else {})


@dataclass(frozen=True)
class _TextFormat:
    """The whole turn is the action."""

    space: spaces.Text

    @property
    def instruction(self) -> str:
        space = self.space
        sentence = f"Reply with your action alone, as text of at most {space.max_length} characters."
        characters = "".join(sorted(space.character_set))
        is_plain_text = set(map(chr, range(32, 127))) <= space.character_set
        if is_plain_text or len(characters) > _MAX_LISTED_CHARACTERS:
            return sentence
        return f"{sentence} Use only these characters: {characters!r}"

    def read(self, text: str) -> str:
        action, space = text.strip(), self.space
        if not space.min_length <= len(action) <= space.max_length:
            raise UnreadableAction(f"It has {len(action)} characters, and not {space.min_length} to {space.max_length}")
        if others := sorted(set(action) - space.character_set):
            raise UnreadableAction(f"It may not have the character {others[0]!r}")
        return action


@dataclass(frozen=True)
class _Slot:
    """One number of an action."""

    low: Any  # a NumPy scalar, so that a number is compared in the precision of the space
    high: Any
    name: str = ""  # its key, in a Dict space

    @property
    def is_whole(self) -> bool:
        return not isinstance(self.low, np.floating)

    def __str__(self) -> str:
        kind = "a whole number" if self.is_whole else "a number"
        if math.isinf(self.low):
            bounds = "" if math.isinf(self.high) else f" of at most {self.high!s}"
        else:
            bounds = f" of at least {self.low!s}" if math.isinf(self.high) else f" from {self.low!s} to {self.high!s}"
        return f"{kind}{bounds} for {self.name}" if self.name else f"{kind}{bounds}"

    def read(self, word: str) -> Any:
        number: Any = float(word)
        if self.is_whole:
            number = int(word) if word.lstrip("+-").isdecimal() else number
            is_allowed = number % 1 == 0 and int(self.low) <= number <= int(self.high)
        else:
            with np.errstate(over="ignore"):
                number = type(self.low)(number)
            is_allowed = math.isfinite(number) and self.low <= number <= self.high
        if not is_allowed:
            raise UnreadableAction(f"{word} is not {self}")
        return int(number) if self.is_whole else number


@dataclass(frozen=True)
class _NumberFormat:
    """An action is one or more numbers. A turn may have other text too, if that leaves no doubt about the action."""

    space: spaces.Space[Any]
    slots: list[_Slot]
    names: Mapping[int, str]

    @property
    def instruction(self) -> str:
        kinds = list(map(str, self.slots))
        first = self.slots[0]
        if len(kinds) == 1 and first.is_whole and 0 < int(first.high) - int(first.low) < _MAX_LISTED_ACTIONS:
            what = f"{', '.join(map(str, range(int(first.low), int(first.high))))} or {first.high}"
        elif len(kinds) == 1:
            what = kinds[0]
        elif len(set(kinds)) == 1:
            what = f"{len(kinds)} numbers with commas between them, each {kinds[0]}"
        else:
            what = f"{len(kinds)} numbers with commas between them: {', then '.join(kinds)}"
        return (
            f"What is your next action: {what}? Answer with just the {'number' if len(kinds) == 1 else 'numbers'}, or "
            'put "Action:" before your answer.'
        )

    def read(self, text: str) -> Any:
        marked = ["".join(groups) for groups in _MARKED_ACTION.findall(text)]
        candidates = {self._numbers(candidate) for candidate in marked or [text]}
        if len(candidates) > 1:
            raise UnreadableAction("There are several different actions")
        return _assembled(self.space, iter(candidates.pop()))

    def _numbers(self, candidate: str) -> tuple[Any, ...]:
        if inner := _MARKED_ACTION.fullmatch(candidate.strip(_DECORATION + ".")):  # as in Action: \boxed{2}
            candidate = "".join(inner.groups(""))
        candidate = candidate.rstrip(_DECORATION + ".!").lstrip(_DECORATION)
        if (named := self._named_action(candidate)) is not None:
            return (named,)
        words = _SEPARATORS.split(candidate)
        if len(words) != len(self.slots) or not all(map(_NUMBER.fullmatch, words)):
            words = [self._announced_action(candidate)]
        return tuple(slot.read(word) for slot, word in zip(self.slots, words, strict=True))

    def _announced_action(self, prose: str) -> str:
        """The number of a discrete action that the text announces, if it mentions no other action or number."""
        if isinstance(self.space, spaces.Discrete) and not _DOUBT.search(prose):
            named = {word: self._named_action(word) for word in _words(prose)}
            numbers = {word: str(action) for word, action in named.items() if action is not None}
            announced = [numbers[word] for word in _ANNOUNCED_WORD.findall(prose.lower()) if word in numbers]
            announced += _ANNOUNCED_NUMBER.findall(prose)
            mentioned = {*numbers.values(), *_NUMBER_IN_PROSE.findall(prose)}
            if announced and mentioned == {announced[0]}:
                return str(announced[0])
        raise UnreadableAction("It is not one action")

    def _named_action(self, candidate: str) -> int | None:
        """The action that "down", "Move down" or "1: Move down" means. None unless just one name has these words."""
        numbered = _NUMBER_AND_NAME.fullmatch(candidate)
        words = _words(numbered[2] if numbered else candidate)
        if not words or any(map(str.isdecimal, words)):
            return None
        exact = [number for number, name in self.names.items() if words == _words(name)]
        fitting = exact or [number for number, name in self.names.items() if words <= _words(name)]
        if numbered:
            fitting = [number for number in fitting if number == int(numbered[1])]
        return fitting[0] if len(fitting) == 1 and self.space.contains(fitting[0]) else None


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower())) - _FILLER_WORDS


def _slots(space: spaces.Space[Any], name: str = "") -> Iterator[_Slot]:
    """The numbers of a space's action, in the order in which they are written."""
    if isinstance(space, spaces.Discrete):
        yield _Slot(space.start, int(space.start) + int(space.n) - 1, name)
    elif isinstance(space, spaces.MultiDiscrete):
        for start, count in zip(space.start.flat, space.nvec.flat, strict=True):
            yield _Slot(start, int(start) + int(count) - 1, name)
    elif isinstance(space, spaces.MultiBinary):
        yield from (_Slot(0, 1, name) for _ in range(math.prod(space.shape)))
    elif isinstance(space, spaces.Box):
        yield from (_Slot(low, high, name) for low, high in zip(space.low.flat, space.high.flat, strict=True))
    elif isinstance(space, spaces.Tuple):
        for member in space.spaces:
            yield from _slots(member, name)
    elif isinstance(space, spaces.Dict):
        for key, member in space.spaces.items():
            yield from _slots(member, f"{name} {key}".strip())
    else:
        raise UserError(
            f"The actions of env.gym cannot be read from text, because their space has a {type(space).__name__}. The "
            "space must be Text, or else Discrete, MultiDiscrete, MultiBinary, Box, or a Tuple or Dict of those. "
            "Convert it with a gymnasium.ActionWrapper."
        )


def _assembled(space: spaces.Space[Any], numbers: Iterator[Any]) -> Any:
    """Build an action from the numbers of its `_slots`."""
    if isinstance(space, spaces.Discrete):
        return next(numbers)
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(member, numbers) for member in space.spaces)
    if isinstance(space, spaces.Dict):
        return {key: _assembled(member, numbers) for key, member in space.spaces.items()}
    shape = space.shape or ()
    return np.array([next(numbers) for _ in range(math.prod(shape))], space.dtype).reshape(shape)
