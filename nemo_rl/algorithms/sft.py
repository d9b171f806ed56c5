"""Supervised fine-tuning (SFT): each step makes the target tokens of its examples likelier."""

from __future__ import annotations

from itertools import batched
from typing import ClassVar

import nemo_rl
from nemo_rl.algorithms.loss_config import LossFunctionConfig

VALIDATION_BATCH = 1024  # examples; it bounds the driver's memory, and changes no result


class SFTJob(nemo_rl.ExampleJob):
    algorithm = "sft"
    defaults_file = "sft"
    ranking_metrics: ClassVar[dict[str, bool]] = {"validation/val_loss": False, "train/loss": False}
    function_keys: ClassVar[dict[str, str]] = {"loss": "loss_fn.function"}

    sft: nemo_rl.ExampleConfig = nemo_rl.ExampleConfig()
    """How long SFT runs, and which tokens of a conversation it learns. See docs/reference/sft.md."""

    loss_fn: LossFunctionConfig = LossFunctionConfig()

    def train(self, run: nemo_rl.Run) -> None:
        loss = run.function("loss_fn.function") or nemo_rl.losses.negative_log_likelihood
        for step in run.steps(validate=lambda: validate(run)):
            batch = run.to_batch(run.rows(step))
            run.policy.forward_backward(batch, loss)
            run.policy.optim_step()


def validate(run: nemo_rl.Run) -> dict[str, float]:
    """The mean negative log-likelihood of the validation targets, whatever loss is trained with."""
    total_loss = 0.0
    num_targets = 0
    for examples in batched(run.validation_rows, VALIDATION_BATCH):
        batch = run.to_batch(examples)
        logprobs = run.policy.forward(batch)["logprobs"]
        total_loss += nemo_rl.losses.negative_log_likelihood(logprobs, batch).double().sum().item()
        num_targets += batch.num_targets
    return {"validation/val_loss": total_loss / num_targets} if num_targets else {}
