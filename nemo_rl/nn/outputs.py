"""The outputs that a pass can compute for each target. A new one is a name in `NAMES` and a method of each softmax."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.collectives import RankGroup, sum_forward
from nemo_rl.nn.kernels.plain import entropy
from nemo_rl.nn.kernels.table import PLAIN, Kernels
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

    def compute(
        self, logits: Tensor, rows: Tensor, labels: Tensor, group: RankGroup = None, kernels: Kernels = PLAIN
    ) -> Outputs:
        """Target i is column `labels[i]` in row `rows[i]` of `logits`. A `group` splits the vocabulary, uncut."""
        chunk: Softmax | CutSoftmax
        if self.sampling.cuts:
            logits = self.sampling.tempered(logits)
            chunk = CutSoftmax(logits, self.sampling.cut(logits), rows, labels)
        else:
            own = None if group is None else (labels >= 0) & (labels < logits.shape[1])
            settings = self.sampling.temperature or 1.0, "entropy" in self.names
            parts = kernels.log_softmax(logits, rows, labels if own is None else labels * own, *settings)
            chunk = Softmax(*parts, rows, own, group)
        return {name: getattr(chunk, name)() for name in self.names}


@dataclass(frozen=True)
class Softmax:
    """The first three fields are of a softmax over this rank's part of the vocabulary."""

    chosen: Tensor  # [targets]: logprobs
    totals: Tensor  # [rows]: log-sum-exps
    entropies: Tensor  # [rows]
    rows: Tensor  # [targets]
    own: Tensor | None  # [targets]: whether the label is in that part
    group: RankGroup  # with one, each output is a collective

    def logprobs(self) -> Tensor:
        if self.own is None:
            return self.chosen
        logits = sum_forward((self.chosen + self.totals[self.rows]) * self.own, self.group)
        return logits - self._all_totals.logsumexp(-1)[self.rows]

    def entropy(self) -> Tensor:
        if self.own is None:
            return self.entropies[self.rows]
        shares = self._all_totals.log_softmax(-1)  # the entropy of which rank has the token, plus that within the rank
        return (entropy(shares) + (shares.exp() * self._by_rank(self.entropies)).sum(-1))[self.rows]

    @cached_property
    def _all_totals(self) -> Tensor:
        return self._by_rank(self.totals)

    def _by_rank(self, own: Tensor) -> Tensor:  # from [rows] to [rows, ranks]
        rank, size = torch.distributed.get_rank(self.group), torch.distributed.get_world_size(self.group)
        return sum_forward(pad(own[:, None], (rank, size - 1 - rank)), self.group)


@dataclass(frozen=True)
class CutSoftmax:
    values: Tensor  # [rows, vocabulary], after the temperature
    kept: Tensor  # the same, with -inf outside top-k and top-p
    rows: Tensor  # [targets]
    labels: Tensor  # [targets]

    def logprobs(self) -> Tensor:
        # Rounding or an update can push a sampled token out of the cut. It is then counted in, and so stays finite.
        chosen, total = self.values[self.rows, self.labels], self.kept.logsumexp(-1)[self.rows]
        outside = self.kept.detach()[self.rows, self.labels].isneginf()
        return chosen - torch.where(outside, torch.logaddexp(total, chosen), total)

    def entropy(self) -> Tensor:
        return entropy(self.kept.log_softmax(-1))[self.rows]
