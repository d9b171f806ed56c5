"""Wall-clock time of the phases of one step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Timer:
    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start

    def metrics(self, total_seconds: float, tokens_per_rank: float) -> dict[str, float]:
        return {
            **{f"timing/train/{phase}": seconds for phase, seconds in self.seconds.items()},
            "timing/train/total_step_time": total_seconds,
            "performance/tokens_per_sec_per_gpu": tokens_per_rank / total_seconds,
        }
