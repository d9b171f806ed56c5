"""Target logprobs from hidden states, without a tokens-by-vocabulary tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from nemo_rl.base.upload import upload
from nemo_rl.nn.collectives import Group, sum_backward, sum_forward
from nemo_rl.nn.sampling import Sampling, entropy

LOGITS_PER_CHUNK = 2**26  # 256 MiB in float32


@dataclass(frozen=True)
class Head:
    """logits = soft_cap(scale * (hidden @ weight.T + bias))

    In a `group`, each rank has an equal run of the `vocabulary`, except that the last may have less or padding.
    """

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    group: Group = None
    vocabulary: int = 0

    def logprobs(self, hidden: Tensor, sources: Tensor, labels: Tensor, sampling: Sampling) -> Tensor:
        """The logprob of each label at its source row of `hidden`, [rows, hidden].

        `sources` and `labels` are on the host. A row is projected once, however many targets it has.
        With no targets the result is empty but still part of the graph, so that a sharded rank
        takes part in the same collectives as the others.
        """
        rows, slots = sources.unique(return_inverse=True)
        slots, order = slots.sort(stable=True)
        size = max(1, LOGITS_PER_CHUNK // (self.vocabulary or len(self.weight)))
        chunks = sum_backward(hidden.index_select(0, upload(rows, hidden.device)), self.group).split(size)
        counts = torch.bincount(slots // size, minlength=len(chunks)).tolist()
        chunk_rows = upload(slots % size, hidden.device).split(counts)
        chunk_labels = upload(labels[order], hidden.device).split(counts)

        *early, last = zip(chunks, chunk_rows, chunk_labels, strict=True)
        scores = [checkpoint(self._score, *chunk, sampling, use_reentrant=False) for chunk in early]
        # Backward starts with the last chunk, so keeping its logits costs no more memory.
        scores.append(self._score(*last, sampling))
        return torch.cat(scores)[upload(order.argsort(), hidden.device)]

    def _score(self, hidden: Tensor, rows: Tensor, labels: Tensor, sampling: Sampling) -> Tensor:
        logits = linear(hidden.to(self.weight.dtype), self.weight, self.bias)
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = torch.tanh(logits / self.soft_cap) * self.soft_cap
        if self.group is None or self.group.size() == 1:
            return sampling.score(logits, rows, labels)

        rank, size = self.group.rank(), self.group.size()
        first = rank * -(-self.vocabulary // size)
        logits = logits[:, : self.vocabulary - first]
        if sampling.cuts:  # which needs all logits in one place
            whole = sum_forward(pad(logits, (first, self.vocabulary - first - logits.shape[1])), self.group)
            return sampling.score(whole, rows, labels)
        logits, own = sampling.tempered(logits), (labels >= first) & (labels < first + logits.shape[1])
        chosen = sum_forward(logits[rows, (labels - first) * own] * own, self.group)

        def by_rank(values: Tensor) -> Tensor:
            return sum_forward(pad(values[:, None], (rank, size - 1 - rank)), self.group)

        totals = by_rank(logits.logsumexp(-1))
        logprobs = chosen - totals.logsumexp(-1)[rows]
        if not sampling.with_entropy:
            return logprobs
        # The entropy of which rank has the token, plus the expected entropy within that rank.
        entropies = entropy(totals) + (totals.softmax(-1) * by_rank(entropy(logits))).sum(-1)
        return torch.stack([logprobs, entropies[rows]], 1)
