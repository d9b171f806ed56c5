"""Writing a model's weights as transformers stores them, with one tensor in memory at a time."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from nemo_rl.checkpoint.trained_model import LazyModel
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import StoredTensor, buckets, write_file


def write_shards(
    lazy: LazyModel, copied: Mapping[str, StoredTensor], folder: Path, dtype: torch.dtype, limit: int
) -> None:
    """Write the model's tensors, and then the `copied` ones. A shard has at most `limit` bytes, or one tensor."""
    model, tensors = lazy.model, pretrained.named_weights(lazy.model, remove_duplicate=False)
    # A tied tensor is read under its first name, and stored under the one that transformers ties the others to.
    first = {own: name for name, own in pretrained.named_weights(model).items()}
    kept = {own: name for name, own in reversed(tensors.items()) if name not in model.all_tied_weights_keys}
    names = [kept.get(own, name) for own, name in first.items() if name not in (model._keys_to_ignore_on_save or ())]

    def as_stored(group: Sequence[str], read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        def value(like: Tensor) -> Tensor:
            # Buffers keep their precision, as they do in training.
            return read(first[like]).to(dtype if isinstance(like, nn.Parameter) else like.dtype)

        def published(key: str, own: Tensor) -> Tensor:
            # transformers tells by its shape which way round a tensor is.
            return pretrained.as_published(model.config, key, own) if len({*own.shape[1:]}) > 1 else own

        stored = revert_weight_conversion(model, {name: value(tensors[name]) for name in group})
        return ((key, published(key, stored.pop(key))) for key in list(stored))

    def unread(name: str) -> Tensor:
        return torch.empty_like(tensors[name], device="meta")

    groups: dict[str, list[str]] = {}  # the tensors that the files join in one
    for name in names:
        groups.setdefault(next(as_stored([name], unread))[0], []).append(name)
    shapes = dict(chain.from_iterable(as_stored(group, unread) for group in groups.values()))
    copied = {name: stored for name, stored in copied.items() if name not in shapes}  # a reward model's head is trained
    shapes |= {name: torch.empty(stored.shape, dtype=stored.dtype, device="meta") for name, stored in copied.items()}
    shards = list(buckets(shapes.items(), limit))
    values = chain(
        map(itemgetter(1), chain.from_iterable(as_stored(group, lazy.read) for group in groups.values())),
        (stored.whole() for stored in copied.values()),
    )
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, listing in zip(files if files[1:] else ["model.safetensors"], shards, strict=True):
        write_file(folder / file, listing, islice(values, len(listing)), {"format": "pt"})
    if files[1:]:
        index = {
            "metadata": {"total_size": sum(own.nbytes for listing in shards for own in listing.values())},
            "weight_map": {name: file for file, listing in zip(files, shards, strict=True) for name in listing},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
