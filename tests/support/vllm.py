"""The settings under which vLLM runs on a CPU. They are for tests: it gives a few tokens a second."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.support.jobs import ROOT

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
        "block_size": 32,
        "kv_cache_memory_bytes": 2**26,
        "max_num_seqs": 16,
        "compilation_config": {"custom_ops": ["none"]},
    },
}


def process():
    """A process in which one engine after another can start, without Ray. Importing vLLM takes longer than a start."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def _prepare():
    os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(RANK="0", LOCAL_RANK="0", VLLM_LOGGING_LEVEL="ERROR")
    import torch

    from nemo_rl.nn.process_group import join_process_group

    join_process_group(torch.device("cpu"))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # vLLM reads them, and keeps the group that exists
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # or each new architecture would import vLLM again
