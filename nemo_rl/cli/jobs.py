"""The commands that take a job's config: the algorithms, `run`, `eval` and `pack`. Each may be a sweep of jobs."""

import argparse
import os
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from nemo_rl import api
from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.base.secrets import redacted
from nemo_rl.base.section import as_yaml
from nemo_rl.base.streams import say
from nemo_rl.config.compose import compose, expand_sweep
from nemo_rl.config.validation import validate
from nemo_rl.run.job import Job
from nemo_rl.runtime.start import tune_process


def run_jobs(command: str, arguments: argparse.Namespace) -> None:
    """Compose every job of the command line, so that all are valid before one starts, and then run them in turn."""
    job_class = _job_class(command, arguments)
    sweep = expand_sweep(job_class, arguments.overrides) if arguments.multirun else [arguments.overrides]
    jobs = [compose(job_class, overrides, arguments.config) for overrides in sweep]
    if arguments.multirun and command != "eval":
        jobs = as_one_sweep(jobs, sweep)
    if arguments.cfg:
        print(as_yaml(redacted(job.model_dump()) for job in jobs), end="")
        return

    print("Checking the model and the data.", flush=True)
    tune_process(jobs[0].cluster)  # before torch is imported
    if command == "eval":
        import_module("nemo_rl.cli.evaluate").run(jobs, sweep if arguments.multirun else None)
        return
    for number, (overrides, job) in enumerate(zip(sweep, jobs, strict=True)):
        if arguments.multirun:
            say(f"Job {number}: {' '.join(overrides)}")
        if command == "pack":
            with heavy_imports():
                pack = import_module("nemo_rl.cli.pack")
            pack.run(job)
        else:
            api.run_job(job, owns_process=True)


def _job_class(command: str, arguments: argparse.Namespace) -> type[Job]:
    """The algorithm whose config a command takes."""
    match command:
        case "run":
            return api.find_algorithm(arguments.algorithm)
        case "eval":
            return api.algorithm_to_evaluate(arguments.config, arguments.overrides)
        case "pack":
            return api.find_algorithm("sft")
        case _:
            return api.find_algorithm(command)


def as_one_sweep(jobs: Sequence[Job], sweep: Sequence[Sequence[str]]) -> list[Job]:
    """Return the jobs with the folders and W&B names that make them one sweep. `sweep` has each job's overrides.

    Job n gets the subfolder n. By default, its W&B group is the name of the sweep's folder, and its W&B name lists the
    overrides that vary between the jobs.
    """
    default_folder = f"results/{time.strftime('%Y-%m-%d_%H-%M-%S')}_sweep_{os.getpid()}"
    group = Path(jobs[0].logger.log_dir or default_folder).absolute().name
    placed_jobs = []
    for number, (job, overrides) in enumerate(zip(jobs, sweep, strict=True)):
        values = job.model_dump()
        values["logger"]["log_dir"] = str(Path(job.logger.log_dir or default_folder, str(number)))
        if job.checkpointing.checkpoint_dir:
            values["checkpointing"]["checkpoint_dir"] = str(Path(job.checkpointing.checkpoint_dir, str(number)))
        varying = " ".join(override for override in overrides if any(override not in other for other in sweep))
        values["logger"]["wandb"]["group"] = job.logger.wandb.group or group
        values["logger"]["wandb"]["name"] = job.logger.wandb.name or varying or None
        placed_jobs.append(validate(type(job), values))
    return placed_jobs
