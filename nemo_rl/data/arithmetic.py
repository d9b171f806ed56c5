"""The built-in task: sums of two numbers from 1 to 49."""

import random
from itertools import combinations_with_replacement
from typing import Any

HELD_OUT = 128
# Enough to restate the sum and answer it.
MAX_NEW_TOKENS = 16
# Enough to learn the form of a solution, in two minutes on a laptop.
SFT_STEPS = 10
PAIR_STEPS = 15


def arithmetic(validation: bool) -> list[dict[str, Any]]:
    """Make the training or validation rows. No pair of numbers is in both, in either order."""
    shuffler = random.Random(0)
    pairs = list(combinations_with_replacement(range(1, 50), 2))
    shuffler.shuffle(pairs)
    sums = [shuffler.sample(pair, 2) for pair in (pairs[:HELD_OUT] if validation else pairs[HELD_OUT:])]
    return [
        {"question": f"What is {a} + {b}?", "solution": f"{a} + {b} = {a + b}", "answer": str(a + b)} for a, b in sums
    ]


def arithmetic_pairs(validation: bool) -> list[dict[str, Any]]:
    """The same sums. The rejected answer is a wrong sum, the two numbers side by side, or no result at all."""
    chooser, pairs = random.Random(0), []
    for row in arithmetic(validation):
        a, _, b, _, total = row["solution"].split()
        wrong = int(total) + chooser.randint(10, 50)
        rejected = chooser.choice([f"{a} + {b} = {wrong}", f"{a} + {b} = {a}{b}", f"{a} + {b} = {b} + {a}"])
        pairs.append({"question": row["question"], "chosen": row["solution"], "rejected": rejected})
    return pairs
