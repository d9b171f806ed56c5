"""The settings under which vLLM runs on a CPU. They are for tests: it gives a few tokens a second."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from importlib import import_module

from tests.support import heap
from tests.support.jobs import DEADLINE, ROOT

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONPATH": str(ROOT),
}
SETTINGS = {
    "backend": "vllm",
    "vllm_cfg": {"enforce_eager": True},
    "vllm_kwargs": {
        "worker_cls": "tests.support.vllm_cpu.Worker",
        "block_size": 16,
        "kv_cache_memory_bytes": 2**26,
        "max_num_seqs": 16,
        "compilation_config": {"custom_ops": ["none"]},
    },
}
ENGINE_MODULES = ("nemo_rl.generation.vllm.engine", "tests.support.vllm_cpu")


@contextmanager
def replica(size, folder):
    """Ranks in which one engine after another can start, without Ray: importing vLLM takes longer than a start.

    Yields a function that makes a call on each, and returns the first one's result.
    """
    spawn, places = multiprocessing.get_context("spawn"), [(rank, size, folder) for rank in range(size)]
    pools = [ProcessPoolExecutor(1, spawn, _prepare, place) for place in places]
    ids = [future.result() for future in [pool.submit(os.getpid) for pool in pools]]

    def call(*arguments):
        futures = [pool.submit(*arguments) for pool in pools]
        for future in as_completed(futures, DEADLINE):  # the others would wait for one that has failed
            future.result()
        return futures[0].result()

    try:
        yield call
    finally:
        for pid, pool in zip(ids, pools, strict=True):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            pool.shutdown()


def clean_up():
    """Drop the last engine's process groups, or an engine with experts would find those of a dense model."""
    from nemo_rl.compat.vllm_shutdown import release_process_groups

    gc.collect()
    release_process_groups()
    heap.freeze_survivors()


def _prepare(rank, size, folder):
    heap.prepare_process()
    heap.ignore_other_freezes()
    os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(NEMO_RL_RENDEZVOUS_FILE=str(folder / "rendezvous"), NEMO_RL_REPLICA=str(rank))
    import torch

    from nemo_rl.nn.process_group import join_process_group

    join_process_group(torch.device("cpu"))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # vLLM reads them, and keeps the group that exists
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # or each new architecture would import vLLM again
    for module in ENGINE_MODULES:
        import_module(module)
    heap.freeze_survivors()
