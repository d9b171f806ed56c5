"""The DTensor policy worker: one rank of FSDP2."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.base import checksums
from nemo_rl.batch import Loss
from nemo_rl.nn import lora, memory
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.kernels.table import choose_kernels, offer_recurrent_kernels, with_recurrent_kernels
from nemo_rl.nn.outputs import Outputs, OutputSpec
from nemo_rl.nn.pretrained import head_dim, meta_model
from nemo_rl.nn.process_group import join_process_group
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.data_shard import DataShard, LocalMicrobatch
from nemo_rl.policy.dtensor.gradients import abandon_pass, can_reduce_once, reducing_once, total_norm
from nemo_rl.policy.dtensor.loader import PretrainedLoader
from nemo_rl.policy.dtensor.operators import kernels_of
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.self_check import checked_scorer
from nemo_rl.policy.dtensor.sharding import checkpoint_activations, layers_of, ranks_of_a_copy, reshard, whole
from nemo_rl.policy.dtensor.state import load_state, save_state
from nemo_rl.policy.offload import Offload, optimizer_tensors
from nemo_rl.policy.optimizer import build_optimizer, clip
from nemo_rl.policy.protocol import Capabilities, PassResult, ShardWork, StepResult, WeightListing


class DTensorPolicyWorker:
    """Implements `PolicyWorker`, under Ray, under torchrun or alone."""

    def __init__(self, config: PolicyConfig, with_reference: bool = False, seed: int = 0) -> None:
        """`seed` initialises an adapter and a scalar head."""
        self.config = config
        self.device = local_device()
        self.dtype = compute_dtype(config.precision, self.device)
        join_process_group(self.device, host_tensors=config.dtensor_cfg.cpu_offload)
        self.data_shard = DataShard(config.parallelism)

        if config.fused_kernels:
            offer_recurrent_kernels(self.device, self.dtype)
        loader = PretrainedLoader(config, self.device, seed)
        model = meta_model(loader.config)
        sinks = any(hasattr(module, "sinks") for module in model.modules())
        kernels = choose_kernels(self.device, self.dtype, config.fused_kernels, head_dim(loader.config), sinks)
        self.kernels = with_recurrent_kernels(kernels, kernels_of(model), self.device, self.dtype)
        self._starting_weights = loader.fingerprint
        self.scorer, self.verdict = checked_scorer(loader, self.dtype, self.kernels)
        self.reference = self.scorer if config.lora.enabled else None
        if with_reference and self.reference is None:
            self.reference = loader.scorer(self.dtype, trainable=False, kernels=self.kernels)
        if config.compile:
            for scorer in filter(None, {self.scorer, self.reference}):
                for layer in layers_of(scorer.model):
                    layer.forward = torch.compile(layer.forward)
        if config.dtensor_cfg.activation_checkpointing:
            checkpoint_activations(self.scorer)
        self._reduces_once = can_reduce_once(self.scorer, config)
        self._parameters = [parameter for parameter in self.scorer.parameters() if parameter.requires_grad]
        self.optimizer = build_optimizer(config.optimizer, self._parameters or [{"params": []}])  # none if frozen
        self._base_lrs = [group["lr"] for group in self.optimizer.param_groups]
        self._last_run: PackedModel | None = None  # FSDP can only reset a model that has run
        self._offload = Offload(self.device)

    def capabilities(self) -> Capabilities:
        found = Capabilities.of(self.scorer.model.config, self.device, self.dtype, self._starting_weights, self.kernels)
        return replace(found, can_pack=self.verdict.can_pack, fallback=self.verdict.fallback)

    @torch.no_grad()
    def forward(self, work: ShardWork, spec: OutputSpec, reference: bool) -> PassResult:
        scorer = self.reference if reference else self.scorer
        if scorer is None:
            raise RuntimeError("this worker was built without a reference model")
        with lora.adapter_off(scorer) if reference else nullcontext(), scorer.in_precision():
            # The reference is not the model that sampled, so it routes in its own way.
            work = [(replace(batch, per_token={}) if reference else batch, microbatch) for batch, microbatch in work]
            results = [self._score(scorer, self.data_shard.localise(*item), spec) for item in work]
        reshard(scorer)
        return PassResult.of(0.0, results)

    def forward_backward(self, work: ShardWork, spec: OutputSpec, loss: Loss) -> PassResult:
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        results, load = [], None
        with self.scorer.in_precision():
            for item in reducing_once(self.scorer, work, self._reduces_once):
                local = self.data_shard.localise(*item)
                outputs = self._score(self.scorer, local, spec)
                if (own_load := self.scorer.expert_load(local.layout)) is not None:
                    load = own_load if load is None else load + own_load
                value = local.loss(outputs, loss)
                value.backward()
                total += value.detach() * local.counts_loss
                results.append({name: values.detach() for name, values in outputs.items()})
                del outputs  # one that the loss did not read still holds its logits
        return PassResult.of(total.item(), results, expert_load=load)

    def trial(self, work: ShardWork) -> memory.MemoryTrial:
        run = partial(self.forward_backward, work, OutputSpec(), negative_log_likelihood)
        return memory.MemoryTrial.of(run, self.device, self._parameters)

    def forget_gradients(self) -> bool:
        self.optimizer.zero_grad()
        memory.release(self.device)
        return self._last_run is None or abandon_pass(self._last_run)

    def step(self, lr_factor: float) -> StepResult:
        # Optimizers pass over a missing gradient, but apply momentum and decay to a zero one.
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        for group, base in zip(self.optimizer.param_groups, self._base_lrs, strict=True):
            group["lr"] = base * lr_factor

        norm = total_norm(gradients, self.device)
        if clip(gradients, norm, self.config.max_grad_norm):
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self.scorer.on_cpu_layers)
        return StepResult(norm, self.optimizer.param_groups[0]["lr"])

    def weight_listing(self) -> WeightListing:
        listing = {
            name: torch.empty(tensor.shape, dtype=self._sent_as(tensor), device="meta")
            for name, tensor in lora.unmerged_weights(self.scorer.model, with_base=True).items()
        }
        return WeightListing([listing], ranks_of_a_copy(self.config))

    def weights(self, with_base: bool = True) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in lora.unmerged_weights(self.scorer.model, with_base).items():
            yield name, whole(tensor.detach().to(self.device, self._sent_as(tensor)))

    def offload(self, keep_weights: bool) -> None:
        weights, reference = list(self.scorer.parameters()), (self.reference or self.scorer).parameters()
        self._offload.move([*weights, *reference, *optimizer_tensors(self.optimizer)], keep=weights * keep_weights)

    def onload(self) -> None:
        self._offload.move()

    def start_save(self, folder: str) -> None:
        self._saving = save_state(self.scorer.model, self.optimizer, folder)

    def finish_save(self) -> dict[str, str] | str:
        return self._saving.finish()

    def checksums(self, names: Sequence[str], folder: Path) -> dict[str, str]:
        return checksums.of_files(folder, names)

    def load(self, folder: str) -> None:
        load_state(self.scorer.model, self.optimizer, folder, idle_step=lambda: self.step(0))

    def _sent_as(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype

    def _score(self, scorer: PackedModel, local: LocalMicrobatch, spec: OutputSpec) -> Outputs:
        self._last_run = scorer
        return local.merge(scorer(local.layout, spec, self.verdict.chunked_head, local.context_group))
