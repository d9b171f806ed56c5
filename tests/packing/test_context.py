import random

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.packing.layout import context_parallel_part, lay_out, split_rows
from nemo_rl.packing.plan import FlopsModel, plan
from nemo_rl.policy.batching import dynamic_modes, fixed_modes, packed_modes
from nemo_rl.policy.config import PolicyConfig
from tests.support import tiny
from tests.support.combinations import pairwise
from tests.support.layouts import parse

FLOPS = FlopsModel(100, 1, 10)


def policy(layout, per_rank, longest):
    return PolicyConfig(model_name="none", max_total_sequence_length=longest, **parse(layout, per_rank)[1])


@pytest.mark.parametrize(
    ("tensor", "context", "fp8"), pairwise(["", "tp2", "tp2 sp", "tp3 sp"], [1, 2, 3, 4], ["", "fp8"])
)
def test_the_planned_size_is_laid_out_and_splits_and_merges_without_loss(tensor, context, fp8):
    config = policy(f"dtensor {tensor} cp{context} {fp8}", 48 if "tp3" in tensor else 64, 34)
    per_shard = (16 if fp8 else 1) * (int(tensor[2]) if "sp" in tensor or (fp8 and tensor) else 1)
    sequences = [tiny.tokens(length + 1, length % 5) for length in range(1, 34)]  # some share a prefix
    whole = Batch.from_sequences(sequences, [[1] * len(sequence) for sequence in sequences])
    modes = packed_modes(config, True, True), dynamic_modes(config, True, None), fixed_modes(config)
    for batch, mode in [*((whole, mode) for mode in modes), *((whole.select([n]), modes[0]) for n in range(33))]:
        for microbatch in plan(batch, mode, FLOPS, context).microbatches:
            part = batch.select(microbatch.sequences)
            layout = lay_out(part, microbatch, flat=True)
            shards = [context_parallel_part(layout, context, shard) for shard in range(context)]
            (width,) = {shard.tokens.numel() for shard in shards}
            assert width * context == microbatch.shape[0] * microbatch.shape[1] and width % per_shard == 0
            if microbatch.packed:
                assert microbatch.padding < per_shard * context  # the pack is padded, not each sequence

            # From each target, its keys lead back to exactly the tokens before it.
            gathered, found = torch.cat([shard.tokens[0] for shard in shards]), {}
            for shard in shards:
                segments, slots = (
                    shard.segments,
                    range(part.num_targets) if shard.targets is None else shard.targets.tolist(),
                )
                keys = gathered if segments.key_rows is None else gathered[segments.key_rows]
                for slot, row, label in zip(slots, shard.sources.tolist(), shard.labels.tolist(), strict=True):
                    n = int(torch.searchsorted(segments.query_offsets, row, right=True))
                    seen = keys[
                        segments.key_offsets[n - 1] : segments.key_offsets[n] - (segments.query_offsets[n] - row - 1)
                    ]
                    assert slot not in found and shard.positions[0, row] == len(seen) - 1
                    found[slot] = [*seen.tolist(), label]
            tokens = [part.select([n]).tokens.tolist() for n in range(len(part))]
            assert [found[slot] for slot in sorted(found)] == [t[:n] for t in tokens for n in range(2, len(t) + 1)]


def test_shards_share_the_attention_of_a_lopsided_pack_evenly():
    lengths = [20_001, 7_000, 3_000, *[250] * 11, 17]
    pairs = [sum(p.stop**2 - p.start**2 for p in pieces) for pieces in split_rows(lengths, lengths, 8)]
    assert max(pairs) < 1.02 * min(pairs)


@pytest.mark.parametrize("seed", range(30))
def test_dynamic_cp_keeps_the_planners_invariants(seed):
    chance = random.Random(seed)
    largest, per_rank = chance.choice([2, 4, 6, 8]), chance.choice([8, 20])
    config, shards = (
        policy(f"dtensor cp{largest} dynamic", per_rank, largest * per_rank),
        largest * chance.randint(1, 3),
    )
    lengths = [min(largest * per_rank, 2 + int(chance.lognormvariate(2, 1))) for _ in range(chance.randint(1, 60))]
    sequences = [tiny.tokens(length, chance.randrange(9)) for length in lengths]
    batch = Batch.from_sequences(sequences, [[1] * length for length in lengths])
    planned = plan(batch, packed_modes(config, True, True), FLOPS, shards)

    assert sorted(n for microbatch in planned.microbatches for n in microbatch.sequences) == [*range(len(lengths))]
    for turn in zip(*planned.shards, strict=True):
        for shard, microbatch in enumerate(turn):
            size, longest = microbatch.context, max((lengths[n] - 1 for n in microbatch.sequences), default=0)
            assert all(other is microbatch for other in turn[shard - shard % size :][:size])
            assert microbatch.shape[1] <= size * per_rank and microbatch.shape[1] % size == 0
            assert size == min(s for s in config.parallelism.context_sizes if longest <= s * per_rank)
