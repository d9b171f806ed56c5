"""Fused GPU kernels for the operators of `recurrent.py`, which documents their arguments and formulas.

The kernels are flash-linear-attention's (the package `fla`). They take all runs as a batch of one sequence, with the
runs' offsets as `cu_seqlens`. Importing this file takes seconds, so `table.py` does so only for a recurrent model.
"""

from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.kernels.recurrent import ScanResult
from nemo_rl.packing.segments import Runs


def causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor | None, runs: Runs, silu: bool
) -> Tensor:
    # fla's state is [runs, channels, width]. It does not read the oldest of those `width` inputs.
    initial_state = None if tails is None else pad(tails.mT, (1, 0))
    outputs, _ = causal_conv1d(
        inputs[None],
        weight,
        bias,
        initial_state=initial_state,
        activation="silu" if silu else None,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return outputs.squeeze(0)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, runs: Runs
) -> ScanResult:
    outputs, final_state = chunk_gated_delta_rule(
        query[None],
        key[None],
        value[None],
        decay[None],
        beta[None],
        use_qk_l2norm_in_kernel=True,
        initial_state=state,
        output_final_state=runs.are_continued,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return outputs.squeeze(0), final_state


def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, runs: Runs
) -> ScanResult:
    # This kernel needs a query head and a key head for each value head.
    heads = value.shape[1]
    query = query.repeat_interleave(heads // query.shape[1], 1)
    key = key.repeat_interleave(heads // key.shape[1], 1)
    outputs, final_state = chunk_simple_gla(
        query[None],
        key[None],
        value[None],
        decay[None],
        scale=1.0,
        initial_state=state,
        output_final_state=runs.are_continued,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return outputs.squeeze(0), final_state


def linear_scan(inputs: Tensor, decay: Tensor, state: Tensor | None, runs: Runs) -> ScanResult:
    outputs, final_state = fused_recurrent_hgrn(
        inputs[None],
        decay[None],
        initial_state=state,
        output_final_state=runs.are_continued,
        cu_seqlens=runs.offsets,
    )
    return outputs.squeeze(0), final_state
