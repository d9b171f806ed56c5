"""The DTensor worker's start-up check that its fast paths give the logprobs of the model's plain forward.

The fast paths are packing and the chunked head, which computes logits only for targets, a chunk at a time. They assume
things that hold for most transformers models, but not for all. So a small batch, the *probe*, is run both ways, and a
path that gives other logprobs is turned off. Tensor and expert parallelism have no fallback: a model that they would
get wrong is refused.
"""

import gc
from dataclasses import dataclass, replace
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
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.loader import PretrainedLoader
from nemo_rl.policy.dtensor.operators import CannotPack
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.sharding import reshard
from nemo_rl.policy.probe import TOLERANCE, probe_batch, without_slow_kernel_warning


@dataclass(frozen=True)
class Verdict:
    """The fast paths that have not been ruled out for a model."""

    can_pack: bool
    chunked_head: bool = True
    problem: str | None = None  # a sentence on what was ruled out, and why
    passed_leak_test: bool = False  # whether packed sequences are known not to affect each other

    @property
    def fallback(self) -> str | None:
        """A message for the user on what was ruled out, and what is done instead."""
        if self.problem is None:
            return None
        if self.chunked_head:
            return f"{self.problem} Using padded batches and its own attention."
        return (
            f"{self.problem} Using padded batches, its own attention, and logits for every token, "
            "which take more memory."
        )


@dataclass(frozen=True)
class _Probe:
    """The probe's sequences, and their logprobs under a model's plain forward in `dtype`."""

    batch: Batch
    expected: Tensor
    dtype: torch.dtype


class _PlainForwardFails(RuntimeError):
    """The model cannot run even without the fast paths."""


@without_slow_kernel_warning()
def load_and_check(loader: PretrainedLoader, dtype: torch.dtype, kernels: Kernels) -> tuple[PackedModel, Verdict]:
    """Load the model, and find the fastest way to run it that agrees with its plain forward.

    All ranks must call it, and reach the same verdict. Raises UserError if there is no such way in this layout.
    """
    config = loader.config
    parallel = config.parallelism
    verdict = Verdict(can_pack=config.sequence_packing.enabled or parallel.context > 1)
    # Under model parallelism or FP8, the loaded model has no plain forward to compare with.
    can_check_loaded_model = parallel.tensor == parallel.expert == 1 and not parallel.fp8
    if dtype != torch.float32 or not can_check_loaded_model or config.router_replay.enabled:
        # A small fault would hide in bfloat16's rounding, so a float32 copy of the first layers is checked first.
        try:
            verdict = _check_first_layers_in_float32(loader, verdict)
        except _PlainForwardFails:  # its kernels may refuse float32, and then the check below must suffice
            if not can_check_loaded_model:
                raise
        gc.collect()  # FSDP's modules hold reference cycles

    packed_model = loader.load(dtype, trainable=config.is_trained, kernels=kernels)
    if can_check_loaded_model:
        verdict = _check_fast_paths(packed_model, dtype, verdict, config)
    if parallel.context > 1 and not verdict.can_pack:
        raise UserError(
            f"Context parallelism needs a model that packs. {verdict.problem} Set {config.parallel_keys['context']}=1."
        )
    return packed_model, verdict


@torch.no_grad()
def _check_first_layers_in_float32(loader: PretrainedLoader, verdict: Verdict) -> Verdict:
    """Check the fast paths and router replay on an unsplit copy, and then tensor or expert parallelism against it."""
    config = loader.config
    parallel = config.parallelism
    unsplit = loader.load(torch.float32, trainable=False, model_parallel=False, fp8=False, first_layers_only=True)
    verdict = _check_fast_paths(unsplit, torch.float32, verdict, config)
    if config.router_replay.enabled:
        _check_router_replay(unsplit, config)
    if parallel.tensor == parallel.expert == 1:
        return verdict

    probe = _run_plain_forward(unsplit, torch.float32)
    del unsplit
    gc.collect()
    split = loader.load(torch.float32, trainable=False, fp8=False, first_layers_only=True)
    mode: Mode = Fixed(rows=len(probe.batch), alignment=parallel.tensor)
    if verdict.can_pack:
        mode = Packed(budget=2 * len(probe.batch.tokens) * parallel.tensor, alignment=parallel.tensor)
    axis = "tensor" if parallel.tensor > 1 else "expert"
    if axis == "tensor" and not verdict.chunked_head:  # only the chunked head can split the vocabulary
        reason: str | None = "its head"
    else:
        reason = _find_mismatch(split, probe, mode, verdict.chunked_head)
    if reason:
        raise UserError(
            f"This model gives other results under {axis} parallelism ({reason}). Set {config.parallel_keys[axis]}=1."
        )
    return verdict


@torch.no_grad()
def _check_fast_paths(packed_model: PackedModel, dtype: torch.dtype, verdict: Verdict, config: PolicyConfig) -> Verdict:
    """Turn off packing and then the chunked head, if still on, until the probe's logprobs are right."""
    probe = _run_plain_forward(packed_model, dtype)
    if verdict.can_pack:
        packed = Packed(budget=len(probe.batch.tokens))
        reason = _find_mismatch(packed_model, probe, packed, chunked_head=True, test_leaks=not verdict.passed_leak_test)
        if not reason:
            return replace(verdict, passed_leak_test=True)
        verdict = Verdict(can_pack=False, problem=f"This model cannot be packed: {reason}.")

    padded = Fixed(rows=len(probe.batch))
    if verdict.chunked_head:
        reason = _find_mismatch(packed_model, probe, padded, chunked_head=True)
        if not reason:
            return verdict
        verdict = Verdict(can_pack=False, chunked_head=False, problem=f"This model needs its own head: {reason}.")

    reason = _find_mismatch(packed_model, probe, padded, chunked_head=False)
    if reason:
        raise UserError(
            f"This model gives other results in a batch than for one sequence ({reason}), so it cannot be "
            f"trained exactly. Set {config.key('model_name')} to a causal LM."
        )
    return verdict


def _check_router_replay(packed_model: PackedModel, config: PolicyConfig) -> None:
    """Tell the routers to choose other experts for each token, and raise UserError unless they do."""
    sequence = probe_batch(_vocabulary_size(packed_model)).select([0])
    _logprobs(packed_model, sequence, Fixed(rows=1), chunked_head=False)  # fills `chosen_experts`, for its shape
    chosen = packed_model.chosen_experts
    shape = (len(sequence.tokens), len(chosen), chosen[0].shape[1])  # [tokens, layers, choices]
    given = torch.arange(prod(shape)).view(shape) % expert_count(expert_layers(packed_model.model)[0])
    _logprobs(packed_model, sequence.with_tokens(experts=given), Fixed(rows=1), chunked_head=False)
    taken = torch.stack(list(packed_model.chosen_experts.values()), dim=1)
    if not (taken == given[:-1].to(packed_model.device)).all().item():  # the last token is not fed
        raise UserError(
            "This model's routers do not choose by a top-k over its experts. "
            f"Set {config.key('router_replay.enabled')}=false."
        )


def _run_plain_forward(packed_model: PackedModel, dtype: torch.dtype) -> _Probe:
    """Compute the probe's logprobs one sequence at a time, with the model's attention and head."""
    batch = probe_batch(_vocabulary_size(packed_model))
    try:
        return _Probe(batch, _logprobs(packed_model, batch, Fixed(rows=1), chunked_head=False), dtype)
    except Exception as error:
        raise _PlainForwardFails(f"the model's own forward fails in {dtype}") from error


def _find_mismatch(
    packed_model: PackedModel, probe: _Probe, mode: Mode, chunked_head: bool, test_leaks: bool = False
) -> str | None:
    """Run the probe with this batching mode and head. Return why they are wrong for this model, or None if right."""
    try:
        # A learned scale that is still 1 would pass the probe, and then get no gradient.
        skipped = packed_model.parameters_that_the_chunked_head_skips() if chunked_head else []
        if skipped:
            return f"its head has the parameter {skipped[0]}"
        if test_leaks and _leaks_between_sequences(packed_model):
            return "it mixes tokens in a way that has no packed form"
        logprobs = _logprobs(packed_model, probe.batch, mode, chunked_head)
        error = (logprobs - probe.expected).norm() / probe.expected.norm()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # model code that cannot take this path may raise anything
        # Under torch 2.11 this cannot reset FSDP, which instead recovers from a failed forward in the next forward.
        abandon_pass(packed_model)
        reshard(packed_model)
        return str(failure) if isinstance(failure, CannotPack) else first_line(failure)
    return judge_error(error, probe.dtype)


def judge_error(error: Tensor, dtype: torch.dtype) -> str | None:
    """Why a relative error of logprobs is too large on some rank, or None if it is not. All ranks must call it."""
    dist.all_reduce(error, dist.ReduceOp.MAX)  # all ranks must reach the same verdict
    return None if error <= TOLERANCE[dtype] else f"its logprobs differ by a relative {error:.1e}"


def _leaks_between_sequences(packed_model: PackedModel) -> bool:
    """Whether one packed sequence affects the others.

    A recurrent state may leak too faintly to measure. So the second of three sequences gets a NaN, which never fades.
    """
    prefix = [0, 1, 2, 3, 4, 5]
    poisoned_id = 7
    sequences = [[*prefix, token, token, 0] for token in (6, poisoned_id, 8)]
    batch = Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])

    def poison(_embedding: object, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        return embedded.masked_fill(inputs[0][..., None] == poisoned_id, torch.nan)

    with packed_model.model.get_input_embeddings().register_forward_hook(poison):
        logprobs = _logprobs(packed_model, batch, Packed(budget=len(batch.tokens)), chunked_head=True)
    first_and_third = logprobs.view(3, -1)[::2]
    return not first_and_third.isfinite().all().item()


def _logprobs(packed_model: PackedModel, batch: Batch, mode: Mode, chunked_head: bool) -> Tensor:
    logprobs = torch.zeros(batch.num_targets, device=packed_model.device)
    for microbatch in plan(batch, mode, FlopsModel()).microbatches:
        layout = lay_out(batch.select(microbatch.sequences), microbatch)
        with packed_model.in_precision():
            outputs = packed_model(layout, OutputSpec(), chunked_head)
        logprobs[batch.target_indices(microbatch.sequences)] = outputs["logprobs"]
    reshard(packed_model)
    return logprobs


def _vocabulary_size(packed_model: PackedModel) -> int:
    return packed_model.model.config.get_text_config().vocab_size
