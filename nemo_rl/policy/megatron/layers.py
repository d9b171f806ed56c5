"""Our modules inside Megatron's model: attention, the norm and adapters."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.nn import collectives
from nemo_rl.nn.attention import attend
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.megatron.mapping import Parts, interleave


@dataclass
class PackedInputs(PackedSeqParams):
    """A microbatch's inputs to our layers. Megatron hands it to every layer, also when it recomputes one."""

    segments: Any = None
    context: RankGroup = None
    rotation: Any = None  # cosines and sines, each [rows, dim]
    recurrences: Any = None
    routing: Any = None  # in a mixture of experts


class Attention(nn.Module):
    """RoPE and packed attention. Megatron's RoPE derives positions from offsets, but our segments start anywhere."""

    def __init__(
        self, kernels: Kernels, windows: list[int | None], *, layer_number: int, softmax_scale: float, **_: Any
    ) -> None:
        super().__init__()
        self.kernels, self.window, self.scale = kernels, windows[layer_number - 1], softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedInputs, **__: Any
    ) -> Tensor:
        """Query, key and value are [rows, 1, heads, dim]; the result is [rows, 1, heads * dim]."""
        pack = packed_seq_params
        rotated = self.kernels.rope(query.transpose(0, 1), key.transpose(0, 1), *pack.rotation)
        query, key = (states.squeeze(0) for states in rotated)
        output = attend(query, key, value.squeeze(1), pack.segments, self.scale, self.window, context=pack.context)
        return output.flatten(1)[:, None]


class Norm(nn.Module):
    """An RMSNorm, marked to have its gradient summed under sequence parallelism, which Megatron 0.21's refuses."""

    def __init__(self, kernels: Kernels, offset: float, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        """It scales by `offset` plus its weight."""
        super().__init__()
        self.kernels, self.offset, self.eps = kernels, offset, eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, states: Tensor) -> Tensor:
        return self.kernels.rms_norm(states, self.weight, self.eps, self.offset)


class Adapter(nn.Module):
    """LoRA on a layer that fuses several transformers layers. Each of those has its own factors, as under peft."""

    def __init__(self, layer: Any, parts: Parts, dim: int) -> None:
        super().__init__()
        weight, rows, chosen = layer.weight, parts.rows, parts.chosen
        self.down = nn.ParameterDict({str(part): weight.new_empty(dim, weight.shape[1]) for part in chosen})
        self.up = nn.ParameterDict({str(part): weight.new_empty(rows[part], dim) for part in chosen})
        self.scale = 1.0
        self._rows, self._groups, self._by_output = rows, parts.groups, parts.by_output
        self._group, self._sequence = layer.tp_group, layer.config.sequence_parallel
        for replicated in (self.down if self._by_output else self.up).values():
            vars(replicated)["sequence_parallel"] = self._sequence

    def add_to(self, layer: nn.Module, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        """The layer's forward hook, which adds the low-rank update to its output."""
        if not self.scale:
            return output
        narrow = linear(inputs[0], torch.cat(list(self.down.values())))
        if self._by_output:
            narrow = (collectives.all_gather if self._sequence else collectives.copy_to_group)(narrow, self._group)
        else:
            narrow = (collectives.reduce_scatter if self._sequence else collectives.reduce_from_group)(
                narrow, self._group
            )
        by_part = dict(zip(self.up, (narrow * self.scale).chunk(len(self.up), -1), strict=True))
        changes = [
            linear(by_part[str(part)], self.up[str(part)])
            if str(part) in by_part
            else narrow.new_zeros(*narrow.shape[:-1], rows)
            for part, rows in enumerate(self._rows)
        ]
        return output[0] + interleave(changes, self._groups, dim=narrow.ndim - 1), output[1]
