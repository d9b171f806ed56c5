"""Hand-built episodes."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.scores import Score
from nemo_rl.tracking.timer import Timer


def episode(turns, reward, **fields):
    """Each turn is a prompt, the tokens sampled after it, and their logprobs."""
    built = Episode(score=Score(reward), **fields)
    for prompt, tokens, logprobs in turns:
        completion = Completion(np.int32(tokens), np.float32(logprobs), np.zeros(len(tokens), np.int32), "stop_token")
        built = built.with_turn(np.int32(prompt), completion)
    return built


def session_of(policy):
    """As much of a session as an update uses."""
    run, reference = SimpleNamespace(store_expert_load=lambda *_: None), partial(policy.logprobs, reference=True)
    return SimpleNamespace(policy=policy, timer=Timer(), reference=reference, run=run, step=1)
