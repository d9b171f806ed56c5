"""Megatron's DDP and distributed optimizer, around the optimizer that the config names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.offload import optimizer_tensors
from nemo_rl.policy.optimizer import build_optimizer, clip
from nemo_rl.policy.protocol import StepResult


@dataclass(frozen=True)
class MasterShard:
    """The float32 master of a span of a flattened parameter, which this rank alone updates."""

    master: Tensor
    span: slice


class ShardedOptimizer:
    def __init__(self, model: MegatronModel, config: PolicyConfig, device: torch.device) -> None:
        self._model, self._limit, self._device = model, config.max_grad_norm, device
        settings = model.settings
        sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.wrapped: list[Any] = [DistributedDataParallel(settings, sharing, gpt) for gpt in model.chunks]
        self._megatron: Any = get_megatron_optimizer(
            OptimizerConfig(
                lr=0.0, use_distributed_optimizer=True, bf16=settings.bf16, params_dtype=settings.params_dtype
            ),
            self.wrapped,
            config_overrides={},
        )
        parts = [part for part in cast(Any, self._megatron).chained_optimizers if not part.is_stub_optimizer]
        self.shards = {parameter: shard for part in parts for parameter, shard in _shards(part)}
        # Megatron's own choice of optimizer and defaults would differ from the other worker's.
        for part in parts:
            part.optimizer = build_optimizer(config.optimizer, [{"params": [s.master for _, s in _shards(part)]}])
        self._inner = [part.optimizer for part in parts]
        self._base_lr = self._inner[0].param_groups[0]["lr"]
        if settings.bf16:  # the masters were made from rounded weights
            for parameter, shard in self.shards.items():
                model.fill(shard.master.data, parameter, shard.span)

    def state(self, parameter: nn.Parameter) -> dict[str, Any]:
        """What the optimizer keeps for this rank's span of the parameter."""
        master = self.shards[parameter].master
        return next((inner.state[master] for inner in self._inner if master in inner.state), {})

    def tensors(self) -> list[Tensor]:
        """This rank's master weights and their optimizer state."""
        return [tensor for inner in self._inner for tensor in optimizer_tensors(inner)]

    def reduce_gradients(self) -> None:
        """Sum the gradients over the ranks and give each master its own. Call it once per step."""
        finalize_model_grads(self.wrapped)
        self._megatron.prepare_grads()

    def clear_gradients(self) -> None:
        self._megatron.zero_grad()
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()

    def step(self, lr_factor: float) -> StepResult:
        self.reduce_gradients()
        gradients: dict[nn.Parameter, Any] = {p: shard.master.grad for p, shard in self.shards.items()}
        counted = [gradient for parameter, gradient in gradients.items() if self._model.is_original(parameter)]
        squared = torch.nn.utils.get_total_norm(counted).to(self._device, torch.float64) ** 2
        dist.all_reduce(squared)
        norm, lr = squared.sqrt().item(), self._base_lr * lr_factor
        for inner in self._inner:
            inner.param_groups[0]["lr"] = lr
        limit = self._limit
        if limit is not None and _scales_gradients(self._inner[0]):
            for inner in self._inner:  # which saves a pass over the gradients
                vars(inner)["grad_scale"] = torch.full((), norm / limit, device=self._device) if norm > limit else None
            limit = None
        if clip(list(gradients.values()), norm, limit):
            self._megatron.step_with_ready_grads()
        self.clear_gradients()
        return StepResult(norm, lr)


def _scales_gradients(optimizer: Any) -> bool:
    """Whether it divides them by its `grad_scale` as it steps, as torch's fused optimizers do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def _shards(optimizer: Any) -> Iterator[tuple[nn.Parameter, MasterShard]]:
    parameters = optimizer.model_fp32_groups + optimizer.model_float16_groups
    masters = optimizer.shard_fp32_groups + optimizer.shard_fp32_from_float16_groups
    for group, group_masters in zip(parameters, masters, strict=True):
        for parameter, master in zip(group, group_masters, strict=True):
            span = optimizer._get_model_param_range_map(parameter)["param"]
            yield parameter, MasterShard(master, slice(span.start, span.end))
