"""The hardware's limit for a whole GRPO step: the FLOPs that the step needs, at the rate of a square matrix product.

The count is the same for both sides. A prefix that sequences share counts once, a group with equal rewards needs no
training, and nothing counts that is padded or recomputed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mean

from nemo_rl.nn import pretrained
from nemo_rl.nn.device import compute_dtype, local_device, matmul_rate
from nemo_rl.packing.plan import FlopsModel


@dataclass(frozen=True)
class Rollout:
    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    reward: float


def flops_of_a_step(model: str, steps: Sequence[Sequence[Rollout]]) -> float:
    """The mean FLOPs that these steps need."""
    flops = pretrained.flops_model(pretrained.load_config(model))
    return mean(_step_flops(flops, rollouts) for rollouts in steps)


def _step_flops(flops: FlopsModel, rollouts: Sequence[Rollout]) -> float:
    """The FLOPs of one step: a forward to sample, and a forward and a backward to train."""
    rewards_by_prompt: dict[tuple[int, ...], set[float]] = {}
    for rollout in rollouts:
        rewards_by_prompt.setdefault(rollout.prompt, set()).add(rollout.reward)
    trained = [rollout for rollout in rollouts if len(rewards_by_prompt[rollout.prompt]) > 1]
    return _forward_flops(flops, rollouts) + 3 * _forward_flops(flops, trained)


def _forward_flops(flops: FlopsModel, rollouts: Iterable[Rollout]) -> float:
    fed = set()  # each token that the model reads, as the sequence that ends with it
    predicting = set()  # those of them that need logits
    for rollout in rollouts:
        tokens = rollout.prompt + rollout.completion
        prefixes = [tokens[:end] for end in range(1, len(tokens))]
        fed.update(prefixes)
        predicting.update(prefixes[len(rollout.prompt) - 1 :])
    return flops.per_token * len(fed) + flops.per_pair * sum(map(len, fed)) + flops.per_target * len(predicting)


def square_product_rate(tries: int = 10) -> float:
    """The best FLOP/s of a square product, in the fastest library at hand. Call it just after the timed steps."""
    device = local_device()
    return max(matmul_rate.__wrapped__(device, compute_dtype("auto", device)) for _ in range(tries))
