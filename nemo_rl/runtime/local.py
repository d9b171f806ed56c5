"""The local runtime: one rank of each model, and its engine, in the calling process.

A worker's methods run in the thread that calls them, so `breakpoint()` and profilers work in a loss or a model.
Nothing here imports Ray. There are no deadlines, and no worker is ever lost or restarted.
"""

import gc
import os
import random
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.compat import vllm_shutdown
from nemo_rl.compat.torch_out_of_memory import is_out_of_memory
from nemo_rl.errors import OutOfMemory, UserError, first_line
from nemo_rl.nn.device import FORCE_CPU, local_device
from nemo_rl.nn.process_group import RENDEZVOUS_FILE, join_process_group
from nemo_rl.runtime.config import CPU_SETTINGS
from nemo_rl.runtime.layout import ClusterLayout, generator_name

if TYPE_CHECKING:
    from nemo_rl.generation.backends import EngineSpec
    from nemo_rl.runtime.protocol import WorkerFactory, WorkerGroup

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's CPU limit, as "QUOTA PERIOD"


class LocalGroup:
    """A `WorkerGroup` around one worker that exists already, in this process."""

    size = 1

    def __init__(self, worker: Any) -> None:
        self.worker = worker

    def build(self) -> None:
        pass

    def wait_until_built(self) -> None:
        pass

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.worker, method)(*args)]

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        return self.call(method, shares[0], *args)

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        return self.call(method, *args)

    def call_aside(self, method: str, *args: Any) -> list[Any]:
        return self.call(method, *args)

    def apply(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return [function(self.worker, *args)]

    def close(self) -> None:
        self.worker = None


class _Cycle:
    """An object that only the garbage collector can free."""

    def __init__(self) -> None:
        self.itself = self


class _ManagedGroup(LocalGroup):
    """A group that builds its worker on first use, explains a lack of memory, and frees the worker when closed.

    If the worker has a `close` method, closing the group calls it.
    """

    def __init__(self, name: str, spec: "WorkerFactory") -> None:
        super().__init__(worker=None)
        self.is_closed = False
        self._name = name
        self._spec = spec
        self._marker: _Cycle | None = _Cycle()  # is frozen whenever the worker is; see `_free_memory`
        # Like a Ray actor, the worker takes one call at a time, and one `call_aside` beside it.
        self._call_lock = threading.RLock()
        self._aside_lock = threading.Lock()

    def wait_until_built(self) -> None:
        with self._call_lock:
            self._check_open()
            if self.worker is not None:
                return
            try:
                with self._running("start"), _process.recording_environment(), _keeping_random_state():
                    self.worker = self._spec.make()
            except BaseException:
                self.close()
                raise

    def call(self, method: str, *args: Any) -> list[Any]:
        with self._call_lock:
            self.wait_until_built()
            with self._running(method):
                return super().call(method, *args)

    def call_aside(self, method: str, *args: Any) -> list[Any]:
        with self._aside_lock:
            self._check_open()
            return super().call(method, *args)

    def apply(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        with self._call_lock:
            self.wait_until_built()
            with self._running(getattr(function, "__name__", "a call")):
                return super().apply(function, *args)

    def close(self) -> None:
        with self._call_lock, self._aside_lock:  # calls from other threads finish first
            if self.is_closed:
                return
            self.is_closed = True
            with vllm_shutdown.keeping_default_process_group():
                if hasattr(self.worker, "close"):
                    self.worker.close()
                self.worker = None
                self._free_memory()

    def _check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(f"the {self._name} is closed")

    @contextmanager
    def _running(self, action: str) -> Iterator[None]:
        """Run the worker's code as an actor would: unaffected by the caller's `no_grad`, and with advice on memory."""
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield
        except Exception as error:
            if isinstance(error, UserError) or not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # their tensors would leave no memory for a smaller retry
            raise OutOfMemory(
                f"The {self._name} ran out of memory in {action} ({first_line(error):.160}). {self._spec.memory_advice}"
            ) from error

    def _free_memory(self) -> None:
        # A model has reference cycles, so only the garbage collector frees it. The collector skips frozen objects,
        # and `heavy_imports` freezes all live objects, for example when Megatron or vLLM is first imported.
        # If the marker survives a collection, that has happened. `gc.get_freeze_count` would tell too, but it walks
        # through millions of objects.
        marker = weakref.ref(self._marker)
        self._marker = None
        gc.collect()
        if marker() is not None:
            gc.unfreeze()
            gc.collect()
            gc.freeze()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


class LocalRuntime:
    """Implements `Runtime`. A group's worker is built by `wait_until_built`, in the thread that waits."""

    def __init__(self, layout: ClusterLayout) -> None:
        self.layout = layout
        self._groups = ExitStack()

    def start_model(self, name: str, spec: "WorkerFactory", build: bool = True) -> "WorkerGroup":
        return self._start(name, spec)

    def start_engines(self, name: str, spec: "EngineSpec") -> "WorkerGroup":
        if not spec.shares_gpus:
            return self._start(generator_name(name), spec)
        # Only vLLM sleeps to share the GPU. It has one memory pool per process, and sleeping empties the whole pool.
        if _process.sleeping_engine and not _process.sleeping_engine.is_closed:
            raise UserError(
                f"The model {name!r} cannot sample with vLLM, because this process has a vLLM engine already, and "
                "cluster.runtime=local has room for one. Set its generation.backend=transformers, or set "
                "cluster.runtime=ray."
            )
        _process.sleeping_engine = self._start(generator_name(name), spec)
        return _process.sleeping_engine

    def check_shared_folder(self, folder: Path, group: "WorkerGroup") -> None:
        pass

    def close(self) -> None:
        self._groups.close()

    def _start(self, name: str, spec: "WorkerFactory") -> _ManagedGroup:
        group = _ManagedGroup(name, spec)
        self._groups.callback(group.close)
        return group


@contextmanager
def open_local_runtime(layout: ClusterLayout) -> Iterator[LocalRuntime]:
    """Make this process the only rank of a run, until the block ends.

    Raises:
        UserError: The caller has a process group that one rank on this device cannot use.
    """
    with _process.acting_as_rank(layout.on_gpus):
        runtime = LocalRuntime(layout)
        try:
            yield runtime
        finally:
            runtime.close()


class _Process:
    """The process-wide state that workers need: environment variables, a thread count and a process group.

    A notebook may have several runtimes open at once. The first sets the state up, and the last to close restores it.
    """

    def __init__(self) -> None:
        self.sleeping_engine: _ManagedGroup | None = None  # the one vLLM engine that sleeps to share the GPU
        self._open_runtimes = 0
        self._undo = ExitStack()
        self._callers_variables: dict[str, str | None] = {}  # the earlier values of the variables that were changed

    @contextmanager
    def acting_as_rank(self, on_gpu: bool) -> Iterator[None]:
        """Keep the process set up as a lone rank, for the length of one runtime."""
        self._open_runtimes += 1
        try:
            if self._open_runtimes == 1:
                self._set_up(on_gpu)
            _check_process_group(_checked_device(on_gpu))
            yield
        finally:
            self._open_runtimes -= 1
            if self._open_runtimes == 0:
                self._undo.close()

    @contextmanager
    def recording_environment(self) -> Iterator[None]:
        """Note the variables that the block changes, to restore them later. The caller's other changes will stay."""
        before = dict(os.environ)
        try:
            yield
        finally:
            for name in before.keys() | os.environ.keys():
                if before.get(name) != os.environ.get(name):
                    self._callers_variables.setdefault(name, before.get(name))

    def _set_up(self, on_gpu: bool) -> None:
        self._undo.callback(self._restore_environment)
        self._undo.callback(_set_threads, torch.get_num_threads())
        if not os.environ.get("OMP_NUM_THREADS"):
            _set_threads(min(torch.get_num_threads(), _usable_cores()))
        with self.recording_environment():
            _set_variables(_rank_environment(on_gpu))
            device = _checked_device(on_gpu)
            if not dist.is_initialized():
                # All models share this group, and any of them may keep tensors in host memory.
                join_process_group(device, host_tensors=True)
                self._undo.callback(_destroy_process_group)

    def _restore_environment(self) -> None:
        _set_variables(self._callers_variables)
        self._callers_variables = {}


_process = _Process()


def _rank_environment(on_gpu: bool) -> dict[str, str | None]:
    """The variables of a lone rank on the first GPU or on the CPU, whatever a launcher such as torchrun has set."""
    cpu_settings = {name: os.environ.get(name) or value for name, value in CPU_SETTINGS.items()}
    return {
        **cpu_settings,  # OpenMP ignores them once torch has been imported: see `start.tune_process`
        "RANK": "0",
        "WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": None,  # with no place to meet, the process group opens no port for a store
        RENDEZVOUS_FILE: None,
        FORCE_CPU: None if on_gpu else "1",  # CUDA_VISIBLE_DEVICES could not be undone once CUDA has read it
        "VLLM_HOST_IP": "127.0.0.1",  # or vLLM would find its address by connecting a socket to 8.8.8.8
    }


def _set_variables(variables: Mapping[str, str | None]) -> None:
    """Set environment variables, and remove those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _checked_device(on_gpu: bool) -> torch.device:
    """Return the device that workers in this process will use. Raises UserError if it disagrees with `on_gpu`."""
    device = local_device()
    if (device.type == "cuda") != on_gpu:
        raise UserError(
            f"With cluster.runtime=local, this process computes on {device.type}, which is not what "
            "cluster.gpus_per_node asks for. Close the other sessions of this process, or set cluster.runtime=ray."
        )
    return device


def _check_process_group(device: torch.device) -> None:
    """Raise UserError unless torch's default process group, which the caller may have made, suits a lone rank."""
    remedy = "Call torch.distributed.destroy_process_group() first, or set cluster.runtime=ray."
    if dist.get_world_size() > 1:
        raise UserError(
            f"cluster.runtime=local runs one rank, but this process is in a process group of {dist.get_world_size()}. "
            f"{remedy}"
        )
    needed = "cuda:nccl" if device.type == "cuda" else "cpu:gloo"
    backends = dist.get_backend_config()
    if needed not in backends.split(","):
        raise UserError(
            f"cluster.runtime=local needs the backend {needed}, but this process has a process group with {backends}. "
            f"{remedy}"
        )


def _destroy_process_group() -> None:
    if dist.is_initialized():
        vllm_shutdown.release_process_groups()
        dist.destroy_process_group()


def _usable_cores() -> int:
    """The cores that this process may use. torch counts the machine's, even in a container with a CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no such file, or its quota is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, quota // period)
    return max(cores, 1)


def _set_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore the global CPU random generators after the block, so that the caller's random numbers do not change.

    Building a model draws from these generators, and vLLM seeds them.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
