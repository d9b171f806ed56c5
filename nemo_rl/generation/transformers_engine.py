"""Generation with a plain transformers model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.errors import Diverged
from nemo_rl.generation.arrivals import Arrivals
from nemo_rl.generation.decoder import Decoder
from nemo_rl.generation.few_rows import speed_up_few_rows
from nemo_rl.generation.protocol import NOT_FINITE, Completion, Group, Request
from nemo_rl.generation.stops import Stops
from nemo_rl.nn import pretrained
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.sampling import Sampling


@dataclass
class _Sample:
    request: Request
    group: int
    random: np.random.Generator
    row: int = 0  # in the model's batch; samples with the same history have the same one
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False


class TransformersEngine:
    """Implements `Engine`. It computes each distinct history once: a prompt, and its samples while they agree.

    The model's `generate` is not used, so its generation_config.json has no say in sampling.
    """

    def __init__(self, model_name: str, precision: str, stops: Stops, batch_size: int) -> None:
        self._stops, self._batch_size = stops, batch_size
        self.device = local_device()
        dtype = compute_dtype(precision, self.device)
        self.model: Any = pretrained.load_model(model_name, dtype)
        self.model.to(self.device).requires_grad_(False)
        if self.device.type == "cpu":
            speed_up_few_rows(self.model)
        self._decoder = Decoder(self.model)
        self._arrivals = Arrivals(pretrained.named_weights(self.model))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Group]:
        self._arrivals.check_whole()
        groups = [
            [_Sample(request, index, np.random.default_rng([request.seed, n])) for n in range(request.samples)]
            for index, request in enumerate(requests)
        ]
        for samples in self._batches(groups):
            self._decode(samples, sampling)
            for index in dict.fromkeys(sample.group for sample in samples):
                version = self._arrivals.version
                yield index, [Completion(s.tokens, s.logprobs, not s.stopped, version) for s in groups[index]]

    def start_refit(self) -> None:
        self._arrivals.start()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        own = pretrained.named_weights(self.model)
        for name, tensor in weights.items():
            self._arrivals.add(name, tensor.shape)
            # Taking over the dtype too keeps a float32 buffer exact in a bfloat16 model.
            if own[name].dtype != tensor.dtype and not isinstance(own[name], torch.nn.Parameter):
                own[name].data = own[name].data.to(tensor.dtype)
            own[name].copy_(tensor)

    def finish_refit(self, policy_version: int) -> None:
        self._arrivals.finish(policy_version)

    def _batches(self, groups: list[list[_Sample]]) -> Iterator[list[_Sample]]:
        """Whole groups with prompts of similar length."""
        batch: list[_Sample] = []
        for group in sorted(groups, key=lambda group: (len(group[0].request.prompt), group[0].request.prompt)):
            if batch:
                padded = len(group[0].request.prompt) > len(batch[0].request.prompt)
                if len(batch) + len(group) > self._batch_size or (padded and not self._decoder.can_pad):
                    yield batch
                    batch = []
            batch += group
        if batch:
            yield batch

    @torch.no_grad()
    def _decode(self, samples: list[_Sample], sampling: Sampling) -> None:
        prompts: dict[tuple[int, ...], int] = {}
        for sample in samples:
            sample.row = prompts.setdefault(tuple(sample.request.prompt), len(prompts))
        state = self._decoder.start(list(prompts))

        while True:
            self._draw(samples, sampling, state.logits)
            samples = [s for s in samples if not s.stopped and len(s.tokens) < s.request.max_new_tokens]
            if not samples:
                return
            histories: dict[tuple[int, int], int] = {}
            for sample in samples:
                sample.row = histories.setdefault((sample.row, sample.tokens[-1]), len(histories))
            state = self._decoder.extend(state, list(histories))

    def _draw(self, samples: list[_Sample], sampling: Sampling, logits: Tensor) -> None:
        rows = torch.tensor([sample.row for sample in samples], device=self.device)
        logprobs = sampling.logprobs(logits)
        if logprobs.isnan().any():
            raise Diverged(NOT_FINITE)
        if sampling.temperature == 0:
            tokens = logprobs.argmax(-1)[rows]
        else:
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)[rows]
            draws = cumulative.new_tensor([[sample.random.random()] for sample in samples])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]
        for sample, token, logprob in zip(samples, tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True):
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.stopped = self._stops.end(sample.tokens)
