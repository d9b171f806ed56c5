"""Objectives as their papers write them, one token at a time. This imports nothing from nemo_rl.

Each takes groups of `Sample`s and gives the objective to maximise.
"""

from dataclasses import dataclass
from statistics import mean, stdev

import torch


@dataclass
class Sample:
    reward: float
    truncated: bool
    new: torch.Tensor  # log π_θ of each token
    old: torch.Tensor
    sampler: torch.Tensor
    entropy: torch.Tensor


def standardised(rewards):
    return [(reward - mean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]


def with_advantages(groups):
    return [pair for group in groups for pair in zip(group, standardised([s.reward for s in group]), strict=True)]


def ppo(ratio, advantage, low=0.2, high=0.2):
    return min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def token_mean(groups, term):
    terms = [term(s, t, advantage) for s, advantage in with_advantages(groups) for t in range(len(s.new))]
    return sum(terms) / len(terms)


def ratio(sample, t):
    return torch.exp(sample.new[t] - sample.old[t])


def dapo(groups, longest, cache):
    """Yu et al. (2025): the token-level objective, soft overlong punishment, and no loss for truncated samples."""

    def length_reward(length):
        return 0 if length <= longest - cache else ((longest - cache) - length) / cache

    terms = []
    for group in groups:
        for s, advantage in zip(
            group, standardised([s.reward + length_reward(len(s.new)) for s in group]), strict=True
        ):
            terms += [ppo(ratio(s, t), advantage, 0.2, 0.28) for t in range(len(s.new)) if not s.truncated]
    return sum(terms) / len(terms)


def dr_grpo(groups, longest, **_):
    """Liu et al. (2025), with the generation budget as the constant that divides."""
    sums = [
        sum(ppo(ratio(s, t), s.reward - mean(other.reward for other in group)) for t in range(len(s.new)))
        for group in groups
        for s in group
    ]
    return sum(sums) / len(sums) / longest


def gspo(groups, **_):
    """Zheng et al. (2025)."""
    terms = [
        ppo((s.new.double().sum().exp() / s.old.double().sum().exp()) ** (1 / len(s.new)), advantage, 3e-4, 4e-4)
        for s, advantage in with_advantages(groups)
    ]
    return sum(terms) / len(terms)


def rloo(groups, longest, **_):
    """Ahmadian et al. (2024), over the same constant as Dr. GRPO."""
    terms = [
        (s.reward - mean(other.reward for other in group if other is not s)) * s.new.sum()
        for group in groups
        for s in group
    ]
    return sum(terms) / len(terms) / longest


def cispo(groups, **_):
    """MiniMax (2025), with no lower bound."""
    return token_mean(groups, lambda s, t, advantage: min(ratio(s, t).item(), 1 + 4) * advantage * s.new[t])


def dual_clip(groups, **_):
    """Ye et al. (2020)."""

    def term(s, t, advantage):
        return ppo(ratio(s, t), advantage) if advantage >= 0 else max(ppo(ratio(s, t), advantage), 3 * advantage)

    return token_mean(groups, term)


def entropy_bonus(groups, weight, **_):
    """Schulman et al. (2017), without the value term."""
    return token_mean(groups, lambda s, t, advantage: ppo(ratio(s, t), advantage) + weight * s.entropy[t])


def tis(groups, **_):
    """Yao et al. (2025)."""
    return token_mean(
        groups, lambda s, t, advantage: min(torch.exp(s.old[t] - s.sampler[t]), 2) * ppo(ratio(s, t), advantage)
    )


def within_bounds(groups, kind, low, high, **_):
    """The weight is clamped; or zero outside the bounds, by token (IcePop; Ling Team, 2025) or by sequence."""

    def term(s, t, advantage):
        weight = torch.exp(s.old[t] - s.sampler[t]).item()
        if kind == "tis":
            weight = min(max(weight, low), high)
        judged = (s.old - s.sampler).double().exp().prod() ** (1 / len(s.old)) if kind == "seq-mask-tis" else weight
        return (weight if low <= judged <= high else 0) * ppo(ratio(s, t), advantage)

    return token_mean(groups, term)
