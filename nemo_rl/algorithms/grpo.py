"""Group relative policy optimization."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from nemo_rl.algorithms.advantages import with_advantages
from nemo_rl.algorithms.diagnostics import Diagnostics
from nemo_rl.algorithms.update import update
from nemo_rl.config import GRPOJob
from nemo_rl.data.problems import Problem
from nemo_rl.objectives.losses import ClippedLoss
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.buffer import Buffer
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.to_batch import to_batch
from nemo_rl.session.caller import Caller
from nemo_rl.session.launch import Launch
from nemo_rl.session.session import Session
from nemo_rl.session.task import Task


def run(job: GRPOJob, caller: Caller) -> Path | None:
    launch, loss = Launch(job, caller), ClippedLoss(job.loss_fn, job.max_new_tokens)
    with closing(Task(job, launch.model, launch.shape, caller)) as task:
        return launch.train(task.problems, partial(train, job, task, loss), task, loss.needs_reference)


def train(job: GRPOJob, task: Task, loss: ClippedLoss, session: Session) -> None:
    config, validation = job.grpo, task.problems.validation[: job.grpo.max_val_samples]
    with task.runner(lambda: session.sampler, session.progress, session.run) as runner:
        buffer = Buffer(
            runner, session.schedule, config.num_generations_per_prompt, task.sampling, config.seed, config.max_draws
        )
        diagnostics = Diagnostics(config, session.run.warn)
        for step in session.steps(partial(validate, session, runner, validation)):
            sampled, chosen = buffer.take(step, session.timer)
            groups = with_advantages(chosen, config, job.max_new_tokens)
            batch = to_batch(summary.episodes_of(groups))
            metrics = update(session.policy, batch, loss, task.sampling, session.timer, session.reference)
            metrics |= summary.training_metrics(sampled)
            diagnostics.check(sampled, metrics)
            session.finish_step(metrics, summary.samples({own.seed: own for own in sampled + groups}.values()))


def validate(session: Session, runner: Runner, problems: Sequence[Problem]) -> dict[str, float]:
    if not problems:
        return {}
    groups = runner.greedy(problems)
    if not session.step:
        summary.check_any_scored(groups)
    metrics = summary.validation_metrics(groups)
    if "validation/accuracy" not in metrics:
        session.run.alert(f"Step {session.step} has no validation: every reward failed.")
    elif failed := metrics["validation/reward_failures"]:
        session.run.alert(
            f"The validation of step {session.step} leaves out {failed} of {len(groups)} rewards, which failed."
        )
    return metrics
