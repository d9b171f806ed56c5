"""Hand-built episodes."""

import numpy as np

from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.scores import Score


def episode(turns, reward, **fields):
    """Each turn is a prompt, the tokens sampled after it, and their logprobs."""
    built = Episode(score=Score(reward), **fields)
    for prompt, tokens, logprobs in turns:
        completion = Completion(np.int32(tokens), np.float32(logprobs), np.zeros(len(tokens), np.int32), "stop_token")
        built = built.with_turn(np.int32(prompt), completion)
    return built
