"""A simulation: plan long-tailed lengths for 64 ranks, and count each rank's FLOPs and traffic. Nothing is trained.

uv run benchmarks/balance.py
"""

import numpy as np
import torch
from transformers import LlamaConfig

from nemo_rl.batch import Batch
from nemo_rl.nn.pretrained import flops_model
from nemo_rl.packing.layout import split_rows
from nemo_rl.packing.plan import Plan, plan
from nemo_rl.policy.batching import packed_modes
from nemo_rl.policy.config import PolicyConfig

RANKS = 64
CONTEXT = 8  # the largest context-parallel group
PER_RANK = 8192  # tokens in a microbatch
SEEDS = 5
FLOPS = flops_model(LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256))  # Llama 3 8B


def batch_of(lengths: np.ndarray) -> Batch:
    """Sequences of these lengths, in which every token but the first is a target."""
    offsets = torch.tensor([0, *lengths.cumsum()])
    mask = torch.ones(int(offsets[-1]), dtype=torch.bool)
    mask[offsets[:-1]] = False
    return Batch(torch.zeros(len(mask), dtype=torch.long), mask, offsets)


def rank_flops(planned: Plan, batch: Batch) -> np.ndarray:
    """Each rank's FLOPs, from the rows that it really gets and not from the planner's even split of a microbatch."""
    totals = np.zeros(RANKS)
    for rank, microbatches in enumerate(planned.shards):
        for microbatch in microbatches:
            segments = [*batch.fed_lengths[microbatch.sequences].tolist(), microbatch.padding]
            for piece in split_rows(segments, segments, microbatch.context)[rank % microbatch.context]:
                totals[rank] += FLOPS.of_length(np.array(piece.stop)) - FLOPS.of_length(np.array(piece.start))
                totals[rank] += FLOPS.per_target * (piece.stop - piece.start)
    return totals


def main() -> None:
    for count in (256, 2048):
        for scheduler in ("dp_balanced", "dynamic_cp"):
            packing = {"scheduler": scheduler, "max_seqlen_per_dp_cp_rank": PER_RANK}
            settings = {"sequence_packing": packing, "dtensor_cfg": {"context_parallel_size": CONTEXT}}
            modes = packed_modes(PolicyConfig.model_validate({"model_name": "none", **settings}), True, False)
            over_mean, over_bound, received = [], [], []
            for seed in range(SEEDS):
                lengths = np.random.default_rng(seed).lognormal(np.log(2000), 1.2, count)
                batch = batch_of(lengths.clip(16, CONTEXT * PER_RANK).astype(int))
                planned = plan(batch, modes, FLOPS, RANKS)
                fed = batch.fed_lengths.numpy()
                flops = rank_flops(planned, batch)
                groups = np.array([min(size for size in modes if size * PER_RANK >= length) for length in fed])
                # No plan beats the costliest sequence on the smallest group that holds it.
                bound = ((FLOPS.of_length(fed) + FLOPS.per_target * fed) / groups).max()
                over_mean.append(flops.max() / flops.mean() - 1)
                over_bound.append(flops.max() / max(flops.mean(), bound) - 1)
                received.append(sum(mb.shape[1] * (mb.context - 1) for mb in planned.microbatches) / fed.sum())
            print(
                f"{count} sequences, {scheduler}: at worst the slowest rank is {max(over_mean):.1%} over the mean and "
                f"{max(over_bound):.1%} over the bound; {np.mean(received):.2f} copies of each key are sent"
            )


if __name__ == "__main__":
    main()
