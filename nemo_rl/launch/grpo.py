"""`nemo-rl grpo`."""

from collections.abc import Callable
from functools import partial

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.rollouts import Collector
from nemo_rl.config import GRPOJob
from nemo_rl.data.order import Schedule
from nemo_rl.data.problems import Problem
from nemo_rl.distributed.placement import Workers, start_workers
from nemo_rl.envs.rewards import Reward, load_reward
from nemo_rl.generation.protocol import Engine, Generator
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.launch.inputs import Model, capped, load_problems
from nemo_rl.launch.training import StartWorkers, Training
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.losses import ClippedLoss


def run(job: GRPOJob, start: StartWorkers = start_workers) -> None:
    training = Training(job)
    model, loss = training.model, ClippedLoss(job.loss_fn)
    problems = capped(load_problems(job, model), job)
    reward = load_reward(job.env, problems.columns)
    if (schedule := training.schedule(problems)) is None:
        return
    steps = _optimizer_steps(job, schedule, training.done)
    with training.start(schedule, steps, engine_factory(job, model), loss.needs_reference, start) as started:
        GRPO(
            job.grpo,
            started.policy,
            collector(job, model, started.workers, reward),
            started.workers.refit,
            loss,
            sampling(job),
            problems.validation,
            started.saver,
        ).train(schedule, training.done)


def engine_factory(job: GRPOJob, model: Model) -> Callable[[], Engine]:
    return partial(TransformersEngine, model.name, job.policy.precision, job.policy.generation, model.tokenizer)


def collector(job: GRPOJob, model: Model, workers: Workers, reward: Reward) -> Collector:
    max_length = job.policy.max_total_sequence_length
    return Collector(Generator(workers.engines), reward, model.tokenizer, job.max_new_tokens, max_length)


def sampling(job: GRPOJob) -> Sampling:
    generation = job.policy.generation
    return Sampling(generation.temperature, generation.top_k, generation.top_p)


def _optimizer_steps(job: GRPOJob, schedule: Schedule[Problem], done: int) -> int:
    """After step `done`. Only the last step can be short."""

    def in_step(prompts: int) -> int:
        rollouts = prompts * job.grpo.num_generations_per_prompt
        return -(-rollouts // (job.policy.train_global_batch_size or rollouts))

    last = len(schedule)
    return (last - done - 1) * in_step(schedule.per_step) + in_step(len(schedule.rows_of(last)))
