"""The Megatron policy worker: one rank of Megatron-Core."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.base import checksums
from nemo_rl.batch import Loss
from nemo_rl.nn import lora, memory
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.kernels.table import choose_kernels, with_recurrent_kernels
from nemo_rl.nn.outputs import Outputs, OutputSpec
from nemo_rl.nn.pretrained import head_dim
from nemo_rl.nn.process_group import collective_timeout, join_process_group
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.data_shard import DataShard
from nemo_rl.policy.megatron import cpu, self_check
from nemo_rl.policy.megatron.aux_loss import AuxLoss
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.optimizer import ShardedOptimizer
from nemo_rl.policy.megatron.routing import Tally
from nemo_rl.policy.megatron.settings import is_hybrid
from nemo_rl.policy.megatron.source import WeightReader
from nemo_rl.policy.megatron.stages import chunk_of
from nemo_rl.policy.megatron.state import MegatronState
from nemo_rl.policy.offload import Offload
from nemo_rl.policy.protocol import Capabilities, PassResult, ShardWork, StepResult, WeightListing


class MegatronPolicyWorker:
    """Implements `PolicyWorker`, under Ray, under torchrun or alone."""

    def __init__(self, config: PolicyConfig, with_reference: bool = False, seed: int = 0) -> None:
        """`seed` initialises an adapter and a scalar head."""
        self.config = config
        self.device = local_device()
        self.dtype = compute_dtype(config.precision, self.device)
        cpu.adapt_to(self.device)
        join_process_group(self.device)
        parallel = config.parallelism
        # Megatron sees context parallelism as data parallelism, whose gradients are summed alike.
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            parallel.tensor,
            parallel.pipeline,
            parallel.virtual if parallel.virtual > 1 else None,
            expert_model_parallel_size=parallel.expert,
            distributed_timeout_minutes=int(collective_timeout().total_seconds() // 60),
        )
        if self.device.type == "cuda":  # sequence parallelism enters these streams, though nothing draws from them
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.data_shard = DataShard(parallel)

        self.source = WeightReader(config.model_name, config.lora, seed, config.has_score_head)
        self.kernels = choose_kernels(self.device, self.dtype, config.fused_kernels, head_dim(self.source.config))
        if is_hybrid(self.source.config):
            self.kernels = with_recurrent_kernels(self.kernels, ("causal_conv", "delta_rule"), self.device, self.dtype)
        with cpu.patched_for_building(self.device):
            self_check.check(self.source, config, self.data_shard, self.device)
            self.model = MegatronModel(self.source, config, self.dtype, self.device, self.kernels)
            self.reference = self.model if config.lora.enabled else None
            if with_reference and self.reference is None:
                self.reference = MegatronModel(self.source, config, self.dtype, self.device, self.kernels)
                self.reference.chunks.requires_grad_(False)
            if config.is_trained:
                self.optimizer = ShardedOptimizer(self.model, config, self.device)
                self._state = MegatronState(self.model, self.optimizer, self.source.shapes)
            else:
                self.model.chunks.requires_grad_(False)
        self._offload = Offload(self.device)

    def capabilities(self) -> Capabilities:
        starting_weights = self.source.fingerprint() if dist.get_rank() == 0 else ""
        return Capabilities.of(self.source.config, self.device, self.dtype, starting_weights, self.kernels)

    @torch.no_grad()
    def forward(self, work: ShardWork, spec: OutputSpec, reference: bool) -> PassResult:
        model = self.reference if reference else self.model
        if model is None:
            raise RuntimeError("this worker was built without a reference model")
        # The reference is not the model that sampled, so it routes in its own way.
        work = [(replace(batch, per_token={}) if reference else batch, microbatch) for batch, microbatch in work]
        return self._run(model, list(model.chunks), work, spec, None, adapted=not reference)

    def forward_backward(self, work: ShardWork, spec: OutputSpec, loss: Loss) -> PassResult:
        return self._run(self.model, self.optimizer.wrapped, work, spec, loss, adapted=True)

    def trial(self, work: ShardWork) -> memory.MemoryTrial:
        run = partial(self.forward_backward, work, OutputSpec(), negative_log_likelihood)
        return memory.MemoryTrial.of(run, self.device, (shard.master for shard in self.optimizer.shards.values()))

    def forget_gradients(self) -> bool:
        self.model.chunks.zero_grad()
        self.optimizer.clear_gradients()
        memory.release(self.device)
        return True

    def step(self, lr_factor: float) -> StepResult:
        return self.optimizer.step(lr_factor)

    def weight_listing(self) -> WeightListing:
        parallel, shapes = self.config.parallelism, self.source.shapes
        stages = [
            {name: torch.empty(shapes[name], dtype=self.dtype, device="meta") for name in self._names_on(stage)}
            for stage in range(parallel.pipeline)
        ]
        return WeightListing(stages, parallel.tensor * parallel.expert)

    def weights(self, with_base: bool = True) -> Iterator[tuple[str, Tensor]]:
        gather = self.model.gatherer(lambda parameter: parameter.data, self.dtype)
        for name in self._names_on(self.model.stage):
            if with_base or lora.is_factor(name):
                yield name, gather(name)

    def offload(self, keep_weights: bool) -> None:
        weights, reference = list(self.model.mappings), (self.reference or self.model).mappings
        gradients = [cast(Any, parameter).main_grad for parameter in weights if parameter.requires_grad]
        state = self.optimizer.tensors() if self.config.is_trained else []
        self._offload.move([*weights, *reference, *state], gradients, keep=weights * keep_weights)

    def onload(self) -> None:
        self._offload.move()

    def start_save(self, folder: str) -> None:
        self._saving = self._state.save(folder)

    def finish_save(self) -> dict[str, str] | str:
        return self._saving.finish()

    def checksums(self, names: Sequence[str], folder: Path) -> dict[str, str]:
        return checksums.of_files(folder, names)

    def load(self, folder: str) -> None:
        self._state.load(folder)

    def _names_on(self, stage: int) -> list[str]:
        chunks, stages = self.model.layers, self.config.parallelism.pipeline
        names = [*filter(lora.is_factor, self.source.shapes), *self.source.base_names]
        return [name for name in names if chunk_of(name, chunks) % stages == stage]

    def _run(
        self, model: MegatronModel, chunks: Any, work: ShardWork, spec: OutputSpec, loss: Loss | None, adapted: bool
    ) -> PassResult:
        """Run all microbatches through Megatron's pipeline schedule, which orders the forwards and backwards."""
        if not work:
            return PassResult(0.0, [])
        for adapter in model.adapters:
            adapter.scale = self.config.lora.scale * adapted
        coefficient = self.config.megatron_cfg.moe_aux_loss_coeff if loss else 0
        aux_losses: list[AuxLoss] = []
        shape = model.settings.num_layers, model.settings.num_moe_experts
        load = torch.zeros(shape, dtype=torch.long, device=self.device) if loss and shape[1] else None

        def forward(items: Iterator[Any], call: Any) -> tuple[Outputs | Tensor, Any]:
            batch, microbatch = next(items)
            local = self.data_shard.localise(batch, microbatch, flat=True)
            if coefficient:
                aux_losses.append(AuxLoss.of(local, model.sequence_group, coefficient, self.device))
            tally = None if load is None else Tally(load, aux_losses[-1] if coefficient else None)

            def finish(outputs: Outputs) -> tuple[Tensor, int, tuple[Tensor, Outputs]]:
                value = local.loss(outputs, loss) if loss else torch.zeros((), device=self.device)
                detached = {name: values.detach() for name, values in outputs.items()}
                return value, 0, (value.detach() * local.counts_loss, detached)

            return model.forward(call, local, spec, tally), finish

        results: Sequence[tuple[Tensor, Outputs]] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(work) for _ in chunks],
            model=chunks,
            num_microbatches=len(work),
            seq_length=1,  # stages tell each other their shapes
            micro_batch_size=1,
            forward_only=loss is None,
        )
        total, aux_loss = sum(value.double() for value, _ in results), sum(own.value for own in aux_losses)
        return PassResult.of(float(total), [outputs for _, outputs in results], float(aux_loss), load)
