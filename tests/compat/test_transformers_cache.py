import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from nemo_rl.compat.transformers_cache import SPARE_TOKENS, grow_in_place


def caches():
    both, start = (DynamicCache(), DynamicCache()), torch.randn(3, 2, 5, 4)
    for cache in both:
        cache.update(start, start[..., :3], 0)
    grow_in_place(both[0])
    return both


def test_it_holds_what_transformers_own_layer_does_through_forks_and_cuts():
    torch.manual_seed(0)
    ours, theirs = caches()
    for step in range(5 * SPARE_TOKENS):
        rows, heads = len(ours.layers[0].keys), 2
        new = torch.randn(rows, heads, 1 + (step % 11 == 0) * 2 * SPARE_TOKENS, 4)
        order = torch.randint(rows, (1 + step % 4,))
        for cache in (ours, theirs):
            cache.update(new, new[..., :3], 0)
            if step % 3 == 0:
                cache.reorder_cache(order)
            if step % 7 == 0:
                cache.crop(-1)
        assert torch.equal(ours.layers[0].keys, theirs.layers[0].keys)
        assert torch.equal(ours.layers[0].values, theirs.layers[0].values)


def test_earlier_keys_are_copied_once_for_many_tokens():
    cache, new = caches()[0], torch.randn(3, 2, 1, 4)
    held = [cache.update(new, new[..., :3], 0)[0] for _ in range(2 * SPARE_TOKENS)]
    assert len({keys.data_ptr() for keys in held}) == 2


def test_transformers_still_copies_all_keys_for_each_token():
    """Otherwise `GrowingLayer` is no longer needed."""
    cache = caches()[1]
    new = torch.randn(3, 2, 1, 4)
    held = [cache.update(new, new[..., :3], 0)[0] for _ in range(4)]
    assert len({keys.data_ptr() for keys in held}) == 4


def test_a_sliding_layer_has_the_attributes_that_joining_and_shortening_edit():
    layer = DynamicSlidingWindowLayer(sliding_window=4)
    layer.update(torch.randn(1, 2, 6, 4), torch.randn(1, 2, 6, 4))
    assert layer.is_sliding and layer.cumulative_length == 6
    assert layer.keys.shape[2] == layer.sliding_window - 1
