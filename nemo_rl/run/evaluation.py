"""`nemo-rl eval`: the accuracy and pass@k of a model. Only engines are started, which load the model themselves."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from math import nan
from pathlib import Path

from nemo_rl.base.streams import say, warn
from nemo_rl.checkpoint.model_finder import finder_for_evaluation
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.pool import WorkerPool
from nemo_rl.data.prepare import PreparedSet
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.metrics import (
    by_set,
    failure_metrics,
    overall_and_by_set,
    pass_rates,
    truncation_rate,
    validation_metrics,
)
from nemo_rl.rollouts.runner import GroupRequest, Runner
from nemo_rl.run.early_start import EarlyStart
from nemo_rl.run.launch import DRY_RUN
from nemo_rl.run.python_inputs import PythonInputs
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.run.rows import describe, sets_to_validate_on
from nemo_rl.run.stopping import StopRequest
from nemo_rl.run.task import Task
from nemo_rl.run.validation import generations_of, greedy_requests, keep_for_reports, sampled_requests
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import RunFolder, earlier_config, new_folder
from nemo_rl.tracking.logger import RunLogger

PROBLEMS_AT_ONCE = 64
_GAME_METRICS = {
    "game_reward": "the game's own reward, without penalties",
    "game_steps": "steps in a game",
    "invalid_actions": "turns of a game whose action could not be read",
}


@dataclass(frozen=True)
class Evaluation:
    """The result of an evaluation. After a dry run, `folder` is None and `metrics` is empty."""

    folder: Path | None
    metrics: dict[str, float]


def evaluation_folder(job: RolloutJob) -> Path:
    """Make a new folder for results. The config may be that of a training run, and name that run's folder."""
    return new_folder(job.logger.log_dir or "results", "eval_")


def launch_evaluation(job: RolloutJob, given: PythonInputs, early: EarlyStart, path: Path | None = None) -> Evaluation:
    """Evaluate `policy.model_name` on the validation sets. The results go to `path`, or else to a new folder."""
    job = job.for_evaluation()
    layout = early.layout
    # The model's finder keeps a converted checkpoint on disk, so the model must outlast the engines.
    model = ModelInfo.open(job.policy, finder_for_evaluation(job.logger.log_dir, job.dry_run))
    with closing(Task(job, model, layout, given, for_training=False)) as task:
        sets = sets_to_validate_on(job, task.problems, is_evaluation=True)
        describe(task.problems)
        _announce(job, sets, len(task.problems.validation))
        if job.dry_run:
            task.try_rewards(sets)
            say(DRY_RUN)
            return Evaluation(None, {})
        with RunFolder(str(path or evaluation_folder(job))) as folder:
            say(f"Samples and metrics go to {folder.path}.")
            logger = RunLogger(LoggerConfig(), folder, job.resolved(), steps=0)
            with (
                StopRequest(None, given.owns_process).ending_at_once(None),
                closing(WorkerPool(job.cluster, layout, logger.alert, early.take_runtime())) as pool,
            ):
                # Engines that share GPUs would start asleep, and there is no policy whose refit could wake them.
                pool.start(models={}, engines={"policy": replace(task.engine, shares_gpus=False)})
                sampler = pool.generators["policy"].sampler
                with closing(Runner(task, lambda: sampler, partial(logger.record_failure, 0))) as runner:
                    return Evaluation(folder.path, evaluate(job, runner, sets, task.sampling, logger))


def evaluate(
    job: RolloutJob, runner: Runner, sets: Sequence[PreparedSet[Problem]], sampling: Sampling, logger: RunLogger
) -> dict[str, float]:
    """Sample and store a group for each problem, and a greedy episode unless its set is sampled. Return the metrics."""
    total = sum(len(prepared.rows) for prepared in sets)
    greedy: list[Group] = []
    sampled: list[Group] = []
    for_accuracy: list[Group] = []

    def play(requests: Iterable[GroupRequest], decoding: str, first_number: int) -> list[Group]:
        groups = runner.collect(requests, keep=partial(keep_for_reports, logger))
        logger.store(0, summary.samples(groups, first_number), decoding=decoding)
        return groups

    for prepared in sets:
        generations = generations_of(job, prepared.dataset)
        group_size = generations if generations > 1 else job.loop.num_generations_per_prompt
        greedy_parts = batched(greedy_requests(prepared.rows, prepared.dataset.name), PROBLEMS_AT_ONCE)
        for part in batched(sampled_requests(job, prepared, group_size, sampling), PROBLEMS_AT_ONCE):
            greedy_groups = play(next(greedy_parts), "greedy", len(sampled)) if generations == 1 else []
            sampled_groups = play(part, "sampled", len(sampled))
            greedy += greedy_groups
            sampled += sampled_groups
            for_accuracy += greedy_groups or sampled_groups
            say(f"  {len(sampled):,}/{total:,}")
    for groups in by_set(sampled).values():
        summary.check_any_scored(groups)

    metrics = validation_metrics(for_accuracy)
    metrics |= overall_and_by_set("validation", sampled, _measure_samples)
    metrics |= overall_and_by_set("validation", list(chain(greedy, sampled)), failure_metrics)
    logger.log(0, metrics)

    games = {prepared.dataset.name for prepared in sets if job.settings_of(prepared.dataset).env.gym}
    others = [group for group in sampled if group.problem.dataset not in games]
    _show_means(metrics, all_greedy=len(greedy) == total, all_games=not others)
    if others:  # a game has no right answer, so pass@k says nothing about it
        _show_pass_rates(others, sampling, metrics["validation/reward_failures"])
    for name, groups in by_set(sampled).items():
        if name in games:
            _show_game(name, by_set(greedy).get(name, []), groups, sampling)
    return metrics


def _measure_samples(groups: Sequence[Group]) -> dict[str, float]:
    return pass_rates(groups) | {"truncation_rate": truncation_rate(groups)}


def _show_means(metrics: dict[str, float], all_greedy: bool, all_games: bool) -> None:
    """Print the results over all sets."""

    def with_error(name: str) -> str:
        error = metrics.get(f"validation/{name}_stderr")
        return f"{metrics.get(f'validation/{name}', nan):.4f}" + ("" if error is None else f" ± {error:.4f}")

    over = "greedy completions" if all_greedy else "problems"
    meaning = (
        "the mean score of a game, penalties included" if all_games else f"the first reward function's mean over {over}"
    )
    say(f"accuracy  {with_error('accuracy')}  ({meaning}, and its standard error)")
    if metrics.get("validation/reward") != metrics.get("validation/accuracy"):
        say(f"reward    {with_error('reward')}  (the weighted sum of all functions)")


def _show_pass_rates(sampled: Sequence[Group], sampling: Sampling, reward_failures: float) -> None:
    for name, rate in pass_rates(sampled).items():
        say(f"{name:9} {rate:.4f}")
    sizes = " or ".join(map(str, sorted({len(group.episodes) for group in sampled})))
    say(
        f"pass@k is from {sizes} samples a problem at temperature {sampling.temperature:g}. "
        f"{truncation_rate(sampled):.0%} of them were cut off, and {reward_failures:,} rewards failed."
    )


def _show_game(set_name: str | None, greedy: Sequence[Group], sampled: Sequence[Group], sampling: Sampling) -> None:
    """Print the means of one set's games, with a column for each way of decoding."""
    decodings = {"greedy": greedy, "sampled": sampled}
    columns = {title: validation_metrics(groups) for title, groups in decodings.items() if groups}
    say(f"{set_name or '':15}" + "".join(f"{title:>11}" for title in columns))
    for name, meaning in _GAME_METRICS.items():
        means = "".join(f"{metrics.get(f'validation/logged/{name}', nan):11.4f}" for metrics in columns.values())
        say(f"{name:15}{means}  ({meaning})")
    failures = failure_metrics([*greedy, *sampled])["reward_failures"]
    say(
        f"{len(sampled[0].episodes)} games a problem were sampled at temperature {sampling.temperature:g}. "
        f"{truncation_rate(sampled):.0%} of them were broken off by a limit on tokens, and {failures:,} rewards failed."
    )


def _announce(job: RolloutJob, sets: Sequence[PreparedSet[Problem]], num_available: int) -> None:
    num_problems = sum(len(prepared.rows) for prepared in sets)
    max_new_tokens = max(job.settings_of(prepared.dataset).max_new_tokens for prepared in sets)
    capped = f" of {num_available:,} ({job.algorithm}.max_val_samples)" if num_problems < num_available else ""
    say(
        f"Evaluating {job.policy.model_name} on {num_problems:,}{capped} problems, with up to {max_new_tokens} new "
        "tokens."
    )
    log_dir = job.logger.log_dir
    trained_config = earlier_config(log_dir) if log_dir else None
    if trained_config and trained_config.get("policy", {}).get("model_name") == job.policy.model_name:
        warn(
            f"This is the starting model, not what the run in {log_dir} has trained. For that, set "
            f"policy.model_name={log_dir}."
        )
