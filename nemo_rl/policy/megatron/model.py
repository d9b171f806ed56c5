"""`MegatronModel`: one rank's part of a Megatron `GPTModel`, built to compute what the transformers model computes.

The model's family (`families/`) says how the layers are made. This file builds them, fills in the weights, runs a
microbatch through one chunk of layers, and gathers whole tensors under their transformers names.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from nemo_rl.base.upload import upload
from nemo_rl.nn import collectives, pretrained
from nemo_rl.nn.fp8 import fp8_layers
from nemo_rl.nn.head import Head
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.outputs import Outputs, OutputSpec
from nemo_rl.nn.pretrained import SCORE_WEIGHT
from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.nn.towers import has_towers
from nemo_rl.packing.plan import round_up
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.data_shard import LocalMicrobatch
from nemo_rl.policy.megatron import layers
from nemo_rl.policy.megatron.experts import RoutingInputs, RoutingTotals
from nemo_rl.policy.megatron.families import family_of
from nemo_rl.policy.megatron.families.base import LayerKernels
from nemo_rl.policy.megatron.images import PlacedFeatures, add_deepstack_hook
from nemo_rl.policy.megatron.mapping import ParameterMap, RankPosition
from nemo_rl.policy.megatron.source import Weights
from nemo_rl.policy.megatron.stages import chunk_layers
from nemo_rl.policy.pass_images import PassImages


class MegatronModel:
    """The chunks of layers on this rank's pipeline stage, each split by tensor and expert parallelism.

    Attributes:
        settings: Megatron's `TransformerConfig`.
        layers: the layer indices of each chunk of the whole model.
        stage: this rank's pipeline stage.
        chunks: a `GPTModel` for each of this stage's chunks.
        mappings: for each parameter of the chunks, where it lies in transformers' tensors.
        frozen: the parameters that a checkpoint holds although they are not trained.
        sequence_group: the ranks that split a microbatch's rows under sequence parallelism, or None.
    """

    def __init__(
        self, source: Weights, config: PolicyConfig, dtype: torch.dtype, device: torch.device, kernels: Kernels
    ) -> None:
        """Build the chunks and read their weights from `source`, which all ranks must do together."""
        self._source = source
        self._config = config
        self._dtype = dtype
        self._device = device
        self._kernels = kernels
        self._family = family_of(source.config)
        self._weight_mapping = self._family.weight_mapping()
        rope_frequencies, self._rope_amplitude = self._family.rope()
        self._rope_frequencies = rope_frequencies.to(device)
        self._rope_axes = self._family.rope_axes()

        parallel = config.parallelism
        has_plain_layers = parallel.tensor == parallel.expert == 1 and not (config.compile or config.fp8)
        self._on_cpu_layers = device.type == "cpu" and dtype == torch.float32 and has_plain_layers
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.sequence_group = self._tensor_group if parallel.sequence else None
        self.stage = parallel_state.get_pipeline_model_parallel_rank() if parallel.pipeline > 1 else 0
        self.layers = chunk_layers(config.megatron_cfg, source.config.num_hidden_layers, config.section)
        self.settings = self._transformer_config()

        self.chunks: Any = nn.ModuleList()
        self.mappings: dict[nn.Parameter, ParameterMap] = {}
        self.frozen: list[nn.Parameter] = []
        self._adapters: list[layers.Adapter] = []
        self._names_and_positions: dict[nn.Parameter, tuple[str, RankPosition]] = {}
        for chunk_index in range(self.stage, len(self.layers), parallel.pipeline):
            self._add_chunk(chunk_index)

    def set_adapter_scale(self, scale: float) -> None:
        """Set the factor on the output of any LoRA adapter. At 0, the model is the starting model."""
        for adapter in self._adapters:
            adapter.scale = scale

    def fill(self, values: Tensor, parameter: nn.Parameter, span: slice) -> Tensor:
        """Read the starting values of a span of the flattened parameter into `values`, and return that tensor."""
        for piece, place in self.mappings[parameter].slices(span):
            values.view(-1)[place].view(piece.shape).copy_(self._source.read(piece))
        return values

    def forward(
        self,
        chunk: Any,
        local: LocalMicrobatch,
        spec: OutputSpec,
        totals: RoutingTotals | None = None,
        images: PassImages | None = None,
    ) -> Outputs | Tensor:
        """Run a microbatch through one of `chunks`, which may be wrapped in Megatron's DDP.

        Returns the outputs of all targets from the model's last chunk, and hidden states from any other. In a
        training pass of a mixture of experts, the routers add to `totals`. A microbatch with images needs the
        pass's `images`.
        """
        gpt = getattr(chunk, "module", chunk)
        layout = local.layout
        packed_inputs = self._packed_inputs(local, totals, images)

        def compute_outputs(
            hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any
        ) -> Outputs:
            hidden = collectives.gather_from_group(hidden_states.squeeze(1), self.sequence_group)
            if spec.is_scalar:
                before_targets = hidden[upload(layout.sources, self._device)]
                return local.merge(spec.compute_scalar(before_targets, gpt.score.weight))
            head = Head(
                weight=output_layer.weight if output_weight is None else output_weight,  # given only if it is tied
                group=self._tensor_group,
                vocabulary=self._source.config.vocab_size,
                kernels=self._kernels,
                is_cpu_layer=self._on_cpu_layers,
            )
            return local.merge(head.outputs(hidden, layout.sources, layout.ids, spec))

        tokens = upload(layout.tokens, self._device)
        return chunk(
            tokens,
            position_ids=None,
            attention_mask=None,
            decoder_input=self._embed(gpt, tokens, packed_inputs.features) if gpt.pre_process else None,
            packed_seq_params=packed_inputs,
            output_processor=compute_outputs,
        )

    def is_primary_copy(self, parameter: nn.Parameter) -> bool:
        """True on just one of the tensor-parallel ranks and pipeline stages that hold copies of this parameter."""
        is_tied_copy = getattr(parameter, "shared", False)  # Megatron's mark on the last stage's copy of the embedding
        return (self.mappings[parameter].is_split or self._tensor_group.rank() == 0) and not is_tied_copy

    def data_group(self, parameter: nn.Parameter) -> dist.ProcessGroup:
        """The data-parallel ranks that have the same parameter, and divide its optimizer state."""
        if self.mappings[parameter].is_expert and parallel_state.get_expert_model_parallel_world_size() > 1:
            return parallel_state.get_expert_data_parallel_group()
        return parallel_state.get_data_parallel_group(with_context_parallel=True)

    def gatherer(self, value_of: Callable[[nn.Parameter], Tensor], dtype: torch.dtype) -> Callable[[str], Tensor]:
        """Make a function that assembles one of this stage's whole tensors in `dtype`, given its transformers name.

        `value_of` gives the tensor to take for each parameter, such as its data. The ranks that divide a tensor must
        call the function for it together.
        """
        parameter_by_name = {}
        for parameter, mapping in self.mappings.items():
            parameter_by_name.update({piece.name: parameter for piece in mapping.pieces})

        def gather(name: str) -> Tensor:
            parameter = parameter_by_name[name]
            return self._gather(name, parameter, value_of(parameter), dtype)

        return gather

    # Running a microbatch

    def _packed_inputs(
        self, local: LocalMicrobatch, totals: RoutingTotals | None, images: PassImages | None
    ) -> layers.PackedInputs:
        layout = local.layout
        assert layout.segments is not None and layout.forest is not None
        features = None
        positions = upload(layout.positions, self._device).T  # [rows, 1], or with 3-D positions [rows, frequencies]
        if local.batch.images:
            assert images is not None, "encode_images must come before the pass"
            features = PlacedFeatures.of(images, local, self.sequence_group, self.settings.hidden_size)
            if self._rope_axes is not None and (by_axis := images.positions(local.batch, layout)) is not None:
                positions = upload(by_axis[:, 0], self._device)[upload(self._rope_axes, self._device)].T.contiguous()
        angles = (positions * self._rope_frequencies).repeat(1, 2)  # [rows, dim]
        packed_inputs = layers.PackedInputs(
            segments=layout.segments.to(self._device),
            context=local.context_group,
            rotation=[(wave * self._rope_amplitude).to(self._dtype) for wave in (angles.cos(), angles.sin())],
            recurrences=Recurrences(replace(layout.forest, device=self._device), self._kernels, local.context_group),
            features=features,
        )
        if self.settings.num_moe_experts:
            packed_inputs.routing = RoutingInputs.of(layout, self.sequence_group, totals, self._device)
        return packed_inputs

    def _embed(self, gpt: Any, tokens: Tensor, features: PlacedFeatures | None) -> Tensor:
        embedded = gpt.embedding(tokens, None)  # [rows, 1, hidden]
        pad_id = self._source.config.pad_token_id
        if pad_id is not None:  # transformers gives the lookups of the pad token no gradient
            is_pad = collectives.scatter_to_group(pad_id == tokens.T, self.sequence_group)
            embedded = torch.where(is_pad[..., None], embedded.detach(), embedded)
        if features is not None:
            embedded = features.embed(embedded)
        # Megatron's recomputation skips backward unless a layer's input needs a gradient, which under LoRA it does not.
        if torch.is_grad_enabled() and self.settings.recompute_granularity is not None:
            embedded.requires_grad_()
        return embedded

    # Gathering whole tensors

    @torch.no_grad()
    def _gather(self, name: str, parameter: nn.Parameter, values: Tensor, dtype: torch.dtype) -> Tensor:
        mapping = self.mappings[parameter]
        local_values = [
            piece_values.to(dtype)
            for piece, piece_values in zip(mapping.pieces, mapping.split(values), strict=True)
            if piece.name == name
        ]
        group, mappings_by_rank = self._mappings_in_group(parameter)
        is_divided = len(mappings_by_rank) > 1
        if not is_divided and len(local_values) == 1:
            return local_values[0]

        # Each rank sends its pieces as one flat row, padded to the longest.
        pieces_by_rank = []
        sizes_by_rank = []
        for rank_mapping in mappings_by_rank:
            pieces_by_rank.append([piece for piece in rank_mapping.pieces if piece.name == name])
            sizes_by_rank.append([prod(piece.shape) for piece in pieces_by_rank[-1]])
        rows = torch.empty(len(mappings_by_rank), max(map(sum, sizes_by_rank)), dtype=dtype, device=self._device)
        rank = group.rank() if is_divided else 0
        torch.cat([piece_values.flatten() for piece_values in local_values], out=rows[rank, : sum(sizes_by_rank[rank])])
        if is_divided:
            dist.all_gather_into_tensor(rows.view(-1), rows[rank].clone(), group)

        whole = rows.new_empty(self._source.shapes[name])
        for row, pieces, sizes in zip(rows, pieces_by_rank, sizes_by_rank, strict=True):
            for piece, piece_values in zip(pieces, row[: sum(sizes)].split(sizes), strict=True):
                whole[piece.index] = piece_values.view(piece.shape)
        return whole

    def _mappings_in_group(self, parameter: nn.Parameter) -> tuple[dist.ProcessGroup, list[ParameterMap]]:
        """The group that divides a parameter, and the map of each of its ranks. An undivided parameter has one map."""
        mapping = self.mappings[parameter]
        name, position = self._names_and_positions[parameter]
        group = self._tensor_group
        positions = [position]
        if mapping.is_split:
            positions = [replace(position, tensor_rank=rank) for rank in range(group.size())]
        if mapping.is_expert:
            group = parallel_state.get_expert_tensor_and_model_parallel_group()
            tensor_positions = positions
            positions = []
            for expert_rank in range(group.size() // len(tensor_positions)):
                experts = self._experts_of(expert_rank)
                positions += [replace(tensor_position, experts=experts) for tensor_position in tensor_positions]
        map_parameter = self._weight_mapping.map_parameter
        return group, [map_parameter(name, parameter.shape, self._source.shapes, position) for position in positions]

    def _experts_of(self, expert_rank: int) -> slice:
        count = pretrained.num_experts(self._source.config) // self._config.parallelism.expert
        return slice(expert_rank * count, (expert_rank + 1) * count)

    # Building

    def _transformer_config(self) -> Any:
        parallel = self._config.parallelism
        settings = self._family.settings()
        if parallel.pipeline > 1:
            layout = [["decoder"] * len(chunk) for chunk in self.layers]
            layout[0].insert(0, "embedding")
            layout[-1].append("loss")
            settings["pipeline_model_parallel_layout"] = layout
        if self._config.megatron_cfg.activation_checkpointing:
            settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
        return TransformerConfig(
            hidden_dropout=0.0,
            attention_dropout=0.0,
            perform_initialization=False,
            params_dtype=self._dtype,
            pipeline_dtype=self._dtype,
            bf16=self._dtype == torch.bfloat16,
            tensor_model_parallel_size=parallel.tensor,
            pipeline_model_parallel_size=parallel.pipeline,
            expert_model_parallel_size=parallel.expert,
            sequence_parallel=parallel.sequence,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # varying lengths require it, even in a dense model
            calculate_per_token_loss=True,  # so that Megatron rescales nothing: the loss weights normalise
            **settings,
        )

    def _add_chunk(self, chunk_index: int) -> None:
        """Build one chunk, adapt it as the config says, and read its weights."""
        config = self._config
        source = self._source
        tensor_size = config.parallelism.tensor
        position = RankPosition(
            tensor_rank=self._tensor_group.rank(),
            tensor_size=tensor_size,
            first_layer=self.layers[chunk_index].start,
            experts=self._experts_of(parallel_state.get_expert_model_parallel_rank()),
            key_heads=source.config.num_key_value_heads // tensor_size,
            tied=source.tied,
            body=source.body,
        )
        gpt = self._build_gpt(chunk_index)
        self._choose_what_is_trained(gpt, position)
        if config.fp8:
            meta_model = pretrained.meta_model(source.model_config)
            fp8_names = set(fp8_layers(meta_model, tensor_size, config.section).values())
            for module, joined in self._linear_layers(gpt, position, fp8_names):
                layers.convert_to_fp8(module, joined, self._device, config.section)
        if has_towers(source.model_config):
            for index, layer in zip(self.layers[chunk_index], gpt.decoder.layers, strict=True):
                add_deepstack_hook(layer, index)
        if config.compile:
            for layer in gpt.decoder.layers:
                layer.forward = torch.compile(layer.forward)

        self.chunks.append(gpt)
        for name, parameter in gpt.named_parameters():
            mapping = self._weight_mapping.map_parameter(name, parameter.shape, source.shapes, position)
            self.mappings[parameter] = mapping
            self._names_and_positions[parameter] = (name, position)
            # Zeros remain in the padding of a split vocabulary.
            self.fill(parameter.data.zero_(), parameter, slice(0, parameter.numel()))

    def _build_gpt(self, chunk_index: int) -> Any:
        parallel = self._config.parallelism
        kernels = LayerKernels(compiled=PLAIN if self._config.compile else self._kernels, uncompiled=self._kernels)
        block_spec = TransformerBlockSubmodules(
            layer_specs=[self._family.layer_spec(layer, kernels) for layer in self.layers[chunk_index]],
            layer_norm=self._family.norm(kernels),
        )
        gpt: Any = GPTModel(
            self.settings,
            block_spec,  # type: ignore[arg-type]
            vocab_size=round_up(self._source.config.vocab_size, parallel.tensor),
            max_sequence_length=self._config.planned_length,
            pre_process=chunk_index == 0,
            post_process=chunk_index == len(self.layers) - 1,
            share_embeddings_and_output_weights=self._source.tied,
            position_embedding_type="none",  # `layers.Attention` applies RoPE
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=chunk_index // parallel.pipeline if parallel.virtual > 1 else None,
        ).to(self._device, self._dtype)
        for module in gpt.modules():
            if isinstance(module, MLP):
                module.activation_func = kernels.compiled.joined_swiglu
        if self._on_cpu_layers:
            layers.use_cpu_layers(gpt)
        return gpt

    def _choose_what_is_trained(self, gpt: Any, position: RankPosition) -> None:
        """Add any LoRA adapter and scalar head to a chunk, and freeze what is not trained."""
        source = self._source
        gpt.requires_grad_(not source.adapted)
        for module, joined in self._linear_layers(gpt, position, set(source.adapted)):
            module.adapter = layers.Adapter(module, joined, self._config.lora.dim)
            module.register_forward_hook(module.adapter.add_to)
            self._adapters.append(module.adapter)
        if SCORE_WEIGHT in source.shapes and gpt.post_process:
            gpt.score = nn.Linear(source.config.hidden_size, 1, bias=False, device=self._device, dtype=self._dtype)
            if not source.tied:
                gpt.output_layer.requires_grad_(False)
        if self._config.megatron_cfg.freeze_moe_router and self.settings.num_moe_experts and not source.adapted:
            self.frozen += [layer.mlp.router.weight.requires_grad_(False) for layer in gpt.decoder.layers]

    def _linear_layers(
        self, gpt: Any, position: RankPosition, wanted: Collection[str]
    ) -> Iterator[tuple[Any, layers.JoinedLinear]]:
        """Yield a chunk's linear layers that hold any of the `wanted` transformers layers.

        Each comes with a `JoinedLinear`, whose `chosen` parts are the wanted layers.
        """
        for layer_in_chunk, layer in enumerate(gpt.decoder.layers):
            for path, rule in self._weight_mapping.modules.items():
                names = [position.layer_prefix(layer_in_chunk) + part for part in rule.parts]
                chosen = [index for index, name in enumerate(names) if name in wanted]
                if not chosen:
                    continue
                is_column_parallel = rule.axis == 0
                output_shards = position.tensor_size if is_column_parallel else 1
                rows = [self._source.shapes[f"{name}.weight"][0] // output_shards for name in names]
                joined = layers.JoinedLinear(rows, position.groups(rule), is_column_parallel, chosen)
                yield layer.get_submodule(path), joined
