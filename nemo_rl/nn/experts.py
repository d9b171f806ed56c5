"""The layers of experts in a transformers model: finding them, and recording or dictating which ones a token gets.

Nearly every family stacks a layer's experts in one module, which takes the tokens [rows, hidden], their experts
[rows, choices] and the weights of those, and runs grouped matrix products. Llama 4's is given that form here.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from torch.overrides import TorchFunctionMode

# [rows, layers, choices]: the experts that the routers must choose, or -1 where a router has its own way.
REPLAYED: ContextVar[Tensor | None] = ContextVar("replayed", default=None)


def expert_layers(model: nn.Module) -> list[Any]:
    return [experts for _, experts in _blocks(model)]


def count_of(experts: Any) -> int:
    return experts.down_proj.shape[0]


def sorted_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened choices, and how many each expert has. `bincount` would wait for the GPU."""
    flat = chosen.flatten()
    return flat.argsort(stable=True), flat.new_zeros(count).scatter_add_(0, flat, torch.ones_like(flat))


def group_experts(model: nn.Module) -> None:
    """Llama 4 runs every expert on every token, and multiplies most by zero."""
    for block, experts in _blocks(model):
        if _is_llama4(experts):
            block.forward, experts.forward = partial(_llama4_block, block), partial(_llama4_experts, experts)


def record_choices(model: nn.Module) -> dict[int, Tensor]:
    """The result always has each layer's choices in the latest forward, as [rows, choices]. Group them first."""
    chosen: dict[int, Tensor] = {}
    for layer, experts in enumerate(expert_layers(model)):
        experts.register_forward_pre_hook(partial(_record, chosen, layer), with_kwargs=True)
    return chosen


def obey_replay(model: nn.Module) -> None:
    """Make the routers follow `REPLAYED`."""
    for layer, (block, experts) in enumerate(_blocks(model)):
        block.forward = partial(_replaying, block.forward, layer, count_of(experts))


def _blocks(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each layer's experts, after the module that routes to them."""

    def are_stacked(module: nn.Module) -> bool:  # transformers gives them this attribute, and some shared experts too
        return hasattr(module, "has_gate") and len(inspect.signature(type(module).forward).parameters) == 4

    pairs = [(block, child) for block in model.modules() for child in block.children()]
    return [(block, child) for block, child in pairs if are_stacked(child) or _is_llama4(child)]


def _record(chosen: dict[int, Tensor], layer: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    chosen[layer] = next(own for own in (*args, *kwargs.values()) if not own.is_floating_point())


@torch.compiler.disable
def _replaying(forward: Callable[..., Any], layer: int, count: int, /, *args: Any, **kwargs: Any) -> Any:
    replayed = REPLAYED.get()
    with nullcontext() if replayed is None else _Choosing(replayed[:, layer].long(), count):
        return forward(*args, **kwargs)


class _Choosing(TorchFunctionMode):
    """Routers differ in how they score experts and weigh them, but all choose by a top-k over the experts. Only
    that is replaced, so the weights come from the router's own formula, and have its gradient."""

    def __init__(self, given: Tensor, count: int) -> None:
        super().__init__()
        self._given, self._count = given, count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.topk, Tensor.topk, Tensor.masked_fill) or args[0].shape != (
            len(self._given),
            self._count,
        ):
            return func(*args, **kwargs or {})
        if func is Tensor.masked_fill:  # some first rule out whole groups of experts, and read the weights after that
            is_given = (self._given[..., None] == torch.arange(self._count, device=self._given.device)).any(1)
            return func(args[0], args[1] & ~is_given, *args[2:], **kwargs or {})
        result = func(*args, **kwargs or {})
        chosen = torch.where(self._given < 0, result.indices, self._given)
        return type(result)((args[0].gather(1, chosen), chosen))


def _is_llama4(experts: nn.Module) -> bool:
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(experts).__mro__)  # FSDP makes a subclass


def _llama4_block(block: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    rows = states.flatten(0, -2)
    weights, logits = block.router(rows)
    chosen = logits.topk(block.top_k).indices
    return block.shared_expert(rows) + block.experts(rows, chosen, weights.gather(1, chosen)), logits


def _llama4_experts(experts: Any, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The weight scales an expert's input, not its output."""
    order, counts = sorted_by_expert(chosen, count_of(experts))
    ends = counts.cumsum(0, dtype=torch.int32)
    inputs = (rows[:, None] * weights[..., None]).flatten(0, 1).index_select(0, order)
    gate, up = grouped_mm(inputs, experts.gate_up_proj, offs=ends).chunk(2, -1)
    outputs = grouped_mm(experts.act_fn(gate) * up, experts.down_proj, offs=ends)
    return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(1)
