"""Calling a generation engine, or a sampler."""

import asyncio
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch

from nemo_rl.generation.protocol import Request, Stops
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.sampling import Sampling
from nemo_rl.runtime.local import LocalGroup
from tests.support import oracle, tiny


def stops(ids=(), strings=()):
    return Stops(frozenset({tiny.EOS, *ids}), strings, tiny.tokenizer())


def engine_for(folder, precision="float32", batch_size=64, fused=True, **stop):
    return TransformersEngine(folder, precision, stops(**stop), batch_size, fused_kernels=fused)


@dataclass(frozen=True)
class Asked:
    """A group of requests."""

    prompt: list[int]
    samples: int
    max_new_tokens: int
    seed: int

    def requests(self, sampling):
        prompt = np.array(self.prompt, np.int32)
        return [Request(prompt, sampling, self.max_new_tokens, self.seed, index) for index in range(self.samples)]


def as_lists(completion):
    fields = {name: getattr(completion, name).tolist() for name in ("tokens", "logprobs", "versions")}
    return SimpleNamespace(**fields, stop_reason=completion.stop_reason)


def generate(source, groups, sampling):
    """The completions of each group, from an engine or a sampler."""

    async def ask(sampler):
        return await asyncio.gather(
            *(asyncio.gather(*map(sampler.sample, group.requests(sampling))) for group in groups)
        )

    with nullcontext(source) if isinstance(source, Sampler) else closing(Sampler(LocalGroup(source))) as sampler:
        return [list(map(as_lists, group)) for group in asyncio.run(ask(sampler))]


def sampled(engine, sampling, requests):
    """Sequences, masks and logprobs."""
    pairs = [
        (r.prompt, c) for r, group in zip(requests, generate(engine, requests, sampling), strict=True) for c in group
    ]
    sequences = [prompt + completion.tokens for prompt, completion in pairs]
    masks = [[0] * len(prompt) + [1] * len(completion.tokens) for prompt, completion in pairs]
    return sequences, masks, torch.tensor([logprob for _, completion in pairs for logprob in completion.logprobs])


def refit(engine, weights, version):
    engine.start_refit()
    engine.load_weights(weights)
    engine.finish_refit(version)


def check_mixed_settings(sampler, folder):
    """Requests with different settings, sent together, each get the distribution and the stops that they ask for."""
    prompt = tiny.tokens(5, 1)
    settings = [
        {"temperature": 0},
        {"temperature": 0, "top_k": 2, "top_p": 0.5},
        {"temperature": 1.5},
        {"temperature": 0.5, "top_k": 5},
        {"top_p": 0.8},
    ]
    requests = [Request(np.int32(prompt), Sampling(**keys), 3 + seed % 2, seed) for seed, keys in enumerate(settings)]
    first_tokens = sampler.sample_all([requests[2]])[0].tokens.tolist()
    stopped = replace(requests[2], stop_strings=(tiny.tokenizer().decode(first_tokens[:2]),))
    *completions, cut_short = map(as_lists, sampler.sample_all([*requests, stopped]))
    assert (cut_short.tokens, cut_short.stop_reason) == (first_tokens[:2], "stop_string")
    assert completions[2].tokens == first_tokens

    model = oracle.load(folder)
    for request, keys, completion in zip(requests, settings, completions, strict=True):
        assert len(completion.tokens) == request.max_new_tokens or completion.tokens[-1] == tiny.EOS
        sequence = prompt + completion.tokens
        mask = [0] * len(prompt) + [1] * len(completion.tokens)
        expected = oracle.logprobs(model, sequence, mask, **({} if request.sampling.is_greedy else keys))
        assert oracle.error(torch.tensor(completion.logprobs), expected) < 1e-4
        if request.sampling.is_greedy:
            assert (
                model(torch.tensor([sequence])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == completion.tokens
            )
