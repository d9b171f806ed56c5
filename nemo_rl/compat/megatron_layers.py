"""Patches and private hooks of Megatron-Core 0.21's layers. `policy/megatron/` needs them on any device.

Call `import_megatron` before importing this module.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import common as delta_net_common
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.compat.patching import replaced


def replace_linear_product(layer: Any, product: Callable[..., Tensor]) -> None:
    """Make a column- or row-parallel layer compute its matrix product with `product`.

    Megatron has no public hook for this. `product` gets the keyword arguments `input`, `weight`, `bias`,
    `sequence_parallel`, `allreduce_dgrad` and `tp_group`, among others. It must do the collective that comes before
    the product. The layer keeps its parameters, and the collective that comes after.
    """
    layer._forward_impl = product


def without_fla_requirement() -> AbstractContextManager[None]:
    """The context in which to build a `GatedDeltaNet` that runs our kernels.

    Outside this context, the layer refuses to be built without flash-linear-attention.
    """
    return replaced(delta_net_common, "HAVE_FLA", True)


class UncompiledGateAttention(SelfAttention):
    """Megatron's attention with a plain output gate. The original calls `torch.compile` whatever the config says."""

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        return output * torch.sigmoid(gate.flatten(2))


def sort_expert_chunks_without_a_loop() -> None:
    """Patch the token dispatcher, which would launch a copy for each pair of a rank and an expert."""
    vars(token_dispatcher)["sort_chunks_by_idxs"] = _sort_chunks


def _sort_chunks(
    rows: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None = None, **_: Any
) -> tuple[Tensor, Tensor | None]:
    """Cut `rows` and `probs` into chunks of `sizes`, and put the chunks in `order`.

    `sizes` and `order` are on the host.
    """
    if (order.diff() > 0).all():
        return rows, probs
    chunk_places = upload(order.argsort(), rows.device)
    row_places = chunk_places.repeat_interleave(upload(sizes, rows.device), output_size=len(rows))
    index = row_places.argsort(stable=True)
    sorted_rows = rows.index_select(0, index)
    return sorted_rows, None if probs is None else probs.index_select(0, index)
