"""Lets the CUDA wheel of vLLM 0.35 run on a CPU. Give `Worker` as its worker_cls, under `vllm.ENVIRONMENT`.

That wheel has vLLM's CPU backend but not its C++ kernels, so attention, the cache's write, the experts' products and
the recurrences are done here in torch.
Scheduler, prefix cache, sampler, models and weight loading are vLLM's own; Triton interprets its kernels.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
# The worker above adapts torch as it is imported, which these rely on.
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, MultipleOf
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, logprob

from tests.support.triton_on_cpu import patch_language_once_per_launch


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, block size, dim]."""
    for new, cache in ((key, key_cache), (value, value_cache)):
        used = slots[slots >= 0]
        cache.transpose(1, 2)[used // cache.shape[2], used % cache.shape[2]] = new[: len(slots)][slots >= 0]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **variant):
    assert variant["causal"] and not variant["softcap"]
    window, sinks = variant["sliding_window"], variant["s_aux"]
    for (start, end), length, blocks in zip(pairwise(query_start_loc.tolist()), seq_lens, block_table, strict=False):
        places = torch.arange(length)
        cells = blocks[places // key_cache.shape[2]].long(), places % key_cache.shape[2]
        repeats = query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache.transpose(1, 2)[cells].repeat_interleave(repeats, 1) for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query[start:end], keys)
        distance = places[length - (end - start) :, None] - places
        scores = scores.masked_fill((distance < 0) | (distance >= (window if window > 0 else length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1).to(scores.dtype)], -1)
        # Blocks that have left the window may hold anything.
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values.nan_to_num())


def mix_experts(output, tokens, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, _, weighted):
    """Weights are [experts, out, in]; `weights` and `chosen` are [tokens, top k]."""
    inner = torch.einsum("tkoi,ti->tko", gate_up[chosen], tokens) + (
        0 if gate_up_bias is None else gate_up_bias[chosen]
    )
    if activation == "swigluoai":
        gate, up = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
        inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    else:
        gate, up = inner.chunk(2, -1)
        inner = up * (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh"))
    by_expert = torch.einsum("tkoi,tki->tko", down[chosen], inner) + (0 if down_bias is None else down_bias[chosen])
    output.copy_((by_expert if weighted else by_expert * weights[..., None]).sum(1))


def convolve_one(inputs, states, weight, bias, activation, slots, *_):
    """One new token of each sequence, with vLLM's own torch code. `states` is [slots, channels, width - 1]."""
    state = states[slots]
    result = causal_conv1d.causal_conv1d_update_torch(inputs[..., None], state, weight, bias, activation)
    states[slots] = state
    return result[..., 0]


def delta_gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """Token by token. Inputs are [1, tokens, heads, ...], and a state is [heads, key dim, value dim]."""
    repeats, output = value.shape[2] // key.shape[2], torch.empty_like(value)
    query, key = (
        (tensor * (tensor.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(repeats, 2)
        for tensor in (query, key)
    )
    for slot, span in zip(initial_state_indices, pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot]
        for t in range(*span):
            state *= g[0, t].exp()[:, None, None]
            change = beta[0, t, :, None] * (value[0, t] - torch.einsum("hk,hkv->hv", key[0, t], state))
            state += key[0, t, :, :, None] * change[:, None]
            output[0, t] = torch.einsum("hk,hkv->hv", query[0, t], state) / key.shape[-1] ** 0.5
    return output, None


def delta_step(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    gates = delta_gates(A_log, a, b, dt_bias)
    return delta_rule(q, k, v, *gates, initial_state_source, cu_seqlens, initial_state_indices)[0].transpose(0, 1)


def delta_layer(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    """vLLM's own layer, without the demand for bfloat16 that its kernels make. torch reads the annotations."""
    context, name = get_forward_context(), _resolve_layer_name(layer_name)
    if context.attn_metadata is not None:
        layer = context.no_compile_layers[name]
        gdn_attention._cpu_gdn_attention_nonspec(layer, context.attn_metadata[name], mixed_qkv, b, a, core_attn_out)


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
cpu_moe.cpu_fused_moe, cpu_moe.cpu_prepack_moe_weight = mix_experts, lambda weight, _: weight
# With LoRA, vLLM wants experts' kernels that take an adapter, and has none for a CPU. Our experts get no adapter.
FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [MultipleOf(16)])  # a GPU's blocks
_cpu_ops.fused_gdn_gating_cpu, _cpu_ops.chunk_gated_delta_rule_cpu = delta_gates, delta_rule
_cpu_ops.fused_sigmoid_gating_delta_rule_update_cpu, gdn_attention.cpu_gdn_attention_core = delta_step, delta_layer
causal_conv1d.causal_conv1d_update_cpu_vec = convolve_one
# Processors with these instructions get further C++ kernels for the convolution.
torch.cpu._is_avx512_bf16_supported = gdn_attention.is_arm_bf16 = lambda: False
torch.ops._C.init_cpu_memory_env = lambda _: None
torch.ops._C.gelu_quick = None  # CLIP's layers look it up as they are built, and never run
patch_language_once_per_launch()
topk_topp_sampler.HAS_TRITON = False  # its kernel does not run in the interpreter
for module, kernels in {gumbel: ("gumbel_sample", "temperature"), logprob: ("topk_log_softmax", "ranks")}.items():
    for name in (f"_{kernel}_kernel" for kernel in kernels):
        setattr(module, name, WholeRows(getattr(module, name)))


def schedule_as_on_a_gpu(config, adapt_to_cpu=CpuPlatform.check_and_update_config):
    """vLLM turns async scheduling on by default, and its CPU platform then turns it off."""
    adapt_to_cpu(config)
    config.scheduler_config.async_scheduling = True


CpuPlatform.check_and_update_config = staticmethod(schedule_as_on_a_gpu)


class Worker(CPUWorker):
    """vLLM's CPU worker ignores sleep. This one loses its weights, as a GPU's does, so that a missing refit shows."""

    def __init__(self, vllm_config, *args, **kwargs):
        # A process's first config is made before this file is imported, but its scheduler only after the worker.
        vllm_config.scheduler_config.async_scheduling = True
        super().__init__(vllm_config, *args, **kwargs)

    def sleep(self, level=1):
        for parameter in self.model_runner.model.parameters():
            parameter.data.fill_(torch.nan if level == 2 else 0)

    def wake_up(self, tags=None):
        if tags is None or "weights" in tags:
            for parameter in self.model_runner.model.parameters():
                parameter.data.zero_()
