"""What SFT and GRPO share between their data and their loop: schedule, folders, workers and resuming."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from nemo_rl.checkpoint.folder import remove_unfinished
from nemo_rl.checkpoint.saver import Identity, Saver
from nemo_rl.config import Job
from nemo_rl.data.order import Schedule
from nemo_rl.data.prepare import Prepared
from nemo_rl.data.tokenizer import fingerprint
from nemo_rl.distributed.cluster import node_gpus
from nemo_rl.distributed.placement import Workers, start_workers
from nemo_rl.distributed.shape import plan_shape
from nemo_rl.errors import UserError
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.launch.inputs import Model, describe
from nemo_rl.launch.resume import check_same_data, checkpoint_folder, find_resumable
from nemo_rl.policy.backends import WorkerSpec, check_backend
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.optimizer import check_optimizer
from nemo_rl.tracking.folder import RunFolder, locked
from nemo_rl.tracking.run import Run

type StartWorkers = Callable[..., Any]  # with the signature of `start_workers`


@dataclass(frozen=True)
class Started:
    workers: Workers
    policy: Policy
    saver: Saver


class Training:
    """Checks a job step by step, and writes nothing before `start`."""

    def __init__(self, job: Job, generation: GenerationConfig | None = None) -> None:
        self.job = job
        self.checkpoint = find_resumable(job)
        self.done = self.checkpoint.record.step if self.checkpoint else 0
        check_optimizer(job.policy.optimizer)
        self.shape = plan_shape(job.cluster, node_gpus(), job.policy.parallelism.fewest_ranks, generation)
        job.check_ranks(self.shape.ranks)
        job.check_nodes(self.shape.policy)
        self.model = Model.open(job)
        check_backend(job.policy, self.model.config)

    def schedule[T](self, data: Prepared[T]) -> Schedule[T] | None:
        """Says what will happen. None if nothing is to be trained."""
        job, loop = self.job, self.job.loop
        seed = loop.seed if job.data.shuffle else None
        schedule = Schedule(data.train, job.rows_per_step, loop.max_num_steps, loop.max_num_epochs, seed)
        self._identity = Identity(
            job.algorithm, job.resolved(), data.summaries["data.train"].digest, fingerprint(self.model.tokenizer)
        )
        if self.checkpoint:
            check_same_data(job, self.checkpoint, self._identity)
            schedule = schedule.resumed(self.done, self.checkpoint.record.data_position)

        describe(data)
        print(
            f"{job.algorithm.upper()} on {job.policy.model_name}: {len(schedule):,} steps, {self.shape}, "
            f"{len(data.train):,} training and {len(data.validation):,} validation examples."
        )
        if self.checkpoint and self.done >= len(schedule):
            print(f"{self.checkpoint.path} has finished. To go on, raise {job.algorithm}.max_num_steps or _epochs.")
            return None
        if self.checkpoint:
            print(f"Resuming from {self.checkpoint.path}.")
        if job.dry_run:
            print("Dry run: config, data and placement are valid. Nothing was started.")
            return None
        return schedule

    @contextmanager
    def start(
        self,
        schedule: Schedule[Any],
        optimizer_steps: int,
        engine: EngineSpec | None = None,
        with_reference: bool = False,
        start: StartWorkers = start_workers,
    ) -> Iterator[Started]:
        """`optimizer_steps` are those still to be taken."""
        job, checkpoint = self.job, self.checkpoint
        config = job.policy.model_copy(update={"model_name": self.model.name})
        print("Starting workers. A model from the hub is downloaded on first use.", flush=True)
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(job.logger.log_dir))
            checkpoints = checkpoint_folder(job, folder.path)
            if job.checkpointing.enabled:
                stack.enter_context(locked(checkpoints / ".lock", "checkpointing.checkpoint_dir"))
                remove_unfinished(checkpoints)
            if find_resumable(job) != checkpoint:
                raise UserError(f"Another run has just written to {checkpoints}. Start this one again.")
            run = stack.enter_context(Run(job.logger, folder, self._identity.config, len(schedule), self.done))

            worker = WorkerSpec(config, with_reference, job.loop.seed)
            workers = stack.enter_context(start(self.shape, worker, engine, job.cluster, run.alert))
            total_steps = optimizer_steps + (checkpoint.record.optimizer_steps if checkpoint else 0)
            policy = Policy(workers.policy, config, total_steps)
            if policy.capabilities.fallback:
                run.warn("fallback", policy.capabilities.fallback)
            saver = Saver(
                job.ranking, checkpoints, self._identity, policy, schedule, run, self.model.write_files, workers.reclaim
            )
            if checkpoint:
                saver.restore(checkpoint)
            yield Started(workers, policy, saver)
