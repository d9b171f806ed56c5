"""The Megatron worker's optimizer: Megatron's DDP and distributed optimizer, around the configured torch optimizer.

Each data-parallel rank accumulates the whole gradient of its parameters in a float32 buffer. A step reduce-scatters
the buffers, updates each rank's span of the float32 master weights, and all-gathers the new weights. A *span* is a
range of a flattened parameter.
"""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from nemo_rl.compat.megatron_optimizer import master_shards
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.optimizer import build_optimizer, clip_gradients, optimizer_tensors


@dataclass(frozen=True)
class MasterShard:
    """The float32 master of a span of a flattened parameter. Only this rank updates that span."""

    master: Tensor
    span: slice


class ShardedOptimizer:
    """Updates one rank's part of a `MegatronModel`.

    Attributes:
        ddp_chunks: the model's chunks inside Megatron's DDP. A training pass must call these.
        shards: this rank's master shard of each trained parameter, if it has one.
    """

    def __init__(self, model: MegatronModel, config: PolicyConfig, device: torch.device) -> None:
        self._model = model
        self._config = config
        self._device = device
        settings = model.settings
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.ddp_chunks: list[Any] = [DistributedDataParallel(settings, ddp_config, chunk) for chunk in model.chunks]
        megatron_config = OptimizerConfig(
            lr=0.0, use_distributed_optimizer=True, bf16=settings.bf16, params_dtype=settings.params_dtype
        )
        self._chain: Any = get_megatron_optimizer(megatron_config, self.ddp_chunks, config_overrides={})
        # The chain has one distributed optimizer for the experts, and one for all other parameters.
        self._links = [link for link in cast(Any, self._chain).chained_optimizers if not link.is_stub_optimizer]
        self.shards: dict[nn.Parameter, MasterShard] = {}
        for link in self._links:
            for parameter, master, span in master_shards(link):
                self.shards[parameter] = MasterShard(master, span)
        self.reset()
        self.configured_lr: float = self._torch_optimizers[0].param_groups[0]["lr"]
        if settings.bf16:  # Megatron made the masters from the rounded weights
            for parameter, shard in self.shards.items():
                model.fill(shard.master.data, parameter, shard.span)

    def reset(self) -> None:
        """Give Megatron new torch optimizers, without state.

        They are built from the config, because Megatron would choose another optimizer than the DTensor worker does.
        """
        for link in self._links:
            masters = [master for _, master, _ in master_shards(link)]
            link.optimizer = build_optimizer(self._config.optimizer, [{"params": masters}], self._config.section)
        self._torch_optimizers = [link.optimizer for link in self._links]

    def state(self, parameter: nn.Parameter) -> dict[str, Any]:
        """The optimizer's state for this rank's span of the parameter."""
        master = self.shards[parameter].master
        for optimizer in self._torch_optimizers:
            if master in optimizer.state:
                return optimizer.state[master]
        return {}

    def tensors(self) -> list[Tensor]:
        """This rank's master weights and their optimizer state."""
        return [tensor for optimizer in self._torch_optimizers for tensor in optimizer_tensors(optimizer)]

    def reduce_gradients(self) -> None:
        """Sum the gradients over the ranks, and give each master its span as `grad`. Call it once per step."""
        finalize_model_grads(self.ddp_chunks)
        self._chain.prepare_grads()

    def clear_gradients(self) -> None:
        self._chain.zero_grad()
        for chunk in self.ddp_chunks:
            chunk.zero_grad_buffer()

    def step(self, lr: float) -> float:
        """Reduce, clip, apply and clear the gradient. Return its norm; if that is not finite, nothing is updated."""
        self.reduce_gradients()
        gradients: dict[nn.Parameter, Any] = {parameter: shard.master.grad for parameter, shard in self.shards.items()}
        counted = [gradient for parameter, gradient in gradients.items() if self._model.is_primary_copy(parameter)]
        squared_norm = torch.nn.utils.get_total_norm(counted).to(self._device, torch.float64) ** 2
        dist.all_reduce(squared_norm)
        norm = squared_norm.sqrt().item()
        if math.isfinite(norm):
            for optimizer in self._torch_optimizers:
                clip_gradients(optimizer, norm, self._config.max_grad_norm)
                optimizer.param_groups[0]["lr"] = lr
            self._chain.step_with_ready_grads()
        self.clear_gradients()
        return norm
