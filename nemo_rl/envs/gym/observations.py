"""Turning what a game shows into the parts of a message: texts and Pillow images."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from nemo_rl.base.image_sources import is_pil_image
from nemo_rl.envs.content import WrongResult

MAX_NUMBERS = 2048  # in one array that is shown as text
_SMALLEST_PICTURE = 16  # in pixels, of each side. A smaller array of bytes is more likely a grid of codes
_ESCAPE = re.compile(r"\x1b\[([0-9;?]*)([A-Za-z])")
_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_EFFECTS = {1: "bold", 4: "underlined", 7: "inverted"}


def observation_parts(observation: Any) -> list[Any]:
    """Text stays as it is, pictures become images, and the rest is written as numbers. Raises `WrongResult`."""
    if isinstance(observation, Mapping):
        lines = [[f"{key}: ", *observation_parts(value), "\n"] for key, value in observation.items()]
        return [part for line in lines for part in line][:-1]
    if is_pil_image(observation):
        return [observation]
    if _is_picture(observation):
        return [picture(observation)]
    return [observation if isinstance(observation, str) else _written(observation)]


def picture(frame: Any) -> Any:
    """Return the Pillow image of an array [height, width, channels]."""
    from PIL import Image  # most games need none

    return frame if is_pil_image(frame) else Image.fromarray(np.asarray(frame))


def colours_in(rendering: str) -> set[str]:
    """The names of the colours that a text rendering uses."""
    return {colour for colour, text in _coloured_runs(rendering) if colour}


def without_escapes(rendering: str, usual_colour: str) -> str:
    """Drop all escape codes. Put text of the `usual_colour` in brackets, and list other coloured text below.

    Names of colours within a grid would shift its columns, and could be taken for its signs.
    """
    plain = ""
    notes = []
    for colour, text in _coloured_runs(rendering):
        if colour and colour == usual_colour:
            text = f"[{text}]"
        elif colour:
            rows = plain.lstrip("\n").split("\n")
            notes.append(f"{colour}: {text!r} in row {len(rows)}, column {len(rows[-1]) + 1}")
        plain += text
    return "\n".join([plain.strip("\n"), *notes])


def _is_picture(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3):
        return False
    return value.shape[2] in (3, 4) and min(value.shape[:2]) >= _SMALLEST_PICTURE


def _written(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        if value.size > MAX_NUMBERS:
            raise WrongResult(
                f"returned an observation of {value.size:,} numbers, and at most {MAX_NUMBERS:,} can be shown. Make it "
                "smaller with a gymnasium.ObservationWrapper, or set env.gym_kwargs.render_mode"
            )
        value = value.tolist()
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 100 else f"{value:.2f}".removesuffix(".00")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_written(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list | tuple):
        has_rows = bool(value) and all(isinstance(member, list) for member in value)
        return "[" + (",\n" if has_rows else ", ").join(map(_written, value)) + "]"
    return str(value)


def _coloured_runs(rendering: str) -> Iterator[tuple[str, str]]:
    """Split a rendering into stretches of one colour, each with the colour's name. Plain text has an empty name."""
    style: dict[str, str] = {}
    pieces = []
    position = 0
    for escape in [*_ESCAPE.finditer(rendering), None]:
        if text := rendering[position : escape.start() if escape else None]:
            names = [style[aspect] for aspect in ("effect", "text", "background") if aspect in style]
            pieces.append((" ".join(names), text))
        if escape:
            position = escape.end()
            if escape[2] == "m":  # other codes move the cursor
                _apply_codes(style, escape[1])
    for colour, run in groupby(pieces, key=lambda piece: piece[0]):
        yield colour, "".join(text for _, text in run)


def _apply_codes(style: dict[str, str], parameters: str) -> None:
    """Update a style by the parameters of one ANSI "select graphic rendition" sequence."""
    codes = (int(code) if code.isdecimal() else 0 for code in parameters.split(";"))
    for code in codes:
        family, digit = divmod(code, 10)
        if code == 0:
            style.clear()
        elif code in _EFFECTS:
            style["effect"] = _EFFECTS[code]
        elif code in (22, 24, 27):
            style.pop("effect", None)
        elif family in (3, 4, 9, 10):
            aspect, prefix = ("text", "") if family in (3, 9) else ("background", "on ")
            if digit < len(_COLOURS):
                style[aspect] = prefix + _COLOURS[digit]
            elif digit == 8:  # 5 and a number of the palette follow, or 2 and three numbers for red, green and blue
                numbers = [next(codes, 0) for _ in range(1 if next(codes, 5) == 5 else 3)]
                style[aspect] = f"{prefix}colour {'/'.join(map(str, numbers))}"
            else:
                style.pop(aspect, None)
