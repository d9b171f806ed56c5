"""What checksums add to a save: `uv run benchmarks/checksums.py [key=value ...]`, with SFT's keys.

One rank saves the default model with Adam's state, as in a run. The time inside the checksums is set against the rest.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from nemo_rl.base import checksums
from nemo_rl.checkpoint.folder import STATE, Record, seal, staged
from nemo_rl.compose import compose
from nemo_rl.config import SFTJob
from nemo_rl.policy.backends import build_worker

ROUNDS = 7


def main() -> None:
    worker, of_files, spent = build_worker(compose(SFTJob, sys.argv[1:]).policy), checksums.of_files, []
    worker.step(1)

    def timed(*arguments: Any) -> dict[str, str]:
        start = time.perf_counter()
        result = of_files(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    shares = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory(dir=".") as folder, patch.object(checksums, "of_files", timed):
            spent.clear()
            start = time.perf_counter()
            with staged(Path(folder), 1) as partial:
                written = {f"{STATE}/{name}": own for name, own in worker.save(str(partial / STATE)).items()}
                seal(partial, Record(1, "sft", {}, {}, "", "", 0, 0, 0, "", ""), written)
            rest = time.perf_counter() - start - sum(spent)
            shares.append(sum(spent) / rest)
            print(f"save {rest:.2f} s, checksums {sum(spent):.2f} s: {shares[-1]:.1%}")
    print(f"Checksums add {median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%}).")


if __name__ == "__main__":
    main()
