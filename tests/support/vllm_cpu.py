"""Lets the CUDA wheel of vLLM 0.35 run on a CPU. Give `Worker` as its worker_cls, under `vllm.ENVIRONMENT`.

That wheel has vLLM's CPU backend but not its C++ kernels, so attention and the cache's write are done here in torch.
Scheduler, prefix cache, sampler, models and weight loading are vLLM's own; Triton interprets its kernels.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
# The worker above adapts torch as it is imported, which these rely on.
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, logprob


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, block size, dim]."""
    for new, cache in ((key, key_cache), (value, value_cache)):
        used = slots[slots >= 0]
        cache.transpose(1, 2)[used // cache.shape[2], used % cache.shape[2]] = new[: len(slots)][slots >= 0]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **variant):
    assert variant["causal"] and variant["sliding_window"] == -1 and not variant["softcap"]
    for (start, end), length, blocks in zip(pairwise(query_start_loc.tolist()), seq_lens, block_table, strict=False):
        places = torch.arange(length)
        cells = blocks[places // key_cache.shape[2]].long(), places % key_cache.shape[2]
        repeats = query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache.transpose(1, 2)[cells].repeat_interleave(repeats, 1) for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query[start:end], keys)
        future = places > places[length - (end - start) :, None]
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), values)


class WholeRows:
    """The interpreter takes as long for a small block as for a large one, so each row becomes a single block."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.launch(grid[0], args, kwargs)

    def launch(self, rows, args, kwargs):
        given = dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs
        if (maxima := given.get("local_max_ptr")) is not None:
            maxima.fill_(-torch.inf)  # only the first block's is written
        self.kernel[(rows,)](*args, **kwargs | {"BLOCK_SIZE": 2 ** (given["vocab_size"] - 1).bit_length()})


_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store, attend
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda _: None
topk_topp_sampler.HAS_TRITON = False  # its kernel does not run in the interpreter
for module, kernels in {gumbel: ("gumbel_sample", "temperature"), logprob: ("topk_log_softmax", "ranks")}.items():
    for name in (f"_{kernel}_kernel" for kernel in kernels):
        setattr(module, name, WholeRows(getattr(module, name)))


class Worker(CPUWorker):
    """vLLM's CPU worker ignores sleep. This one loses its weights, as a GPU's does, so that a missing refit shows."""

    def sleep(self, level=1):
        for parameter in self.model_runner.model.parameters():
            parameter.data.fill_(torch.nan if level == 2 else 0)

    def wake_up(self, tags=None):
        if tags is None or "weights" in tags:
            for parameter in self.model_runner.model.parameters():
                parameter.data.zero_()
