"""Losses of preference pairs: DPO, IPO and Bradley-Terry.

A pair's two sequences have one `episode`, and `sign` is 1 for the chosen and -1 for the rejected. Each sequence takes
its own gradient, with its partner's reward as a constant. So the partner may be in another microbatch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch


@dataclass(frozen=True)
class PairLoss:
    """With the defaults, Bradley-Terry on scores. It reads the per-sequence columns `reference` and `partner`.

    `partner` is the other sequence's reward, and is needed only where the batch lacks that sequence.
    """

    scale: float = 1.0  # DPO's beta
    squared: bool = False  # IPO
    averages: bool = False
    preference_weight: float = 1.0
    sft_weight: float = 0.0
    sft_averages: bool = False

    def __call__(self, values: Tensor, batch: Batch) -> Tensor:
        """Each target gets an equal share of its sequence's part of the pair's loss."""
        terms = self._terms(values, batch)
        halved = terms["preference"] - terms["preference"].detach() / 2  # each sequence has all of its own gradient
        totals = self.preference_weight * halved + self.sft_weight * terms["sft"]
        return (totals / upload(batch.target_counts, values.device))[_owners(batch, values)].float()

    def rewards(self, values: Tensor, batch: Batch) -> Tensor:
        """[sequences]"""
        rewards = sequence_sums(values, batch)
        if "reference" in batch.per_sequence:
            rewards = rewards - upload(batch.per_sequence["reference"], values.device)
        return rewards / upload(batch.target_counts, values.device) if self.averages else rewards

    def metrics(self, values: Tensor, batch: Batch) -> dict[str, float]:
        """Means over a batch of whole pairs."""
        terms, chosen = self._terms(values, batch), batch.per_sequence["sign"] > 0
        preference, sft = terms["preference"][chosen].mean().item(), terms["sft"][chosen].mean().item()
        return {
            "loss": self.preference_weight * preference + self.sft_weight * sft,
            **({"preference_loss": preference, "sft_loss": sft} if "reference" in batch.per_sequence else {}),
            "accuracy": (terms["margin"][chosen] > 0).double().mean().item(),
            "rewards_chosen_mean": terms["reward"][chosen].mean().item(),
            "rewards_rejected_mean": terms["reward"][~chosen].mean().item(),
        }

    def _terms(self, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Each is [sequences]."""
        is_whole = batch.episodes.bincount()[batch.episodes] == 2
        columns = batch.episodes, is_whole, batch.per_sequence["sign"], batch.target_counts
        pairs, is_whole, sign, counts = (upload(column, values.device) for column in columns)
        rewards = self.rewards(values, batch)
        partners = torch.zeros_like(rewards).index_add(0, pairs, rewards.detach())[pairs] - rewards.detach()
        if "partner" in batch.per_sequence:
            partners = torch.where(is_whole, partners, upload(batch.per_sequence["partner"], values.device))
        margin = sign * (rewards - partners)
        preference = (margin - 1 / (2 * self.scale)) ** 2 if self.squared else softplus(-self.scale * margin)
        sft = -sequence_sums(values, batch) * (sign > 0) / (counts if self.sft_averages else 1)
        return {"reward": rewards, "margin": margin, "preference": preference, "sft": sft}


def sequence_sums(values: Tensor, batch: Batch) -> Tensor:
    """In float64, because a reward is the small difference of two long sums."""
    return values.new_zeros(len(batch), dtype=torch.float64).index_add(0, _owners(batch, values), values.double())


def _owners(batch: Batch, like: Tensor) -> Tensor:
    return upload(batch.spread(torch.arange(len(batch))), like.device)
