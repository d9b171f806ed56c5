"""`nemo-rl grpo`."""

from contextlib import closing

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.rollouts import Collector
from nemo_rl.config import GRPOJob
from nemo_rl.data.prepare import Prepared
from nemo_rl.data.problems import Problem
from nemo_rl.distributed.placement import Workers, start_workers
from nemo_rl.distributed.shape import Shape
from nemo_rl.generation.backends import EngineSpec, engine_spec
from nemo_rl.generation.stops import Stops
from nemo_rl.launch.inputs import Model, capped, load_problems
from nemo_rl.launch.training import Started, StartWorkers, Training
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.losses import ClippedLoss
from nemo_rl.rewards.pool import Rewards


def run(job: GRPOJob, start: StartWorkers = start_workers) -> None:
    training = Training(job, job.policy.generation)
    model, loss = training.model, ClippedLoss(job.loss_fn, job.max_new_tokens)
    problems = capped(load_problems(job, model), job)
    spec = engine(job, model, training.shape, problems)
    with closing(Rewards(job.env, problems.columns)) as rewards:

        def loop(started: Started[Problem]) -> None:
            GRPO(
                job.grpo,
                started.policy,
                collector(job, model, started.workers, rewards),
                started.workers.refit,
                started.workers.reclaim,
                loss,
                sampling(job),
                problems.validation,
                started.saver,
            ).train(started.schedule, started.done)

        if (schedule := training.schedule(problems, rewards.code)) is not None:
            training.train(schedule, loop, spec, loss.needs_reference, start)


def engine(job: GRPOJob, model: Model, shape: Shape, problems: Prepared[Problem]) -> EngineSpec:
    config, precision = job.policy.generation, job.policy.precision
    stops = Stops(
        frozenset({*model.end_ids, *(config.stop_token_ids or [])}), config.stop_strings or [], model.tokenizer
    )
    longest = min(problems.longest + job.max_new_tokens, job.policy.max_total_sequence_length)
    return engine_spec(config, shape.on_gpus, model.name, model.config, precision, stops, longest)


def collector(job: GRPOJob, model: Model, workers: Workers, rewards: Rewards) -> Collector:
    max_length = job.policy.max_total_sequence_length
    return Collector(workers.generator, rewards, model.tokenizer, job.max_new_tokens, max_length, model.end_ids)


def sampling(job: GRPOJob) -> Sampling:
    generation = job.policy.generation
    return Sampling(generation.temperature, generation.top_k, generation.top_p)
