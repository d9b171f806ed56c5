"""The driver's handle on the policy: it plans a batch, calls the workers and restores the order."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.batch import Batch, Loss
from nemo_rl.errors import Diverged, UserError, is_out_of_memory
from nemo_rl.nn.outputs import SCORE, Outputs, OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.packing.plan import Plan, plan
from nemo_rl.policy.budget import Budget
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.optimizer import lr_factor
from nemo_rl.policy.protocol import Capabilities, PassResult, ShardWork, StepResult
from nemo_rl.runtime.protocol import WorkerGroup

MAX_SKIPPED_IN_A_ROW = 3


@dataclass(frozen=True)
class TrainingPass:
    loss: float
    outputs: Outputs  # per target, in the batch's order
    plan: Plan
    aux_loss: float
    expert_load: Tensor | None  # [layers with experts, experts]: the tokens that each got


class Policy:
    def __init__(
        self,
        workers: WorkerGroup,
        config: PolicyConfig,
        total_steps: Callable[[], int] = lambda: 1,
        report: Callable[[str], None] = print,
    ) -> None:
        """`total_steps` gives the number of optimizer steps that the schedule spans. `report` is told of retries."""
        self.workers, self.config, self.total_steps, self._report = workers, config, total_steps, report
        self.capabilities: Capabilities = workers.call("capabilities")[0]
        self.steps = 0
        self.skipped_in_a_row = 0
        self._has_gradient = self._in_pass = False
        self._budget = Budget(config, self.capabilities)
        self.measured_budget = self._budget.measure(workers) if self._budget.is_auto else None

    def forward(
        self, batch: Batch, sampling: Sampling, outputs: Sequence[str], reference: bool = False, top: int = 0
    ) -> Outputs:
        """Compute the named outputs of each target, under the current model or the one that the run started from."""
        spec = OutputSpec(sampling, tuple(outputs), top)
        planned, results = self._pass(batch, False, (spec, reference))
        return _in_batch_order(batch, planned, self._by_shard(results), spec)

    def logprobs(self, batch: Batch, sampling: Sampling, reference: bool = False) -> Tensor:
        return self.forward(batch, sampling, ("logprobs",), reference)["logprobs"]

    def forward_backward(
        self,
        batch: Batch,
        sampling: Sampling,
        loss: Loss,
        outputs: Sequence[str] = ("logprobs",),
        for_plan: Callable[[Plan], Batch] | None = None,
    ) -> TrainingPass:
        """Accumulate the gradient of sum(loss * weight), where `weight` is a column of the batch.

        `for_plan` gives the batch with further columns, which the loss needs in that plan's microbatches.
        """
        names = SCORE if tuple(outputs) == SCORE else tuple(dict.fromkeys(("logprobs", *outputs)))
        spec = OutputSpec(sampling, names)
        planned, results = self._pass(batch, True, (spec, loss), for_plan)
        self._has_gradient = True
        shards = self._by_shard(results)
        total, aux_loss = sum(shard.loss for shard in shards), sum(result.aux_loss for result in results)
        loads = [result.expert_load for result in results if result.expert_load is not None]
        load = torch.stack(loads).sum(0) if loads else None
        return TrainingPass(total, _in_batch_order(batch, planned, shards, spec), planned, aux_loss, load)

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

    def start_save(self, folder: Path) -> None:
        """Save weights and optimizer state as they are now. The workers write them while other calls go on."""
        folder.mkdir(exist_ok=True)
        self.workers.call("start_save", str(folder))

    def finish_save(self, folder: Path) -> dict[str, str]:
        """Wait for the files, in any thread. Return each one's checksum, from the rank that wrote it."""
        written: dict[str, str] = {}
        for files in self.workers.call_aside("finish_save"):
            if isinstance(files, str):
                raise OSError(f"A rank failed to save: {files}")
            written |= files
        if not all((folder / name).exists() for name in written):
            raise UserError(
                f"Not all nodes see the same {folder}. Set checkpointing.checkpoint_dir to a shared folder."
            )
        return written

    def checksums(self, folder: Path, names: Sequence[str]) -> dict[str, str]:
        """The ranks share the files out."""
        shares = [names[rank :: self.workers.size] for rank in range(self.workers.size)]
        return dict(ChainMap(*self.workers.scatter("checksums", shares, folder)))

    def load(self, folder: Path, steps: int, skipped_in_a_row: int) -> None:
        self.workers.call("load", str(folder))
        self.steps, self.skipped_in_a_row = steps, skipped_in_a_row

    def _pass(
        self, batch: Batch, training: bool, args: tuple[Any, ...], for_plan: Callable[[Plan], Batch] | None = None
    ) -> tuple[Plan, list[PassResult]]:
        """Plan and run a pass. Out of memory, a lone rank retries with smaller microbatches; several would hang."""
        while True:
            parallel, modes = self.config.parallelism, self._budget.modes(batch, training)
            shards = parallel.data_shards(self.workers.size)
            planned = plan(batch, modes, self.capabilities.flops, shards, parallel.microbatches)
            work = self._by_rank(for_plan(planned) if for_plan else batch, planned)
            try:
                self._in_pass = True
                results = self.workers.scatter("forward_backward" if training else "forward", work, *args)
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

    def _by_rank(self, batch: Batch, planned: Plan) -> list[ShardWork]:
        parallel, ranks = self.config.parallelism, self.workers.size
        work = [[(batch.select(mb.sequences), mb) for mb in shard] for shard in planned.shards]
        return [work[parallel.data_shard_of(rank, ranks)] for rank in range(ranks)]

    def _by_shard(self, by_rank: list[PassResult]) -> list[PassResult]:
        parallel, ranks = self.config.parallelism, self.workers.size
        return [by_rank[parallel.reporting_rank(shard, ranks)] for shard in range(parallel.data_shards(ranks))]


def _in_batch_order(batch: Batch, planned: Plan, shards: list[PassResult], spec: OutputSpec) -> Outputs:
    pairs = list(zip(chain(*planned.shards), chain(*(shard.outputs for shard in shards)), strict=True))
    like = {name: pairs[0][1][name] if pairs else torch.zeros(0) for name in spec.names}
    ordered = {name: own.new_zeros(batch.num_targets, *own.shape[1:]) for name, own in like.items()}
    for microbatch, outputs in pairs:
        for name, values in outputs.items():
            ordered[name][batch.target_indices(microbatch.sequences)] = values
    return ordered
