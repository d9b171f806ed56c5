"""An update of an engine in mid-generation, checked against plain transformers."""

import numpy as np
import torch
from transformers import DynamicCache

from nemo_rl.generation.protocol import Request
from nemo_rl.nn.sampling import Sampling
from tests.support import oracle, tiny
from tests.support.training import TOLERANCE

PROMPT, NEW = tiny.tokens(36, 0), 14  # longer than a block of vLLM's cache, and than a call


@torch.no_grad()
def expected(models, prompt, completion, mode):
    """Each token's logprob under the weights of its version, after the cache that those before have left."""
    tokens, cache, fed, logprobs = [*prompt, *completion.tokens.tolist()], None, 0, []
    for index, version in enumerate(completion.versions.tolist(), len(prompt)):
        if mode == "recompute":
            logits = models[version](torch.tensor([tokens[:index]]), use_cache=False).logits
        else:
            cache = cache or DynamicCache(config=models[version].config)
            logits = models[version](torch.tensor([tokens[fed:index]]), cache=cache, use_cache=True).logits
        logprobs.append(logits[0, -1].log_softmax(-1)[tokens[index]])
        fed = index
    return torch.stack(logprobs)


def check(engine, refit, models, mode):
    """The engine holds the first model's weights, and `refit` gives it the second's.

    It has room for three requests, and never stops early.
    """
    requests, finished = {}, {}

    def run(prompts, length=NEW):
        new = {n: Request(np.int32(prompt), Sampling(), length, n, episode=0) for n, prompt in prompts.items()}
        requests.update(new)
        finished.update(engine.generate(new))

    def finish():
        while len(finished) < len(requests):
            run({})

    run({0: PROMPT, 1: PROMPT, 2: PROMPT[:-3], 3: [*PROMPT, 5]})  # the last waits, and its prefix is cached
    assert not finished
    refit()
    finish()
    next_turn = Request(np.int32([*PROMPT, *finished[0].tokens, 5]), Sampling(), 3, 0, 1, episode=0)
    requests[4] = next_turn
    finished.update(engine.generate({4: next_turn}))
    finish()

    versions = [sorted(set(finished[number].versions.tolist())) for number in range(5)]
    assert versions == [[0, 1]] * 3 + [[1]] * 2
    for number, completion in finished.items():
        prompt, logprobs = requests[number].prompt.tolist(), torch.from_numpy(completion.logprobs)
        assert oracle.error(logprobs, expected(models, prompt, completion, mode)) < TOLERANCE
        assert completion.experts is None or len(completion.experts) == len(prompt) + len(logprobs) - 1
    modes = [expected(models, PROMPT, finished[0], candidate) for candidate in ("keep", "recompute")]
    assert oracle.error(*modes) > 100 * TOLERANCE
    return finished
