"""A rank's experts as stacked parameters. Without Transformer Engine, Megatron's own run one after another."""

from typing import Any

import torch
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

from nemo_rl.base.upload import upload
from nemo_rl.nn.kernels.table import Kernels

_ROW_BYTES = 16  # the rows of a grouped product's matrices must be a multiple of this


class Mixture(MoELayer):
    @torch.compiler.disable  # the number of rows that arrive differs from call to call
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


class Experts(nn.Module):
    """Tensor parallelism splits each expert's units. The dispatcher gathers the rows, and sums the outputs."""

    def __init__(self, kernels: Kernels, count: int, config: Any, **_: Any) -> None:
        super().__init__()
        self.kernels = kernels
        hidden, units = config.hidden_size, config.moe_ffn_hidden_size // config.tensor_model_parallel_size
        like: Any = {"dtype": config.params_dtype, "device": "cuda" if torch.cuda.is_available() else "cpu"}
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * units, hidden, **like))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, units, **like))
        for parameter in self.parameters():  # whether every data shard has it
            vars(parameter)["allreduce"] = config.expert_model_parallel_size == 1

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`rows` and their `weights` are sorted by expert. `counts`, on the host, says how many each expert has."""
        ends, given = counts.cumsum(0, dtype=torch.int32), len(rows)
        if not given:  # kernels take no empty input, yet backward must pass here for the other ranks' collectives
            rows, weights, ends = pad(rows, (0, 0, 0, 1)), pad(weights, (0, 1)), ends + 1
        ends = upload(ends, rows.device)
        units = self.kernels.joined_swiglu(_grouped_linear(rows, self.gate_up_proj, ends))
        outputs = _grouped_linear((units * weights[:, None]).to(rows.dtype), self.down_proj, ends)
        return outputs if given else outputs[:0], None


def _grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    outputs, inputs = (-size % (_ROW_BYTES // rows.element_size()) for size in weight.shape[1:])  # that are missing
    if not (outputs or inputs):
        return grouped_mm(rows, weight.mT, offs=ends)
    padded = _grouped_linear(pad(rows, (0, inputs)), pad(weight, (0, inputs, 0, outputs)), ends)
    return padded[:, : weight.shape[1]].contiguous()


def _sort_chunks(
    rows: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None = None, **_: Any
) -> tuple[Tensor, Tensor | None]:
    """Put chunks of rows in `order`. There is one for each rank and expert, and Megatron 0.21 loops over them."""
    if (order.diff() > 0).all():
        return rows, probs
    places, sizes = (upload(own, rows.device) for own in (order.argsort(), sizes))
    index = places.repeat_interleave(sizes, output_size=len(rows)).argsort(stable=True)
    return rows.index_select(0, index), None if probs is None else probs.index_select(0, index)


vars(token_dispatcher)["sort_chunks_by_idxs"] = _sort_chunks
