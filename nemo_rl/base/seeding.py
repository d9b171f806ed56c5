"""Seeding the random generators that users' rewards, episodes and processors draw from.

What the user's code draws must depend neither on the process that it runs in, nor on whether the run was resumed.
NumPy and torch are not imported at the top, so that a reward process starts quickly.
"""

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def seed_global_generators(seed: int, seed_gpus: bool = True) -> None:
    """Seed the global generators of Python, and those of NumPy and torch if they have been imported."""
    random.seed(seed)
    numpy = sys.modules.get("numpy")
    if numpy:
        numpy.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch and seed_gpus:
        torch.manual_seed(seed)
    elif torch:
        torch.default_generator.manual_seed(seed)


@contextmanager
def restoring_global_generators() -> Iterator[None]:
    """After the block, the global CPU generators of Python, NumPy and torch go on as if it had not run."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        numpy = sys.modules.get("numpy")
        if numpy:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        torch = sys.modules.get("torch")
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def existing_generators() -> list[Any]:
    """Find all generator objects in this process, such as a global `rng = random.Random()` in the user's file.

    Every episode's process is a fork of one parent. Unless it is reseeded, such a generator gives every episode the
    same numbers.
    """
    import numpy as np

    generator_types = (random.Random, np.random.RandomState, np.random.Generator)
    return [candidate for candidate in gc.get_objects() if type(candidate) in generator_types]


def reseed(generators: list[Any], seed: int) -> None:
    """Seed each generator from `seed` and the generator's next number, so that two generators stay independent."""
    import numpy as np

    for generator in generators:
        mixed_seed = np.random.SeedSequence([seed, int(generator.random() * 2**53)])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(mixed_seed).state
        else:
            generator.seed(int(mixed_seed.generate_state(1)[0]))
