"""Bins and seconds of each packer on synthetic lengths: `uv run benchmarks/packers.py`."""

import time

import numpy as np

from nemo_rl.packing.bins import PACKERS, pack

COUNT = 100_000


def mixes(count: int, capacity: int) -> dict[str, list[int]]:
    """`count` lengths from each of three distributions, by the distribution's name."""
    random = np.random.default_rng(0)
    shares = {
        "log-normal": random.lognormal(np.log(1 / 8), 0.8, count),
        "uniform": random.uniform(0, 1, count),
        "1/6 to 1/3": random.uniform(1 / 6, 1 / 3, count),
    }
    return {name: (share * capacity).clip(1, capacity).astype(int).tolist() for name, share in shares.items()}


def timed(lengths: list[int], capacity: int, algorithm: str) -> tuple[int, float]:
    """The number of bins, and the seconds that packing took."""
    start = time.perf_counter()
    bins = pack(lengths, capacity, algorithm)
    return len(bins), time.perf_counter() - start


def main() -> None:
    for capacity in (4096, 131_072):
        larger = mixes(10 * COUNT, capacity)
        for name, lengths in mixes(COUNT, capacity).items():
            print(
                f"{COUNT:,} lengths, {name}, capacity {capacity}: the tokens fill {sum(lengths) / capacity:,.0f} bins"
            )
            results = {algorithm: timed(lengths, capacity, algorithm) for algorithm in PACKERS}
            for algorithm, (bins, seconds) in results.items():
                print(f"  {algorithm:32}{bins:8,} bins {seconds:6.2f} s")
            growth = timed(larger[name], capacity, "min_slack")[1] / results["min_slack"][1]
            print(f"  ten times the lengths take min_slack {growth:.1f} times as long")


if __name__ == "__main__":
    main()
