"""Patches that let Megatron-Core 0.21 run on a CPU, over gloo. With CUDA, nothing is patched.

Megatron asks CUDA for its device, streams and random state, and names "cuda" in a few places.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.compat.patching import replaced

_CPU = torch.device("cpu")


@contextmanager
def patched_for_building(device: torch.device) -> Iterator[None]:
    """The context in which to build Megatron's model, which calls `.cuda()` on tied embeddings."""
    if device.type == "cuda":
        yield
        return
    with replaced(Tensor, "cuda", lambda tensor: tensor):
        yield


@cache
def adapt_to(device: torch.device) -> None:
    """On a CPU, patch the Megatron modules that have been imported, for the rest of the process."""
    if device.type == "cuda":
        return
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.tensor_parallel import random

    # Only Megatron's modules get the changed torch, so that no other library is told of a GPU that is not there.
    cpu_torch = _torch_without_cuda()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = cpu_torch
    # No random numbers are drawn: weights are loaded, and dropout is off.
    _replace(random.CudaRNGStatesTracker, "fork", lambda *_, **__: nullcontext())
    _replace(random, "_get_cuda_rng_state", lambda *_, **__: torch.zeros(1))
    _replace(random, "_set_cuda_rng_state", _do_nothing)
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        _replace(buffers, name, partial(_run_unless_lone_rank, getattr(buffers, name)))


def _torch_without_cuda() -> ModuleType:
    """A copy of the torch module in which what Megatron asks of CUDA is done on the CPU, or not at all."""
    stream = SimpleNamespace(wait_stream=_do_nothing, synchronize=_do_nothing)
    stream.record_event = lambda *_: stream  # it serves as an event too
    cuda = _module_with(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_do_nothing,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda *_: stream,
        Stream=lambda *_, **__: stream,
        stream=nullcontext,
    )
    distributed = _module_with(dist, barrier=_barrier)
    return _module_with(
        torch, cuda=cuda, distributed=distributed, zeros=_on_cpu(torch.zeros), tensor=_on_cpu(torch.tensor)
    )


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make_on_cpu(*args: Any, **kwargs: Any) -> Tensor:
        if "device" in kwargs:
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make_on_cpu


def _barrier(*args: Any, device_ids: object = None, **kwargs: Any) -> Any:
    return dist.barrier(*args, **kwargs)


def _run_unless_lone_rank(collective: Any, output: Tensor, local: Tensor, *, group: Any, **kwargs: Any) -> None:
    """Skip an in-place collective of a lone rank, for which gloo would copy the whole buffer out and back."""
    if group.size() > 1 or output.data_ptr() != local.data_ptr():
        collective(output, local, group=group, **kwargs)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _module_with(module: ModuleType, **changes: Any) -> ModuleType:
    """A copy of a module with some attributes changed. Attributes that the original gains later are found too."""
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), __getattr__=lambda name: getattr(module, name), **changes)
    return copy


def _replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # raises AttributeError if Megatron has dropped the name
    setattr(owner, name, value)
