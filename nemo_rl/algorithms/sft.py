"""Supervised fine-tuning."""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from pathlib import Path

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.algorithms.weights import with_weights
from nemo_rl.config import SFTJob
from nemo_rl.data.examples import Example, to_batch
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.metrics import expert_load, training_metrics
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.inputs import load_examples
from nemo_rl.run.launch import Launch
from nemo_rl.run.run import Session
from nemo_rl.run.validation import validation_rows

_VALIDATION_BATCH = 1024


def run(job: SFTJob, caller: PythonInputs) -> Path | None:
    launch = Launch(job, caller)
    job = launch.job
    examples = load_examples(job, launch.model, caller.rows)
    return launch.train(examples, partial(train, validation_rows(job, examples.validation)))


def train(validation: Sequence[Example], session: Session) -> None:
    for step in session.steps(partial(validate, session, validation)):
        batch = with_weights(to_batch(session.schedule.rows_of(step)), "token_mean")
        with session.timer("policy_training"):
            trained = session.policy.forward_backward(batch, Sampling(), negative_log_likelihood)
            stepped = session.policy.step()
        seconds = session.timer.seconds["policy_training"]
        session.run.store_expert_load(step, expert_load([trained]))
        session.finish_step(training_metrics(session.policy, batch, [trained], [stepped], seconds))


def validate(session: Session, examples: Sequence[Example]) -> dict[str, float]:
    total, targets = 0.0, 0
    for batch in map(to_batch, batched(examples, _VALIDATION_BATCH)):
        losses = negative_log_likelihood(session.policy.logprobs(batch, Sampling()), batch)
        total, targets = total + losses.double().sum().item(), targets + len(losses)
    return {"validation/val_loss": total / targets} if targets else {}
