"""One rank's start, passes and optimizer step on a simulated GPU."""

import gc
from collections import deque
from math import prod
from typing import Any

import torch
from torch import Tensor

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.cli.estimate.meter import Counts, Meter
from nemo_rl.cli.estimate.processes import Report, Setup
from nemo_rl.cli.estimate.stand_ins import stand_in
from nemo_rl.generation.weight_sync.buckets import BucketStream, StreamSpec, contents_of, size_of
from nemo_rl.generation.weight_sync.ipc import SLOTS
from nemo_rl.packing.plan import FlopsModel, plan
from nemo_rl.policy.batching import budget_sections, choose_modes
from nemo_rl.policy.budget import Budget
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.worker import Capabilities, ShardWork


def run_rank(setup: Setup, meter: Meter) -> Report:
    """Call it inside `simulated_gpu`."""
    config, parallel, tokens = setup.worker.config, setup.worker.config.parallelism, 0
    stand_in(config, lambda: tokens)
    worker: Any = setup.worker.make()
    capabilities = worker.capabilities()

    def live() -> int:
        gc.collect()
        return meter.device.live

    def train(work: ShardWork) -> Counts:
        nonlocal tokens
        tokens = prod(work[0][1].shape) // parallel.context
        worker.forward_backward(work, setup.outputs, negative_log_likelihood)
        return meter.take()

    built, start, full = live(), meter.take(), full_microbatch(config, capabilities)
    group = parallel.microbatches(1)  # the fewest of a pass
    if not config.is_trained:
        tokens = prod(full[0][1].shape) // parallel.context
        worker.forward([*full] * group, setup.outputs, False)
        passed = meter.take()
        return Report(tokens, start, passed, passed, passed, passed, built, 0, 0, meter.host.peak, None)
    microbatch, with_gradients, full_tokens = train([*full] * group), live(), tokens
    worker.step(1.0)
    stepped, _ = live(), meter.take()
    if setup.shares_prefixes and capabilities.can_pack and config.sequence_packing.enabled:
        full = Budget(config, capabilities).heavy(full_tokens, 1)
    accumulation = train([*full] * parallel.microbatches(parallel.pipeline + 1))
    worker.step(1.0)
    step = meter.take()

    if setup.offloads:
        worker.offload(keep_weights=True)
    meter.take()
    if setup.refits:
        _refit(BucketStream(worker, StreamSpec(setup.stored_as)), setup.offloads)
    if setup.offloads:
        worker.offload(keep_weights=False)
    refit = meter.take()
    worker.onload()

    buffers = _gradient_buffers(worker)
    sizes = built - buffers, with_gradients - built + buffers, stepped - built, meter.host.peak
    return Report(full_tokens, start, microbatch, accumulation, step, refit, *sizes, capabilities.fallback)


def _refit(stream: BucketStream, from_all_stages: bool) -> None:
    """The memory of a sender, which has two buffers whatever its transport."""
    buffers: deque[Tensor] = deque(maxlen=SLOTS)
    for bucket in stream.buckets(stream.all_weights() if from_all_stages else stream.worker.weights()):
        buffers.append(torch.empty(size_of(contents_of(bucket)), dtype=torch.uint8, device=stream.worker.device))


def full_microbatch(config: PolicyConfig, capabilities: Capabilities) -> ShardWork:
    """As many unrelated sequences of the greatest length as fit, and a shorter one in what they leave of a pack."""
    longest = min(config.planned_length, capabilities.max_positions or config.planned_length) - 1
    if sections := budget_sections(config, capabilities.can_pack):
        count, rest = divmod(config.budget(config.is_trained, *sections), longest)
    else:
        count, rest = config.train_micro_batch_size, 0
    sequences = [[first] * (length + 1) for first, length in enumerate([longest] * count + [rest]) if length]
    batch = with_weights(Batch.from_sequences(sequences, [[True] * len(own) for own in sequences]), "token_mean")
    context = config.parallelism.context
    planned = plan(
        batch, {context: choose_modes(config, config.is_trained, capabilities)[context]}, FlopsModel(), context
    )
    largest = max(planned.microbatches, key=lambda own: prod(own.shape))
    return [(batch.select(largest.sequences), largest)]


def _gradient_buffers(worker: Any) -> int:
    """The bytes that Megatron sets aside for gradients at its start."""
    parameters = worker.model.mappings if worker.config.megatron_cfg.enabled else ()
    storages = {own.main_grad.untyped_storage() for own in parameters if own.requires_grad}
    return sum(storage.nbytes() for storage in storages)
