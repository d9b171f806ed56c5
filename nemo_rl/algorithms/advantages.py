"""Advantages: each reward relative to the other rewards of its group."""

import torch
from torch import Tensor


def group_advantages(
    rewards: Tensor, groups: Tensor, normalize: bool = True, leave_one_out: bool = False, others_deviation: bool = False
) -> Tensor:
    """One advantage per reward. `groups` holds ids; a reward of NaN is left out.

    Such a reward takes no part in its group's statistics. It gets exactly zero, and so does a group whose
    rewards are all equal, which lets the trainer skip them.
    """
    advantages = torch.zeros(len(rewards))
    scored = rewards.isfinite()
    values = rewards[scored].double()
    ids, group = groups[scored].unique(return_inverse=True)

    def over_group(column: Tensor, reduction: str) -> Tensor:
        empty = column.new_zeros(len(ids))
        return empty.scatter_reduce(0, group, column, reduction, include_self=False)[group]

    size = over_group(torch.ones_like(values), "sum")
    centred = values - over_group(values, "mean")
    result = centred * size / (size - 1) if leave_one_out else centred
    squares = over_group(centred**2, "sum")
    if normalize and others_deviation:  # which is zero, but for rounding, when one reward stands out
        theirs = squares - centred**2 * size / (size - 1)
        result = torch.where(theirs > 1e-12 * squares, result / ((theirs / (size - 2)).sqrt() + 1e-6), result)
    elif normalize:
        result = result / ((squares / (size - 1)).sqrt() + 1e-6)
    varied = over_group(values, "amax") > over_group(values, "amin")
    advantages[scored] = torch.where(varied, result, 0).float()
    return advantages


def overlong_penalty(lengths: Tensor, limits: Tensor, buffer: int) -> Tensor:
    """DAPO's soft punishment: it grows from 0 to 1 over the last `buffer` tokens before a completion's limit."""
    return ((lengths - limits + buffer) / buffer).clamp(0, 1)
