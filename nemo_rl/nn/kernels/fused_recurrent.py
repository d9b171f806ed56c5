"""The operators of `recurrent.py` through flash-linear-attention. Importing this takes seconds."""

from typing import Any

from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.kernels.recurrent import Scanned
from nemo_rl.packing.segments import Runs


def causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor | None, runs: Runs, silu: bool
) -> Tensor:
    state = None if tails is None else pad(tails.mT, (1, 0))  # as wide as the kernel, with one row that is not read
    activation = "silu" if silu else None
    outputs, _ = causal_conv1d(inputs[None], weight, bias, initial_state=state, activation=activation, **_bounds(runs))
    return outputs.squeeze(0)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, runs: Runs
) -> Scanned:
    inputs = (own[None] for own in (query, key, value, decay, beta))
    settings = {"initial_state": state, "output_final_state": runs.are_continued, **_bounds(runs)}
    outputs, last = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **settings)
    return outputs.squeeze(0), last


def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, runs: Runs
) -> Scanned:
    query, key = (own.repeat_interleave(value.shape[1] // own.shape[1], 1) for own in (query, key))
    settings = {"initial_state": state, "output_final_state": runs.are_continued, **_bounds(runs)}
    outputs, last = chunk_simple_gla(query[None], key[None], value[None], decay[None], scale=1.0, **settings)
    return outputs.squeeze(0), last


def linear_scan(inputs: Tensor, decay: Tensor, state: Tensor | None, runs: Runs) -> Scanned:
    outputs, last = fused_recurrent_hgrn(inputs[None], decay[None], state, runs.are_continued, runs.offsets)
    return outputs.squeeze(0), last


def _bounds(runs: Runs) -> dict[str, Any]:
    return {"cu_seqlens": runs.offsets, "cu_seqlens_cpu": runs.host_offsets}
