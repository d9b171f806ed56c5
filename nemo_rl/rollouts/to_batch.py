"""From episodes to the batch that is trained on."""

from collections.abc import Sequence

import numpy as np
import torch

from nemo_rl.batch import Batch
from nemo_rl.rollouts.episode import Branch, Episode

# It stands for an episode that ended before its first turn, so that minibatches keep their size. It has no target.
_NOTHING = Branch(np.zeros(1, np.int32), np.zeros(1, bool), np.empty(0, np.float32), np.empty(0, np.int32))


def to_batch(episodes: Sequence[Episode]) -> Batch:
    """A sequence for each branch, with the columns `episode`, `advantage`, `generation_logprobs` and `version`.

    The targets are the sampled tokens. An episode without an advantage has none. If the sampler recorded them,
    each token has the column `experts`.
    """
    owners = [number for number, episode in enumerate(episodes) for _ in episode.branches or [_NOTHING]]
    branches = [branch for episode in episodes for branch in episode.branches or [_NOTHING]]
    kept = np.repeat([episodes[n].advantage is not None for n in owners], [len(b.logprobs) for b in branches])
    mask = np.concatenate([branch.sampled for branch in branches])
    mask[mask.copy()] = kept
    batch = Batch(
        torch.from_numpy(np.concatenate([branch.tokens for branch in branches], dtype=np.int64)),
        torch.from_numpy(mask),
        torch.tensor([0, *(len(branch.tokens) for branch in branches)]).cumsum(0),
    )
    if recorded := [branch.experts for branch in branches if branch.experts is not None]:
        unfed = np.full_like(recorded[0][:1], -1)
        experts = np.concatenate([part for own in branches for part in (own.experts, unfed) if part is not None])
        batch = batch.with_tokens(experts=torch.from_numpy(np.sort(experts)))  # so that equal choices look equal
    return batch.with_sequences(episode=torch.tensor(owners)).with_targets(
        advantage=batch.spread(torch.tensor([episodes[number].advantage or 0.0 for number in owners])),
        generation_logprobs=torch.from_numpy(np.concatenate([branch.logprobs for branch in branches])[kept]),
        version=torch.from_numpy(np.concatenate([branch.versions for branch in branches])[kept]),
    )
