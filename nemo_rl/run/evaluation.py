"""`nemo-rl eval`: the accuracy and pass@k of a model. Only engines are started, which load the model themselves."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from math import comb, isnan, nan
from statistics import fmean

from nemo_rl.base.streams import say, warn
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.pool import WorkerPool
from nemo_rl.data.problems import Problem
from nemo_rl.generation.config import ColocationConfig
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.episode import Group, episodes_of, floored
from nemo_rl.rollouts.runner import Runner
from nemo_rl.run.inputs import PythonInputs
from nemo_rl.run.job import RolloutConfig, RolloutJob
from nemo_rl.run.launch import DRY_RUN
from nemo_rl.run.rows import describe, evaluation_rows
from nemo_rl.run.stopping import StopRequest
from nemo_rl.run.task import Task
from nemo_rl.runtime.start import plan_cluster
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import RunFolder, earlier_config, new_folder
from nemo_rl.tracking.logger import RunLogger
from nemo_rl.tracking.metrics import Timer

PROBLEMS_AT_ONCE = 64


def launch_evaluation(job: RolloutJob, given: PythonInputs) -> dict[str, float]:
    """Evaluate `policy.model_name` on the validation rows. Returns the metrics, or {} for a dry run."""
    given_data_section = job.data.model_dump()
    job = _with_validation_as_training_source(job)
    on_all_gpus = job.policy.generation.model_copy(update={"colocated": ColocationConfig()})
    layout = plan_cluster(job.cluster, generation=on_all_gpus)
    task = Task(job, ModelInfo.open(job.policy), layout, given.rows, given.rewards, given.program, for_training=False)
    with closing(task):
        problems = evaluation_rows(job, task.problems.validation)
        describe(task.problems)
        _announce(job, len(problems), len(task.problems.validation))
        if job.dry_run:
            task.try_rewards(problems)
            say(DRY_RUN)
            return {}
        # Always a new folder, as the config may be that of a training run, and name that run's folder.
        with RunFolder(str(new_folder(job.logger.log_dir or "results", "eval_"))) as folder:
            say(f"Samples and metrics go to {folder.path}.")
            logger = RunLogger(LoggerConfig(), folder, job.resolved() | {"data": given_data_section}, steps=0)
            with (
                StopRequest(None, given.owns_process).ending_at_once(None),
                closing(WorkerPool(job.cluster, layout, logger.alert)) as pool,
            ):
                pool.start(models={}, engines={"policy": task.engine})
                sampler = pool.generators["policy"].sampler
                report_failure = partial(logger.record_failure, 0)
                with closing(Runner(task.environment, task.rewards, lambda: sampler, report_failure)) as runner:
                    return evaluate(job.loop, runner, problems, task.sampling, logger)


def evaluate(
    config: RolloutConfig, runner: Runner, problems: Sequence[Problem], sampling: Sampling, logger: RunLogger
) -> dict[str, float]:
    """Sample and store one greedy episode and a group for each problem. Print and return the metrics."""
    group_size = config.num_generations_per_prompt
    # No training step uses this seed key, so an environment with random tasks draws different tasks here.
    seed_key = (config.seed, 0, 1)
    greedy: list[Group] = []
    sampled: list[Group] = []
    for part in batched(problems, PROBLEMS_AT_ONCE):
        first = len(greedy)
        greedy += runner.greedy(part, first)
        sampled += runner.collect(part, seed_key, group_size, sampling, Timer(), first)
        logger.store(0, summary.samples(greedy[first:], first), decoding="greedy")
        logger.store(0, summary.samples(sampled[first:], first), decoding="sampled")
        say(f"  {len(greedy):,}/{len(problems):,}")
    summary.check_any_scored(sampled)

    episodes = episodes_of(sampled)
    rates = pass_rates(sampled, group_size)
    metrics = summary.validation_metrics(greedy) | {f"validation/{name}": rate for name, rate in rates.items()}
    metrics["validation/reward_failures"] += sum(bool(episode.score.failures) for episode in episodes)
    metrics["validation/reward_failure_rate"] = metrics["validation/reward_failures"] / (len(greedy) + len(episodes))
    metrics["validation/truncation_rate"] = fmean(episode.truncated for episode in episodes)
    logger.log(0, metrics)

    accuracy = metrics.get("validation/accuracy", nan)
    reward = metrics.get("validation/reward", nan)
    say(f"accuracy  {accuracy:.4f}  (the first reward function's mean over greedy completions)")
    if reward != accuracy:
        say(f"reward    {reward:.4f}  (the weighted sum of all functions)")
    for name, rate in rates.items():
        say(f"{name:9} {rate:.4f}")
    say(
        f"pass@k is from {group_size} samples a problem at temperature {sampling.temperature:g}. "
        f"{metrics['validation/truncation_rate']:.0%} of them were cut off, and "
        f"{metrics['validation/reward_failures']:,} rewards failed."
    )
    return metrics


def pass_rates(groups: Sequence[Group], group_size: int) -> dict[str, float]:
    """pass@k for each power of two and for the group size, over the problems that the first reward applies to.

    A sample passes if that reward gives it 1 or more.
    """
    pass_counts = []
    for group in groups:
        values = floored([episode.score.first_part for episode in group.episodes], group.episodes)
        if not all(map(isnan, values)):
            pass_counts.append(sum(value >= 1 for value in values))
    if not pass_counts:
        return {}
    powers_of_two = {2**power for power in range(group_size.bit_length())}
    return {
        f"pass@{k}": fmean(pass_at_k(group_size, passed, k) for passed in pass_counts)
        for k in sorted(powers_of_two | {group_size})
    }


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _with_validation_as_training_source(job: RolloutJob) -> RolloutJob:
    """Return a copy of the job whose `data.train` names the validation source.

    The default of `max_new_tokens` follows the training source, and here must follow the rows that are sampled.
    """
    source = job.data.validation
    if not source.name:
        return job
    train = job.data.train.model_copy(update={"data_path": source.data_path, "dataset_name": source.dataset_name})
    return job.model_copy(update={"data": job.data.model_copy(update={"train": train})})


def _announce(job: RolloutJob, num_problems: int, num_available: int) -> None:
    capped = f" of {num_available:,} ({job.algorithm}.max_val_samples)" if num_problems < num_available else ""
    say(
        f"Evaluating {job.policy.model_name} on {num_problems:,}{capped} problems, with up to {job.max_new_tokens} new "
        "tokens."
    )
    log_dir = job.logger.log_dir
    trained_config = earlier_config(log_dir) if log_dir else None
    if trained_config and trained_config.get("policy", {}).get("model_name") == job.policy.model_name:
        warn(
            f"This is the starting model, not what the run in {log_dir} has trained. For that, nemo-rl export "
            f"{log_dir} OUT, and set policy.model_name=OUT."
        )
