"""Training a Bradley-Terry reward model: a scalar head learns to score each pair's chosen sequence higher."""

from __future__ import annotations

from collections.abc import Sequence

import nemo_rl


class RMJob(nemo_rl.PairJob):
    algorithm = "rm"
    defaults_file = "rm"

    rm: nemo_rl.LoopConfig = nemo_rl.LoopConfig()
    """How long a reward model trains, and when it is validated. See docs/reference/reward-models.md."""

    policy: nemo_rl.RewardModelConfig = nemo_rl.RewardModelConfig(model_name="HuggingFaceTB/SmolLM2-135M-Instruct")

    def train(self, run: nemo_rl.Run) -> None:
        loss = nemo_rl.losses.PairLoss()

        def measure(pairs: Sequence[nemo_rl.Example]) -> tuple[dict[str, float], int]:
            batch = run.to_batch(pairs)
            return loss.metrics(run.policy.forward(batch, outputs=["score"])["score"], batch), len(pairs)

        for step in run.steps(validate=lambda: run.validation_means(measure)):
            # Each sequence has one target, at its end. A model with a scalar head gives the loss its score there.
            batch = run.to_batch(run.rows(step))
            result = run.policy.forward_backward(batch, loss, reduction="sequence_sum", whole_episodes=True)
            run.policy.optim_step()
            metrics = loss.metrics(result.outputs["score"], batch)
            run.log({f"train/{name}": value for name, value in metrics.items()})
