"""Simulating ranks, each in a process of its own, and what comes back."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any

import torch

from nemo_rl.cli.estimate.gpus import Gpu
from nemo_rl.cli.estimate.meter import Counts
from nemo_rl.errors import UserError
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.runtime.children import start_module


@dataclass(frozen=True)
class Setup:
    worker: WorkerSpec
    gpu: Gpu
    ranks: int = 1
    rank: int = 0
    outputs: OutputSpec = field(default_factory=OutputSpec)
    shares_prefixes: bool = False  # whether the memory is that of microbatches whose sequences do
    refits: bool = False
    stored_as: Any = None  # as in `StreamSpec`
    offloads: bool = False


@dataclass(frozen=True)
class Report:
    """Sizes are in bytes."""

    tokens: int  # of a microbatch, on this rank
    start: Counts
    microbatch: Counts  # the fewest that a pass has, of unrelated sequences of the greatest length, all targets
    accumulation: Counts  # several microbatches, once the optimizer has its state
    step: Counts  # the optimizer's, after those
    refit: Counts  # gathering the weights for the generator; with offloading, after the rest has left
    weights: int
    gradients: int
    optimizer: int
    host: int  # at its peak
    fallback: str | None  # of the self-check

    @property
    def training_peak(self) -> int:
        return max(counts.peak for counts in (self.microbatch, self.step, self.accumulation))


def simulate(setups: Sequence[Setup]) -> list[Report]:
    if sys.platform != "linux" or torch.version.cuda is None:
        raise UserError("A GPU can be simulated only on Linux, with a CUDA build of torch. No GPU is needed.")
    with ExitStack() as stack:
        connections = []
        for setup in setups:
            ours, theirs = Pipe()
            process = stack.enter_context(start_module("nemo_rl.cli.estimate", [theirs]))
            stack.callback(process.kill)
            stack.enter_context(ours).send(setup)
            connections.append(ours)
        try:
            answers = [connection.recv() for connection in connections]
        except (EOFError, ConnectionError):
            raise UserError(
                f"The simulation crashed. It is written for torch 2.14, and this is {torch.__version__}."
            ) from None
    for answer in answers:
        if isinstance(answer, UserError):
            raise answer
    return answers
