"""Runs the simulations of `nemo-rl estimate`, one child process for each simulated rank. `__main__.py` is the child."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from nemo_rl.cli.estimate.gpus import Gpu
from nemo_rl.compat.simulated_gpu.meter import Counts
from nemo_rl.errors import UserError
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.runtime.children import ChildDied, ChildProcess


@dataclass(frozen=True)
class Setup:
    """What to simulate: one rank of a job, on one kind of GPU."""

    worker: WorkerSpec
    gpu: Gpu
    ranks: int = 1  # the world size
    rank: int = 0
    outputs: OutputSpec = field(default_factory=OutputSpec)
    shares_prefixes: bool = False  # whether to measure microbatches whose sequences share prefixes
    refits: bool = False  # whether the rank sends its weights to a generator
    stored_as: Any = None  # the model's config, if the engine takes tensors named and shaped as in the model's files
    offloads: bool = False  # whether the rank moves its state to the host to make room for the generator
    image_size: tuple[int, int] | None = None  # the width and height of the images, if the job has any


@dataclass(frozen=True)
class TowerReport:
    """The measurements of the vision tower, which a `Report`'s figures include. Sizes are in bytes."""

    image_size: tuple[int, int]
    image_tokens: int  # the placeholders of one image
    parameters: int
    weights: int  # of one whole tower, in the compute dtype
    copies: int  # the rank's unsharded copies. One that shares the model's tensors takes nothing
    features_per_token: int
    forward_peak: int  # the most that one image takes at once, without gradients
    kept: int  # the activations that one image keeps for its backward, if the tower is trained
    peak: int  # the most that one image takes at once, in its forward and any backward
    flops: int  # of one image's forward


@dataclass(frozen=True)
class Report:
    """The measurements of one simulated rank, by phase. Sizes are in bytes."""

    tokens: int  # the number of tokens of a microbatch, on this rank
    start: Counts  # starting the worker
    microbatch: Counts  # the smallest training pass. Its sequences are unrelated, of maximum length, and all targets
    accumulation: Counts  # several microbatches, once the optimizer has its state
    step: Counts  # the optimizer step after those microbatches
    refit: Counts  # gathering the weights for the generator; with offloading, after the other state is on the host
    weights: int
    gradients: int
    optimizer: int
    host: int  # peak host memory
    fallback: str | None  # what the worker fell back to if its self-check failed
    tower: TowerReport | None = None  # if the job has images

    @property
    def training_peak(self) -> int:
        """The most bytes of GPU tensors that are live during any pass or optimizer step."""
        return max(counts.peak for counts in (self.microbatch, self.step, self.accumulation))


def simulate(setups: Sequence[Setup]) -> list[Report]:
    """Simulate all setups in parallel. Raises UserError if this machine cannot simulate, or a simulation fails."""
    if sys.platform != "linux" or torch.version.cuda is None:
        raise UserError("A GPU can be simulated only on Linux, with a CUDA build of torch. No GPU is needed.")
    with ExitStack() as stack:
        children = [stack.enter_context(ChildProcess("nemo_rl.cli.estimate")) for _ in setups]
        try:
            for child, setup in zip(children, setups, strict=True):
                child.send(setup)
            return [child.receive() for child in children]
        except ChildDied:
            raise UserError(
                f"The simulation crashed. It is written for torch 2.14, and this is {torch.__version__}."
            ) from None
