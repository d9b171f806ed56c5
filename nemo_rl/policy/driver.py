"""The driver's handle on the policy: it plans a batch, calls the workers and restores the order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.base.workers import WorkerGroup
from nemo_rl.batch import Batch
from nemo_rl.errors import Diverged, UserError, is_out_of_memory
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.losses import Loss
from nemo_rl.packing.plan import Plan, plan
from nemo_rl.policy.budget import Budget
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.optimizer import lr_factor
from nemo_rl.policy.protocol import Capabilities, Share, StepResult

MAX_SKIPPED_IN_A_ROW = 3


@dataclass(frozen=True)
class TrainingPass:
    loss: float
    logprobs: Tensor  # per target, in the batch's order
    plan: Plan
    aux_loss: float
    entropy: Tensor | None  # per target, if the pass was asked for it


class Policy:
    def __init__(
        self,
        workers: WorkerGroup,
        config: PolicyConfig,
        total_steps: Callable[[], int] = lambda: 1,
        report: Callable[[str], None] = print,
    ) -> None:
        """`total_steps` gives the number of optimizer steps that the schedule spans. `report` hears of a retry."""
        self.workers, self.config, self.total_steps, self._report = workers, config, total_steps, report
        self.capabilities: Capabilities = workers.call("capabilities")[0]
        self.steps = 0
        self.skipped_in_a_row = 0
        self._has_gradient = self._in_pass = False
        self._budget = Budget(config, self.capabilities)
        self.measured_budget = self._budget.measure(workers) if self._budget.is_auto else None

    def logprobs(self, batch: Batch, sampling: Sampling, reference: bool = False) -> Tensor:
        """Per target, under the current model or the one that the run started from."""
        planned, results = self._pass(batch, False, sampling, reference)
        return _in_batch_order(batch, planned, self._by_lane(results), sampling)

    def forward_backward(self, batch: Batch, sampling: Sampling, loss: Loss) -> TrainingPass:
        """Accumulate the gradient of sum(loss * weight), where `weight` is a column of the batch."""
        planned, results = self._pass(batch, True, sampling, loss)
        self._has_gradient = True
        lanes = self._by_lane(results)
        scores = _in_batch_order(batch, planned, [lane.logprobs for lane in lanes], sampling)
        logprobs, entropy = scores.unbind(1) if sampling.with_entropy else (scores, None)
        aux_loss = sum(result.aux_loss for result in results)
        return TrainingPass(sum(lane.loss for lane in lanes), logprobs, planned, aux_loss, entropy)

    def step(self) -> StepResult:
        factor = lr_factor(self.config.scheduler, self.steps, self.total_steps())
        self.steps += 1  # first, as the weights may have changed even if the call fails
        result = self.workers.call("step", factor)[0]
        self._has_gradient = False
        self.skipped_in_a_row = 0 if math.isfinite(result.grad_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise Diverged(
                f"The gradient was not finite in {self.skipped_in_a_row} optimizer steps in a row. "
                "Lower policy.optimizer.kwargs.lr, and check the scale of any rewards."
            )
        return result

    def recover(self) -> bool:
        """Whether the workers can be called again, after an error here or elsewhere."""
        return not self._in_pass or (self.workers.size == 1 and self.workers.call("forget_gradients")[0])

    def save(self, folder: Path) -> dict[str, str]:
        """Returns the checksum of each file, from the rank that wrote it."""
        written = {name: own for files in self.workers.call("save", str(folder)) for name, own in files.items()}
        if not all((folder / name).exists() for name in written):
            raise UserError(
                f"Not all nodes see the same {folder}. Set checkpointing.checkpoint_dir to a shared folder."
            )
        return written

    def load(self, folder: Path, steps: int, skipped_in_a_row: int) -> None:
        self.workers.call("load", str(folder))
        self.steps, self.skipped_in_a_row = steps, skipped_in_a_row

    def _pass(self, batch: Batch, training: bool, *args: Any) -> tuple[Plan, list[Any]]:
        """A lone rank that runs out of memory starts over with smaller microbatches. Others would be left waiting."""
        while True:
            planned, shares = self._plan(batch, training)
            try:
                self._in_pass = True
                results = self.workers.scatter("forward_backward" if training else "logprobs", shares, *args)
                self._in_pass = False
                return planned, results
            except Exception as error:
                may_retry = is_out_of_memory(error) and self.workers.size == 1 and not self._has_gradient
                if not may_retry or not (tokens := self._budget.lower(batch, planned, training)):
                    raise
                cause = str(error)
            # Outside the handler, where the exception no longer holds the pass's tensors.
            if not self.workers.call("forget_gradients")[0]:
                raise UserError(cause)
            key = "train_mb_tokens" if training else "logprob_mb_tokens"
            self._report(f"The policy ran out of memory. Going on with {key}={tokens}, which changes no gradient.")

    def _plan(self, batch: Batch, training: bool) -> tuple[Plan, list[Share]]:
        parallel, ranks = self.config.parallelism, self.workers.size
        planned = plan(batch, self._budget.modes(batch, training), self.capabilities.flops, parallel.lanes(ranks))
        shares = [[(batch.select(mb.sequences), mb) for mb in lane] for lane in planned.ranks]
        return planned, [shares[parallel.lane_of(rank, ranks)] for rank in range(ranks)]

    def _by_lane[T](self, by_rank: list[T]) -> list[T]:
        parallel, ranks = self.config.parallelism, self.workers.size
        return [by_rank[parallel.reporting_rank(lane, ranks)] for lane in range(parallel.lanes(ranks))]


def _in_batch_order(batch: Batch, planned: Plan, lanes: list[list[Tensor]], sampling: Sampling) -> Tensor:
    result = torch.zeros((batch.num_targets, 2) if sampling.with_entropy else batch.num_targets)
    for microbatches, logprobs in zip(planned.ranks, lanes, strict=True):
        for microbatch, values in zip(microbatches, logprobs, strict=True):
            result[batch.target_indices(microbatch.sequences)] = values
    return result
