"""A decoder layer: a sequence of blocks, each of which adds to the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from nemo_rl.nn.collectives import RankGroup
    from nemo_rl.nn.kernels.table import Kernels
    from nemo_rl.nn.recurrent import Recurrences
    from nemo_rl.packing.segments import Segments
    from nemo_rl.policy.megatron.images import PlacedFeatures
    from nemo_rl.policy.megatron.layers.routing import RoutingInputs


@dataclass(frozen=True)
class PackedInputs:
    """What the layers need to know of a microbatch. Megatron hands it to every layer, also when it recomputes one."""

    segments: Segments  # on the device
    context: RankGroup  # the context-parallel group
    rotation: Sequence[Tensor]  # RoPE's cosines and sines, each [rows, dim]. Empty in a model without RoPE
    recurrences: Recurrences
    routing: RoutingInputs | None  # in a mixture of experts
    features: PlacedFeatures | None  # if the microbatch has images


class Norm(nn.Module):
    """An RMSNorm that scales by `offset` plus its weight."""

    def __init__(self, weight: nn.Parameter, eps: float, offset: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight = weight
        self.eps = eps
        self.offset = offset
        self.kernels = kernels

    def forward(self, states: Tensor) -> Tensor:
        return self.kernels.rms_norm(states, self.weight, self.eps, self.offset)


class Block(nn.Module):
    """A norm and a *mixer*, such as attention or an MLP. A mixer takes hidden states and the `PackedInputs`."""

    def __init__(self, norm: Norm, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.mixer = mixer

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        return self.mixer(self.norm(hidden), pack)


class DecoderLayer(nn.Module):
    """Stands in for Megatron's `TransformerLayer`, whose arguments and results it has."""

    def __init__(self, blocks: Sequence[Block], config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        # Megatron reads these two: its `TransformerConfig`, and the layer's place in the chunk, counted from 1.
        self.config = config
        self.layer_number = layer_number

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackedInputs, **_: Any) -> tuple[Tensor, None]:
        """`hidden_states` is [rows, 1, hidden], as a microbatch is always one packed row."""
        for block in self.blocks:
            hidden_states = hidden_states + block(hidden_states.squeeze(1), packed_seq_params).unsqueeze(1)
        return hidden_states, None
