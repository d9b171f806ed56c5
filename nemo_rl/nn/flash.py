"""FlashAttention on a packed microbatch: which version runs, which inputs it takes, and attention sinks on top of it.

`attention.attend` calls `flash_attention` wherever `supports` allows it. The kernel comes from one of two places:

- torch's `varlen_attn`. It runs torch's built-in version 2, unless `use_newest` has switched it to version 3 or 4.
- The optional flash-attn package, which is version 2. It alone can apply a soft cap.
"""

from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from nemo_rl.compat.torch_varlen import CAUSAL, Bounds, varlen_backward, varlen_forward, with_supported_heads
from nemo_rl.errors import first_line
from nemo_rl.packing.segments import Segments

# The versions after 2 that a GPU can run, by its major compute capability, with the preferred one first.
_NEWER_VERSIONS = {9: (3, 4), 10: (4,)}


def version() -> int:
    """The version of FlashAttention that torch runs in this process."""
    name = torch_attention.current_flash_attention_impl() or "FA2"
    return int(name.removeprefix("FA"))


def use_newest(device: torch.device, check: Callable[[], str | None]) -> str | None:
    """Switch this process to FlashAttention 3 or 4, if one is installed, suits the GPU and passes `check`.

    Args:
        device: The GPU.
        check: Tests the active version. It returns what is wrong, or None.

    Returns:
        None if a newer version passed, or if none is installed. If all installed versions failed, a message that says
        how the preferred version did; the process then stays on version 2.
    """
    major_capability, _ = torch.cuda.get_device_capability(device)
    faults = []
    for candidate in _NEWER_VERSIONS.get(major_capability, ()):
        # Look for the distribution, not the module: flash-attn 2.8 ships an early draft of version 4's module.
        if not list(distributions(name=f"flash-attn-{candidate}")):
            continue
        try:
            torch_attention.activate_flash_attention_impl(f"FA{candidate}")
            fault = check()
        except Exception as error:  # such as a build for another torch
            fault = first_line(error)
        if not fault:
            return None
        faults.append(f"FlashAttention {candidate} fails ({fault})")
        if version() > 2:
            torch_attention.restore_flash_attention_impl()
    return faults[0] if faults else None


def supports_head_dim(head_dim: int) -> bool:
    """Whether FlashAttention has a kernel for heads of this size."""
    return head_dim % 8 == 0 and head_dim <= 256


def supports(query: Tensor, value: Tensor, soft_cap: float | None, has_sinks: bool) -> bool:
    """Whether `flash_attention` can take these inputs. It needs 16-bit tensors on an Ampere GPU or a later one."""
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    major_capability, _ = torch.cuda.get_device_capability(query.device)
    if major_capability < 8:
        return False
    head_dim = query.shape[-1]
    if head_dim != value.shape[-1] or not supports_head_dim(head_dim):
        return False
    if soft_cap:  # only the flash-attn package has a soft cap, and sinks need torch's kernel
        return not has_sinks and package_kernel() is not None
    return True


@cache
def package_kernel() -> Callable[..., Tensor] | None:
    """The variable-length kernel of the flash-attn package, or None if that package is not installed."""
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Segments,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    """Compute the attention of all segments in one kernel call.

    The arguments are those of `attention.attend`, except that `key` and `value` hold each segment's keys in turn, so
    a shared prefix is repeated in them. The kernel aligns each segment's last query with its last key.
    """
    bounds = Bounds(
        query_offsets=segments.query_offsets,
        key_offsets=segments.key_offsets,
        max_query_length=max(segments.query_lengths),
        max_key_length=max(segments.key_lengths),
    )
    # How many keys a query sees to the left and to the right of its position.
    window_size = CAUSAL if window is None else (window - 1, 0)
    prefers_package = sinks is None and (soft_cap or version() == 2)
    kernel = package_kernel() if prefers_package else None
    if kernel is not None:
        return kernel(
            query,
            key,
            value,
            *bounds,
            softmax_scale=scale,
            causal=True,
            window_size=window_size,
            softcap=soft_cap or 0.0,
        )

    key = with_supported_heads(key, query.shape[1])
    value = with_supported_heads(value, query.shape[1])
    if sinks is not None:
        return _FlashWithSinks.apply(query, key, value, sinks, bounds, scale, window_size)
    output, _ = varlen_forward(query, key, value, bounds, scale, window_size)
    return output


class _FlashWithSinks(torch.autograd.Function):
    """Attention with sinks, from a kernel that has none.

    A sink only adds a term to the softmax's denominator, so forward rescales the kernel's output. Autograd cannot
    differentiate this rescaling, because torch ignores the gradient of the log-sum-exp. But the backward kernel
    rebuilds the softmax from the output and the log-sum-exp, so its gradients are right when both include the sink.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: Bounds,
        scale: float,
        window_size: tuple[int, int],
    ) -> Tensor:
        output, keys_logsumexp = varlen_forward(query, key, value, bounds, scale, window_size)
        logsumexp = torch.logaddexp(keys_logsumexp, sinks.float()[:, None])  # [heads, rows]
        keys_probability = (keys_logsumexp - logsumexp).exp().T  # [rows, heads]: all that the sink does not take
        output.mul_(keys_probability[..., None])
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        ctx.bounds = bounds
        ctx.scale = scale
        ctx.window_size = window_size
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, sinks = ctx.saved_tensors
        query_gradient, key_gradient, value_gradient = varlen_backward(
            output_gradient,
            query,
            key,
            value,
            output=output,
            logsumexp=logsumexp,
            bounds=ctx.bounds,
            scale=ctx.scale,
            window_size=ctx.window_size,
        )
        # The derivative of an output by its sink's score is -(the sink's probability) * output.
        sink_probability = (sinks.float()[:, None] - logsumexp).exp().T  # [rows, heads]
        gradient_dot_output = (output_gradient * output).sum(-1, dtype=torch.float32)
        sinks_gradient = -(sink_probability * gradient_dot_output).sum(0)
        return query_gradient, key_gradient, value_gradient, sinks_gradient, None, None, None
