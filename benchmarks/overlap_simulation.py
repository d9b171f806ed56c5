"""A simulation of how generation and training would overlap on GPUs. Nothing is trained or timed.

uv run benchmarks/overlap_simulation.py

The real scheduler admits and takes the groups. The rest is a model of an 8B policy on H100s: a decoding step reads the
weights and the cache, the load is even over the generator's GPUs, and prompts cost nothing. The synchronous run uses
all GPUs for each phase in turn. An asynchronous one updates in flight, and gets the best of the splits.
"""

import numpy as np

from nemo_rl.data.mixture import Mixture
from nemo_rl.data.schedule import Schedule
from nemo_rl.rollouts.buffer import BufferState, StalenessScheduler
from nemo_rl.rollouts.episode import Episode, Group

GPUS, STEPS, PROMPTS, GROUP = 32, 30, 64, 8
MEDIAN_TOKENS, LONGEST = 3000, 32_768
WEIGHT_BYTES, TOKEN_BYTES, CACHE_BYTES, BYTES_A_SECOND = 16e9, 147_456, 55e9, 2.5e12
TRAINED_TOKENS_A_SECOND, REFIT_SECONDS, TICK = 8300, 3.0, 0.5  # 40% of a GPU's FLOPs


class Generator:
    def __init__(self, gpus: int, sigma: float) -> None:
        drawn = np.random.default_rng(0).lognormal(np.log(MEDIAN_TOKENS), sigma, (STEPS * PROMPTS, GROUP))
        self.gpus, self.lengths = gpus, np.minimum(drawn, LONGEST)
        self.sampled, self.under_way = np.zeros_like(drawn), list[int]()

    def tick(self, scheduler: StalenessScheduler) -> None:
        """The oldest requests decode, as many as the cache holds."""
        sampled, lengths = self.sampled[self.under_way], self.lengths[self.under_way]
        cache = (sampled + 1) * (sampled < lengths) * TOKEN_BYTES
        cache *= cache.cumsum().reshape(cache.shape) <= self.gpus * CACHE_BYTES
        sampled += (cache > 0) * TICK * BYTES_A_SECOND / (WEIGHT_BYTES + cache.sum() / self.gpus)
        self.sampled[self.under_way] = sampled
        for position in np.array(self.under_way, int)[(sampled >= lengths).all(1)].tolist():
            self.under_way.remove(position)
            scheduler.finish(position, Group(None, 0, (Episode(),)))  # type: ignore[arg-type]


def seconds_a_step(age: int, generating: int, training: int, sigma: float) -> float:
    scheduler = StalenessScheduler(
        Schedule(Mixture.of_rows(range(STEPS * PROMPTS)), PROMPTS, None, None), age, 0, 0, BufferState()
    )
    generator, ticks = Generator(generating, sigma), 0
    for step in range(1, STEPS + 1):
        generator.under_way += [pending.position for pending in scheduler.admit(step)]
        while not (ready := scheduler.ready(step)) or scheduler.would_strand(ready):
            generator.tick(scheduler)
            ticks += 1
        scheduler.take(ready)
        tokens = generator.lengths[[pending.position for pending in ready]].sum()
        for _ in range(round(tokens / training / TRAINED_TOKENS_A_SECOND / TICK)):
            generator.tick(scheduler)
            ticks += 1
    return ticks * TICK / STEPS + REFIT_SECONDS


if __name__ == "__main__":
    for sigma in (0.3, 0.9):
        print(f"sigma {sigma}: synchronous {(plain := seconds_a_step(0, GPUS, GPUS, sigma)):.0f} s a step")
        for age in (1, 2, 4):
            best, split = min((seconds_a_step(age, gpus, GPUS - gpus, sigma), gpus) for gpus in range(12, GPUS, 4))
            print(f"  age {age}: {best:.0f} s, {plain / best:.2f}x, with {split} GPUs for the generator")
