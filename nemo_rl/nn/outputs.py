"""The outputs that a pass can compute for each target. A new one is a name in `NAMES` and a method of each softmax."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.nn.kernels.plain import entropy
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.sampling import Sampling

# `given_logprobs` are those of the ids in the column `given_ids`. `top_ids` and `top_logprobs` have no gradient.
NAMES = ("logprobs", "entropy", "given_logprobs", "top_ids", "top_logprobs")
SCORE = ("score",)  # a reward model's only output, which needs no softmax

type Outputs = dict[str, Tensor]  # each is [targets, ...]


@dataclass(frozen=True)
class OutputSpec:
    """Which outputs a pass wants, and of which distribution. All ranks compute them in this order."""

    sampling: Sampling = field(default_factory=Sampling)
    names: tuple[str, ...] = ("logprobs",)
    top: int = 0  # how many of the likeliest tokens the top outputs hold

    def __post_init__(self) -> None:
        if self.names != SCORE and (not self.names or not {*self.names} <= {*NAMES}):
            raise ValueError(f"a pass computes one or more of the outputs {NAMES}, not {self.names}")

    def compute(
        self,
        logits: Tensor,
        rows: Tensor,
        ids: Tensor,
        group: RankGroup = None,
        kernels: Kernels = PLAIN,
        first: int = 0,
    ) -> Outputs:
        """Target i is token `ids[i, 0]` in row `rows[i]` of `logits`, and the rest of `ids[i]` is given.

        A `group` splits the vocabulary, uncut. This rank's part begins at `first`.
        """
        chunk: Softmax | CutSoftmax
        if self.sampling.has_top_k_or_top_p:
            logits = self.sampling.apply_temperature(logits)
            chunk = CutSoftmax(logits, self.sampling.apply_top_k_top_p(logits), rows, ids[:, 0])
        else:
            own = None if group is None else (ids >= first) & (ids < first + logits.shape[1])
            columns, temperature = ids if own is None else (ids - first) * own, self.sampling.temperature or 1.0
            places = rows[:, None].expand_as(ids).flatten(), columns.flatten()
            chosen, totals, entropies = kernels.log_softmax(logits, *places, temperature, "entropy" in self.names)
            top = _largest(logits.detach(), self.top, first, temperature) if self.top else None
            chunk = Softmax(chosen.view(ids.shape), totals, entropies, top, rows, own, group)
        return {name: getattr(chunk, name)() for name in self.names}


@dataclass(frozen=True)
class Softmax:
    """The first four fields are of a softmax over this rank's part of the vocabulary."""

    chosen: Tensor  # [targets, ids]: logprobs
    totals: Tensor  # [rows]: log-sum-exps
    entropies: Tensor  # [rows]
    largest: tuple[Tensor, Tensor] | None  # [rows, top]: logits after the temperature, and their ids
    rows: Tensor  # [targets]
    own: Tensor | None  # [targets, ids]: whether the id is in that part
    group: RankGroup  # with one, each output is a collective

    def logprobs(self) -> Tensor:
        return self._of_ids[:, 0]

    def given_logprobs(self) -> Tensor:
        return self._of_ids[:, 1:]

    def top_logprobs(self) -> Tensor:
        totals = self.totals if self.own is None else self._all_totals.logsumexp(-1)
        return (self._top[0] - totals.detach()[:, None])[self.rows]

    def top_ids(self) -> Tensor:
        return self._top[1][self.rows]

    def entropy(self) -> Tensor:
        if self.own is None:
            return self.entropies[self.rows]
        shares = self._all_totals.log_softmax(-1)  # the entropy of which rank has the token, plus that within the rank
        return (entropy(shares) + (shares.exp() * self._by_rank(self.entropies)).sum(-1))[self.rows]

    @cached_property
    def _of_ids(self) -> Tensor:
        if self.own is None:
            return self.chosen
        logits = reduce_from_group((self.chosen + self.totals[self.rows, None]) * self.own, self.group)
        return logits - self._all_totals.logsumexp(-1)[self.rows, None]

    @cached_property
    def _top(self) -> tuple[Tensor, Tensor]:
        assert self.largest is not None
        if self.own is None:
            return self.largest
        values, ids = (self._by_rank(own).flatten(1) for own in self.largest)
        values, places = values.topk(self.largest[0].shape[1])
        return values, ids.gather(1, places)

    @cached_property
    def _all_totals(self) -> Tensor:
        return self._by_rank(self.totals)

    def _by_rank(self, own: Tensor) -> Tensor:  # from [...] to [..., ranks]
        rank, size = torch.distributed.get_rank(self.group), torch.distributed.get_world_size(self.group)
        return reduce_from_group(pad(own[..., None], (rank, size - 1 - rank)), self.group)


@dataclass(frozen=True)
class CutSoftmax:
    """Only GRPO cuts, so this has only its outputs."""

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


def scores(hidden: Tensor, weight: Tensor) -> Outputs:
    """From each target's row of hidden states. In float32, since a loss takes the difference of two."""
    return {SCORE[0]: hidden.float() @ weight[0].float()}


def _largest(logits: Tensor, count: int, first: int, temperature: float) -> tuple[Tensor, Tensor]:
    """A part of the vocabulary that has fewer is filled up with -inf."""
    values, columns = logits.topk(min(count, logits.shape[1]))
    missing = 0, count - values.shape[1]
    return pad(values.float() / temperature, missing, value=-torch.inf), pad(columns + first, missing)
