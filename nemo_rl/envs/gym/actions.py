"""Reading an action from the model's turn, and telling the model how to write one."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from nemo_rl.errors import UserError

MAX_NUMBERS = 64  # in one action
_MAX_LISTED_ACTIONS = 10  # more are given as a range
_MAX_LISTED_CHARACTERS = 100  # a larger character set is not spelled out
# The ways in which a turn may set its action apart from other text. The line after "Action:" may have further marks.
_MARKED_ACTION = re.compile(
    r"<action>([^<]*)</action>|\\boxed\{([^{}]*)\}|\baction[*_]{0,2} ?:[\s*_]*(?=([^\n]{0,4000}))", re.IGNORECASE
)
# Where the explanation of a marked action begins: a new sentence, a remark in brackets or after a dash, or a reason.
_EXPLANATION = re.compile(
    r"(?:[.!][*_`]{0,2} | \(| [-\u2013\u2014] )(?!or\b)(?=[a-z])| (?:because|since|as|so|which|to(?= [a-z]))\b",
    re.IGNORECASE,
)
_MAX_EXPLANATION_STARTS = 3  # that are tried. The first may be a part of the action, as in "go to the left"
# Words that may stand before an action, if nothing follows it.
_LEAD_IN = re.compile(
    r"^(?:I (?:will )?(?:choose (?:action )?|(?=go |move ))|(?:my|the) (?:next )?(?:action|answer) is )", re.IGNORECASE
)
_DECORATION = " \t\r\n*_`'\"$[]()"
_SEPARATORS = re.compile(r"[\s,;\[\]()]+")
_NUMBER = re.compile(r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,3})?", re.ASCII)
_NUMBER_AND_NAME = re.compile(r"(-?\d{1,30})[\s:.,()=-]+(\D+)", re.ASCII)
_WORD = re.compile(r"[^\W_]+")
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
        found = map(self._leading_action, marked) if marked else [self._bare_action(text)]
        actions = {numbers for numbers in found if numbers is not None}
        if len(actions) != 1:
            raise UnreadableAction("There are several different actions" if actions else "It is not one action")
        return _assembled(self.space, iter(actions.pop()))

    def _leading_action(self, span: str) -> tuple[Any, ...] | None:
        """The numbers of the action with which a marked span begins, if only an explanation follows it."""
        ends = [explanation.start() for explanation in islice(_EXPLANATION.finditer(span), _MAX_EXPLANATION_STARTS)]
        for end in [len(span), *ends]:
            if (numbers := self._bare_action(span[:end])) is not None:
                return numbers
        return None

    def _bare_action(self, text: str) -> tuple[Any, ...] | None:
        """The numbers of a text that is an action and no more. Raises `UnreadableAction` if one is out of bounds."""
        text = _LEAD_IN.sub("", text.lstrip(_DECORATION)).rstrip(_DECORATION + ".,!").lstrip(_DECORATION)
        if (named := self._named_action(text)) is not None:
            return (named,)
        words = _SEPARATORS.split(text)
        if len(words) != len(self.slots) or not all(map(_NUMBER.fullmatch, words)):
            return None
        return tuple(slot.read(word) for slot, word in zip(self.slots, words, strict=True))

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
