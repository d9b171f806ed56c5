import random
from itertools import pairwise

import pytest

from nemo_rl.batch import Batch
from nemo_rl.packing.prefixes import MIN_SHARED_TOKENS, PrefixTree


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_every_common_prefix_also_at_the_edges_of_its_chunks(seed):
    rng = random.Random(seed)
    sequences = [rng.choices(range(70_000), k=7000)]
    for _ in range(60):
        kept = rng.choice([0, 128, 256, 512, 2048, 4096, 6144]) + rng.choice([-1, 0, 0, 1])
        sequences.append(rng.choice(sequences)[: max(kept, 1)] + rng.choices([0, 1, 256], k=rng.choice([0, 1, 3000])))
    batch = Batch.from_sequences(
        [[*tokens, 9] for tokens in sequences], [[0] * len(tokens) + [1] for tokens in sequences]
    )
    tree = PrefixTree.of(batch, share_prefixes=True)

    def common(left, right):
        length = next((n for n, (a, b) in enumerate(zip(left, [*right, None], strict=False)) if a != b), len(left))
        return length * (length >= MIN_SHARED_TOKENS)

    assert sorted(tree.sequences) == list(range(len(sequences)))
    assert tree.shared.tolist() == [0, *(common(sequences[a], sequences[b]) for a, b in pairwise(tree.sequences))]
    assert tree.shared.sum() == sum(common(*pair) for pair in pairwise(sorted(sequences)))
