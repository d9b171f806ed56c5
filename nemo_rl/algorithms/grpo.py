"""Group relative policy optimization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.algorithms.rollouts import Collector, Scored
from nemo_rl.algorithms.selection import has_signal, most_useful, training_batch
from nemo_rl.algorithms.update import update
from nemo_rl.checkpoint.saver import Saver
from nemo_rl.data.order import Schedule
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.losses import ClippedLoss
from nemo_rl.policy.driver import Policy
from nemo_rl.tracking.timer import Timer

MAX_HEALTHY_PROB_ERROR = 1.05


@dataclass(frozen=True)
class GRPO:
    config: GRPOConfig
    policy: Policy
    collector: Collector
    refit: Callable[[int], None]  # readies the generator, with the policy's weights under this version
    reclaim: Callable[[], None]  # readies the policy, which may share the generator's GPUs
    loss: ClippedLoss
    sampling: Sampling
    validation: Sequence[Problem]
    saver: Saver

    def train(self, schedule: Schedule[Problem], step: int = 0) -> None:
        """Go on after `step`."""
        self.refit(step)
        if not step and (metrics := self._validate(0, len(schedule))):
            self.saver.run.log(0, metrics)

        while (step := step + 1) <= len(schedule):
            timer = Timer()
            with timer("total_step_time"):
                with timer("refit"):
                    self.refit(step - 1)  # it has nothing to do, unless a checkpoint took the GPUs back
                scored, chosen = self._sample(schedule, step, timer)
                batch = training_batch(chosen.groups, self.config, self.collector.max_new_tokens)
                with timer("refit"):
                    self.reclaim()
                metrics = scored.training_metrics() | update(self.policy, batch, self.loss, self.sampling, timer)
                with timer("refit"):
                    self.refit(step)
            metrics["train/sampled_groups"] = len(scored.groups)
            metrics |= timer.metrics(tokens_per_rank=len(batch.tokens) / self.policy.workers.size)
            self._warn_of_trouble(scored, metrics)
            self.saver.finish_step(step, metrics, partial(self._validate, step, len(schedule)), scored.samples())

    def _sample(self, schedule: Schedule[Problem], step: int, timer: Timer) -> tuple[Scored, Scored]:
        """All groups that were sampled, and those to train on."""
        config, problems = self.config, schedule.rows_of(step)
        wanted, samples = len(problems), config.num_generations_per_prompt
        scored = self.collector.collect(problems, samples, self.sampling, (config.seed, step), timer)
        scored.check_any_scored()
        if not config.use_dynamic_sampling:
            return scored, scored
        groups = scored.groups
        for draw in range(1, config.dynamic_sampling_max_gen_batches):
            if sum(map(has_signal, groups)) >= wanted or not (problems := schedule.draw_again(step)):
                break
            groups += self.collector.collect(problems, samples, self.sampling, (config.seed, step, draw), timer).groups
        return Scored(groups), Scored(most_useful(groups, wanted))

    def _validate(self, step: int, last_step: int) -> dict[str, float]:
        if not self.validation or not self.config.validates_at(step, last_step):
            return {}
        scored = self.collector.greedy(list(self.validation))
        if not step:
            scored.check_any_scored()
        if scored.all_failed:
            self.saver.run.alert(f"Step {step} has no validation: every reward failed. {scored.first_failure}.")
        return scored.validation_metrics()

    def _warn_of_trouble(self, scored: Scored, metrics: dict[str, float]) -> None:
        warn, config = self.saver.run.warn, self.config
        if failure := scored.first_failure:
            warn("reward", f"{failure}. Such completions get no advantage; see train/reward_failures.")
        if (error := metrics.get("train/token_mult_prob_error", 1)) > MAX_HEALTHY_PROB_ERROR:
            warn("drift", f"Generator and trainer disagree: token_mult_prob_error is {error:.3f}. Likely causes: "
                 "rounding (bfloat16, FP8, quantisation in vllm_kwargs), experts or a top-k or top-p cut that the two "
                 "choose differently, or a model that the engine computes differently. policy.precision=float32 tells "
                 "them apart, and loss_fn.use_importance_sampling_correction makes up for a small gap.")  # fmt: skip
        if not metrics["packing/computed_tokens"] and metrics["train/truncation_rate"] > 0.5:
            warn("truncation", "The step had nothing to learn from, and most completions were cut off. "
                 "Consider raising policy.generation.max_new_tokens and policy.max_total_sequence_length.")  # fmt: skip
        limit = config.dynamic_sampling_max_gen_batches * config.num_prompts_per_step
        useful = sum(map(has_signal, scored.groups))
        if config.use_dynamic_sampling and len(scored.groups) == limit and useful < config.num_prompts_per_step:
            warn("sampling", f"Only {useful} of {limit} groups had rewards that differ, so others filled the step. The "
                 "problems are too easy or too hard; or raise grpo.dynamic_sampling_max_gen_batches.")  # fmt: skip
