"""The outputs that a pass can compute for each target. A new one is a name in `NAMES` and a method of `Logits`."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.collectives import RankGroup, sum_forward
from nemo_rl.nn.sampling import Sampling

NAMES = ("logprobs", "entropy")

type Outputs = dict[str, Tensor]  # each is [targets, ...]


@dataclass(frozen=True)
class OutputSpec:
    """Which outputs a pass wants, and of which distribution. All ranks compute them in this order."""

    sampling: Sampling = field(default_factory=Sampling)
    names: tuple[str, ...] = ("logprobs",)

    def __post_init__(self) -> None:
        if not self.names or not {*self.names} <= {*NAMES}:
            raise ValueError(f"a pass computes one or more of the outputs {NAMES}, not {self.names}")

    def compute(self, logits: Tensor, rows: Tensor, labels: Tensor, group: RankGroup = None) -> Outputs:
        """Target i is column `labels[i]` in row `rows[i]` of `logits`. A `group` splits the vocabulary, uncut."""
        logits = self.sampling.tempered(logits)
        chunk = Logits(logits, self.sampling.cut(logits), rows, labels, group)
        return {name: getattr(chunk, name)() for name in self.names}


@dataclass(frozen=True)
class Logits:
    values: Tensor  # [rows, this rank's part of the vocabulary], after the temperature
    kept: Tensor  # the same, with -inf outside top-k and top-p
    rows: Tensor  # [targets]
    labels: Tensor  # [targets], counted from this rank's first token
    group: RankGroup  # with one, each output is a collective

    def logprobs(self) -> Tensor:
        if self.group is not None:
            own = (self.labels >= 0) & (self.labels < self.values.shape[1])
            chosen = sum_forward(self.values[self.rows, self.labels * own] * own, self.group)
            return chosen - self._totals.logsumexp(-1)[self.rows]
        if self.kept is self.values:
            return self.values.log_softmax(-1)[self.rows, self.labels]
        # Rounding or an update can push a sampled token out of the cut. It is then counted in, and so stays finite.
        chosen, total = self.values[self.rows, self.labels], self.kept.logsumexp(-1)[self.rows]
        outside = self.kept.detach()[self.rows, self.labels].isneginf()
        return chosen - torch.where(outside, torch.logaddexp(total, chosen), total)

    def entropy(self) -> Tensor:
        if self.group is None:
            return _entropy(self.kept)[self.rows]
        totals = self._totals  # the entropy of which rank has the token, plus the expected entropy within that rank
        return (_entropy(totals) + (totals.softmax(-1) * self._by_rank(_entropy(self.values))).sum(-1))[self.rows]

    @cached_property
    def _totals(self) -> Tensor:
        return self._by_rank(self.values.logsumexp(-1))

    def _by_rank(self, own: Tensor) -> Tensor:  # from [rows] to [rows, ranks]
        rank, size = torch.distributed.get_rank(self.group), torch.distributed.get_world_size(self.group)
        return sum_forward(pad(own[:, None], (rank, size - 1 - rank)), self.group)


def _entropy(logits: Tensor) -> Tensor:
    """The entropy of the softmax over the last axis, which may hold -inf."""
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(-1)
