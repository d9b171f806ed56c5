"""A *miniature*: a small part of a model, in float32, that the Megatron worker's self-checks can build twice.

Megatron's copy is split by tensor, expert and context parallelism as the real model is. Every pipeline stage has all of
its layers. transformers' copy is on one rank, with its language model on the host.
"""

import copy
from dataclasses import replace
from math import ceil, lcm
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.kernels.table import PLAIN
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.towers import renamer
from nemo_rl.nn.weight_files import whole_box
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.packing.plan import FlopsModel, Packed, plan, round_up
from nemo_rl.policy.config import MegatronConfig, PolicyConfig
from nemo_rl.policy.data_shard import DataShard
from nemo_rl.policy.megatron.families import family_of
from nemo_rl.policy.megatron.mapping import TensorSlice
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.names import HEAD, TensorNames
from nemo_rl.policy.megatron.weights import Weights, language_model_tensors
from nemo_rl.policy.pass_images import PassImages

# The limits of a miniature.
MAX_VOCABULARY = 1024
MAX_MLP_UNITS_PER_RANK = 256
MAX_WINDOW = 4  # narrow enough for a sliding window to show in the probe's short sequences


class Miniature:
    """Implements `Weights` for a small part of a model.

    It has the `first_layers`, the first layer of each kind, and only the first token ids, MLP units and experts. Both
    copies read any other token id modulo their vocabulary's size.
    """

    def __init__(self, source: Weights, parallel: Parallelism, first_layers: int = 1) -> None:
        self._source = source
        self.tied = source.tied
        self.padding_id: int | None = None
        self.adapted: list[str] = []
        self.model_config = copy.deepcopy(source.model_config)
        self.config = config = self.model_config.get_text_config()
        first = range(min(first_layers, config.num_hidden_layers))
        self._source_layers = sorted({*first, *_first_layer_of_each_kind(source)})  # their indices in the model
        family_of(config).keep_layers(self._source_layers)
        config.tie_word_embeddings = self.model_config.tie_word_embeddings = source.tied
        config.vocab_size = min(config.vocab_size, MAX_VOCABULARY)
        config.pad_token_id = None
        max_units = MAX_MLP_UNITS_PER_RANK * lcm(parallel.tensor, parallel.expert_tensor)
        for key, value in list(vars(config).items()):
            if key.endswith("intermediate_size") and value:
                setattr(config, key, min(value, max_units))
        if getattr(config, "sliding_window", None):
            config.sliding_window = min(config.sliding_window, MAX_WINDOW)
        if source.names.expert_layers:
            _keep_few_experts(config, parallel.expert)
        self._meta_model = pretrained.meta_model(self.model_config)
        self.names = TensorNames.of(self._meta_model)
        self.shapes, self.buffers = language_model_tensors(self._meta_model)

    def read(self, piece: TensorSlice) -> Tensor:
        name = piece.name
        layer = self.names.layer_of(name)
        if layer is not None:
            prefix = self.names.layer_prefix(self._source_layers[layer])
            name = prefix + name.removeprefix(self.names.layer_prefix(layer))
        return self._source.read(TensorSlice(name, piece.index))

    @torch.no_grad()
    def transformers_model(self, whole: bool = False) -> Any:
        """Build transformers' copy on the host. The parameters of any towers are left without values.

        With `whole`, it has towers even where the family's causal LM class leaves them out.
        """
        class_name = "AutoModelForImageTextToText" if whole else pretrained.auto_class_name(self.model_config)
        with no_init_weights():
            model = getattr(transformers, class_name).from_config(
                copy.deepcopy(self.model_config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        rename = renamer(self._meta_model, model)
        for name in dict.fromkeys([*self.shapes, *self.buffers, HEAD]):
            tensor = model.get_parameter_or_buffer(rename(name))
            source_name = self.names.embedding if name == HEAD and self.tied else name
            tensor.copy_(self.read(TensorSlice(source_name, whole_box(tensor.shape))))
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] % self.config.vocab_size)
        return model.eval()

    @torch.no_grad()
    def megatron_logprobs(
        self,
        probe: Batch,
        config: PolicyConfig,
        data_shard: DataShard,
        device: torch.device,
        images: PassImages | None = None,
    ) -> Tensor:
        """Build Megatron's copy, and compute the probe's logprobs in one pack. All ranks must call it."""
        one_stage = MegatronConfig(**{field: value for field, value in config.megatron_cfg if "pipeline" not in field})
        config = config.model_copy(update={"megatron_cfg": one_stage, "fp8": False, "compile": False})
        model = MegatronModel(self, config, torch.float32, device, PLAIN)

        parallel = config.parallelism
        alignment = parallel.alignment * parallel.context
        modes = {parallel.context: Packed(budget=len(probe.tokens) * alignment, alignment=alignment)}
        [microbatch] = plan(probe, modes, FlopsModel(), parallel.context).shards[0]
        local = data_shard.localise(probe.select(microbatch.sequences), microbatch)
        vocabulary = self.config.vocab_size
        layout = replace(local.layout, tokens=local.layout.tokens % vocabulary, ids=local.layout.ids % vocabulary)
        outputs: Any = model.forward(model.chunks[0], replace(local, layout=layout), OutputSpec(), images=images)
        in_probe_order = probe.target_indices(microbatch.sequences).argsort()
        return outputs["logprobs"][upload(in_probe_order, device)]


def _first_layer_of_each_kind(source: Weights) -> list[int]:
    """Two layers are of one kind if they have the same tensors, and the same entry in any `layer_types`."""
    num_layers = source.config.num_hidden_layers
    layer_types = getattr(source.config, "layer_types", None) or [None] * num_layers
    kinds: list[set[object]] = [{layer_type} for layer_type in layer_types]
    for name in source.shapes:
        layer = source.names.layer_of(name)
        if layer is not None and not lora.is_factor(name):
            kinds[layer].add(name.removeprefix(source.names.layer_prefix(layer)))
    return [layer for layer in range(num_layers) if kinds.index(kinds[layer]) == layer]


def _keep_few_experts(config: Any, expert_ranks: int) -> None:
    """Keep enough experts that a token chooses half of those in its router's chosen groups, and a rank has one."""
    groups = getattr(config, "n_group", 1)
    group_size = max(2, ceil(2 * config.num_experts_per_tok / getattr(config, "topk_group", 1)))
    count = min(pretrained.num_experts(config), round_up(groups * group_size, lcm(groups, expert_ranks)))
    for key in pretrained.EXPERT_COUNT_KEYS:
        if hasattr(config, key):
            setattr(config, key, count)
