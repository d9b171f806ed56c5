"""Rewards for completions of the form `<think> ... </think> <answer> ... </answer>`.

They stand in for the reward functions of NeMo RL's recipes with images, and configs that `nemo-rl import` has written
name them. The gold answer is in the column `answer`, `solution` or `output`, and may be between tags itself.
"""

from collections.abc import Sequence
from typing import Any

GOLD_COLUMNS = ("answer", "solution", "output")

type Completions = Sequence[str | list[dict[str, Any]]]
type Column = Sequence[Any]


def tag_format(completions: Completions) -> list[float]:
    """0.25 for a pair of `think` tags, and 0.75 for a pair of `answer` tags."""
    return [
        0.25 * (between_tags(text, "think") is not None) + 0.75 * (between_tags(text, "answer") is not None)
        for text in map(_text_of, completions)
    ]


def exact_answer(
    completions: Completions, answer: Column = (), solution: Column = (), output: Column = ()
) -> list[bool]:
    """Whether the tagged answer has the letters and digits of the gold answer, in any case."""

    def normalised(text: str) -> str:
        return "".join(filter(str.isalnum, text)).lower()

    gold = normalised(_gold(answer, solution, output))
    return [given is not None and normalised(given) == gold for given in _tagged_answers(completions)]


def math_answer(
    completions: Completions, answer: Column = (), solution: Column = (), output: Column = ()
) -> list[bool]:
    """Whether the math grader finds the tagged answer equal to the gold answer."""
    from nemo_rl.envs.math.grader import is_correct  # SymPy loads slowly

    gold = _gold(answer, solution, output)
    return [
        given is not None and is_correct(f"<answer>{given}</answer>", gold) for given in _tagged_answers(completions)
    ]


def between_tags(text: str, tag: str) -> str | None:
    """The text from the first opening tag to the last closing one. None if there is no such pair."""
    inside, closing, _ = text.partition(f"<{tag}>")[2].rpartition(f"</{tag}>")
    return inside if closing else None


def _text_of(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _tagged_answers(completions: Completions) -> list[str | None]:
    return [between_tags(_text_of(completion), "answer") for completion in completions]


def _gold(*columns: Column) -> str:
    """The gold answer of a group, from the first column that has one."""
    values = [str(column[0]) for column in columns if column and column[0] is not None]
    if not values:
        raise ValueError(f"the row has no gold answer in any of the columns {', '.join(GOLD_COLUMNS)}")
    return (between_tags(values[0], "answer") or values[0]).strip()
