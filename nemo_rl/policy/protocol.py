"""What a policy worker does. A worker knows no algorithm, no planner and no Ray."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from nemo_rl.batch import Batch, Loss
from nemo_rl.nn import pretrained
from nemo_rl.nn.device import matmul_rate
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.nn.memory import MemoryTrial
from nemo_rl.nn.outputs import Outputs, OutputSpec
from nemo_rl.packing.balance import FlopsModel
from nemo_rl.packing.plan import Microbatch

# A data shard's microbatches, each with its sequences.
type ShardWork = Sequence[tuple[Batch, Microbatch]]


@dataclass(frozen=True)
class Capabilities:
    flops: FlopsModel
    matmul_rate: float  # measured FLOP/s of this rank
    max_positions: int | None
    starting_weights: str  # a fingerprint of the model as it was loaded; only rank 0 has it
    on_gpu: bool
    can_pack: bool = True
    kernel_fallback: str | None = None  # which kernel failed its check
    fallback: str | None = None  # what the self-check ruled out, and why

    @classmethod
    def of(
        cls, model_config: Any, device: torch.device, dtype: torch.dtype, starting_weights: str, kernels: Kernels
    ) -> Self:
        flops, positions = pretrained.flops_model(model_config), pretrained.max_positions(model_config)
        rate, on_gpu = matmul_rate(device, dtype), device.type == "cuda"
        return cls(flops, rate, positions, starting_weights, on_gpu, kernel_fallback=kernels.fallback)


@dataclass(frozen=True)
class PassResult:
    loss: float  # a context-parallel group's is counted on its first rank only
    outputs: list[Outputs]  # of each microbatch, on the host
    aux_loss: float = 0.0  # this rank's part of a mixture's auxiliary loss
    # [layers with experts, experts]: this rank's part of how many tokens each got. A shared token counts for each
    # of its sequences, and padding does not count, so the sum over the ranks is the same in every layout.
    expert_load: Tensor | None = None

    @classmethod
    def of(cls, loss: float, outputs: list[Outputs], aux_loss: float = 0.0, expert_load: Tensor | None = None) -> Self:
        """Copy the tensors to the host, which waits for the device."""
        outputs = [{name: values.cpu() for name, values in own.items()} for own in outputs]
        return cls(loss, outputs, aux_loss, None if expert_load is None else expert_load.cpu())


@dataclass(frozen=True)
class StepResult:
    grad_norm: float  # before clipping; if it is not finite, the step was not taken
    lr: float


@dataclass(frozen=True)
class WeightListing:
    """The tensors that a generator gets: under their transformers names, in the precision computed with."""

    stages: list[dict[str, Tensor]]  # each pipeline stage's, on the meta device
    group_size: int  # so many ranks in a row hold their stage's tensors between them


class PolicyWorker(Protocol):
    """All ranks must make the same calls in the same order. Only the last pipeline stage has outputs and a loss."""

    device: torch.device

    def capabilities(self) -> Capabilities: ...

    def forward(self, work: ShardWork, spec: OutputSpec, reference: bool) -> PassResult: ...

    def forward_backward(self, work: ShardWork, spec: OutputSpec, loss: Loss) -> PassResult:
        """Accumulate the gradient of sum(loss * weight)."""

    def trial(self, work: ShardWork) -> MemoryTrial:
        """Run a training pass and measure its memory. Call it before the first step."""

    def forget_gradients(self) -> bool:
        """Drop the accumulated gradients, also those of a failed pass. Return whether this worker can go on."""

    def step(self, lr_factor: float) -> StepResult:
        """Clip, update and clear the gradient. With none accumulated, it counts as zero."""

    def weight_listing(self) -> WeightListing: ...

    def weights(self, with_base: bool = True) -> Iterator[tuple[str, Tensor]]:
        """This pipeline stage's whole tensors, one at a time, as `weight_listing` has them.

        An adapter is not merged in. Its factors come first, and are all that comes unless `with_base`.
        Only the ranks of one of the listing's groups need to call it together.
        """

    def offload(self, keep_weights: bool) -> None:
        """Between steps, leave the device's memory to the generator. With `keep_weights`, `weights` still works."""

    def onload(self) -> None: ...

    def start_save(self, folder: str) -> None:
        """Begin to write this rank's part of the weights and the optimizer's state."""

    def finish_save(self) -> dict[str, str] | str:
        """Wait for that, in any thread. Return the checksums of this rank's files, or why they are not whole."""

    def checksums(self, names: Sequence[str], folder: Path) -> dict[str, str]: ...

    def load(self, folder: str) -> None:
        """Load the weights and the optimizer's state of a checkpoint, on any number of ranks."""
