"""Generation with a plain transformers model."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.generation.adapter import attach_adapter
from nemo_rl.generation.decoder import Decoder, DecoderState
from nemo_rl.generation.protocol import STEPS_PER_CALL, Completion, InFlight, Request
from nemo_rl.generation.refit_check import RefitCheck
from nemo_rl.generation.stops import PartialCompletion, Stops, logits_not_finite
from nemo_rl.generation.turn_cache import TurnCache
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.cpu_layers import use_cpu_layers
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.kernels.table import offer_recurrent_kernels
from nemo_rl.nn.sampling import Sampling


@dataclass
class _Sequence:
    number: int
    completion: PartialCompletion
    random: np.random.Generator
    row: int = 0  # in its batch; sequences with the same history have the same one
    is_stale: bool = False  # whether older weights have computed part of its cache


@dataclass
class _RunningBatch:
    sampling: Sampling
    sequences: list[_Sequence]
    state: DecoderState


class TransformersEngine:
    """Implements `Engine`. It computes each distinct history once: a prompt, and its samples while they agree.

    New groups start while others run, and join their batch where the cache allows it and the padding is cheap.
    The model's `generate` is not used, so its generation_config.json has no say in sampling.
    """

    keeps_tensors = False

    def __init__(
        self,
        model_name: str,
        precision: str,
        stops: Stops,
        batch_size: int,
        with_experts: bool = False,
        in_flight: InFlight = None,
        adapter: LoRAConfig | None = None,
        section: str = "policy",
    ) -> None:
        self._section = section
        self._stops, self._batch_size, self._in_flight = stops, batch_size, in_flight
        self.device = local_device()
        dtype = compute_dtype(precision, self.device)
        offer_recurrent_kernels(self.device, dtype)
        self.model: Any = pretrained.load_model(model_name, dtype, section=section)
        self.model.to(self.device).requires_grad_(False)
        if self.device.type == "cpu":
            use_cpu_layers(self.model)
        self._decoder = Decoder(self.model, with_experts)
        self._turns = TurnCache(self._decoder, self.device)
        self._factors = attach_adapter(self.model, adapter) if adapter else {}
        factor_shapes = {name: factor.shape for name, factor in self._factors.items()}
        self._refit = RefitCheck(pretrained.named_weights(self.model), factor_shapes)
        self._waiting: deque[dict[int, Request]] = deque()  # by group
        self._running: list[_RunningBatch] = []

    @torch.no_grad()
    def generate(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        self._refit.check_whole()
        groups: dict[tuple[int, bytes, Sampling, int], dict[int, Request]] = {}
        for number, request in requests.items():
            key = len(request.prompt), request.prompt.astype(">i4").tobytes(), request.sampling, request.seed
            groups.setdefault(key, {})[number] = request
        self._waiting.extend(groups[key] for key in sorted(groups, key=lambda key: key[:2]))  # for little padding
        finished: dict[int, Completion] = {}
        for _ in range(STEPS_PER_CALL):
            for batch in self._running:
                self._extend(batch)
            self._start(self._admit())
            self._join()
            for batch in self._running:
                finished |= self._draw(batch)
            self._running = [batch for batch in self._running if batch.sequences]
        return finished

    def release(self, seeds: Collection[int]) -> None:
        self._waiting = deque(group for group in self._waiting if next(iter(group.values())).seed not in seeds)
        for batch in self._running:
            batch.sequences = [own for own in batch.sequences if own.completion.request.seed not in seeds]
        self._running = [batch for batch in self._running if batch.sequences]
        self._turns.release(seeds)

    def start_refit(self) -> bool:
        self._turns.clear()
        return self._refit.start(is_generating=bool(self._waiting or self._running) and not self._in_flight)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        held = pretrained.named_weights(self.model) | self._factors
        for name, tensor in weights.items():
            self._refit.add(name, tensor.shape)
            # Taking over the dtype too keeps a float32 buffer exact in a bfloat16 model.
            if held[name].dtype != tensor.dtype and not isinstance(held[name], torch.nn.Parameter):
                held[name].data = held[name].data.to(tensor.dtype)
            held[name].copy_(tensor)

    @torch.no_grad()
    def finish_refit(self, policy_version: int) -> None:
        self._refit.finish(policy_version)
        for batch in self._running:
            if self._in_flight == "recompute":
                rows = sorted({sequence.row for sequence in batch.sequences})
                batch.state = self._decoder.recompute(batch.state, rows)
                batch.sequences = [replace(own, row=rows.index(own.row)) for own in batch.sequences]
            else:
                batch.sequences = [replace(own, is_stale=True) for own in batch.sequences]

    def _admit(self) -> dict[int, Request]:
        """Whole groups that can start as one batch. A backlog waits for half the room, as a start costs a forward."""
        room = self._batch_size - sum(len(batch.sequences) for batch in self._running)
        admitted: dict[int, Request] = {}
        if 2 * room < self._batch_size and sum(map(len, self._waiting)) > room:
            return admitted
        while self._waiting and (len(admitted) + len(self._waiting[0]) <= room or not (admitted or self._running)):
            first, new = (next(iter(own.values())) for own in (admitted or self._waiting[0], self._waiting[0]))
            if new.sampling != first.sampling or not (self._decoder.can_pad or len(new.prompt) == len(first.prompt)):
                break
            admitted |= self._waiting.popleft()
        return admitted

    def _start(self, requests: Mapping[int, Request]) -> None:
        by_prompt: dict[bytes, list[_Sequence]] = {}
        for number, request in requests.items():
            sequence = _Sequence(
                number, PartialCompletion(request), np.random.default_rng([request.seed, request.index])
            )
            by_prompt.setdefault(request.prompt.tobytes(), []).append(sequence)
        alike = list(by_prompt.values())
        for chosen, state in self._turns.start([[own.completion.request for own in same] for same in alike]):
            sequences = [replace(own, row=row) for row, index in enumerate(chosen) for own in alike[index]]
            self._running.append(_RunningBatch(request.sampling, sequences, state))

    def _extend(self, batch: _RunningBatch) -> None:
        histories: dict[tuple[int, int], int] = {}
        for sequence in batch.sequences:
            sequence.row = histories.setdefault((sequence.row, sequence.completion.tokens[-1]), len(histories))
        batch.state = self._decoder.extend(batch.state, list(histories))

    def _join(self) -> None:
        batches, self._running = self._running, []
        for batch in batches:
            for other in self._running:
                if other.sampling == batch.sampling and self._decoder.is_worth_joining(other.state, batch.state):
                    for sequence in batch.sequences:
                        sequence.row += len(other.state.tokens)
                    other.sequences += batch.sequences
                    other.state = self._decoder.join(other.state, batch.state)
                    break
            else:
                self._running.append(batch)

    def _draw(self, batch: _RunningBatch) -> dict[int, Completion]:
        """Add a token to each sequence. Those that it ends leave the batch."""
        rows = torch.tensor([sequence.row for sequence in batch.sequences], device=self.device)
        logprobs = batch.sampling.logprobs(batch.state.logits)
        if logprobs.isnan().any():
            raise logits_not_finite(self._section)
        if batch.sampling.temperature == 0:
            tokens = logprobs.argmax(-1)[rows]
        else:
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
            draws = cumulative.new_tensor([sequence.random.random() for sequence in batch.sequences])
            # Every draw is looked up in every row, which costs less than copying a row for each.
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).gather(0, rows[None])[0]
        drawn = zip(batch.sequences, tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True)
        finished = {
            sequence.number: replace(completion, experts=batch.state.experts_of(sequence.row))
            for sequence, token, logprob in drawn
            if (completion := sequence.completion.add(token, logprob, self._refit.version, self._stops))
        }
        ended = [own for own in batch.sequences if own.number in finished and not own.is_stale]
        self._turns.keep(batch.state, [(own.completion.request, own.row) for own in ended])
        batch.sequences = [sequence for sequence in batch.sequences if sequence.number not in finished]
        return finished
