"""On-policy distillation: the student samples, and learns the teacher's distribution at each token."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_rl.algorithms.losses import Divergence, multiplicative_error
from nemo_rl.algorithms.update import minibatches
from nemo_rl.algorithms.weights import with_weights
from nemo_rl.batch import Batch
from nemo_rl.config import DistillationJob
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.metrics import expert_load, training_metrics
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.to_batch import to_batch
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.launch import Launch
from nemo_rl.run.run import Session
from nemo_rl.run.task import Task
from nemo_rl.run.teacher import Teacher
from nemo_rl.run.validation import validation_rows

GIVEN = ("given_logprobs",)


def run(job: DistillationJob, caller: PythonInputs) -> Path | None:
    launch = Launch(job, caller)
    job = launch.job
    with closing(Task(job, launch.model, launch.shape, caller)) as task:
        teacher = Teacher.open(job.models["teacher"], launch.model, task.longest)
        return launch.train(task.problems, partial(train, job, task, teacher), task, teacher=teacher.worker)


def train(job: DistillationJob, task: Task, teacher: Teacher, session: Session) -> None:
    config, loss = job.distillation, Divergence(job.loss_fn.forward_weight)
    whole = Sampling(task.sampling.temperature)  # a cut would leave the two without tokens in common

    def taught(groups: Sequence[Group]) -> Batch:
        batch = to_batch([replace(episode, advantage=0.0) for episode in summary.episodes_of(groups)])
        if not batch.num_targets:
            summary.check_any_scored(groups)
        return teacher.annotate(session.teacher, batch, whole, config.topk_logits_k)

    def validate(runner: Runner, problems: Sequence[Problem]) -> dict[str, float]:
        if not problems or not (batch := taught(groups := runner.greedy(problems))).num_targets:
            return {}
        values = session.policy.forward(batch, whole, GIVEN)
        divergence = loss(values[GIVEN[0]], batch.with_targets(**values)).mean().item()
        return {"validation/loss": divergence} | summary.validation_metrics(groups)

    with task.runner(lambda: session.sampler, session.record_failure, session.trainer_state) as runner:
        for step in session.steps(partial(validate, runner, validation_rows(job, task.problems.validation))):
            problems, size = session.schedule.rows_of(step), config.num_generations_per_prompt
            groups = runner.collect(problems, (config.seed, step), size, task.sampling, session.timer)
            with session.timer("teacher_logprobs"):
                batch = taught(groups)
            metrics = update(session, batch, loss, whole, task.sampling) | summary.training_metrics(groups)
            session.finish_step(metrics, summary.samples(groups))


def update(session: Session, batch: Batch, loss: Divergence, whole: Sampling, sampled: Sampling) -> dict[str, float]:
    policy, passes, steps = session.policy, [], []
    with session.timer("policy_training"):
        for part in (parts := minibatches(batch, policy.config.train_global_batch_size)):
            passes.append(policy.forward_backward(with_weights(part, "token_mean"), whole, loss, GIVEN))
            steps.append(policy.step())
    session.run.store_expert_load(session.step, expert_load(passes))
    metrics = training_metrics(policy, batch, passes, steps, session.timer.seconds["policy_training"])
    if parts[0].num_targets and not sampled.has_top_k_or_top_p:
        errors = multiplicative_error(passes[0].outputs["logprobs"], parts[0].per_target["generation_logprobs"])
        metrics["train/token_mult_prob_error"] = errors.mean().item()
    return metrics
