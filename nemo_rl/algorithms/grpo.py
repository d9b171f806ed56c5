"""Group relative policy optimization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.algorithms.rollouts import Collector, Scored
from nemo_rl.algorithms.update import update
from nemo_rl.batch import Batch
from nemo_rl.checkpoint.saver import Saver
from nemo_rl.data.order import Schedule
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.objectives.losses import ClippedLoss
from nemo_rl.policy.driver import Policy
from nemo_rl.tracking.timer import Timer

MAX_HEALTHY_PROB_ERROR = 1.05


@dataclass(frozen=True)
class GRPO:
    config: GRPOConfig
    policy: Policy
    collector: Collector
    refit: Callable[[int], None]  # gives the generator the policy's weights, under this version
    loss: ClippedLoss
    sampling: Sampling
    validation: Sequence[Problem]
    saver: Saver

    def train(self, schedule: Schedule[Problem], done: int = 0) -> None:
        """`done` steps have been taken before."""
        last_step, samples = len(schedule), self.config.num_generations_per_prompt
        self.refit(done)
        if not done and (metrics := self._validate(0, last_step)):
            self.saver.run.log(0, metrics)

        for step in range(done + 1, last_step + 1):
            timer = Timer()
            with timer("total_step_time"):
                problems, seed = schedule.rows_of(step), (self.config.seed, step)
                scored = self.collector.collect(problems, samples, self.sampling, seed, timer)
                batch = self._with_advantages(scored.batch())
                metrics = scored.training_metrics() | update(self.policy, batch, self.loss, self.sampling, timer)
                with timer("refit"):
                    self.refit(step)
            metrics |= timer.metrics(tokens_per_rank=len(batch.tokens) / self.policy.workers.size)
            self._warn_of_trouble(scored, metrics)
            self.saver.finish_step(step, metrics | self._validate(step, last_step), scored.samples())

    def _with_advantages(self, batch: Batch) -> Batch:
        advantages = group_advantages(
            batch.per_sequence["reward"],
            batch.per_sequence["group"],
            self.config.normalize_rewards,
            self.config.use_leave_one_out_baseline,
        )
        return batch.with_targets(advantage=batch.spread(advantages))

    def _validate(self, step: int, last_step: int) -> dict[str, float]:
        if not self.validation or not self.config.validates_at(step, last_step):
            return {}
        return self.collector.greedy(list(self.validation)).validation_metrics()

    def _warn_of_trouble(self, scored: Scored, metrics: dict[str, float]) -> None:
        warn = self.saver.run.warn
        if scored.first_failure:
            warn(
                "reward",
                f"{scored.first_failure}. Such completions get no advantage; see train/reward_failures.",
            )
        if (error := metrics.get("train/token_mult_prob_error", 1)) > MAX_HEALTHY_PROB_ERROR:
            warn("drift", f"Generator and trainer disagree: token_mult_prob_error is {error:.3f}. "
                 "If it stays high, try policy.precision=float32.")  # fmt: skip
        if not metrics["packing/computed_tokens"] and metrics["train/truncation_rate"] > 0.5:
            warn("truncation", "No group's rewards differed, and most completions were cut off. "
                 "Consider raising policy.generation.max_new_tokens and policy.max_total_sequence_length.")  # fmt: skip
