"""Calling a generation engine, or the driver's handle on some."""

import torch

from nemo_rl.generation.stops import Stops
from nemo_rl.generation.transformers_engine import TransformersEngine
from tests.support import tiny


def stops(ids=(), strings=()):
    return Stops(frozenset({tiny.EOS, *ids}), strings, tiny.tokenizer())


def engine_for(folder, precision="float32", batch_size=64, **stop):
    return TransformersEngine(folder, precision, stops(**stop), batch_size)


def generate(engine, requests, sampling):
    groups = dict(engine.generate(requests, sampling))
    return [groups[index] for index in range(len(requests))]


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
