"""Training a Bradley-Terry reward model: a scalar head learns to score each pair's chosen sequence higher."""

from __future__ import annotations

from collections import defaultdict
from itertools import batched

import nemo_rl

VALIDATION_BATCH = 512  # pairs; it bounds the driver's memory, and changes no result


class RMJob(nemo_rl.PairJob):
    algorithm = "rm"
    defaults_file = "rm"

    rm: nemo_rl.LoopConfig = nemo_rl.LoopConfig()
    """How long a reward model trains, and when it is validated. See docs/reference/reward-models.md."""

    policy: nemo_rl.RewardModelConfig = nemo_rl.RewardModelConfig(model_name="HuggingFaceTB/SmolLM2-135M-Instruct")

    def train(self, run: nemo_rl.Run) -> None:
        loss = nemo_rl.losses.PairLoss()
        for step in run.steps(validate=lambda: validate(run, loss)):
            # Each sequence has one target, at its end. A model with a scalar head gives the loss its score there.
            batch = run.to_batch(run.rows(step))
            result = run.policy.forward_backward(batch, loss, reduction="sequence_sum", whole_episodes=True)
            run.policy.optim_step()
            metrics = loss.metrics(result.outputs["score"], batch)
            run.log({f"train/{name}": value for name, value in metrics.items()})


def validate(run: nemo_rl.Run, loss: nemo_rl.losses.PairLoss) -> dict[str, float]:
    """The means of the loss's metrics over the validation pairs."""
    means = defaultdict[str, float](float)
    for pairs in batched(run.validation_rows, VALIDATION_BATCH):
        batch = run.to_batch(pairs)
        scores = run.policy.forward(batch, outputs=["score"])["score"]
        for name, value in loss.metrics(scores, batch).items():
            means[f"validation/{name}"] += value * len(pairs) / len(run.validation_rows)
    return dict(means)
