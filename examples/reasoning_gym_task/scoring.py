"""reasoning-gym's scorers as reward functions, for the rows of write_rows.py."""

import ast
import json
from functools import cache
from typing import Any

import reasoning_gym  # type: ignore[import-not-found]
from reasoning_gym.utils import extract_answer  # type: ignore[import-not-found]

type Messages = list[dict[str, Any]]


def score(completions: list[Messages], task: list[str], settings: list[str], entry: list[str]) -> list[float]:
    """The library's score, from 0 to 1. Many tasks give partial credit."""
    # One call scores the completions of one row, so each column repeats one value.
    dataset = _dataset(task[0], settings[0])
    scores = []
    for messages in completions:
        library_entry = ast.literal_eval(entry[0])  # a new copy each time, since a scorer may change it
        try:
            scores.append(float(dataset.score_answer(_answer(messages), library_entry)))
        except ValueError:  # the scorer of prime_factorization, for one, raises this if the answer has words
            scores.append(0.0)
    return scores


def solved(completions: list[Messages], task: list[str], settings: list[str], entry: list[str]) -> list[float]:
    """1 for a full score, and otherwise 0."""
    return [float(value >= 1) for value in score(completions, task, settings, entry)]


@cache
def _dataset(task: str, settings: str) -> Any:
    """Some scorers read the task's settings, which the library's `get_score_answer_fn` would leave at the defaults."""
    return reasoning_gym.create_dataset(task, **json.loads(settings))


def _answer(messages: Messages) -> str:
    """The text between the last <answer> tags, which the library's system prompts ask for, or else the whole reply."""
    reply: str = messages[-1]["content"]
    return extract_answer(reply) or reply.strip()
