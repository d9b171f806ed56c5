"""The `nemo-rl eval` command: one evaluation or a sweep of them, and then their table of models by sets."""

from collections.abc import Sequence

from nemo_rl import api
from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.base.streams import say
from nemo_rl.cli.compare.results import print_results
from nemo_rl.data.sets import validation_sets
from nemo_rl.run.rollout_job import RolloutJob


def run(jobs: Sequence[RolloutJob], sweep: Sequence[Sequence[str]] | None) -> None:
    """Evaluate each job's model. `sweep` has each job's overrides, or is None without `--multirun`."""
    if sweep is None:
        (job,) = jobs
        folder = api.run_evaluation(job, owns_process=True).folder
        if folder and any(dataset.name for dataset in validation_sets(job.data)):
            print_results([folder])
        return

    with heavy_imports():  # not at the top, so that a single evaluation starts its engines before these imports
        from nemo_rl.checkpoint.model_finder import finder_for_evaluation
        from nemo_rl.client.model_info import ModelInfo
        from nemo_rl.run.evaluation import evaluation_folder

    for job in jobs:  # so that a mistyped model does not show only after the others have been evaluated
        finder = finder_for_evaluation(job.logger.log_dir, dry_run=True, report=lambda line: None)
        ModelInfo.open(job.policy, finder)
    parent = None if all(job.dry_run for job in jobs) else evaluation_folder(jobs[0])
    folders = []
    for number, (overrides, job) in enumerate(zip(sweep, jobs, strict=True)):
        say(f"Job {number}: {' '.join(overrides)}")
        if folder := api.run_evaluation(job, parent / str(number) if parent else None, owns_process=True).folder:
            folders.append(folder)
    if folders:
        print_results(folders)
        say(f"For more, run: nemo-rl compare {parent}")
