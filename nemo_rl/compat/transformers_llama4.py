"""Grouped experts for Llama 4, for `nn/experts.py`.

In transformers 5.25, Llama 4 runs every expert on every token, and multiplies most results by zero. Its experts also
take no routing arguments, unlike those of other families, so their choices could be neither recorded nor replayed.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm

from nemo_rl.compat.transformers_experts import Term

type SortByExpert = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def is_llama4_experts(module: nn.Module) -> bool:
    # Comparing class names avoids importing Llama 4's code for other models. FSDP makes a subclass of the module's
    # class, so base classes count too.
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)


def use_grouped_experts(block: Any, experts: Any, sort_by_expert: SortByExpert, terms: Mapping[str, Term] = {}) -> None:
    """Make a MoE block call its experts as `experts(rows, chosen, weights)`, and run only the chosen ones.

    `sort_by_expert(chosen, num_experts)` returns the order that sorts the flattened choices, and each expert's count.
    `terms` are added to the products with the stacked matrices that they are named after.
    """
    block.forward = partial(_block_forward, block)
    experts.forward = partial(_experts_forward, experts, sort_by_expert, terms)


def _block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    rows = hidden_states.flatten(0, -2)
    weights, logits = block.router(rows)
    chosen = logits.topk(block.top_k).indices
    return block.shared_expert(rows) + block.experts(rows, chosen, weights.gather(1, chosen)), logits


def _experts_forward(
    experts: Any, sort_by_expert: SortByExpert, terms: Mapping[str, Term], rows: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    order, counts = sort_by_expert(chosen, experts.down_proj.shape[0])
    ends = counts.cumsum(0, dtype=torch.int32)

    def product(inputs: Tensor, matrix: str) -> Tensor:
        outputs = grouped_mm(inputs, getattr(experts, matrix), offs=ends)
        return outputs + terms[matrix](inputs, ends) if matrix in terms else outputs

    # In Llama 4 the routing weight scales an expert's input, not its output.
    inputs = (rows[:, None] * weights[..., None]).flatten(0, 1).index_select(0, order)
    gate, up = product(inputs, "gate_up_proj").chunk(2, -1)
    outputs = product(experts.act_fn(gate) * up, "down_proj")
    return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(1)
