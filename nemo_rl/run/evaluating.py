"""Around an evaluation: its checks, its folder and its generator. There is no policy."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from nemo_rl.base.streams import say, warn
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config import GRPOJob
from nemo_rl.data.problems import Problem
from nemo_rl.generation.config import ColocationConfig
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.runner import Runner
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.inputs import describe
from nemo_rl.run.launch import DRY_RUN
from nemo_rl.run.stopping import StopRequest
from nemo_rl.run.task import Task
from nemo_rl.run.validation import evaluation_rows
from nemo_rl.runtime.layout import plan_layout
from nemo_rl.runtime.ray.cluster import node_gpus
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import RunFolder, earlier_config, new_folder
from nemo_rl.tracking.logger import RunLogger

type Evaluate = Callable[[Runner, Sequence[Problem], Sampling, RunLogger], dict[str, float]]


def launch_evaluation(job: GRPOJob, caller: PythonInputs, evaluate: Evaluate) -> dict[str, float]:
    """Returns the metrics, which a dry run does not have."""
    data = job.data.model_dump()
    if (source := job.data.validation).name:  # the default length follows the data that is generated on
        train = job.data.train.model_copy(update={"data_path": source.data_path, "dataset_name": source.dataset_name})
        job = job.model_copy(update={"data": job.data.model_copy(update={"train": train})})
    on_all_gpus = job.policy.generation.model_copy(update={"colocated": ColocationConfig()})
    shape = plan_layout(job.cluster, node_gpus(job.cluster.gpus_per_node), generation=on_all_gpus)
    with closing(Task(job, ModelInfo.open(job), shape, caller, for_training=False)) as task:
        problems = evaluation_rows(job, rows := task.problems.validation)
        describe(task.problems)
        capped = f" of {len(rows):,} (grpo.max_val_samples)" if len(problems) < len(rows) else ""
        say(
            f"Evaluating {job.policy.model_name} on {len(problems):,}{capped} problems, with up to "
            f"{job.max_new_tokens} new tokens."
        )
        trained = earlier_config(log_dir) if (log_dir := job.logger.log_dir) else None
        if trained and trained.get("policy", {}).get("model_name") == job.policy.model_name:
            remedy = f"For that, nemo-rl export {log_dir} OUT, and set policy.model_name=OUT."
            warn(f"This is the starting model, not what the run in {log_dir} has trained. {remedy}")
        if job.dry_run:
            task.try_rewards(problems)
            say(DRY_RUN)
            return {}
        # Always a new folder, as the config may be that of a training run, and name its folder.
        with RunFolder(str(new_folder(job.logger.log_dir or "results", "eval_"))) as folder:
            say(f"Samples and metrics go to {folder.path}.")
            run = RunLogger(LoggerConfig(), folder, job.resolved() | {"data": data}, steps=0)
            with (
                StopRequest(None, caller.owns_process).ending_at_once(None),
                caller.start_workers(shape, None, task.engine, job.cluster, run.alert) as workers,
                task.runner(lambda: workers.sampler, partial(run.record_failure, 0)) as runner,
            ):
                return evaluate(runner, problems, task.sampling, run)
