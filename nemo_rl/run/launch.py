"""Around a training loop: the checks before it, its folders and workers, resuming, and starting again after a loss."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nemo_rl.base.secrets import redacted
from nemo_rl.base.streams import say
from nemo_rl.chat.tokenizer import fingerprint
from nemo_rl.checkpoint.config import TUNABLE
from nemo_rl.checkpoint.folder import latest_checkpoint, remove_unfinished
from nemo_rl.checkpoint.saver import Identity, Saver
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.workers import Workers
from nemo_rl.config import Job
from nemo_rl.data.order import Schedule
from nemo_rl.data.prepare import Prepared
from nemo_rl.errors import Stopped, UserError, WorkerLost
from nemo_rl.policy.backends import WorkerSpec, check_backend
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.optimizer import check_optimizer
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.inputs import describe
from nemo_rl.run.resume import (
    check_has_rows_left,
    check_same_data,
    checkpoint_folder,
    find_resumable,
    model_file_digests,
    with_stored_settings,
)
from nemo_rl.run.run import Session
from nemo_rl.run.stopping import StopRequest
from nemo_rl.run.task import Task
from nemo_rl.run.validation import validation_rows
from nemo_rl.runtime.layout import plan_layout
from nemo_rl.runtime.ray.cluster import node_gpus
from nemo_rl.tracking.folder import METRICS, RunFolder, locked
from nemo_rl.tracking.logger import RunLogger

DRY_RUN = "Dry run: config, data and placement are valid. Nothing was started."


class Launch[J: Job]:
    """Checks a job step by step, and writes nothing until all has passed. `job` has its unset keys filled in."""

    def __init__(self, job: J, caller: PythonInputs) -> None:
        self._caller = caller
        self._restarts = 0  # since the last checkpoint
        self._stop = StopRequest(job.checkpointing.stop_after_minutes, caller.owns_process)
        _check_logging(job)
        self._optimizer_values = check_optimizer(job.policy.optimizer)
        generation = getattr(job.policy, "generation", None)
        self.shape = plan_layout(job.cluster, node_gpus(job.cluster.gpus_per_node), job.fewest_ranks, generation)
        job.check_ranks(self.shape.ranks)
        job.check_nodes(self.shape.policy)
        self.job = job = with_stored_settings(job).with_defaults(self.shape.on_gpus)
        self.checkpoint = find_resumable(job)
        if self.checkpoint:
            self.checkpoint.check_whole(but=self.checkpoint.left_to_ranks)
        self.model = ModelInfo.open(job)
        check_backend(job.policy, self.model.config)

    @property
    def done(self) -> int:
        return self.checkpoint.record.step if self.checkpoint else 0

    def train(
        self,
        data: Prepared[Any],
        loop: Callable[[Session], None],
        task: Task | None = None,
        reference: bool = False,
        teacher: WorkerSpec | None = None,
        at_start: Callable[[Session], None] = lambda _: None,
    ) -> Path | None:
        """Run `loop` to the end of the job. Returns the run's folder, which a dry run does not have.

        `at_start` is called on new workers, while the policy still has the weights that the run started from.
        """
        self._teacher, self._at_start = teacher, at_start
        job, config, rows = self.job, self.job.loop, data.summaries["data.train"]
        seed, validation = config.seed if job.data.shuffle else None, validation_rows(job, data.validation)
        self._model_digests = model_file_digests("policy", self.model.name)
        if teacher:
            self._model_digests |= model_file_digests("teacher", teacher.config.model_name)
        self._identity = Identity(
            algorithm=job.algorithm,
            config=redacted(job.resolved()),
            data_digest=rows.digest,
            validation_digest=f"{len(validation)} of {data.summaries.get('data.validation', rows).digest}",
            tokenizer=fingerprint(self.model.tokenizer),
            digests=lambda: self._model_digests | (task.code() if task else {}),
        )
        if self.checkpoint:
            check_same_data(job, self.checkpoint, self._identity, rows)
            check_has_rows_left(job, self.checkpoint, len(data.train))
            self._identity.check_unchanged(self.checkpoint, job.checkpointing)
        self._schedule = Schedule(data.train, job.rows_per_step, config.max_num_steps, config.max_num_epochs, seed)
        steps = len(self._resumed_schedule())
        describe(data)
        say(
            f"{job.title} on {job.policy.model_name}: {steps:,} steps, {self.shape}, "
            f"{len(data.train):,} training and {len(validation):,} validation examples."
        )
        if self.checkpoint and self.done >= steps:
            say(f"{self.checkpoint.path} has finished. To go on, raise {job.algorithm}.max_num_steps or _epochs.")
            return Path(job.logger.log_dir).expanduser() if job.logger.log_dir else None
        if self.checkpoint:
            say(f"Resuming from {self.checkpoint.path}.")
        if job.dry_run:
            if task:
                task.try_rewards(data.train)
            say(DRY_RUN)
            return None

        say("Starting workers. A model from the hub is downloaded on first use.")
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(job.logger.log_dir))
            self._checkpoints = checkpoint_folder(job, folder.path)
            if job.checkpointing.enabled:
                stack.enter_context(locked(self._checkpoints / ".lock", "checkpointing.checkpoint_dir"))
            if find_resumable(job, lambda _: None) != self.checkpoint:
                raise UserError(f"Another run has just written to {self._checkpoints}. Start this one again.")
            stack.enter_context(self._stop.ending_at_once(folder.path if job.checkpointing.enabled else None))
            run = stack.enter_context(RunLogger(job.logger, folder, self._identity.config, steps, self.done))
            policy = job.policy.model_copy(update={"model_name": self.model.name})
            self._run_with_restarts(loop, run, WorkerSpec(policy, reference, config.seed), task)
        if not self._caller.owns_process and (stop := self._stop()) and stop.status:  # the caller's program is to end
            raise Stopped(f"Stopped by {stop.cause}. The last step is saved.", stop.status, folder.path)
        return folder.path

    def _run_with_restarts(
        self, loop: Callable[[Session], None], run: RunLogger, worker: WorkerSpec, task: Task | None
    ) -> None:
        """Run `loop` on new workers, and again from the latest checkpoint whenever it loses one."""
        cluster, saves = self.job.cluster, self.job.checkpointing.enabled
        limit, shared = cluster.max_restarts, self._checkpoints if saves else None
        while True:
            if saves:  # only now that the log no longer shows them as saved
                remove_unfinished(self._checkpoints)
            try:
                with self._caller.start_workers(
                    self.shape, worker, task and task.engine, cluster, run.alert, shared, self._teacher
                ) as workers:
                    session = self._session(workers, worker, run)
                    # With nothing to save, a signal ends the run at once.
                    with self._stop.listening() if saves else nullcontext(), session.keeping_work():
                        return loop(session)
            except WorkerLost as lost:
                if not saves or self._stop():
                    raise
                self._restarts += 1
                if self._restarts > limit:
                    raise UserError(f"{lost} No restart is left of cluster.max_restarts={limit}.") from lost
                self.checkpoint = latest_checkpoint(self._checkpoints, run.alert)
                if self.checkpoint:
                    self.checkpoint.check_whole(but=self.checkpoint.left_to_ranks)
                run.alert(f"{lost} Restarting from step {self.done} ({self._restarts} of {limit}).")
            run.rewind(self.done)

    def _resumed_schedule(self) -> Schedule[Any]:
        return self._schedule.resumed(self.done, self.checkpoint.record.data_position if self.checkpoint else 0)

    def _session(self, workers: Workers, worker: WorkerSpec, run: RunLogger) -> Session:
        job, schedule, done = self.job, self._resumed_schedule(), self.done
        taken = self.checkpoint.record.optimizer_steps if self.checkpoint else 0

        def total_steps() -> int:
            """Only the last step is short. Dynamic sampling can bring it nearer."""
            last = len(schedule)
            whole = (last - done - 1) * job.optimizer_steps(schedule.per_step)
            return taken + whole + job.optimizer_steps(schedule.position(last) - schedule.position(last - 1))

        def size() -> int:
            return 4 * (1 + self._optimizer_values) * self.model.trained_weights(job.policy.lora)

        def on_saved() -> None:
            self._restarts = workers.sync.restarts = 0

        def will_restart() -> bool:
            return self._restarts < job.cluster.max_restarts

        policy = Policy(workers.policy, worker.config, total_steps, run.alert)
        for fallback in filter(None, (policy.capabilities.fallback, policy.capabilities.kernel_fallback)):
            run.warn(fallback)
        if policy.measured_budget:
            run.terminal.say(f"train_mb_tokens=auto is {policy.measured_budget} here.")
        files = self.model.write_files
        saver = Saver(job.ranking, self._checkpoints, self._identity, policy, files, size, run.warn, on_saved)
        teacher = workers.teacher and self._teacher and Policy(workers.teacher, self._teacher.config, report=run.alert)
        if teacher and teacher.capabilities.fallback:
            run.warn(f"The teacher: {teacher.capabilities.fallback}")
        if teacher:
            self._model_digests["the teacher's weights"] = teacher.capabilities.starting_weights
        hooks = self._stop, self._caller.on_step
        session = Session(job.loop, schedule, run, done, workers, policy, saver, *hooks, will_restart, teacher or None)
        session.resumed_from = self.checkpoint.path if self.checkpoint else None
        if self.checkpoint:
            saver.check_starting_weights(self.checkpoint)
        self._at_start(session)
        if self.checkpoint:
            saver.restore(self.checkpoint)
            changes = list(saver.changes())
            session.has_new_reward = any(what not in TUNABLE for _, what, _, _ in changes)
            run.record_changes(changes)
            for row in run.folder.read(METRICS):
                saver.health.add(row["step"], row)
        return session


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
