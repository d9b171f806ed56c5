import torch
from transformers import DynamicCache

from nemo_rl.generation.growing_cache import ROOM, let_grow


def caches():
    both, start = (DynamicCache(), DynamicCache()), torch.randn(3, 2, 5, 4)
    for cache in both:
        cache.update(start, start[..., :3], 0)
    let_grow(both[0])
    return both


def test_it_holds_what_transformers_own_layer_does_through_forks_and_cuts():
    torch.manual_seed(0)
    ours, theirs = caches()
    for step in range(5 * ROOM):
        rows, heads = len(ours.layers[0].keys), 2
        new = torch.randn(rows, heads, 1 + (step % 11 == 0) * 2 * ROOM, 4)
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
    held = [cache.update(new, new[..., :3], 0)[0] for _ in range(2 * ROOM)]
    assert len({own.data_ptr() for own in held}) == 2
