"""What an asynchronous run reports: how old its rollouts are, what it discards, and which side waits."""

from collections import Counter
from collections.abc import Mapping

import torch

from nemo_rl.algorithms.config import AsyncConfig
from nemo_rl.batch import Batch
from nemo_rl.rollouts.buffer import WAITING_FOR_OLDEST, StepGroups
from nemo_rl.tracking.logger import RunLogger

KEY = "grpo.async_grpo."
STEPS_PER_VERDICT = 5
NOTABLE_SHARE = 0.2  # of a step's time
_WAITING, _IDLE = "waiting_for_rollouts", "generator_idle"


class AsyncMetrics:
    def __init__(self, config: AsyncConfig, run: RunLogger, done: int) -> None:
        self._config, self._run = config, run
        self._filling = done + 1  # in this step the buffer fills, so it says nothing about the others
        self._seconds, self._steps, self._advice = Counter[str](), 0, ""

    def metrics(
        self, step: int, taken: StepGroups, batch: Batch, seconds: Mapping[str, float], idle: float
    ) -> dict[str, float]:
        """`seconds` are the step's phases so far. For `idle` seconds no group was under way."""
        if not self._config.enabled:
            return {}
        if taken.overdue:
            self._run.record_discarded(step, [problem.row.origin for problem in taken.overdue])
            self._run.warn(
                f"Step {step} has discarded {len(taken.overdue)} groups that were too slow for the age limit, so long "
                "episodes are trained on less than short ones. train/overdue_groups counts them, and events.jsonl "
                f"names their rows. To keep them, raise {KEY}max_trajectory_age_steps or .max_wait_seconds.",
                "overdue",
            )
        ages = (step - 1 - batch.per_target["version"]).double() if batch.num_targets else torch.zeros(1)
        return {
            "train/trajectory_age_mean": ages.mean().item(),
            "train/trajectory_age_max": int(ages.max()),
            "train/discarded_groups": len(taken.sampled) - len(taken.chosen) + len(taken.overdue),
            "train/overdue_groups": len(taken.overdue),
            f"timing/train/{_WAITING}": seconds["generation"] + seconds["reward_calculation"],
            f"timing/train/{WAITING_FOR_OLDEST}": seconds.get(WAITING_FOR_OLDEST, 0.0),
            f"timing/train/{_IDLE}": idle,
        }

    def advise(self, step: int, metrics: Mapping[str, float], is_last: bool) -> None:
        """Every few steps, if the advice has changed."""
        if step == self._filling or not self._config.enabled:
            return
        self._seconds.update({name.removeprefix("timing/train/"): own for name, own in metrics.items()})
        self._steps += 1
        if self._steps == STEPS_PER_VERDICT or (is_last and not self._advice):
            share = {name: own / self._seconds["total_step_time"] for name, own in self._seconds.items()}
            waiting, refit, idle = (min(1, share.get(name, 0)) for name in (_WAITING, "refit", _IDLE))
            if (advice := self._advice_for(waiting, share[WAITING_FOR_OLDEST], refit, idle)) != self._advice:
                self._run.terminal.say(
                    f"In steps {step - self._steps + 1} to {step} the trainer waited for rollouts {waiting:.0%} of the "
                    f"time and for refits {refit:.0%}, and the generator was idle {idle:.0%}. {advice}"
                )
            self._seconds, self._steps, self._advice = Counter(), 0, advice

    def _advice_for(self, waiting: float, for_oldest: float, refit: float, idle: float) -> str:
        resources = "policy.generation.colocated.resources"
        if not self._config.age:
            return f"At age 0 the two take turns: raise {KEY}max_trajectory_age_steps."
        if refit > max(NOTABLE_SHARE, waiting) and not self._config.in_flight_weight_updates:
            return f"Refits take long. If they wait for completions, set {KEY}in_flight_weight_updates=true."
        if waiting > NOTABLE_SHARE and for_oldest > waiting / 2:
            return (
                f"The slowest groups hold the trainer up: raise {KEY}max_trajectory_age_steps, or set "
                ".max_wait_seconds to discard them."
            )
        if waiting > NOTABLE_SHARE:
            return (
                f"Rollouts hold the trainer up: give the generator more of {resources}. If episodes mostly wait for "
                f"your code, raise {KEY}max_trajectory_age_steps, env.max_concurrent_episodes and env.num_workers."
            )
        if idle > NOTABLE_SHARE:
            return f"The trainer holds the generator up: give the generator less of {resources}."
        return "Neither side waits much."
