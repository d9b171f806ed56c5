"""What lets Megatron-Core 0.21 run on a CPU, over gloo. With CUDA, none of this is installed.

Megatron asks CUDA for its device, streams and random state, and names "cuda" in a few places. It also sends
tensors of unequal sizes in two collectives, which gloo cannot.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from nemo_rl.nn import cpu_layers

_CPU = torch.device("cpu")


@contextmanager
def patched_for_building(device: torch.device) -> Iterator[None]:
    """Megatron's model calls `.cuda()` on tied embeddings, and its optimizer knows only CUDA's names of `.type()`."""
    stay = patch.object(torch.Tensor, "cuda", lambda tensor: tensor)
    rename = patch.object(torch.nn.Parameter, "type", lambda own: own.data.type().replace(".", ".cuda."))
    with nullcontext() if device.type == "cuda" else stay, nullcontext() if device.type == "cuda" else rename:
        yield


@cache
def adapt_to(device: torch.device) -> None:
    if device.type == "cuda":
        return
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    # Megatron's modules get a torch of their own, so that no other library is told of a GPU that is not there.
    stand_in = _torch()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    # No random numbers are drawn: weights are loaded, and dropout is off.
    _set(random.CudaRNGStatesTracker, fork=lambda *_, **__: nullcontext())
    _set(random, _get_cuda_rng_state=lambda *_, **__: torch.zeros(1), _set_cuda_rng_state=lambda *_, **__: None)
    _set(token_dispatcher, maybe_move_tensor_to_cpu=_on_host)
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        setattr(buffers, name, partial(_unless_alone, getattr(buffers, name)))


def use_cpu_layers(model: torch.nn.Module) -> None:
    """For a model without tensor parallelism, whose layers then have nothing to send."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

    for module in model.modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            _set(module, _forward_impl=lambda input, weight, bias, **_: cpu_layers.linear(input, weight, bias))
        elif isinstance(module, VocabParallelEmbedding):
            _set(module, forward=partial(cpu_layers.run_embedding, module))


def _unless_alone(collective: Any, output: torch.Tensor, own: torch.Tensor, *, group: Any, **settings: Any) -> None:
    """For a lone rank, gloo would copy the whole buffer out and back."""
    if group.size() > 1 or output.data_ptr() != own.data_ptr():
        collective(output, own, group=group, **settings)


def _torch() -> ModuleType:
    def nothing(*_: Any, **__: Any) -> None:
        pass

    def on_cpu(factory: Any) -> Any:
        return lambda *args, **kwargs: factory(*args, **kwargs | ({"device": _CPU} if "device" in kwargs else {}))

    stream = SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    stream.record_event = lambda *_: stream
    cuda = _copy(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=nothing,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda *_: stream,
        Stream=lambda *_, **__: stream,
        stream=nullcontext,
    )
    distributed = _copy(
        dist,
        barrier=lambda *args, device_ids=None, **kwargs: dist.barrier(*args, **kwargs),
        all_gather=_all_gather,
        reduce_scatter=_reduce_scatter,
    )
    return _copy(torch, cuda=cuda, distributed=distributed, zeros=on_cpu(torch.zeros), tensor=on_cpu(torch.tensor))


def _all_gather(outputs: list[torch.Tensor], own: torch.Tensor, group: Any = None) -> None:
    outputs[dist.get_rank(group)].copy_(own)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _reduce_scatter(output: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    output.copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])


def _on_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _copy(module: ModuleType, **changes: Any) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), __getattr__=lambda name: getattr(module, name), **changes)
    return copy


def _set(owner: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
