"""`nemo-rl eval`."""

from contextlib import closing

from nemo_rl.algorithms.evaluation import Evaluation, evaluate
from nemo_rl.base.streams import say, warn
from nemo_rl.config import GRPOJob
from nemo_rl.distributed.cluster import node_gpus
from nemo_rl.distributed.placement import start_workers
from nemo_rl.distributed.shape import plan_shape
from nemo_rl.errors import UserError
from nemo_rl.generation.config import ColocationConfig
from nemo_rl.launch.grpo import collector, engine, sampling
from nemo_rl.launch.inputs import Model, describe, load_problems
from nemo_rl.launch.training import StartWorkers
from nemo_rl.rewards.pool import Rewards


def run(job: GRPOJob, start: StartWorkers = start_workers) -> None:
    if (source := job.data.validation).name:  # the default length follows the data that is generated on
        train = job.data.train.model_copy(update={"data_path": source.data_path, "dataset_name": source.dataset_name})
        job = job.model_copy(update={"data": job.data.model_copy(update={"train": train})})
    on_all_gpus = job.policy.generation.model_copy(update={"colocated": ColocationConfig()})
    shape, model = plan_shape(job.cluster, node_gpus(), generation=on_all_gpus), Model.open(job)
    data = load_problems(job, model, for_training=False)
    if not (problems := data.validation[: job.grpo.max_val_samples]):
        raise UserError("There is nothing to evaluate on. Set data.validation.data_path or .dataset_name.")
    spec, samples = engine(job, model, shape, data), job.grpo.num_generations_per_prompt
    describe(data)
    capped = f" of {len(data.validation):,} (grpo.max_val_samples)" if len(problems) < len(data.validation) else ""
    say(
        f"Evaluating {job.policy.model_name} on {len(problems):,}{capped} problems, with up to "
        f"{job.max_new_tokens} new tokens."
    )
    with closing(Rewards(job.env, data.columns)) as rewards:
        if job.dry_run:
            print("Dry run: config, data and placement are valid. Nothing was started.")
            return
        with start(shape, None, spec, job.cluster) as workers:
            result = evaluate(
                collector(job, model, workers, rewards), problems, samples, sampling(job), job.grpo.seed,
                report=lambda done: print(f"  {done:,}/{len(problems):,}", flush=True),
            )  # fmt: skip
    if result.first_failure:
        warn(f"{result.first_failure}. Such completions do not pass, and are left out of the accuracy.")
    _show(job, result)


def _show(job: GRPOJob, result: Evaluation) -> None:
    samples = job.grpo.num_generations_per_prompt
    print(f"accuracy  {result.accuracy:.4f}  (mean reward of greedy completions)")
    for k, value in result.pass_at.items():
        print(f"{f'pass@{k}':9} {value:.4f}")
    print(
        f"pass@k is from {samples} samples a problem at temperature {job.policy.generation.temperature:g}. "
        f"{result.truncation_rate:.0%} of them were cut off, and {result.failures:,} rewards failed."
    )
