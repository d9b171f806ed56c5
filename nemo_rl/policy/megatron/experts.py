"""A mixture of experts in Megatron's model: the router, its load-balancing loss, and the experts themselves.

Megatron's token dispatcher moves rows to their experts and back. The router is ours so that it can replay the sampler's
choices and count the load. The experts are ours because, without Transformer Engine, Megatron's run one after another.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler, topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

from nemo_rl.base.upload import upload
from nemo_rl.compat.megatron_layers import sort_expert_chunks_without_a_loop
from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.packing.layout import Layout
from nemo_rl.policy.data_shard import LocalMicrobatch

_ROW_ALIGNMENT = 16  # `grouped_mm` needs the rows of its matrices to be a multiple of this many bytes

sort_expert_chunks_without_a_loop()


@dataclass
class AuxLoss:
    """One rank's part of the load-balancing loss of one microbatch.

    Megatron's loss takes its statistics over a microbatch, so the layout would change its gradient. This loss takes
    them over each sequence, with its shared prefix and without padding.
    """

    # The sequence and the row of each token that this rank routes. A shared row appears once for each sequence.
    sequences: Tensor
    rows: Tensor
    sequence_weights: Tensor  # [sequences]: the sum of its targets' loss weights, over its length squared
    groups: tuple[RankGroup, RankGroup]  # the groups whose other ranks route the remaining tokens
    coefficient: float
    value: Tensor  # the sum over the layers so far, before the coefficient

    @classmethod
    def of(cls, local: LocalMicrobatch, sequence_group: RankGroup, coefficient: float, device: torch.device) -> Self:
        """Prepare for a microbatch. `sequence_group` splits its rows further, under sequence parallelism."""
        batch = local.batch
        sequences, rows = local.layout.members
        if sequence_group is not None:
            rows_per_rank = local.layout.tokens.numel() // sequence_group.size()
            is_local = rows // rows_per_rank == sequence_group.rank()
            sequences = sequences[is_local]
            rows = rows[is_local] % rows_per_rank
        weight_sums = torch.zeros(len(batch))
        if len(batch):
            weight_sums.index_add_(0, batch.spread(torch.arange(len(batch))), batch.per_target["loss_weight"])
        return cls(
            sequences=upload(sequences, device),
            rows=upload(rows, device),
            sequence_weights=upload(weight_sums / batch.fed_lengths**2, device),
            groups=(sequence_group, local.context_group),
            coefficient=coefficient,
            value=torch.zeros((), device=device),
        )

    def attach(self, routing_weights: Tensor, logits: Tensor, is_chosen: Tensor, config: Any) -> Tensor:
        """Add one layer's loss. Return `routing_weights`, whose backward now also runs the loss's backward.

        The three tensors are [rows, experts], and `config` is Megatron's.
        """
        counts = self._sum_by_sequence(is_chosen.float())
        for group in self.groups:
            counts = reduce_from_group(counts, group)
        probabilities = self._sum_by_sequence(logits.float().softmax(-1))
        loss = (counts * probabilities).sum(1) @ self.sequence_weights
        loss = loss * (config.num_moe_experts / (config.moe_router_topk * config.num_layers))
        self.value += loss.detach()
        return MoEAuxLossAutoScaler.apply(routing_weights, self.coefficient * loss)

    def _sum_by_sequence(self, values: Tensor) -> Tensor:
        """From [rows, experts] to [sequences, experts]."""
        sums = values.new_zeros(len(self.sequence_weights), values.shape[1])
        return sums.index_add(0, self.sequences, values[self.rows])


@dataclass(frozen=True)
class RoutingTotals:
    """The statistics that the routers accumulate in a training pass."""

    load: Tensor  # [layers, experts]: the tokens that each expert got, in the whole pass
    aux_loss: AuxLoss | None  # of one microbatch


@dataclass(frozen=True)
class RoutingInputs:
    """What the routers need to know of a microbatch. The rows are those that this rank routes."""

    replayed: Tensor | None  # [rows, layers, choices]: the sampler's experts, with -1 where the router chooses
    multiplicities: Tensor  # [rows]: how many sequences each row stands for
    totals: RoutingTotals | None

    @classmethod
    def of(cls, layout: Layout, sequence_group: RankGroup, totals: RoutingTotals | None, device: torch.device) -> Self:
        """Upload this rank's rows of `layout`. Under sequence parallelism, `sequence_group` splits the rows."""

        def local_rows(by_token: Tensor) -> Tensor:
            rows = by_token.flatten(0, 1)
            if sequence_group:
                rows = rows.chunk(sequence_group.size())[sequence_group.rank()]
            return upload(rows, device)

        replayed = None if layout.experts is None else local_rows(layout.experts)
        return cls(replayed, local_rows(layout.multiplicities), totals)


class ReplayingRouter(TopKRouter):
    """Chooses each token's experts by a top-k, or takes the experts in `RoutingInputs.replayed`."""

    layer_number: Any  # counted from 1, over all pipeline stages

    def routing(self, logits: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return each expert's weight for each row, and whether it is chosen. Both are [rows, experts]."""
        inputs: RoutingInputs = kwargs["packed_seq_params"].routing
        layer = self.layer_number - 1
        logits = logits.flatten(0, -2)
        chosen = logits.topk(self.topk).indices
        if inputs.replayed is not None:
            replayed = inputs.replayed[:, layer].long()
            chosen = torch.where((replayed < 0).any(1, keepdim=True), chosen, replayed)
        weights, is_chosen = topk_routing_with_score_function(
            logits, self.topk, use_pre_softmax=self.config.moe_router_pre_softmax, precomputed_indices=chosen
        )
        # With activation checkpointing a layer runs twice. Only the second run has gradients, and only that counts.
        totals = inputs.totals
        if totals is not None and torch.is_grad_enabled():
            totals.load[layer].add_((is_chosen * inputs.multiplicities[:, None]).sum(0))
            if totals.aux_loss is not None:
                weights = totals.aux_loss.attach(weights, logits, is_chosen, self.config)
        return weights, is_chosen


class MixtureLayer(MoELayer):
    """Megatron's layer of router, dispatcher and experts, excluded from `torch.compile`."""

    @torch.compiler.disable  # the number of rows that arrive differs from call to call
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


class Experts(nn.Module):
    """A rank's experts, as SwiGLU MLPs with stacked weights that run in grouped matrix products.

    Tensor parallelism splits each expert's units. The dispatcher gathers the rows, and sums the outputs.
    """

    def __init__(self, kernels: Kernels, num_local_experts: int, config: Any, **_: Any) -> None:
        super().__init__()
        self.kernels = kernels
        hidden = config.hidden_size
        units = config.moe_ffn_hidden_size // config.tensor_model_parallel_size
        options: Any = {"dtype": config.params_dtype, "device": "cuda" if torch.cuda.is_available() else "cpu"}
        self.gate_up_proj = nn.Parameter(torch.empty(num_local_experts, 2 * units, hidden, **options))
        self.down_proj = nn.Parameter(torch.empty(num_local_experts, hidden, units, **options))
        for parameter in self.parameters():  # Megatron's mark for a parameter that every data-parallel rank has
            vars(parameter)["allreduce"] = config.expert_model_parallel_size == 1

    def forward(self, rows: Tensor, counts: Tensor, routing_weights: Tensor) -> tuple[Tensor, None]:
        """Run the experts on `rows`, and scale each output by its routing weight.

        `rows` and `routing_weights` are sorted by expert. `counts`, on the host, says how many rows each expert has.
        """
        ends = counts.cumsum(0, dtype=torch.int32)
        is_empty = len(rows) == 0
        if is_empty:  # kernels take no empty input, yet backward must pass here for the other ranks' collectives
            rows = pad(rows, (0, 0, 0, 1))
            routing_weights = pad(routing_weights, (0, 1))
            ends = ends + 1
        ends = upload(ends, rows.device)
        units = self.kernels.joined_swiglu(_grouped_linear(rows, self.gate_up_proj, ends))
        outputs = _grouped_linear((units * routing_weights[:, None]).to(rows.dtype), self.down_proj, ends)
        if is_empty:
            outputs = outputs[:0]
        return outputs, None  # Megatron expects a bias as the second result


def _grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows, which stop at `ends`, by its slice of `weight` [experts, outputs, inputs]."""
    _, num_outputs, num_inputs = weight.shape
    multiple = _ROW_ALIGNMENT // rows.element_size()
    output_padding = -num_outputs % multiple
    input_padding = -num_inputs % multiple
    if not output_padding and not input_padding:
        return grouped_mm(rows, weight.mT, offs=ends)
    rows = pad(rows, (0, input_padding))
    weight = pad(weight, (0, input_padding, 0, output_padding))
    return grouped_mm(rows, weight.mT, offs=ends)[:, :num_outputs].contiguous()
