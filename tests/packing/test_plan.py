import random
from math import prod

import numpy as np
import pytest

from nemo_rl.errors import UserError
from nemo_rl.packing.bins import PACKERS
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import KEYS_PER_TOKEN, Dynamic, Fixed, FlopsModel, Packed, plan
from tests.support.batches import groups, random_batch, strangers, supervised

FLOPS = FlopsModel(per_token=100, per_pair=1, per_target=20)


def imbalance(planned):
    return max(planned.shard_flops) / np.mean(planned.shard_flops)


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_the_invariants_hold_for_random_batches(first_seed):
    for seed in range(first_seed, first_seed + 100):
        rng, batch = random.Random(seed), random_batch(seed)
        budget, alignment = rng.choice([40, 47, 64, 200]), rng.choice([1, 4, 8])
        packed = Packed(budget, alignment, rng.choice(list(PACKERS)), share_prefixes=rng.random() < 0.8)
        mode = rng.choice([packed, packed, packed, Dynamic(budget, alignment), Fixed(3)])
        ranks = rng.choice([1, 2, 3, 8])
        planned = plan(batch, mode, FLOPS, ranks)

        assert planned == plan(batch, mode, FLOPS, ranks)
        taken = sorted(sequence for microbatch in planned.microbatches for sequence in microbatch.sequences)
        assert taken == [sequence for sequence, count in enumerate(batch.target_counts) if count]
        assert len(planned.shards) == ranks
        for rank in planned.shards:
            assert len(rank) == len(planned.shards[0])
            sizes = {len(microbatch.sequences) for microbatch in rank}
            assert 0 not in sizes or sizes <= {0, 1}
        for microbatch in planned.microbatches:
            layout = lay_out(batch.select(microbatch.sequences), microbatch)
            assert layout.tokens.shape == microbatch.shape
            assert (layout.tokens == 0).sum() == microbatch.padding
            if isinstance(mode, Fixed):
                assert microbatch.shape[0] <= 3
            else:
                assert prod(microbatch.shape) <= budget
                assert microbatch.shape[1] % alignment == 0
            if microbatch.packed:
                assert sum(layout.segments.key_lengths) - microbatch.padding <= KEYS_PER_TOKEN * budget


def test_the_budget_counts_alignment_padding():
    assert len(plan(strangers(*[6] * 5), Packed(10), FLOPS).microbatches) == 5
    for mode in (Packed, Dynamic):
        with pytest.raises(UserError, match="11 tokens does not fit the microbatch budget of 10"):
            plan(strangers(11), mode(10), FLOPS)
        with pytest.raises(UserError, match=r"9 tokens \(12 once aligned to 4\).*at least 12"):
            plan(strangers(9), mode(10, alignment=4), FLOPS)


def test_a_system_prompt_and_each_groups_prompt_are_computed_once():
    batch = groups(count=3, size=4, prompt=10, completion=6, system=20)
    assert plan(batch, Packed(1000), FLOPS).computed_tokens == 20 + 3 * 10 + 12 * 5
    assert plan(batch, Packed(1000, share_prefixes=False), FLOPS).computed_tokens == 12 * 35


def test_groups_stay_whole_while_they_fit():
    planned = plan(groups(count=6, size=4, prompt=10, completion=6, system=20), Packed(85), FLOPS)
    assert [microbatch.shape for microbatch in planned.microbatches] == [(1, 20 + 2 * 30)] * 3


def test_a_group_over_the_budget_is_split_and_its_prompt_repeated():
    planned = plan(groups(count=1, size=8, prompt=20, completion=6), Packed(40), FLOPS)
    assert [microbatch.shape for microbatch in planned.microbatches] == [(1, 20 + 4 * 5)] * 2


def test_gathered_keys_limit_a_group_with_a_long_prompt():
    planned = plan(groups(count=1, size=32, prompt=90, completion=2), Packed(200), FLOPS)
    largest = max(len(microbatch.sequences) for microbatch in planned.microbatches)
    assert 0.8 * KEYS_PER_TOKEN * 200 < largest * 91 <= KEYS_PER_TOKEN * 200


def test_a_very_short_common_run_is_not_shared():
    (microbatch,) = plan(supervised([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]]), Packed(10), FLOPS).microbatches
    assert microbatch.shared == [0, 0]


def test_ranks_are_balanced_by_flops_not_tokens():
    batch = strangers(400, *[40] * 20)
    by_tokens = plan(batch, Packed(1000), FlopsModel(), shards=2)
    by_flops = plan(batch, Packed(1000), FlopsModel(per_token=100, per_pair=0.7), shards=2)
    assert [rank[0].shape[1] for rank in by_tokens.shards] == [600, 600]
    assert [rank[0].shape[1] for rank in by_flops.shards] == [400, 800]


@pytest.mark.parametrize("system", [0, 30])
def test_a_long_tailed_mix_is_balanced_within_three_per_cent(system):
    lengths = np.random.default_rng(0).lognormal(4, 1, 1000).clip(2, 500).astype(int)
    batch = supervised([[0] * system + [index + 1] * length for index, length in enumerate(lengths)])
    assert imbalance(plan(batch, Packed(1024), FLOPS, shards=16)) < 1.03


@pytest.mark.parametrize(("count", "ranks", "prompts_computed"), [(4, 4, 4), (2, 4, 4), (3, 2, 4)])
def test_balancing_repeats_no_more_prompts_than_it_must(count, ranks, prompts_computed):
    planned = plan(groups(count, size=8, prompt=20, completion=21), Packed(1000), FLOPS, ranks)
    assert planned.computed_tokens == prompts_computed * 20 + count * 8 * 20
    assert imbalance(planned) < 1.01


def test_dynamic_batches_hold_rows_of_similar_length():
    planned = plan(strangers(3, 10, 4, 9, 3, 4), Dynamic(20), FLOPS)
    assert [microbatch.shape for microbatch in planned.microbatches] == [(2, 10), (4, 4)]


def test_a_batch_without_targets_costs_nothing():
    assert plan(strangers(0, 0), Packed(10), FLOPS, shards=2).shards == [[], []]
