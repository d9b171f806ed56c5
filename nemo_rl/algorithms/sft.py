"""Supervised fine-tuning (SFT): each step makes the target tokens of its examples likelier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import nemo_rl
from nemo_rl.algorithms.loss_config import LossFunctionConfig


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

        def validate() -> dict[str, float]:
            return run.validation_means(lambda examples: measure(run, examples))

        for step in run.steps(validate):
            batch = run.to_batch(run.rows(step))
            run.policy.forward_backward(batch, loss)
            run.policy.optim_step()


def measure(run: nemo_rl.Run, examples: Sequence[nemo_rl.Example]) -> tuple[dict[str, float], int]:
    """The mean negative log-likelihood of the examples' targets, whatever loss is trained with, and their number."""
    batch = run.to_batch(examples)
    losses = nemo_rl.losses.negative_log_likelihood(run.policy.forward(batch)["logprobs"], batch)
    return {"val_loss": losses.double().mean().item()}, batch.num_targets
