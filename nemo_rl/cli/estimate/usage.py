"""Adds up the simulated ranks' counts to the bytes that the busiest GPU holds, in each phase of a job."""

from collections.abc import Mapping
from dataclasses import dataclass

from nemo_rl.cli.estimate.generator import GeneratorMemory
from nemo_rl.cli.estimate.gpus import PROCESS_OVERHEAD, Gpu
from nemo_rl.cli.estimate.processes import Report
from nemo_rl.client.session import POLICY
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.runtime.layout import ClusterLayout

FRAGMENTATION = 0.05  # the allocator's waste, as a share of the tensors' peak; assumed, not measured


@dataclass(frozen=True)
class ModelUsage:
    """The bytes of one model on its busiest rank."""

    config: PolicyConfig
    stages: list[Report]  # of its simulated pipeline stages

    @property
    def busiest(self) -> Report:
        """The report of the stage that needs the most in training."""
        return max(self.stages, key=lambda stage: stage.training_peak)

    @property
    def training_peak(self) -> int:
        return self.busiest.training_peak

    @property
    def state(self) -> int:
        """The weights, the gradients and the optimizer's state."""
        return self.busiest.weights + self.busiest.gradients + self.busiest.optimizer

    @property
    def activations(self) -> int:
        return max(0, self.training_peak - self.state)

    @property
    def start(self) -> int:
        """The peak while the worker starts."""
        return max(stage.start.peak for stage in self.stages)

    @property
    def peak(self) -> int:
        return max(self.training_peak, self.start)

    def host(self, saves: bool) -> int:
        """The peak of host memory. A save copies a trained model's weights and optimizer state to the host."""
        is_saved = saves and self.config.is_trained
        return max(stage.host + (stage.weights + stage.optimizer if is_saved else 0) for stage in self.stages)


@dataclass(frozen=True)
class GpuUsage:
    """The bytes on a GPU that has the busiest rank of every model.

    The models take turns. While one starts or computes, the others hold only their state.
    """

    gpu: Gpu
    layout: ClusterLayout
    models: Mapping[str, ModelUsage]  # by name, including the policy
    generator: GeneratorMemory | None  # if the job samples

    @property
    def policy(self) -> ModelUsage:
        return self.models[POLICY]

    @property
    def further_models(self) -> dict[str, ModelUsage]:
        return {name: model for name, model in self.models.items() if name != POLICY}

    @property
    def colocated_generator(self) -> GeneratorMemory | None:
        return self.generator if self.layout.colocated else None

    @property
    def resident_generator(self) -> int:
        """What a generator keeps on this GPU while the models train. vLLM sleeps, and keeps nothing."""
        generator = self.colocated_generator
        return generator.weights + generator.cache if generator and not generator.is_vllm else 0

    @property
    def state(self) -> int:
        return sum(model.state for model in self.models.values())

    @property
    def activations(self) -> int:
        """Those of the model that has the most."""
        return max(model.activations for model in self.models.values())

    @property
    def start(self) -> int:
        """The peak while the models start, one after another."""
        return max(model.start + self.state - model.state for model in self.models.values())

    @property
    def models_peak(self) -> int:
        return self.state + max(model.peak - model.state for model in self.models.values())

    @property
    def refit(self) -> int:
        """The peak during a refit, including the weights of a generator on this GPU."""
        generator = self.colocated_generator
        sending = max(stage.refit.peak for stage in self.policy.stages) + (generator.weights if generator else 0)
        if generator and generator.is_vllm:  # the further models have been offloaded
            return sending
        return sending + sum(model.state for model in self.further_models.values())

    @property
    def peak(self) -> int:
        return max(self.models_peak + self.resident_generator, self.refit)

    def needed(self, tensor_bytes: int) -> int:
        """The GPU memory that it takes to hold `tensor_bytes` of tensors."""
        processes = len(self.models) + bool(self.colocated_generator)
        return int(tensor_bytes * (1 + FRAGMENTATION)) + (PROCESS_OVERHEAD * processes if self.layout.on_gpus else 0)

    def is_too_much(self, tensor_bytes: int) -> bool:
        return self.needed(tensor_bytes) > self.gpu.memory
