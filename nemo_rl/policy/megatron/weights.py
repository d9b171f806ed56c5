"""`Weights`, what the Megatron worker's model is built from. `source.py` and `miniature.py` implement it."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nemo_rl.nn import pretrained
from nemo_rl.nn.towers import tower_weights
from nemo_rl.policy.megatron.mapping import TensorSlice
from nemo_rl.policy.megatron.names import TensorNames


class Weights(Protocol):
    """A language model's tensors, under the names that transformers gives them."""

    model_config: Any  # transformers' config of the whole model
    config: Any  # its part for the language model
    names: TensorNames
    shapes: dict[str, torch.Size]  # of the parameters, including any LoRA factors and scalar head
    buffers: dict[str, Tensor]  # the files' other tensors, such as a router's bias. Only shape and dtype are of use
    tied: bool  # whether the head is the embedding
    padding_id: int | None  # the token whose embedding gets no gradient
    adapted: list[str]  # the layers that have a LoRA adapter

    def read(self, piece: TensorSlice) -> Tensor:
        """Read a slice of a tensor. Copy the result, which may be a view of a file."""


def language_model_tensors(model: Any) -> tuple[dict[str, torch.Size], dict[str, Tensor]]:
    """`Weights.shapes` and `Weights.buffers` of a transformers model, which may be on the meta device."""
    in_towers = tower_weights(model)
    tensors = {name: tensor for name, tensor in pretrained.named_weights(model).items() if name not in in_towers}
    shapes = {name: tensor.shape for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    return shapes, {name: tensor for name, tensor in tensors.items() if name not in shapes}
