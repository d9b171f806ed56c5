"""The outputs that a forward pass can return for each target, and how they are computed from logits.

A *target* is a token that is predicted and carries loss. The driver sends an `OutputSpec` with each pass, and `head.py`
calls its `compute` on each chunk of logits. To add an output, add its name to `NAMES`, and a method of that name to the
softmax classes.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.nn.kernels.plain import entropy
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.sampling import Sampling, ban

NAMES = (
    "logprobs",  # [targets]: the logprob of the target's token
    "entropy",  # [targets]
    "given_logprobs",  # [targets, given]: the logprobs of the ids in the batch's column `given_ids`
    "top_ids",  # [targets, top]: the likeliest tokens
    "top_logprobs",  # [targets, top]: their logprobs, without a gradient
)
# A model with a scalar head has one of these as its only output, which needs no softmax.
SCORE = ("score",)  # a reward model's
VALUE = ("value",)  # a critic's

type Outputs = dict[str, Tensor]  # by name; each is [targets, ...]


@dataclass(frozen=True)
class OutputSpec:
    """Which outputs a pass computes, and of which distribution. All ranks compute them in the order of `names`."""

    sampling: Sampling = field(default_factory=Sampling)
    names: tuple[str, ...] = ("logprobs",)
    top: int = 0  # how many tokens `top_ids` and `top_logprobs` hold

    def __post_init__(self) -> None:
        are_known = self.names and set(self.names) <= set(NAMES)
        if not are_known and not self.is_scalar:
            raise ValueError(f"a pass computes one or more of the outputs {NAMES}, not {self.names}")

    @property
    def is_scalar(self) -> bool:
        """Whether the pass asks for the output of a scalar head."""
        return self.names in (SCORE, VALUE)

    def compute_scalar(self, hidden: Tensor, weight: Tensor) -> Outputs:
        """Compute a scalar head's output, from the targets' hidden states [targets, hidden] and the head [1, hidden].

        It is computed in float32, because losses and advantages take differences of these outputs.
        """
        return {self.names[0]: hidden.float() @ weight[0].float()}

    def compute(
        self,
        logits: Tensor,
        rows: Tensor,
        ids: Tensor,
        group: RankGroup = None,
        kernels: Kernels = PLAIN,
        first_id: int = 0,
    ) -> Outputs:
        """Compute the outputs of some targets.

        Args:
            logits: [rows, vocabulary], or this rank's part of the vocabulary.
            rows: [targets], the row of `logits` that predicts each target.
            ids: [targets, 1 + given], each target's token, and then the ids for `given_logprobs`.
            group: The ranks that split the vocabulary. It must be None with top-k or top-p, which need all logits.
            kernels: Computes the log-softmax.
            first_id: Where this rank's part of the vocabulary begins.
        """
        ban(logits, self.sampling.banned, first_id)
        softmax: _Softmax | _TruncatedSoftmax
        if self.sampling.has_top_k_or_top_p:
            logits = self.sampling.apply_temperature(logits)
            softmax = _TruncatedSoftmax(logits, self.sampling.apply_top_k_top_p(logits), rows, labels=ids[:, 0])
        else:
            softmax = self._softmax(logits, rows, ids, group, kernels, first_id)
        return {name: getattr(softmax, name)() for name in self.names}

    def _softmax(
        self, logits: Tensor, rows: Tensor, ids: Tensor, group: RankGroup, kernels: Kernels, first_id: int
    ) -> "_Softmax":
        temperature = self.sampling.temperature or 1.0
        is_local = None
        columns = ids
        if group is not None:
            is_local = (ids >= first_id) & (ids < first_id + logits.shape[1])
            columns = (ids - first_id) * is_local  # another rank's id reads column 0, and is masked later
        flat_rows = rows[:, None].expand_as(ids).flatten()
        with_entropy = "entropy" in self.names
        logprobs, logsumexps, entropies = kernels.log_softmax(
            logits, flat_rows, columns.flatten(), temperature, with_entropy
        )
        return _Softmax(
            local_logprobs=logprobs.view(ids.shape),
            local_logsumexps=logsumexps,
            local_entropies=entropies,
            local_top=_top_logits(logits.detach(), self.top, first_id, temperature) if self.top else None,
            rows=rows,
            is_local=is_local,
            group=group,
        )


@dataclass(frozen=True)
class _Softmax:
    """A softmax over the whole vocabulary, combined from a softmax over each rank's part. Each method is an output.

    With a `group`, computing an output runs collectives. Without a group, this rank's values are already final.
    """

    local_logprobs: Tensor  # [targets, 1 + given]
    local_logsumexps: Tensor  # [rows]
    local_entropies: Tensor  # [rows]
    local_top: tuple[Tensor, Tensor] | None  # [rows, top]: the largest logits after the temperature, and their ids
    rows: Tensor  # [targets]
    is_local: Tensor | None  # [targets, 1 + given]: whether the id is in this rank's part; None without a group
    group: RankGroup

    def logprobs(self) -> Tensor:
        return self._logprobs_of_ids[:, 0]

    def given_logprobs(self) -> Tensor:
        return self._logprobs_of_ids[:, 1:]

    def top_logprobs(self) -> Tensor:
        logsumexps = self.local_logsumexps if self.group is None else self._logsumexps_by_rank.logsumexp(-1)
        top_logits, _ = self._top
        return (top_logits - logsumexps.detach()[:, None])[self.rows]

    def top_ids(self) -> Tensor:
        _, ids = self._top
        return ids[self.rows]

    def entropy(self) -> Tensor:
        if self.group is None:
            return self.local_entropies[self.rows]
        # The entropy of choosing a rank's part of the vocabulary, plus the expected entropy within the chosen part.
        rank_logprobs = self._logsumexps_by_rank.log_softmax(-1)
        between_ranks = entropy(rank_logprobs)
        within_ranks = (rank_logprobs.exp() * self._gather_by_rank(self.local_entropies)).sum(-1)
        return (between_ranks + within_ranks)[self.rows]

    @cached_property
    def _logprobs_of_ids(self) -> Tensor:
        if self.is_local is None:
            return self.local_logprobs
        local_logits = self.local_logprobs + self.local_logsumexps[self.rows, None]
        logits = reduce_from_group(local_logits * self.is_local, self.group)
        return logits - self._logsumexps_by_rank.logsumexp(-1)[self.rows, None]

    @cached_property
    def _top(self) -> tuple[Tensor, Tensor]:
        assert self.local_top is not None
        if self.group is None:
            return self.local_top
        local_logits, local_ids = self.local_top
        candidate_logits = self._gather_by_rank(local_logits).flatten(1)
        candidate_ids = self._gather_by_rank(local_ids).flatten(1)
        top_logits, indices = candidate_logits.topk(local_logits.shape[1])
        return top_logits, candidate_ids.gather(1, indices)

    @cached_property
    def _logsumexps_by_rank(self) -> Tensor:
        return self._gather_by_rank(self.local_logsumexps)

    def _gather_by_rank(self, local: Tensor) -> Tensor:
        """From this rank's [...] to all ranks' [..., ranks]."""
        rank = torch.distributed.get_rank(self.group)
        size = torch.distributed.get_world_size(self.group)
        return reduce_from_group(pad(local[..., None], (rank, size - 1 - rank)), self.group)


@dataclass(frozen=True)
class _TruncatedSoftmax:
    """A softmax over the tokens that top-k and top-p keep. It has only the outputs that GRPO needs."""

    logits: Tensor  # [rows, vocabulary], after the temperature
    kept_logits: Tensor  # the same, with -inf outside top-k and top-p
    rows: Tensor  # [targets]
    labels: Tensor  # [targets]

    def logprobs(self) -> Tensor:
        label_logits = self.logits[self.rows, self.labels]
        logsumexps = self.kept_logits.logsumexp(-1)[self.rows]
        # Rounding or an update can push a sampled token out of the kept set. Adding it back keeps its logprob finite.
        is_dropped = self.kept_logits.detach()[self.rows, self.labels].isneginf()
        return label_logits - torch.where(is_dropped, torch.logaddexp(logsumexps, label_logits), logsumexps)

    def entropy(self) -> Tensor:
        return entropy(self.kept_logits.log_softmax(-1))[self.rows]


def _top_logits(logits: Tensor, count: int, first_id: int, temperature: float) -> tuple[Tensor, Tensor]:
    """The `count` largest logits of each row, and their ids. Rows of fewer logits are padded with -inf."""
    values, columns = logits.topk(min(count, logits.shape[1]))
    padding = (0, count - values.shape[1])
    return pad(values.float() / temperature, padding, value=-torch.inf), pad(columns + first_id, padding)
