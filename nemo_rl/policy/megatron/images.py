"""Feeding a microbatch's image features into the Megatron worker's model.

A row of features (`nn/vision_tower.py`) is read as several vectors of the hidden size. The first replaces the
placeholder's embedding. Each further one is added to the placeholder's hidden state after the next decoder layer, which
Qwen3-VL calls *deepstack*. Every pipeline stage gets the features, so those layers may be on any stages.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.nn.collectives import RankGroup
from nemo_rl.policy.data_shard import LocalMicrobatch
from nemo_rl.policy.pass_images import PassImages


@dataclass(frozen=True)
class PlacedFeatures:
    """The features of the placeholders among this rank's rows of hidden states."""

    is_placeholder: Tensor  # [rows, 1, 1]
    vectors: tuple[Tensor, ...]  # each is [placeholders, hidden]

    @classmethod
    def of(
        cls, images: PassImages, local: LocalMicrobatch, sequence_group: RankGroup, hidden_size: int
    ) -> "PlacedFeatures":
        """`sequence_group` has the ranks that split the rows under sequence parallelism, or is None."""
        layout = local.layout
        if sequence_group is not None:
            layout = replace(layout, origins=layout.origins.chunk(sequence_group.size(), 1)[sequence_group.rank()])
        is_placeholder, features = images.features(local.batch, layout)
        return cls(is_placeholder.view(-1, 1, 1), features.split(hidden_size, 1))

    def embed(self, embedded: Tensor) -> Tensor:
        """Replace the placeholders' embeddings, in a tensor [rows, 1, hidden]."""
        return embedded.masked_scatter(self.is_placeholder, self.vectors[0])

    def add_after_layer(self, layer: int, hidden: Tensor) -> Tensor:
        """Add any deepstack features to the output of the decoder layer with this index."""
        if layer + 1 >= len(self.vectors):
            return hidden
        return hidden + torch.zeros_like(hidden).masked_scatter(self.is_placeholder, self.vectors[layer + 1])


def add_deepstack_hook(layer: nn.Module, index: int) -> None:
    """Make a decoder layer add the features in its `PackedInputs`. `index` counts from the model's first layer."""

    def add_features(_layer: nn.Module, _args: Any, kwargs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        features = kwargs["packed_seq_params"].features
        hidden, context = output
        return output if features is None else (features.add_after_layer(index, hidden), context)

    layer.register_forward_hook(add_features, with_kwargs=True)
