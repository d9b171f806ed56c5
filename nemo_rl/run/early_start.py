"""Starting Ray and the workers' processes before the driver has checked the model and the data.

The driver and each worker need seconds to import torch and transformers, so they do it at the same time. A worker that
is started early only imports. It loads no model and touches no GPU until every check has passed.

Importing this module must import neither torch nor transformers, or little would be left to overlap.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from nemo_rl.generation.config import ColocationConfig
from nemo_rl.run.job import Job
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.run.stopping import StopRequest
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.protocol import Runtime
from nemo_rl.runtime.start import plan_cluster

# The modules that build a model's worker and an engine. Importing them is most of a small worker's start.
MODEL_MODULES = ("nemo_rl.policy.backends",)
ENGINE_MODULES = ("nemo_rl.generation.backends",)


class EarlyStart:
    """A job's layout, and its runtime if that has been opened ahead of the checks."""

    def __init__(self, layout: ClusterLayout) -> None:
        self.layout = layout
        self._runtime: Runtime | None = None
        self._exit_stack = ExitStack()

    def open_runtime(self, job: Job, model_names: Collection[str]) -> None:
        """Start a private Ray, and the processes of these models and of the policy's engines."""
        from nemo_rl.runtime.ray.cluster import open_ray_runtime

        runtime = self._exit_stack.enter_context(open_ray_runtime(job.cluster, self.layout))
        for name in model_names:
            runtime.preload_model(name, MODEL_MODULES)
        if isinstance(job, RolloutJob):
            runtime.preload_engines("policy", ENGINE_MODULES)
        self._runtime = runtime

    def take_runtime(self) -> AbstractContextManager[Runtime] | None:
        """The open runtime, as a context manager that closes it. None if there is none, or if it was taken before."""
        runtime, self._runtime = self._runtime, None
        return self._closing(runtime) if runtime else None

    def close(self) -> None:
        """End Ray and its workers, if they are still running."""
        self._exit_stack.close()

    @contextmanager
    def _closing(self, runtime: Runtime) -> Iterator[Runtime]:
        with closing(self):
            yield runtime


def starting_training(job: Job) -> AbstractContextManager[EarlyStart]:
    """Plan a job's layout, and start its processes if that saves time. They end with the block at the latest.

    Raises:
        UserError: The job does not fit the hardware, or Ray does not start.
    """
    generation = job.policy.generation if isinstance(job, RolloutJob) else None
    layout = plan_cluster(job.cluster, job.fewest_ranks, generation)
    job.check_ranks(layout.policy)
    return _starting(job, layout, model_names=job.models)


def starting_evaluation(job: RolloutJob) -> AbstractContextManager[EarlyStart]:
    """As `starting_training`, for an evaluation. It has only engines, and they get all the GPUs."""
    on_all_gpus = job.policy.generation.model_copy(update={"colocated": ColocationConfig()})
    return _starting(job, plan_cluster(job.cluster, generation=on_all_gpus), model_names=())


@contextmanager
def _starting(job: Job, layout: ClusterLayout, model_names: Collection[str]) -> Iterator[EarlyStart]:
    early = EarlyStart(layout)
    if not _should_start_early(job, layout):
        yield early
        return
    # By default SIGTERM would end this process on the spot, and leave Ray's temporary folder behind.
    with StopRequest(None, owns_process=False).ending_at_once(None), closing(early):
        early.open_runtime(job, model_names)
        yield early


def _should_start_early(job: Job, layout: ClusterLayout) -> bool:
    if job.dry_run or job.cluster.runtime == "local":
        return False
    if layout.on_cluster:  # a job must neither wait for shared GPUs nor hold them before its data has been checked
        return False
    # With its imports behind it, as in a notebook's second call, the driver finds a mistake before Ray would be up.
    return "transformers.modeling_utils" not in sys.modules
