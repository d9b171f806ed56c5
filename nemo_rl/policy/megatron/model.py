"""This rank's part of a Megatron `GPTModel`, built to compute what the transformers model does."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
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
from nemo_rl.policy.megatron import layers
from nemo_rl.policy.megatron.fp8 import convert_to_fp8
from nemo_rl.policy.megatron.mapping import LAYER, ParameterMap, Parts, RankPosition, map_parameter
from nemo_rl.policy.megatron.routing import Routing, Tally
from nemo_rl.policy.megatron.settings import layer_specs, rope, transformer_config
from nemo_rl.policy.megatron.source import Weights


class MegatronModel:
    def __init__(
        self, source: Weights, config: PolicyConfig, dtype: torch.dtype, device: torch.device, kernels: Kernels
    ) -> None:
        self._source, self._device, self._dtype, self._kernels = source, device, dtype, kernels
        in_layers = PLAIN if config.compile else kernels  # the compiler fuses the layers itself
        hf, parallel = source.config, config.parallelism
        self._frequencies, self._amplitude = rope(hf, device)
        settings = transformer_config(source, config, dtype)
        stage = parallel_state.get_pipeline_model_parallel_rank() if parallel.pipeline > 1 else 0
        self.gpt: Any = GPTModel(
            settings,
            layer_specs(hf, settings, stage, kernels, in_layers),
            vocab_size=-(-hf.vocab_size // parallel.tensor) * parallel.tensor,
            max_sequence_length=config.max_total_sequence_length,
            pre_process=stage == 0,
            post_process=stage == parallel.pipeline - 1,
            share_embeddings_and_output_weights=source.tied,
            position_embedding_type="none",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        ).to(device, dtype)
        for module in self.gpt.modules():
            if isinstance(module, MLP):
                module.activation_func = in_layers.joined_swiglu
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.sequence_group = self._tensor_group if parallel.sequence else None
        experts_per_rank = pretrained.num_experts(hf) // parallel.expert
        first_expert = parallel_state.get_expert_model_parallel_rank() * experts_per_rank
        self._position = RankPosition(
            self._tensor_group.rank(),
            parallel.tensor,
            first_layer=self.gpt.decoder.layers[0].layer_number - 1,
            experts=slice(first_expert, first_expert + experts_per_rank),
            key_heads=hf.num_key_value_heads // parallel.tensor,
            tied=source.tied,
            delta_net_keys=settings.linear_num_key_heads * settings.linear_key_head_dim,
        )
        self.adapters = list(self._add_adapters(config)) if source.adapted else []
        if SCORE_WEIGHT in source.shapes and self.gpt.post_process:
            self.gpt.score = nn.Linear(hf.hidden_size, 1, bias=False, device=device, dtype=dtype)
            if not source.tied:
                self.gpt.output_layer.requires_grad_(False)
        freezes = config.megatron_cfg.freeze_moe_router and pretrained.num_experts(hf)
        routers = [layer.mlp.router.weight for layer in self.gpt.decoder.layers] if freezes else []
        # A checkpoint holds these, though they are not trained. With an adapter it holds no base weight.
        self.frozen = [router.requires_grad_(False) for router in routers if router.requires_grad]
        if config.fp8:
            for module, parts in self._linear_layers({*fp8_layers(pretrained.skeleton(hf), parallel.tensor).values()}):
                convert_to_fp8(module, parts, device)
        for layer in self.gpt.decoder.layers if config.compile else ():
            layer.forward = torch.compile(layer.forward)

        self.mappings: dict[nn.Parameter, ParameterMap] = {
            parameter: map_parameter(name, parameter.shape, source.shapes, self._position)
            for name, parameter in self.gpt.named_parameters()
        }
        self._numbers = {parameter: number for number, parameter in enumerate(self.mappings)}
        for parameter in self.mappings:
            parameter.data.copy_(self.initial(parameter))

    def initial(self, parameter: nn.Parameter) -> Tensor:
        """Read a parameter's value in the starting model, in float32."""
        mapping = self.mappings[parameter]
        return mapping.join([self._source.read(piece) for piece in mapping.pieces])

    def forward(
        self, call: Any, local: LocalMicrobatch, spec: OutputSpec, tally: Tally | None = None
    ) -> Outputs | Tensor:
        """Outputs on the last pipeline stage, and hidden states on the others. `call` is the model or its wrapper."""
        layout, device = local.layout, self._device
        assert layout.segments is not None and layout.forest is not None
        angles = (upload(layout.positions, device).T * self._frequencies).repeat(1, 2)
        rotation = [(own * self._amplitude).to(self._dtype) for own in (angles.cos(), angles.sin())]
        segments, group = layout.segments.to(device), local.context_group
        recurrences = Recurrences(replace(layout.forest, device=device), self._kernels, group)
        pack = layers.PackedInputs(segments=segments, context=group, rotation=rotation, recurrences=recurrences)
        if self.gpt.config.num_moe_experts:
            pack.routing = Routing.of(layout, self.sequence_group, tally, device)

        def score(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Outputs:
            hidden = collectives.unsplit(hidden_states.squeeze(1), self.sequence_group)
            if spec.names == SCORE:
                return local.merge(scores(hidden[upload(layout.sources, device)], self.gpt.score.weight))
            weight = output_layer.weight if output_weight is None else output_weight
            vocabulary = self._source.config.vocab_size
            head = Head(weight, group=self._tensor_group, vocabulary=vocabulary, kernels=self._kernels)
            return local.merge(head.outputs(hidden, layout.sources, layout.ids, spec))

        tokens = upload(layout.tokens, device)
        embedded = self._embedded(tokens) if self.gpt.pre_process else None
        return call(tokens, None, None, decoder_input=embedded, packed_seq_params=pack, output_processor=score)

    def is_original(self, parameter: nn.Parameter) -> bool:
        """True on just one of the tensor-parallel ranks and pipeline stages that hold copies of this parameter."""
        is_tied_copy = getattr(parameter, "shared", False)
        return (self.mappings[parameter].is_split or self._position.tensor_rank == 0) and not is_tied_copy

    def data_group(self, parameter: nn.Parameter) -> dist.ProcessGroup:
        """The data shards that have the same parameter, and divide its optimizer state."""
        if self.mappings[parameter].is_expert and parallel_state.get_expert_model_parallel_world_size() > 1:
            return parallel_state.get_expert_data_parallel_group()
        return parallel_state.get_data_parallel_group(with_context_parallel=True)

    def owns(self, parameter: nn.Parameter) -> bool:
        """True on exactly one of the ranks that hold this parameter. It rotates, to spread the work of saving."""
        group = self.data_group(parameter)
        return self.is_original(parameter) and group.rank() == self._numbers[parameter] % group.size()

    def gatherer(self, value: Callable[[nn.Parameter], Tensor], dtype: torch.dtype) -> Callable[[str], Tensor]:
        """Make a function that assembles a whole tensor by its transformers name. All ranks must call it alike."""
        holders: dict[str, list[tuple[nn.Parameter, int]]] = {}
        for parameter, mapping in self.mappings.items():
            for number, piece in enumerate(mapping.pieces if self.owns(parameter) else ()):
                holders.setdefault(piece.name, []).append((parameter, number))

        @torch.no_grad()
        def gather(name: str) -> Tensor:
            whole = torch.zeros(self._source.shapes[name], dtype=dtype, device=self._device)
            for parameter, number in holders.get(name, ()):
                mapping = self.mappings[parameter]
                whole[mapping.pieces[number].index] = mapping.split(value(parameter))[number]
            if dist.get_world_size() > 1:
                dist.all_reduce(whole)  # each value comes from one rank, so the sum is exact
            return whole

        return gather

    def _embedded(self, tokens: Tensor) -> Tensor:
        embedded = self.gpt.embedding(tokens, None)  # [rows, 1, hidden]
        if (pad := self._source.config.pad_token_id) is not None:  # transformers gives its lookups no gradient
            is_pad = collectives.split(pad == tokens.T, self.sequence_group)
            embedded = torch.where(is_pad[..., None], embedded.detach(), embedded)
        # Megatron's recomputation skips backward unless a layer's input needs a gradient.
        needs_gradient = torch.is_grad_enabled() and self.gpt.config.recompute_granularity is not None
        return embedded.requires_grad_() if needs_gradient else embedded

    def _add_adapters(self, config: PolicyConfig) -> Iterator[layers.Adapter]:
        self.gpt.requires_grad_(False)
        for module, parts in self._linear_layers({*self._source.adapted}):
            module.adapter = layers.Adapter(module, parts, config.lora.dim)
            module.register_forward_hook(module.adapter.add_to)
            yield module.adapter

    def _linear_layers(self, wanted: Collection[str]) -> Iterator[tuple[Any, Parts]]:
        """This rank's layers that hold any of these transformers layers."""
        shapes, position = self._source.shapes, self._position
        for number, layer in enumerate(self.gpt.decoder.layers):
            for path, rule in LAYER.items():
                names = [position.layer_prefix(number) + part for part in rule.parts]
                if chosen := [part for part, name in enumerate(names) if name in wanted]:
                    ranks, groups = position.tensor_size if rule.axis == 0 else 1, position.groups(rule)
                    rows = [shapes[f"{name}.weight"][0] // ranks for name in names]
                    yield layer.get_submodule(path), Parts(rows, groups, rule.axis == 0, chosen)
