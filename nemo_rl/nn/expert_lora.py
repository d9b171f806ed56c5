"""LoRA on the stacked experts of a mixture of experts, for the DTensor worker and the transformers engine.

Each expert has a pair of factors for each of its matrices. The adapter's output takes two grouped products of low rank,
beside the product with the frozen matrix. peft instead merges the factors into a copy of the matrix in every forward,
and computes that copy's whole gradient. `lora.py` chooses and names the factors.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nemo_rl.compat.transformers_experts import grouped_product

_ROW_ALIGNMENT = 16  # a grouped product needs the rows of its matrices to be a multiple of this many bytes


class ExpertAdapter(nn.Module):
    """The trained factors of one stacked matrix, uninitialised. It has the attributes of peft's layer that we use."""

    def __init__(self, name: str, down_shape: torch.Size, up_shape: torch.Size, scale: float) -> None:
        """`name` is the adapter's name, as in peft."""
        super().__init__()
        self.lora_A = nn.ModuleDict({name: _Factor(down_shape)})
        self.lora_B = nn.ModuleDict({name: _Factor(up_shape)})
        self._name = name
        self._full_scale = scale
        self._scale = scale

    def set_scale(self, name: str, multiplier: float) -> None:
        """Set the scale to a multiple of the one that the adapter was built with."""
        self._scale = multiplier * self._full_scale

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        down, up = (factors.get_submodule(self._name).weight for factors in (self.lora_A, self.lora_B))
        assert isinstance(down, Tensor) and isinstance(up, Tensor)
        return adapter_output(down, up, self._scale, rows, ends)


class _Factor(nn.Module):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


def adapter_output(down: Tensor, up: Tensor, scale: float, rows: Tensor, ends: Tensor) -> Tensor:
    """What the adapter of a stacked matrix adds to the matrix's output, as [rows, outputs].

    Args:
        down: [experts, rank, inputs].
        up: [experts, outputs, rank].
        scale: The factor on the output.
        rows: [rows, inputs], sorted by expert.
        ends: [experts], the row at which each expert's rows end.
    """
    padding = -down.shape[1] % (_ROW_ALIGNMENT // down.element_size())
    if padding:
        down = pad(down, (0, 0, 0, padding))
        up = pad(up, (0, padding))
    return grouped_product(scale * grouped_product(rows, down.mT, ends), up.mT, ends)
