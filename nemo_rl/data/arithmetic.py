"""The built-in task, which a job trains on if it is given no data: sums of two numbers from 1 to 49.

Config classes import the defaults here, so this module must use only the standard library.
"""

import random
from itertools import combinations_with_replacement
from typing import Any

HELD_OUT = 128  # the number of validation rows
# Enough tokens to restate the sum and answer it.
MAX_NEW_TOKENS = 16
# Enough steps to learn the form of a solution, in two minutes on a laptop.
SFT_STEPS = 10
PAIR_STEPS = 15


def arithmetic(validation: bool) -> list[dict[str, Any]]:
    """Return the rows of the built-in task, which asks for the sum of two numbers from 1 to 49.

    Args:
        validation: True gives the 128 validation rows, and False the training rows. No pair of numbers is in both, in
            either order.

    Returns:
        Dicts with a `question` ("What is 2 + 3?"), a `solution` ("2 + 3 = 5") and an `answer` ("5").
    """
    generator = random.Random(0)
    pairs = list(combinations_with_replacement(range(1, 50), 2))
    generator.shuffle(pairs)
    rows = []
    for pair in pairs[:HELD_OUT] if validation else pairs[HELD_OUT:]:
        first, second = generator.sample(pair, 2)
        terms = f"{first} + {second}"
        total = first + second
        rows.append({"question": f"What is {terms}?", "solution": f"{terms} = {total}", "answer": str(total)})
    return rows


def arithmetic_pairs(validation: bool) -> list[dict[str, Any]]:
    """Make the same sums as preference pairs.

    The rejected answer is a wrong sum, the two numbers side by side, or the question restated with no result.
    """
    generator = random.Random(0)
    pairs = []
    for row in arithmetic(validation):
        first, _, second, _, total = row["solution"].split()
        wrong_total = int(total) + generator.randint(10, 50)
        wrong_result = generator.choice([str(wrong_total), f"{first}{second}", f"{second} + {first}"])
        rejected = f"{first} + {second} = {wrong_result}"
        pairs.append({"question": row["question"], "chosen": row["solution"], "rejected": rejected})
    return pairs
