"""The start-up check that the fast paths give this model's own logprobs."""

import gc
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.compat.fsdp import abandon_pass
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn.experts import expert_count, expert_layers
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import Fixed, FlopsModel, Mode, Packed, plan
from nemo_rl.policy.dtensor.loader import PretrainedLoader
from nemo_rl.policy.dtensor.operators import CannotPack
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.sharding import reshard
from nemo_rl.policy.probe import TOLERANCE, probe_batch, without_kernel_advice


@dataclass(frozen=True)
class Verdict:
    can_pack: bool
    chunked_head: bool = True
    fallback: str | None = None
    is_tight: bool = False  # whether packed sequences are known to be kept apart


@without_kernel_advice()
def load_and_check(loader: PretrainedLoader, dtype: torch.dtype, kernels: Kernels) -> tuple[PackedModel, Verdict]:
    """Load the model, and find the fastest way to run it that agrees with its own forward."""
    policy, parallel = loader.policy, loader.policy.parallelism
    verdict = Verdict(can_pack=policy.sequence_packing.enabled or parallel.context > 1)
    is_plain = parallel.tensor == parallel.expert == 1 and not parallel.fp8
    if dtype != torch.float32 or not is_plain or policy.router_replay.enabled:
        # A small fault would hide in bfloat16's rounding, so the architecture is first checked on a float32
        # copy of its first layers. A model whose kernels refuse float32 is left to the second check.
        with suppress(_OwnForwardFails) if is_plain else nullcontext():
            verdict = _check_in_float32(loader, verdict)
        gc.collect()  # FSDP's modules hold reference cycles
    packed_model = loader.load(dtype, trainable=policy.is_trained, kernels=kernels)
    verdict = _check(packed_model, dtype, verdict) if is_plain else verdict
    if parallel.context > 1 and not verdict.can_pack:
        raise UserError(
            f"Context parallelism needs a model that packs. {str(verdict.fallback).partition(' Using ')[0]} "
            f"Set {policy.parallel_keys['context']}=1."
        )
    return packed_model, verdict


@torch.no_grad()
def _check_in_float32(loader: PretrainedLoader, verdict: Verdict) -> Verdict:
    plain = loader.load(torch.float32, trainable=False, split=False, fp8=False, cut=True)
    verdict, parallel = _check(plain, torch.float32, verdict), loader.policy.parallelism
    if loader.policy.router_replay.enabled:
        _check_replay(plain)
    if parallel.tensor == parallel.expert == 1:
        return verdict
    probe = probe_batch(plain.model.config.get_text_config().vocab_size)
    expected = _logprobs(plain, probe, Fixed(rows=1), chunked_head=False)
    del plain
    gc.collect()
    split = loader.load(torch.float32, trainable=False, fp8=False, cut=True)
    packed = Packed(2 * len(probe.tokens) * parallel.tensor, parallel.tensor)
    mode: Mode = packed if verdict.can_pack else Fixed(len(probe), parallel.tensor)
    axis = "tensor" if parallel.tensor > 1 else "expert"
    mismatch = partial(_mismatch, split, probe, expected, mode, verdict.chunked_head, torch.float32)
    if reason := mismatch() if verdict.chunked_head or axis == "expert" else "its head":
        raise UserError(
            f"This model gives other results under {axis} parallelism ({reason}). "
            f"Set {loader.policy.parallel_keys[axis]}=1."
        )
    return verdict


def _check_replay(packed_model: PackedModel) -> None:
    """Tell the routers to choose other experts for each token, and see that those get it."""
    probe = probe_batch(packed_model.model.config.get_text_config().vocab_size).select([0])
    _logprobs(packed_model, probe, Fixed(rows=1), chunked_head=False)
    shape = len(probe.tokens), len(packed_model.chosen), packed_model.chosen[0].shape[1]
    given = torch.arange(prod(shape)).view(shape) % expert_count(expert_layers(packed_model.model)[0])
    _logprobs(packed_model, probe.with_tokens(experts=given), Fixed(rows=1), chunked_head=False)
    if not (torch.stack(list(packed_model.chosen.values()), 1) == given[:-1].to(packed_model.device)).all().item():
        raise UserError(
            "This model's routers do not choose by a top-k over its experts. Set policy.router_replay.enabled=false."
        )


class _OwnForwardFails(RuntimeError):
    pass


@torch.no_grad()
def _check(packed_model: PackedModel, dtype: torch.dtype, verdict: Verdict) -> Verdict:
    """Turn off packing and then the chunked head, where `verdict` has them, until the probe's logprobs are right."""
    probe = probe_batch(packed_model.model.config.get_text_config().vocab_size)
    try:
        expected = _logprobs(packed_model, probe, Fixed(rows=1), chunked_head=False)
    except Exception as failure:
        raise _OwnForwardFails(f"the model's own forward fails in {dtype}") from failure

    mismatch = partial(_mismatch, packed_model, probe, expected, dtype=dtype)
    packed, padded = Packed(budget=len(probe.tokens)), Fixed(rows=len(probe))
    if verdict.can_pack:
        if not (reason := mismatch(packed, chunked_head=True, may_leak=not verdict.is_tight)):
            return replace(verdict, is_tight=True)
        message = f"This model cannot be packed: {reason}. Using padded batches and its own attention."
        verdict = Verdict(can_pack=False, fallback=message)
    if verdict.chunked_head:
        if not (reason := mismatch(padded, chunked_head=True)):
            return verdict
        message = (
            f"This model needs its own head: {reason}. Using padded batches, its own attention, and logits "
            "for every token, which take more memory."
        )
        verdict = Verdict(can_pack=False, chunked_head=False, fallback=message)
    if reason := mismatch(padded, chunked_head=False):
        raise UserError(
            f"This model gives other results in a batch than for one sequence ({reason}), so it cannot be "
            "trained exactly. Set policy.model_name to a causal LM."
        )
    return verdict


def _mismatch(
    packed_model: PackedModel,
    probe: Batch,
    expected: Tensor,
    mode: Mode,
    chunked_head: bool,
    dtype: torch.dtype,
    may_leak: bool = False,
) -> str | None:
    try:
        # A learned scale that is still 1 would pass the probe, and then get no gradient.
        if chunked_head and (skipped := packed_model.parameters_that_the_chunked_head_skips()):
            return f"its head has the parameter {skipped[0]}"
        if may_leak and _leaks(packed_model):
            return "it mixes tokens in a way that has no packed form"
        error = (_logprobs(packed_model, probe, mode, chunked_head) - expected).norm() / expected.norm()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # model code that cannot take this path fails in ways of its own
        abandon_pass(packed_model)  # torch 2.11 cannot, but recovers from a failed forward in the next one
        reshard(packed_model)
        return str(failure) if isinstance(failure, CannotPack) else first_line(failure)
    dist.all_reduce(error, dist.ReduceOp.MAX)  # all ranks must reach the same verdict
    return None if error <= TOLERANCE[dtype] else f"its logprobs differ by a relative {error:.1e}"


def _leaks(packed_model: PackedModel) -> bool:
    """A state may leak too faintly to measure. So the second of three sequences gets a NaN, which never fades."""
    prefix, poisoned = [0, 1, 2, 3, 4, 5], 7
    probe = Batch.from_sequences([[*prefix, own, own, 0] for own in (6, poisoned, 8)], [[True] * 9] * 3)

    def poison(_: object, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        return embedded.masked_fill(inputs[0][..., None] == poisoned, torch.nan)

    with packed_model.model.get_input_embeddings().register_forward_hook(poison):
        others = _logprobs(packed_model, probe, Packed(budget=len(probe.tokens)), chunked_head=True).view(3, -1)[::2]
    return not others.isfinite().all().item()


def _logprobs(packed_model: PackedModel, probe: Batch, mode: Mode, chunked_head: bool) -> Tensor:
    result = torch.zeros(probe.num_targets, device=packed_model.device)
    for microbatch in plan(probe, mode, FlopsModel()).microbatches:
        layout = lay_out(probe.select(microbatch.sequences), microbatch)
        with packed_model.in_precision():
            result[probe.target_indices(microbatch.sequences)] = packed_model(layout, OutputSpec(), chunked_head)[
                "logprobs"
            ]
    reshard(packed_model)
    return result
