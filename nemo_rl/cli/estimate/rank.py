"""Simulating one rank: the real worker's start, passes, optimizer steps and refit, each measured by the meter.

This runs in a child process, inside `simulated_gpu`.
"""

import gc
from collections import deque
from math import prod
from typing import Any

import torch
from torch import Tensor

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.cli.estimate.processes import Report, Setup, TowerReport
from nemo_rl.cli.estimate.stand_ins import install_stand_ins
from nemo_rl.cli.estimate.tower import SimulatedImages, load_and_measure
from nemo_rl.compat.simulated_gpu.meter import Counts, Meter
from nemo_rl.generation.weight_sync.buckets import BucketStream, StreamSpec, contents_of, size_of
from nemo_rl.generation.weight_sync.ipc import SLOTS
from nemo_rl.packing.plan import FlopsModel, plan
from nemo_rl.policy.batching import Budget, budget_sections, choose_modes
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.worker import Capabilities, ShardWork


def run_rank(setup: Setup, meter: Meter) -> Report:
    """Build the worker that `setup` describes, take it through a job's phases, and report what each one needs."""
    rank = _SimulatedRank(setup, meter)
    return rank.measure_training() if setup.worker.config.is_trained else rank.measure_inference()


def full_microbatch(config: PolicyConfig, capabilities: Capabilities) -> ShardWork:
    """Build the largest microbatch that the config allows, with no shared prefixes and every token a target.

    It has as many sequences of the greatest length as fit, and a shorter one that fills the rest of the token budget.
    """
    # A sequence's last token is a target only, and is not fed to the model.
    max_inputs = min(config.planned_length, capabilities.max_positions or config.planned_length) - 1
    if sections := budget_sections(config, capabilities.can_pack):
        full_sequences, remainder = divmod(config.budget(config.is_trained, *sections), max_inputs)
    else:
        full_sequences = config.train_micro_batch_size
        remainder = 0
    input_lengths = [max_inputs] * full_sequences
    if remainder:
        input_lengths.append(remainder)
    sequences = [[token] * (length + 1) for token, length in enumerate(input_lengths)]
    masks = [[True] * len(sequence) for sequence in sequences]
    batch = with_weights(Batch.from_sequences(sequences, masks), "token_mean")
    context = config.parallelism.context
    mode = choose_modes(config, config.is_trained, capabilities)[context]
    microbatches = plan(batch, {context: mode}, FlopsModel(), context).microbatches
    largest = max(microbatches, key=lambda microbatch: prod(microbatch.shape))
    return [(batch.select(largest.sequences), largest)]


class _SimulatedRank:
    """A real worker on the simulated GPU, and the measurement of each of its phases."""

    def __init__(self, setup: Setup, meter: Meter) -> None:
        self._setup = setup
        self._meter = meter
        self._config = setup.worker.config
        self._current_tokens = 0  # how many tokens this rank has of each microbatch in the running pass
        install_stand_ins(self._config)
        self._worker: Any = setup.worker.make()
        self._capabilities = self._worker.capabilities()
        self._tower = self._load_tower(setup.image_size) if setup.image_size else None
        self._bytes_after_start = self._live_bytes()
        self._start = meter.take()
        self._full_microbatch = full_microbatch(self._config, self._capabilities)

    def measure_inference(self) -> Report:
        """Measure a model that is not trained, such as a teacher. It runs only forward passes."""
        work = self._prepare_pass(self._full_microbatch, at_least=1)
        self._worker.forward(work, self._setup.outputs, False)
        forward = self._meter.take()
        refit = self._refit()
        return Report(
            tokens=self._current_tokens,
            start=self._start,
            microbatch=forward,
            accumulation=forward,
            step=forward,
            refit=refit,
            weights=self._bytes_after_start,
            gradients=0,
            optimizer=0,
            host=self._meter.host.peak,
            fallback=None,
            tower=self._tower,
        )

    def measure_training(self) -> Report:
        """Take two steps. The first creates the gradients and the optimizer's state, so the second has the peak."""
        first_pass = self._train(self._full_microbatch, at_least=1)
        bytes_with_gradients = self._live_bytes()
        tokens = self._current_tokens
        self._worker.step(1.0)
        bytes_with_optimizer = self._live_bytes()
        self._meter.take()

        microbatch = self._full_microbatch
        if self._setup.shares_prefixes and self._capabilities.can_pack and self._config.sequence_packing.enabled:
            microbatch = Budget(self._config, self._capabilities).heavy(tokens, 1)
        accumulation = self._train(microbatch, at_least=self._config.parallelism.pipeline + 1)
        self._worker.step(1.0)
        step = self._meter.take()
        refit = self._refit()

        gradient_buffers = self._gradient_buffer_bytes()
        return Report(
            tokens=tokens,
            start=self._start,
            microbatch=first_pass,
            accumulation=accumulation,
            step=step,
            refit=refit,
            weights=self._bytes_after_start - gradient_buffers,
            gradients=bytes_with_gradients - self._bytes_after_start + gradient_buffers,
            optimizer=bytes_with_optimizer - self._bytes_after_start,
            host=self._meter.host.peak,
            fallback=self._capabilities.fallback,
            tower=self._tower,
        )

    def _load_tower(self, image_size: tuple[int, int]) -> TowerReport:
        """Load the worker's copies of the vision tower. The check on images takes a float32 copy for a while."""
        gc.collect()
        report = load_and_measure(self._worker, image_size, self._setup.worker.with_reference, self._meter)
        torch.empty(report.parameters, dtype=torch.float32, device=self._worker.device)
        return report

    def _prepare_pass(self, microbatch: ShardWork, at_least: int) -> ShardWork:
        """Repeat a microbatch `at_least` times, or more if the pipeline schedule needs that. Encode any images."""
        parallelism = self._config.parallelism
        _, layout = microbatch[0]
        self._current_tokens = prod(layout.shape) // parallelism.context
        if self._tower:
            self._worker.vision.images = SimulatedImages(self._worker, self._tower, self._current_tokens)
        return [*microbatch] * parallelism.microbatches(at_least)

    def _train(self, microbatch: ShardWork, at_least: int) -> Counts:
        work = self._prepare_pass(microbatch, at_least)
        result = self._worker.forward_backward(work, self._setup.outputs, negative_log_likelihood)
        if result.loss_error:  # a worker reports this instead of raising, and the counts would lack the loss
            raise RuntimeError(result.loss_error)
        return self._meter.take()

    def _refit(self) -> Counts:
        """Send the weights, if the model has a generator. A generator on the same GPU has the state offloaded."""
        if self._setup.offloads:
            self._worker.offload(keep_weights=True)
        self._meter.take()
        if self._setup.refits:
            self._fill_send_buffers()
        if self._setup.offloads:
            self._worker.offload(keep_weights=False)
        counts = self._meter.take()
        self._worker.onload()
        return counts

    def _fill_send_buffers(self) -> None:
        """Allocate the buffers of a refit. With any transport, a sender holds the last `SLOTS` buckets of weights."""
        spec = StreamSpec(self._setup.stored_as, trains_tower=self._config.train_vision_tower)
        stream = BucketStream(self._worker, spec)
        # An engine on the same GPU gets the weights of all pipeline stages from this rank.
        weights = stream.all_weights() if self._setup.offloads else self._worker.weights()
        buffers: deque[Tensor] = deque(maxlen=SLOTS)
        for bucket in stream.buckets(weights):
            buffers.append(torch.empty(size_of(contents_of(bucket)), dtype=torch.uint8, device=self._worker.device))

    def _gradient_buffer_bytes(self) -> int:
        """The bytes of the gradient buffers that Megatron allocates at its start, or 0 for the DTensor worker."""
        if not self._config.megatron_cfg.enabled:
            return 0
        parameters = self._worker.model.mappings
        storages = {parameter.main_grad.untyped_storage() for parameter in parameters if parameter.requires_grad}
        return sum(storage.nbytes() for storage in storages)

    def _live_bytes(self) -> int:
        gc.collect()
        return self._meter.device.live
