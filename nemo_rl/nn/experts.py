"""The mixture-of-experts (MoE) layers of a transformers model: finding them, and recording or replaying their routing.

With router replay, the engine records which experts each token was routed to, and the trainer makes the same choices.

Nearly every model family stacks a layer's experts in one module, which runs grouped matrix products. That module takes
the tokens [rows, hidden], their chosen experts [rows, top k] and the routing weights [rows, top k].
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from nemo_rl.compat.transformers_experts import forward_with_terms, grouped_product
from nemo_rl.compat.transformers_llama4 import is_llama4_experts, use_grouped_experts

# The experts that the routers must choose in the current forward, as [rows, MoE layers, top k]. The routers choose
# freely where an entry is -1, and everywhere if the value is None.
REPLAYED_EXPERTS: ContextVar[Tensor | None] = ContextVar("replayed_experts", default=None)
# The attribute of stacked experts that holds their LoRA adapters, if they have any, by the name of the matrix.
ADAPTERS = "expert_adapters"
_ROW_ALIGNMENT = 16  # a grouped product needs the rows of its matrices to be a multiple of this many bytes


def expert_layers(model: nn.Module) -> list[Any]:
    """The module of stacked experts in each MoE layer."""
    return [experts for _, experts in _moe_blocks(model)]


def expert_count(experts: Any) -> int:
    """How many experts one of the `expert_layers` holds."""
    return experts.down_proj.shape[0]


def stacked_matrices(model: nn.Module) -> dict[str, Any]:
    """The full name of each stacked weight matrix of the routed experts, with the module that holds it."""
    layers = set(expert_layers(model))
    return {
        name: module
        for prefix, module in model.named_modules()
        if module in layers
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.ndim == 3
    }


def stores_transpose(experts: Any) -> bool:
    """Whether one of the `expert_layers` stores its matrices as [experts, inputs, outputs], as GPT-OSS does.

    Most families store [experts, outputs, inputs].
    """
    return is_llama4_experts(experts) or experts.is_transposed


def sorted_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the order that sorts the flattened choices, and how often each of the `count` experts was chosen."""
    choices = chosen.flatten()
    order = choices.argsort(stable=True)
    # `bincount` would wait for the GPU.
    return order, choices.new_zeros(count).scatter_add_(0, choices, torch.ones_like(choices))


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows, which stop at `ends`, by its slice of `weight` [experts, outputs, inputs]."""
    _, num_outputs, num_inputs = weight.shape
    multiple = _ROW_ALIGNMENT // rows.element_size()
    output_padding = -num_outputs % multiple
    input_padding = -num_inputs % multiple
    if not output_padding and not input_padding:
        return grouped_product(rows, weight.mT, ends)
    if input_padding:
        rows = pad(rows, (0, input_padding))
    weight = pad(weight, (0, input_padding, 0, output_padding))
    return grouped_product(rows, weight.mT, ends)[:, :num_outputs].contiguous()


def group_experts(model: nn.Module) -> None:
    """Give all experts the stacked form described above, which this file relies on, and make them run any `ADAPTERS`.

    Without adapters, only Llama 4 needs a change.
    """
    for block, experts in _moe_blocks(model):
        adapters = getattr(experts, ADAPTERS, {})
        if is_llama4_experts(experts):
            use_grouped_experts(block, experts, sorted_by_expert, adapters)
        elif adapters:
            experts.forward = forward_with_terms(experts, adapters)


def set_adapters(model: nn.Module, adapters: Mapping[str, Any]) -> None:
    """Make the experts add the outputs of these adapters, which go by the full names of the stacked matrices.

    An adapter is a `Term` of `compat/transformers_experts.py`. If they are modules, they become part of the model.
    """
    by_experts: dict[str, dict[str, Any]] = {}
    for name, adapter in adapters.items():
        experts_name, _, matrix = name.rpartition(".")
        by_experts.setdefault(experts_name, {})[matrix] = adapter
    for experts_name, by_matrix in by_experts.items():
        are_modules = all(isinstance(adapter, nn.Module) for adapter in by_matrix.values())
        setattr(model.get_submodule(experts_name), ADAPTERS, nn.ModuleDict(by_matrix) if are_modules else by_matrix)
    if adapters:
        group_experts(model)


def record_choices(model: nn.Module) -> dict[int, Tensor]:
    """Start recording the routing. Returns a dict that each forward updates: MoE layer -> experts [rows, top k]."""
    latest_choices: dict[int, Tensor] = {}
    for layer, experts in enumerate(expert_layers(model)):
        experts.register_forward_pre_hook(partial(_record, latest_choices, layer), with_kwargs=True)
    return latest_choices


def enable_router_replay(model: nn.Module) -> None:
    """Make the model's routers follow `REPLAYED_EXPERTS`."""
    for layer, (block, experts) in enumerate(_moe_blocks(model)):
        block.forward = partial(_forward_with_replay, block.forward, layer, expert_count(experts))


def _moe_blocks(model: nn.Module) -> list[tuple[Any, Any]]:
    """For each MoE layer: the block that routes tokens, and its child that holds the stacked experts."""
    blocks = []
    for module in model.modules():
        for child in module.children():
            if _is_stacked_experts(child) or is_llama4_experts(child):
                blocks.append((module, child))
    return blocks


def _is_stacked_experts(module: nn.Module) -> bool:
    # transformers gives `has_gate` to some shared experts too, but those take no routing arguments.
    return hasattr(module, "has_gate") and len(inspect.signature(type(module).forward).parameters) == 4


def _record(latest_choices: dict[int, Tensor], layer: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    latest_choices[layer] = next(tensor for tensor in (*args, *kwargs.values()) if not tensor.is_floating_point())


@torch.compiler.disable
def _forward_with_replay(
    forward: Callable[..., Any], layer: int, num_experts: int, /, *args: Any, **kwargs: Any
) -> Any:
    replayed = REPLAYED_EXPERTS.get()
    with nullcontext() if replayed is None else _ReplaceTopK(replayed[:, layer].long(), num_experts):
        return forward(*args, **kwargs)


class _ReplaceTopK(TorchFunctionMode):
    """Makes a top-k over [rows, experts] return the replayed experts.

    Routers differ in how they score and weigh experts, but all choose by such a top-k. Only the choice is replaced, so
    the routing weights still come from the router's formula, and gradients flow through them.
    """

    def __init__(self, replayed: Tensor, num_experts: int) -> None:
        super().__init__()
        self._replayed = replayed  # [rows, top k]
        self._num_experts = num_experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_routing_function = func in (torch.topk, Tensor.topk, Tensor.masked_fill)
        if not is_routing_function or args[0].shape != (len(self._replayed), self._num_experts):
            return func(*args, **kwargs)
        scores = args[0]
        if func is Tensor.masked_fill:
            # Some routers first mask out whole groups of experts, and read the weights from the masked scores. So the
            # replayed experts must stay unmasked.
            all_experts = torch.arange(self._num_experts, device=self._replayed.device)
            is_replayed = (self._replayed[..., None] == all_experts).any(1)
            return func(scores, args[1] & ~is_replayed, *args[2:], **kwargs)
        top_k = func(*args, **kwargs)
        chosen = torch.where(self._replayed < 0, top_k.indices, self._replayed)
        return type(top_k)((scores.gather(1, chosen), chosen))
