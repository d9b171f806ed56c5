"""Wall-clock time of the phases of one step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Timer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start

    def metrics(self, tokens_per_rank: float) -> dict[str, float]:
        return {
            **{f"timing/train/{phase}": seconds for phase, seconds in self.seconds.items()},
            "performance/tokens_per_sec_per_gpu": tokens_per_rank / self.seconds["total_step_time"],
        }
