"""Group relative policy optimization."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nemo_rl.algorithms.advantages import group_advantages, overlong_penalty
from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.algorithms.diagnostics import Diagnostics
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.algorithms.update import fresh_error, update
from nemo_rl.config import GRPOJob
from nemo_rl.data.problems import Problem
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.async_metrics import AsyncMetrics
from nemo_rl.rollouts.buffer import Buffer
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.scheduler import StalenessScheduler
from nemo_rl.rollouts.stored import read_outstanding, write_outstanding
from nemo_rl.rollouts.to_batch import to_batch
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.launch import Launch
from nemo_rl.run.run import Session
from nemo_rl.run.task import Task
from nemo_rl.run.validation import validation_rows


def run(job: GRPOJob, caller: PythonInputs) -> Path | None:
    launch = Launch(job, caller)
    job = launch.job
    loss = ClippedLoss(job.loss_fn, job.max_new_tokens)
    with closing(Task(job, launch.model, launch.shape, caller)) as task:
        return launch.train(task.problems, partial(train, job, task, loss), task, loss.needs_reference)


def train(job: GRPOJob, task: Task, loss: ClippedLoss, session: Session) -> None:
    config, validation, schedule = job.grpo, validation_rows(job, task.problems.validation), session.schedule
    diagnostics, overlap = (
        Diagnostics(config, session.run.warn),
        AsyncMetrics(config.async_grpo, session.run, session.done),
    )
    earlier = read_outstanding(session.resumed_from, schedule.row, with_groups=not session.has_new_reward)
    ledger = StalenessScheduler(schedule, config.async_grpo.age, config.seed, session.done, earlier)
    with task.runner(lambda: session.sampler, session.record_failure, session.trainer_state) as runner:
        size, max_wait = config.num_generations_per_prompt, config.async_grpo.max_wait_seconds
        buffer = Buffer(runner, schedule, ledger, size, task.sampling, config.max_draws, max_wait)
        for step in session.steps(partial(validate, session, runner, validation)):
            taken = buffer.take(step, session.timer)
            groups = with_advantages(taken.chosen, config, job.max_new_tokens)
            batch = to_batch(summary.episodes_of(groups))
            metrics = update(session, batch, loss, task.sampling) | summary.training_metrics(taken.sampled)
            metrics |= overlap.metrics(step, taken, batch, session.timer.seconds, runner.idle_seconds())
            diagnostics.check(taken.sampled, metrics)
            samples = summary.samples({own.seed: own for own in taken.sampled + groups}.values())
            logged = session.finish_step(metrics, samples, partial(write_outstanding, buffer.outstanding()))
            overlap.advise(step, logged, is_last=step == len(schedule))
            diagnostics.check_stale(metrics, partial(fresh_error, session, runner, groups, task.sampling))


def with_advantages(groups: Sequence[Group], config: GRPOConfig, max_new_tokens: int) -> list[Group]:
    """An episode that is filtered out gets none, but counts in its group."""
    episodes = summary.episodes_of(groups)
    ids = torch.tensor([number for number, group in enumerate(groups) for _ in group.episodes])
    penalties = torch.zeros(len(episodes))
    if (shaping := config.reward_shaping).enabled:
        lengths, limits = torch.tensor([(len(own.sampled_tokens), own.max_new_tokens) for own in episodes]).T
        penalties = shaping.overlong_buffer_penalty * overlong_penalty(lengths, limits, shaping.buffer(max_new_tokens))
    rewards = torch.tensor([episode.score.reward for episode in episodes]) - penalties
    settings = config.normalize_rewards, config.use_leave_one_out_baseline, config.use_leave_one_out_std
    advantages = group_advantages(rewards, ids, *settings)
    updated = (
        replace(own, length_penalty=penalty, advantage=None if config.overlong_filtering and own.truncated else value)
        for own, penalty, value in zip(episodes, penalties.tolist(), advantages.tolist(), strict=True)
    )
    return [replace(group, episodes=tuple(next(updated) for _ in group.episodes)) for group in groups]


def validate(session: Session, runner: Runner, problems: Sequence[Problem]) -> dict[str, float]:
    if not problems:
        return {}
    groups = runner.greedy(problems)
    if not session.step:
        summary.check_any_scored(groups)
    metrics = summary.validation_metrics(groups)
    if failed := metrics["validation/reward_failures"]:
        share = "every reward" if failed == len(groups) else f"{failed} of {len(groups)} rewards"
        session.run.alert(f"In the validation of step {session.step}, {share} failed.")
    return metrics
