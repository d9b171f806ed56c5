"""Rejection-sampling fine-tuning: sample several answers to each prompt, and fine-tune on the best of them.

This is a whole algorithm in one file. As a `RolloutJob`, it takes the data, rewards, tools and agents that GRPO takes:

    uv run examples/rejection_sampling.py [key=value ...]
    uv run nemo-rl run examples/rejection_sampling.py:RejectionSamplingJob [key=value ...]

With no keys, a small model learns sums in a few minutes.
"""

import sys

from pydantic import PositiveInt

import nemo_rl


class RejectionSamplingConfig(nemo_rl.RolloutConfig):
    """The `rejection_sampling` section. The first three keys are those of every `RolloutJob`, with other defaults."""

    max_num_steps: PositiveInt | None = 10
    num_prompts_per_step: PositiveInt = 8
    num_generations_per_prompt: PositiveInt = 8
    min_reward: float = 1.0  # an answer with less is rejected
    max_kept_per_prompt: PositiveInt = 2  # so that easy prompts do not crowd out hard ones


class RejectionSamplingJob(nemo_rl.RolloutJob):
    algorithm = "rejection_sampling"
    title = "Rejection sampling"

    rejection_sampling: RejectionSamplingConfig = RejectionSamplingConfig()

    def train(self, run: nemo_rl.Run) -> None:
        """The run logs the loss and the rewards, validates, saves checkpoints, and resumes from them."""
        for step in run.steps(validate=run.rollouts.validate):
            groups = run.rollouts.take(step)
            kept = [episode for group in groups for episode in self.best_of(group)]
            run.log(
                {
                    "train/kept_episodes": len(kept),
                    "train/solved_prompts": sum(bool(self.best_of(group)) for group in groups) / len(groups),
                }
            )
            # A step that keeps nothing has no minibatch, and so leaves the weights as they are.
            for minibatch in run.to_batch(kept).minibatches(self.policy.train_global_batch_size):
                run.policy.forward_backward(minibatch, nemo_rl.losses.negative_log_likelihood)
                run.policy.optim_step()

    def best_of(self, group: nemo_rl.Group) -> list[nemo_rl.Episode]:
        """The distinct, finished episodes with enough reward: the highest rewards first, and then the shortest."""
        config = self.rejection_sampling
        accepted = [
            episode for episode in group.episodes if episode.reward >= config.min_reward and not episode.truncated
        ]
        distinct = {tuple(episode.sampled_tokens): episode for episode in accepted}
        ranked = sorted(distinct.values(), key=lambda episode: (-episode.reward, len(episode.sampled_tokens)))
        return ranked[: config.max_kept_per_prompt]


def main() -> None:
    """From Python, the class takes the place of an algorithm's name. Later overrides win."""
    overrides = ["policy.optimizer.kwargs.lr=2e-5", *sys.argv[1:]]
    try:
        result = nemo_rl.train(RejectionSamplingJob, overrides)
    except nemo_rl.UserError as error:
        sys.exit(f"Error: {error}")
    accuracies = [line["validation/accuracy"] for line in result.metrics if "validation/accuracy" in line]
    if accuracies:
        print(f"Accuracy went from {accuracies[0]:.1%} to {accuracies[-1]:.1%}. The run is in {result.folder}.")


if __name__ == "__main__":
    main()
