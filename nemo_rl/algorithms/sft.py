"""Supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

from nemo_rl.algorithms.config import SFTConfig
from nemo_rl.checkpoint.saver import Saver
from nemo_rl.data.examples import Example, to_batch
from nemo_rl.data.order import Schedule
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.losses import negative_log_likelihood
from nemo_rl.objectives.weights import with_weights
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.metrics import training_metrics
from nemo_rl.tracking.timer import Timer

_VALIDATION_BATCH = 1024


@dataclass(frozen=True)
class SFT:
    config: SFTConfig
    policy: Policy
    validation: Sequence[Example]
    saver: Saver

    def train(self, schedule: Schedule[Example], done: int = 0) -> None:
        """`done` steps have been taken before."""
        last_step = len(schedule)
        if not done and (metrics := self._validate(0, last_step)):
            self.saver.run.log(0, metrics)

        for step in range(done + 1, last_step + 1):
            timer = Timer()
            with timer("total_step_time"):
                batch = with_weights(to_batch(schedule.rows_of(step)), "token_mean")
                with timer("policy_training"):
                    trained = self.policy.forward_backward(batch, Sampling(), negative_log_likelihood)
                    stepped = self.policy.step()
            metrics = training_metrics(self.policy, batch, [trained], [stepped], timer.seconds["policy_training"])
            metrics |= timer.metrics(tokens_per_rank=len(batch.tokens) / self.policy.workers.size)
            self.saver.finish_step(step, metrics, partial(self._validate, step, last_step))

    def _validate(self, step: int, last_step: int) -> dict[str, float]:
        if not self.validation or not self.config.validates_at(step, last_step):
            return {}
        total, targets = 0.0, 0
        for examples in batched(self.validation, _VALIDATION_BATCH):
            batch = to_batch(examples)
            losses = negative_log_likelihood(self.policy.logprobs(batch, Sampling()), batch)
            total, targets = total + losses.double().sum().item(), targets + len(losses)
        return {"validation/val_loss": total / targets}
