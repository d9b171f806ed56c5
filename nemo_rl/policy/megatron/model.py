"""This rank's part of a Megatron `GPTModel`, built to compute what the transformers model does."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from nemo_rl.base.upload import upload
from nemo_rl.nn import collectives, pretrained
from nemo_rl.nn.fp8 import fp8_layers
from nemo_rl.nn.head import Head
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.outputs import SCORE, Outputs, OutputSpec, scores
from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.nn.reward_head import SCORE_WEIGHT
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.data_shard import LocalMicrobatch
from nemo_rl.policy.megatron import cpu, layers
from nemo_rl.policy.megatron.fp8 import convert_to_fp8
from nemo_rl.policy.megatron.mapping import LAYER, ParameterMap, Parts, RankPosition, map_parameter
from nemo_rl.policy.megatron.routing import Routing, Tally
from nemo_rl.policy.megatron.settings import layer_specs, rope, transformer_config
from nemo_rl.policy.megatron.source import Weights
from nemo_rl.policy.megatron.stages import chunk_layers


class MegatronModel:
    def __init__(
        self, source: Weights, config: PolicyConfig, dtype: torch.dtype, device: torch.device, kernels: Kernels
    ) -> None:
        self._source, self._device, self._dtype, self._kernels = source, device, dtype, kernels
        hf, parallel = source.config, config.parallelism
        is_whole = parallel.tensor == parallel.expert == 1 and not (config.compile or config.fp8)
        self._on_cpu_layers = device.type == "cpu" and dtype == torch.float32 and is_whole
        self._frequencies, self._amplitude = rope(hf, device)
        self.layers = chunk_layers(config.megatron_cfg, hf.num_hidden_layers)
        self.settings = transformer_config(source, config, dtype, self.layers)
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.sequence_group = self._tensor_group if parallel.sequence else None
        self.stage = parallel_state.get_pipeline_model_parallel_rank() if parallel.pipeline > 1 else 0
        self.chunks: Any = nn.ModuleList()
        self.adapters: list[layers.Adapter] = []
        self.frozen: list[nn.Parameter] = []  # a checkpoint holds these, though they are not trained
        self.mappings: dict[nn.Parameter, ParameterMap] = {}
        self._places: dict[nn.Parameter, tuple[str, RankPosition]] = {}
        self._experts_per_rank = pretrained.num_experts(hf) // parallel.expert
        for number in range(self.stage, len(self.layers), parallel.pipeline):
            position = RankPosition(
                self._tensor_group.rank(),
                parallel.tensor,
                first_layer=self.layers[number].start,
                experts=self._experts_of(parallel_state.get_expert_model_parallel_rank()),
                key_heads=hf.num_key_value_heads // parallel.tensor,
                tied=source.tied,
                delta_net_keys=self.settings.linear_num_key_heads * self.settings.linear_key_head_dim,
            )
            self.chunks.append(gpt := self._chunk(number, position, config))
            for name, parameter in gpt.named_parameters():
                self.mappings[parameter] = map_parameter(name, parameter.shape, source.shapes, position)
                self._places[parameter] = name, position
                self.fill(parameter.data.zero_(), parameter, slice(0, parameter.numel()))

    def set_adapter_scale(self, scale: float) -> None:
        for adapter in self.adapters:
            adapter.scale = scale

    def fill(self, values: Tensor, parameter: nn.Parameter, span: slice) -> Tensor:
        """Read a span of a parameter from the starting model."""
        for piece, place in self.mappings[parameter].slices(span):
            values.view(-1)[place].view(piece.shape).copy_(self._source.read(piece))
        return values

    def forward(
        self, call: Any, local: LocalMicrobatch, spec: OutputSpec, tally: Tally | None = None
    ) -> Outputs | Tensor:
        """Outputs on the last pipeline stage, and hidden states on the others. `call` is a chunk or its wrapper."""
        layout, device, gpt = local.layout, self._device, getattr(call, "module", call)
        assert layout.segments is not None and layout.forest is not None
        angles = (upload(layout.positions, device).T * self._frequencies).repeat(1, 2)
        rotation = [(own * self._amplitude).to(self._dtype) for own in (angles.cos(), angles.sin())]
        segments, group = layout.segments.to(device), local.context_group
        recurrences = Recurrences(replace(layout.forest, device=device), self._kernels, group)
        pack = layers.PackedInputs(segments=segments, context=group, rotation=rotation, recurrences=recurrences)
        if self.settings.num_moe_experts:
            pack.routing = Routing.of(layout, self.sequence_group, tally, device)

        def score(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Outputs:
            hidden = collectives.gather_from_group(hidden_states.squeeze(1), self.sequence_group)
            if spec.names == SCORE:
                return local.merge(scores(hidden[upload(layout.sources, device)], gpt.score.weight))
            weight = output_layer.weight if output_weight is None else output_weight
            head = Head(
                weight,
                group=self._tensor_group,
                vocabulary=self._source.config.vocab_size,
                kernels=self._kernels,
                is_cpu_layer=self._on_cpu_layers,
            )
            return local.merge(head.outputs(hidden, layout.sources, layout.ids, spec))

        tokens = upload(layout.tokens, device)
        embedded = self._embedded(gpt, tokens) if gpt.pre_process else None
        return call(tokens, None, None, decoder_input=embedded, packed_seq_params=pack, output_processor=score)

    def is_primary_copy(self, parameter: nn.Parameter) -> bool:
        """True on just one of the tensor-parallel ranks and pipeline stages that hold copies of this parameter."""
        is_tied_copy = getattr(parameter, "shared", False)
        return (self.mappings[parameter].is_split or self._tensor_group.rank() == 0) and not is_tied_copy

    def data_group(self, parameter: nn.Parameter) -> dist.ProcessGroup:
        """The data shards that have the same parameter, and divide its optimizer state."""
        if self.mappings[parameter].is_expert and parallel_state.get_expert_model_parallel_world_size() > 1:
            return parallel_state.get_expert_data_parallel_group()
        return parallel_state.get_data_parallel_group(with_context_parallel=True)

    def gatherer(self, value: Callable[[nn.Parameter], Tensor], dtype: torch.dtype) -> Callable[[str], Tensor]:
        """Make a function that assembles a whole tensor of this stage, by its transformers name.

        The ranks that divide that tensor must call it together.
        """
        holders = {piece.name: parameter for parameter, own in self.mappings.items() for piece in own.pieces}

        @torch.no_grad()
        def gather(name: str) -> Tensor:
            mapping = self.mappings[parameter := holders[name]]
            split = zip(mapping.pieces, mapping.split(value(parameter)), strict=True)
            own = [values.to(dtype) for piece, values in split if piece.name == name]
            group, members = self._dividers(parameter)
            if len(members) == len(own) == 1:
                return own[0]
            pieces = [[piece for piece in member.pieces if piece.name == name] for member in members]
            sizes = [[prod(piece.shape) for piece in theirs] for theirs in pieces]
            rows = torch.empty(len(members), max(map(sum, sizes)), dtype=dtype, device=self._device)
            rank = group.rank() if members[1:] else 0
            torch.cat([values.flatten() for values in own], out=rows[rank, : sum(sizes[rank])])
            if members[1:]:
                dist.all_gather_into_tensor(rows.view(-1), rows[rank].clone(), group)
            whole = rows.new_empty(self._source.shapes[name])
            for row, theirs, their_sizes in zip(rows, pieces, sizes, strict=True):
                for piece, values in zip(theirs, row[: sum(their_sizes)].split(their_sizes), strict=True):
                    whole[piece.index] = values.view(piece.shape)
            return whole

        return gather

    def _dividers(self, parameter: nn.Parameter) -> tuple[dist.ProcessGroup, list[ParameterMap]]:
        """The group that divides a parameter, and what each of its ranks has of it."""
        mapping, (name, own), group = self.mappings[parameter], self._places[parameter], self._tensor_group
        places = [replace(own, tensor_rank=rank) for rank in range(group.size())] if mapping.is_split else [own]
        if mapping.is_expert:
            group = parallel_state.get_expert_tensor_and_model_parallel_group()
            spread = range(group.size() // len(places))
            places = [replace(place, experts=self._experts_of(rank)) for rank in spread for place in places]
        return group, [map_parameter(name, parameter.shape, self._source.shapes, place) for place in places]

    def _experts_of(self, rank: int) -> slice:
        return slice(rank * self._experts_per_rank, (rank + 1) * self._experts_per_rank)

    def _chunk(self, number: int, position: RankPosition, config: PolicyConfig) -> Any:
        source, hf, parallel = self._source, self._source.config, config.parallelism
        in_layers = PLAIN if config.compile else self._kernels  # the compiler fuses the layers itself
        gpt: Any = GPTModel(
            self.settings,
            layer_specs(hf, self.settings, self.layers[number], self._kernels, in_layers),
            vocab_size=-(-hf.vocab_size // parallel.tensor) * parallel.tensor,
            max_sequence_length=config.planned_length,
            pre_process=number == 0,
            post_process=number == len(self.layers) - 1,
            share_embeddings_and_output_weights=source.tied,
            position_embedding_type="none",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=number // parallel.pipeline if parallel.virtual > 1 else None,
        ).to(self._device, self._dtype)
        for module in gpt.modules():
            if isinstance(module, MLP):
                module.activation_func = in_layers.joined_swiglu
        if self._on_cpu_layers:
            cpu.use_cpu_layers(gpt)
        gpt.requires_grad_(not source.adapted)
        for module, parts in self._linear_layers(gpt, position, {*source.adapted}):
            module.adapter = layers.Adapter(module, parts, config.lora.dim)
            module.register_forward_hook(module.adapter.add_to)
            self.adapters.append(module.adapter)
        if SCORE_WEIGHT in source.shapes and gpt.post_process:
            gpt.score = nn.Linear(hf.hidden_size, 1, bias=False, device=self._device, dtype=self._dtype)
            if not source.tied:
                gpt.output_layer.requires_grad_(False)
        if config.megatron_cfg.freeze_moe_router and pretrained.num_experts(hf) and not source.adapted:
            self.frozen += [layer.mlp.router.weight.requires_grad_(False) for layer in gpt.decoder.layers]
        in_fp8 = {*fp8_layers(pretrained.meta_model(hf), parallel.tensor).values()} if config.fp8 else ()
        for module, parts in self._linear_layers(gpt, position, in_fp8):
            convert_to_fp8(module, parts, self._device)
        for layer in gpt.decoder.layers if config.compile else ():
            layer.forward = torch.compile(layer.forward)
        return gpt

    def _embedded(self, gpt: Any, tokens: Tensor) -> Tensor:
        embedded = gpt.embedding(tokens, None)  # [rows, 1, hidden]
        if (pad := self._source.config.pad_token_id) is not None:  # transformers gives its lookups no gradient
            is_pad = collectives.scatter_to_group(pad == tokens.T, self.sequence_group)
            embedded = torch.where(is_pad[..., None], embedded.detach(), embedded)
        # Megatron's recomputation skips backward unless a layer's input needs a gradient.
        needs_gradient = torch.is_grad_enabled() and self.settings.recompute_granularity is not None
        return embedded.requires_grad_() if needs_gradient else embedded

    def _linear_layers(self, gpt: Any, position: RankPosition, wanted: Collection[str]) -> Iterator[tuple[Any, Parts]]:
        """A chunk's layers that hold any of these transformers layers."""
        for number, layer in enumerate(gpt.decoder.layers):
            for path, rule in LAYER.items():
                names = [position.layer_prefix(number) + part for part in rule.parts]
                if chosen := [part for part, name in enumerate(names) if name in wanted]:
                    ranks, groups = position.tensor_size if rule.axis == 0 else 1, position.groups(rule)
                    rows = [self._source.shapes[f"{name}.weight"][0] // ranks for name in names]
                    yield layer.get_submodule(path), Parts(rows, groups, rule.axis == 0, chosen)
