"""Two reward functions. Each gets a list with one entry per completion for every argument that it names."""

import re


def names_it(completions: list[str], opposite: list[str], **_: object) -> list[float]:
    """`opposite` is a column of the data."""
    return [float(word in _words(text)) for text, word in zip(completions, opposite, strict=True)]


def brevity(completions: list[str], **_: object) -> list[float]:
    return [1 / len(words) if (words := _words(text)) else 0.0 for text in completions]


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())
