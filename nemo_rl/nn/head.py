"""Per-target outputs from hidden states, without a tokens-by-vocabulary tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from nemo_rl.base.upload import upload
from nemo_rl.nn import cpu_layers
from nemo_rl.nn.collectives import RankGroup, copy_to_group, reduce_from_group
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.outputs import Outputs, OutputSpec
from nemo_rl.nn.projection import chunked_linear

LOGITS_PER_CHUNK = 2**26  # 256 MiB in float32, of which plain torch holds several
LOGITS_PER_FUSED_CHUNK = 2**29  # 1 GiB in bfloat16, which also takes their gradient


@dataclass(frozen=True)
class Head:
    """logits = soft_cap(scale * (hidden @ weight.T + bias))

    A tensor-parallel `group` splits the `vocabulary` into equal ranges; the last may be short or padded.
    """

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    group: RankGroup = None
    vocabulary: int = 0
    kernels: Kernels = PLAIN
    is_cpu_layer: bool = False  # as in `cpu_layers`

    def outputs(self, hidden: Tensor, sources: Tensor, ids: Tensor, spec: OutputSpec) -> Outputs:
        """Compute the outputs of each target: token `ids[i, 0]`, predicted from row `sources[i]` of `hidden`.

        `sources` and `ids` are on the host. A row is projected once, however many targets it has. With no targets
        the outputs are empty but still part of the graph, so that a sharded rank issues the others' collectives.
        """
        rows, slots = sources.unique(return_inverse=True)
        slots, order = slots.sort(stable=True)
        most = (
            LOGITS_PER_FUSED_CHUNK
            if self.kernels.are_fused and not spec.sampling.has_top_k_or_top_p
            else LOGITS_PER_CHUNK
        )
        size = max(1, most // (self.vocabulary or len(self.weight)))
        chunks = copy_to_group(hidden.index_select(0, upload(rows, hidden.device)), self.group).split(size)
        counts = torch.bincount(slots // size, minlength=len(chunks)).tolist()
        chunk_rows = upload(slots % size, hidden.device).split(counts)
        chunk_ids = upload(ids[order], hidden.device).split(counts)

        *early, last = zip(chunks, chunk_rows, chunk_ids, strict=True)
        needs_sum = early and self.weight.requires_grad and not self.is_cpu_layer
        project = chunked_linear(self.weight, self.kernels) if needs_sum else self._project
        scores = [checkpoint(self._score, project, *chunk, spec, use_reentrant=False) for chunk in early]
        # Backward starts with the last chunk, so keeping its logits costs no more memory.
        scores.append(self._score(project, *last, spec))
        unsort = upload(order.argsort(), hidden.device)
        return {name: torch.cat([chunk[name] for chunk in scores])[unsort] for name in spec.names}

    def _project(self, hidden: Tensor) -> Tensor:
        return (cpu_layers.linear if self.is_cpu_layer else linear)(hidden, self.weight, None)

    def _score(
        self, project: Callable[[Tensor], Tensor], hidden: Tensor, rows: Tensor, ids: Tensor, spec: OutputSpec
    ) -> Outputs:
        logits = project(hidden.to(self.weight.dtype))
        if self.bias is not None:
            logits = logits + self.bias
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = torch.tanh(logits / self.soft_cap) * self.soft_cap
        if self.group is None or self.group.size() == 1:
            return spec.compute(logits, rows, ids, kernels=self.kernels)

        first = self.group.rank() * -(-self.vocabulary // self.group.size())
        logits = logits[:, : self.vocabulary - first]
        if spec.sampling.has_top_k_or_top_p:  # which needs all logits in one place
            whole = reduce_from_group(pad(logits, (first, self.vocabulary - first - logits.shape[1])), self.group)
            return spec.compute(whole, rows, ids)
        return spec.compute(logits, rows, ids, self.group, self.kernels, first)
