"""Generation with a plain transformers model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.decoder import Decoder
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.nn import pretrained
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.sampling import Sampling


@dataclass
class _Sample:
    request: Request
    random: np.random.Generator
    row: int = 0  # in the model's batch; samples with the same history have the same one
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False


class TransformersEngine:
    """Computes each distinct history once: a prompt, and its samples for as long as they agree.

    The model's `generate` is not used, so its generation_config.json gives only end-of-sequence ids.
    """

    def __init__(
        self, model_name: str, precision: str, config: GenerationConfig, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.device = local_device()
        dtype = compute_dtype(precision, self.device)
        self.model: Any = pretrained.load_model(model_name, dtype)
        self.model.to(self.device).requires_grad_(False)

        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self._stop_ids = {*ends, tokenizer.eos_token_id, *(config.stop_token_ids or [])}
        self._decoder = Decoder(self.model)
        self._policy_version = 0
        self._stale: set[str] | None = None  # during a refit, the tensors yet to arrive

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self._stale is not None:
            raise RuntimeError("cannot generate in the middle of a refit")
        groups = [
            [_Sample(request, np.random.default_rng([request.seed, n])) for n in range(request.samples)]
            for request in requests
        ]
        for samples in self._batches(groups):
            self._decode(samples, sampling)
        return [
            [Completion(s.tokens, s.logprobs, not s.stopped, self._policy_version) for s in group] for group in groups
        ]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        own = pretrained.named_weights(self.model)
        if self._stale is None:
            self._stale = set(own)
        for name, tensor in weights.items():
            if name not in own or own[name].shape != tensor.shape:
                raise RuntimeError(f"the generator has no tensor {name} of shape {tuple(tensor.shape)}")
            # Taking over the dtype too keeps a float32 buffer exact in a bfloat16 model.
            if own[name].dtype != tensor.dtype and not isinstance(own[name], torch.nn.Parameter):
                own[name].data = own[name].data.to(tensor.dtype)
            own[name].copy_(tensor)
            self._stale.discard(name)

    def finish_refit(self, policy_version: int) -> None:
        self.load_weights({})
        if self._stale:
            raise RuntimeError(f"the refit left out {len(self._stale)} tensors: {sorted(self._stale)[:5]}")
        self._stale, self._policy_version = None, policy_version

    def _batches(self, groups: list[list[_Sample]]) -> Iterator[list[_Sample]]:
        """Whole groups with prompts of similar length."""
        batch: list[_Sample] = []
        for group in sorted(groups, key=lambda group: (len(group[0].request.prompt), group[0].request.prompt)):
            if batch:
                padded = len(group[0].request.prompt) > len(batch[0].request.prompt)
                if len(batch) + len(group) > self.config.batch_size or (padded and not self._decoder.can_pad):
                    yield batch
                    batch = []
            batch += group
        if batch:
            yield batch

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
            raise RuntimeError("the model's logits are not finite; if training diverged, lower the rate")
        if sampling.temperature == 0:
            tokens = logprobs.argmax(-1)[rows]
        else:
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)[rows]
            draws = cumulative.new_tensor([[sample.random.random()] for sample in samples])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]
        for sample, token, logprob in zip(samples, tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True):
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.stopped = token in self._stop_ids or self._ends_in_stop_string(sample.tokens)

    def _ends_in_stop_string(self, tokens: list[int]) -> bool:
        # A token has at least one byte, and the extra one keeps a leading space from being stripped.
        return any(
            stop in self.tokenizer.decode(tokens[-len(stop.encode()) - 1 :]) for stop in self.config.stop_strings or []
        )
