"""Plan a GRPO step of long sequences for 256 ranks, prefix search included. Nothing is trained.

uv run benchmarks/planning.py
"""

import time
from statistics import median

import numpy as np
import torch
from balance import FLOPS

from nemo_rl.batch import Batch
from nemo_rl.packing.plan import Packed, plan

RANKS = 256
LONGEST = 32_768  # tokens
GROUP = 8  # completions of each prompt
SYSTEM_PROMPT = 512  # tokens that all prompts share


def groups(count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens, mask and offsets of `count` sequences. A prompt and a completion each have up to half the limit."""
    random = np.random.default_rng(0)
    prompts = random.integers(SYSTEM_PROMPT, LONGEST // 2, count // GROUP).repeat(GROUP)
    offsets = np.concatenate([[0], (prompts + random.integers(1, LONGEST // 2, count)).cumsum()])
    tokens, mask = random.integers(100_000, size=offsets[-1]), np.ones(offsets[-1], dtype=bool)
    for index, (start, prompt) in enumerate(zip(offsets[:-1], prompts, strict=True)):
        source, length = (offsets[index - 1], prompt) if index % GROUP else (0, SYSTEM_PROMPT)
        tokens[start : start + length] = tokens[source : source + length]
        mask[start : start + prompt] = False
    return torch.from_numpy(tokens), torch.from_numpy(mask), torch.from_numpy(offsets)


def main() -> None:
    for count in (816, 8192, 81_920):
        columns = groups(count)
        seconds = []
        for _ in range(3):
            batch = Batch(*columns)
            start = time.perf_counter()
            planned = plan(batch, Packed(LONGEST), FLOPS, RANKS)
            seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
        for microbatch in planned.microbatches:
            batch.select(microbatch.sequences)
        print(
            f"{count:,} sequences, {len(batch.tokens):,} tokens: planned in {median(seconds):.2f} s; "
            f"copying out the microbatches takes {time.perf_counter() - start:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
