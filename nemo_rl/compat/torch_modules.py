"""Giving a `torch.nn.Module` other parameters for a while, through its private tables (torch 2.11 to 2.14).

`setattr` accepts only an `nn.Parameter`, which is a leaf of the autograd graph, and `torch.func.functional_call`
covers only one forward. The DTensor worker needs any tensor in a parameter's place, also during backward.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def parameter_slots(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Each place where `model` holds a parameter: the module, the attribute's name, and the parameter.

    A tied parameter appears once for each of its places.
    """
    slots = []
    for module in model.modules():
        slots += [(module, name, value) for name, value in module._parameters.items() if value is not None]
    return slots


@contextmanager
def parameters_replaced(replacements: Sequence[tuple[Any, str, Tensor]]) -> Iterator[None]:
    """Within the block, each given module has the given tensor in place of its parameter of the given name."""
    originals = [module._parameters[name] for module, name, _ in replacements]
    for module, name, tensor in replacements:
        module._parameters[name] = tensor
    try:
        yield
    finally:
        for (module, name, _), original in zip(replacements, originals, strict=True):
            module._parameters[name] = original


def shallow_copy(module: nn.Module, parameters: Mapping[str, Tensor] = {}, children: Mapping[str, Any] = {}) -> Any:
    """A copy of `module` with some parameters or children replaced. A child may be any function."""
    changed: Any = copy.copy(module)
    changed._parameters = {**module._parameters, **parameters}
    changed._modules = {**module._modules, **children}
    return changed
