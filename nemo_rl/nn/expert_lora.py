"""LoRA on the stacked experts of a mixture of experts, for both workers and the transformers engine.

Each expert has a pair of factors for each of its matrices. The adapter's output takes two grouped products of low rank,
beside the product with the frozen matrix. peft instead merges the factors into a copy of the matrix in every forward,
and computes that copy's whole gradient. `lora.py` chooses and names the factors.
"""

import torch
from torch import Tensor, nn

from nemo_rl.nn.experts import grouped_linear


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
    return grouped_linear(scale * grouped_linear(rows, down, ends), up, ends)
