"""The settings under which vLLM runs on a CPU. They are for tests: it gives a few tokens a second."""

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
