"""A transformers model as a function from a layout to per-target outputs."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nemo_rl.base.upload import upload
from nemo_rl.nn import pretrained
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.nn.cpu_layers import use_cpu_layers
from nemo_rl.nn.experts import REPLAYED_EXPERTS, expert_count, expert_layers, record_choices
from nemo_rl.nn.head import Head
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.outputs import SCORE, Outputs, OutputSpec, scores
from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.nn.reward_head import SCORE_WEIGHT
from nemo_rl.packing.layout import Layout
from nemo_rl.policy.dtensor.attention import PACKED_ATTENTION
from nemo_rl.policy.dtensor.lone_rank import computing_in
from nemo_rl.policy.dtensor.operators import PACK, CannotPack, Pack, install_operators
from nemo_rl.policy.dtensor.tensor_parallel import TensorParallel


class PackedModel(nn.Module):
    """The root of FSDP. The head's chunk loop runs inside its one forward, so ranks with different
    numbers of targets issue the same collectives."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        split: TensorParallel | None = None,
        kernels: Kernels = PLAIN,
        cast_to: torch.dtype | None = None,  # on a lone rank, where no FSDP does it
        on_cpu_layers: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.device, self._split, self._kernels, self._cast_to = device, split, kernels, cast_to
        self._own_attention = self.model.config._attn_implementation
        self._experts = [expert_count(experts) for experts in expert_layers(model)]
        self.chosen = record_choices(model)
        install_operators(model)
        self.on_cpu_layers = on_cpu_layers
        if on_cpu_layers:
            use_cpu_layers(model)

    def in_precision(self) -> AbstractContextManager[None]:
        """The context of a pass, which must hold its forwards and its backwards."""
        return computing_in(self.model, self._cast_to) if self._cast_to else nullcontext()

    def forward(self, layout: Layout, spec: OutputSpec, chunked_head: bool, context: RankGroup = None) -> Outputs:
        with self._split.outer_parameters() if self._split else nullcontext():
            return copy_context().run(self._score, layout, spec, chunked_head, context)  # which undoes what is set

    def expert_load(self, layout: Layout) -> Tensor | None:
        """[layers, experts]: this rank's part of the load in the last forward, which was of this layout."""
        if not self._experts:
            return None
        weights = self._routed_rows(layout.multiplicities)
        if self._split and self._split.repeats_tokens:
            weights = torch.zeros_like(weights)
        # Some families give a token no expert by choosing one past the last.
        load = weights.new_zeros(len(self._experts), max(self._experts) + 1)
        for layer, chosen in self.chosen.items():
            places = chosen.clamp(max=load.shape[1] - 1).flatten()
            load[layer].scatter_add_(0, places, weights[:, None].expand_as(chosen).flatten())
        return load[:, :-1]

    def _routed_rows(self, by_token: Tensor) -> Tensor:
        """From [rows, width, ...] on the host to the rows that this rank's routers see."""
        return upload((self._split.own_tokens(by_token) if self._split else by_token).flatten(0, 1), self.device)

    def _score(self, layout: Layout, spec: OutputSpec, chunked_head: bool, context: RankGroup) -> Outputs:
        inputs = {"input_ids": upload(layout.tokens, self.device), "use_cache": False}
        if layout.experts is not None:
            REPLAYED_EXPERTS.set(self._routed_rows(layout.experts))
        # Padded rows need no mask: padding comes last, where no real token of a causal model looks.
        if layout.forest is not None:
            PACK.set(Pack(layout, Recurrences(replace(layout.forest, device=self.device), self._kernels, context)))
            inputs |= {
                "position_ids": upload(layout.positions, self.device),
                # Given none, transformers would search the positions for boundaries, and wait for the GPU.
                "attention_mask": torch.ones(layout.tokens.shape, dtype=torch.bool, device=self.device),
            }
        self._use_attention(self._own_attention if layout.segments is None else PACKED_ATTENTION)

        if not chunked_head and spec.names != SCORE:
            rows, slots = (upload(index, self.device) for index in layout.sources.unique(return_inverse=True))
            logits = self.model(**inputs).logits.flatten(0, 1)[rows]
            return spec.compute(logits, slots, upload(layout.ids, self.device))
        hidden = self._backbone()(**inputs).last_hidden_state.flatten(0, 1)
        if spec.names == SCORE:
            return scores(hidden[upload(layout.sources, self.device)], self.model.score.weight)
        projection, config = self.model.get_output_embeddings(), self.model.config
        head = Head(
            projection.weight,
            projection.bias,
            pretrained.logit_scale(config),
            pretrained.logit_soft_cap(config),
            self._split.vocabulary_group if self._split else None,
            projection.out_features,
            self._kernels,
            self.on_cpu_layers,
        )
        return head.outputs(hidden, layout.sources, layout.ids, spec)

    def parameters_that_the_chunked_head_skips(self) -> list[str]:
        projection = self.model.get_output_embeddings()
        used = {*self._backbone().parameters(), projection.weight, projection.bias}
        return [name for name, own in self.model.named_parameters() if own not in used and name != SCORE_WEIGHT]

    def _backbone(self) -> nn.Module:
        return next(child for child in self.model.children() if isinstance(child, PreTrainedModel))

    def _use_attention(self, name: str) -> None:
        if self.model.config._attn_implementation != name:
            self.model.set_attn_implementation(name)
        if self.model.config._attn_implementation != name:
            raise CannotPack("its attention cannot be replaced")
