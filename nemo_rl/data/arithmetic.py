"""The built-in task: sums of two numbers from 1 to 49."""

import random
from itertools import combinations_with_replacement
from typing import Any

HELD_OUT = 128
# Enough to restate the sum and answer it.
MAX_NEW_TOKENS = 16
# Enough to learn the form of a solution, in two minutes on a laptop.
SFT_STEPS = 10


def arithmetic(validation: bool) -> list[dict[str, Any]]:
    """Make the training or validation rows. No pair of numbers is in both, in either order."""
    shuffler = random.Random(0)
    pairs = list(combinations_with_replacement(range(1, 50), 2))
    shuffler.shuffle(pairs)
    sums = [shuffler.sample(pair, 2) for pair in (pairs[:HELD_OUT] if validation else pairs[HELD_OUT:])]
    return [
        {"question": f"What is {a} + {b}?", "solution": f"{a} + {b} = {a + b}", "answer": str(a + b)} for a, b in sums
    ]
