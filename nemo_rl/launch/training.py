"""What SFT and GRPO share between their data and their loop: schedule, folders, workers and resuming."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from nemo_rl.base.streams import say
from nemo_rl.checkpoint.folder import latest_checkpoint, remove_unfinished
from nemo_rl.checkpoint.saver import Identity, Saver
from nemo_rl.checkpoint.stopping import StopRequest
from nemo_rl.config import Job
from nemo_rl.data.order import Schedule
from nemo_rl.data.prepare import Prepared
from nemo_rl.data.tokenizer import fingerprint
from nemo_rl.distributed.cluster import node_gpus
from nemo_rl.distributed.placement import Workers, start_workers
from nemo_rl.distributed.shape import plan_shape
from nemo_rl.errors import UserError, WorkerLost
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
class Started[T]:
    workers: Workers
    policy: Policy
    saver: Saver
    schedule: Schedule[T]
    done: int  # steps that were taken before


class Training:
    """Checks a job step by step, and writes nothing before `train`."""

    def __init__(self, job: Job, generation: GenerationConfig | None = None) -> None:
        self.job = job
        self.checkpoint = find_resumable(job)
        if self.checkpoint:
            self.checkpoint.check_whole()
        self._stop = StopRequest(job.checkpointing.stop_after_minutes)
        _check_logging(job)
        self._optimizer_values = check_optimizer(job.policy.optimizer)
        self.shape = plan_shape(job.cluster, node_gpus(), job.policy.parallelism.fewest_ranks, generation)
        job.check_ranks(self.shape.ranks)
        job.check_nodes(self.shape.policy)
        self.model = Model.open(job)
        check_backend(job.policy, self.model.config)

    @property
    def done(self) -> int:
        return self.checkpoint.record.step if self.checkpoint else 0

    def schedule[T](self, data: Prepared[T], reward_code: Callable[[], dict[str, str]] = dict) -> Schedule[T] | None:
        """Says what will happen. None if nothing is to be trained."""
        job, loop = self.job, self.job.loop
        seed = loop.seed if job.data.shuffle else None
        schedule = Schedule(data.train, job.rows_per_step, loop.max_num_steps, loop.max_num_epochs, seed)
        rows = data.summaries["data.train"]
        self._identity = Identity(
            job.algorithm, job.resolved(), rows.digest, fingerprint(self.model.tokenizer), reward_code
        )
        if self.checkpoint:
            check_same_data(job, self.checkpoint, self._identity, rows)
            schedule = schedule.resumed(self.done, self.checkpoint.record.data_position)

        describe(data)
        say(
            f"{job.algorithm.upper()} on {job.policy.model_name}: {len(schedule):,} steps, {self.shape}, "
            f"{len(data.train):,} training and {len(data.validation):,} validation examples."
        )
        if self.checkpoint and self.done >= len(schedule):
            say(f"{self.checkpoint.path} has finished. To go on, raise {job.algorithm}.max_num_steps or _epochs.")
            return None
        if self.checkpoint:
            say(f"Resuming from {self.checkpoint.path}.")
        if job.dry_run:
            print("Dry run: config, data and placement are valid. Nothing was started.")
            return None
        return schedule

    def train[T](
        self,
        schedule: Schedule[T],
        loop: Callable[[Started[T]], None],
        engine: EngineSpec | None = None,
        with_reference: bool = False,
        start: StartWorkers = start_workers,
    ) -> None:
        """Run `loop` on new workers, and again from the latest checkpoint whenever it loses one."""
        job, limit = self.job, self.job.cluster.max_restarts
        worker = WorkerSpec(
            job.policy.model_copy(update={"model_name": self.model.name}), with_reference, job.loop.seed
        )
        print("Starting workers. A model from the hub is downloaded on first use.", flush=True)
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(job.logger.log_dir))
            checkpoints = checkpoint_folder(job, folder.path)
            if job.checkpointing.enabled:
                stack.enter_context(locked(checkpoints / ".lock", "checkpointing.checkpoint_dir"))
            if find_resumable(job, lambda _: None) != self.checkpoint:
                raise UserError(f"Another run has just written to {checkpoints}. Start this one again.")
            run = stack.enter_context(Run(job.logger, folder, self._identity.config, len(schedule), self.done))
            shared = checkpoints if job.checkpointing.enabled else None

            for restart in count(1):
                if job.checkpointing.enabled:  # only now that the log no longer shows them as saved
                    remove_unfinished(checkpoints)
                try:
                    # With nothing to save, a signal ends the run at once.
                    with (
                        start(self.shape, worker, engine, job.cluster, run.alert, shared) as workers,
                        self._stop.listening() if job.checkpointing.enabled else nullcontext(),
                    ):
                        started = self._resume(workers, worker, schedule, run, checkpoints, restart <= limit)
                        with started.saver.keeping_work():
                            return loop(started)
                except WorkerLost as lost:
                    if not job.checkpointing.enabled or self._stop():
                        raise
                    if restart > limit:
                        raise UserError(f"{lost} No restart is left of cluster.max_restarts={limit}.") from lost
                    self.checkpoint = latest_checkpoint(checkpoints, run.alert)
                    if self.checkpoint:
                        self.checkpoint.check_whole()
                    run.alert(f"{lost} Restarting from step {self.done} ({restart} of {limit}).")
                run.rewind(self.done)

    def _resume[T](
        self,
        workers: Workers,
        worker: WorkerSpec,
        schedule: Schedule[T],
        run: Run,
        checkpoints: Path,
        will_restart: bool,
    ) -> Started[T]:
        job, record = self.job, self.checkpoint and self.checkpoint.record
        schedule = schedule.resumed(self.done, record.data_position if record else 0)
        done, taken = self.done, record.optimizer_steps if record else 0

        def total_steps() -> int:
            """Only the last step is short. Dynamic sampling can bring it nearer."""
            last = len(schedule)
            whole = (last - done - 1) * job.optimizer_steps(schedule.per_step)
            return taken + whole + job.optimizer_steps(schedule.position(last) - schedule.position(last - 1))

        policy = Policy(workers.policy, worker.config, total_steps, run.alert)
        if policy.capabilities.fallback:
            run.warn("fallback", policy.capabilities.fallback)
        if policy.measured_budget:
            run.terminal.say(f"train_mb_tokens=auto is {policy.measured_budget} here.")
        identity, write_files = self._identity, self.model.write_files

        def size() -> int:
            return 4 * (1 + self._optimizer_values) * self.model.trained_weights(job.policy.lora)

        saver = Saver(
            job.ranking, checkpoints, identity, policy, schedule, run, write_files, workers.reclaim, self._stop, size,
            will_restart,
        )  # fmt: skip
        if self.checkpoint:
            saver.restore(self.checkpoint)
        return Started(workers, policy, saver, schedule, done)


def _check_logging(job: Job) -> None:
    if job.logger.tensorboard_enabled and find_spec("tensorboard") is None:
        raise UserError('logger.tensorboard_enabled=true needs an extra. In a clone: pip install ".[tensorboard]"')
    folders = {
        "logger.log_dir": job.logger.log_dir or ".",
        "checkpointing.checkpoint_dir": job.checkpointing.checkpoint_dir,
    }
    for key, folder in folders.items():
        if folder and "working_dir_files" in Path(folder).expanduser().absolute().parts:
            raise UserError(
                "This run would write into the working folder of a Ray job, which Ray may delete afterwards. Set "
                f"{key} to an absolute path that all nodes share."
            )
