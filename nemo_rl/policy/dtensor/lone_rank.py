"""Mixed precision on a lone rank. FSDP has nothing to shard there, yet would copy each weight and gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def computing_in(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Inside, the model has copies of its master weights in `dtype`, whose gradients are added to the masters'."""
    copies = {own: nn.Parameter(own.detach().to(dtype)) for own in model.parameters() if own.dtype != dtype}
    for master, own in copies.items():
        own.register_post_accumulate_grad_hook(partial(_hand_over, master))
    tables: list[Any] = [module._parameters for module in model.modules()]
    slots = [(table, name, master) for table in tables for name, master in table.items() if master in copies]
    for table, name, master in slots:
        table[name] = copies[master]
    try:
        yield
    finally:
        for table, name, master in slots:
            table[name] = master


def _hand_over(master: Tensor, own: Tensor) -> None:
    assert own.grad is not None
    master.grad = own.grad.float() if master.grad is None else master.grad.add_(own.grad)
    own.grad = None
