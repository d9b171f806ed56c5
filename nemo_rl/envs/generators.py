"""Random generators that the user's code has made at import, such as a global `rng = random.Random()`.

Each episode's process is a copy of one parent. Left alone, such a generator would give all of them the same numbers.
"""

import gc
import random

import numpy as np

type Generator = random.Random | np.random.RandomState | np.random.Generator


def existing_generators() -> list[Generator]:
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return [candidate for candidate in gc.get_objects() if type(candidate) in kinds]


def reseed(generators: list[Generator], seed: int) -> None:
    """Each one's new stream follows from `seed` and its own next number, so two generators stay independent."""
    for generator in generators:
        mixed = np.random.SeedSequence([seed, int(generator.random() * 2**53)])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(mixed).state
        else:
            generator.seed(int(mixed.generate_state(1)[0]))
