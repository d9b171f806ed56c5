"""A *miniature*: a small part of a model, in float32, that the Megatron worker's self-checks can build twice.

Megatron's copy is split by tensor, expert and context parallelism as the real model is. Every pipeline stage has all of
its layers. transformers' copy is on one rank, with its language model on the host.
"""

import copy
import re
from dataclasses import replace
from math import lcm
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch
from nemo_rl.nn import pretrained
from nemo_rl.nn.kernels.table import PLAIN
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.towers import renamer, tower_weights
from nemo_rl.nn.weight_files import whole_box
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.packing.plan import FlopsModel, Packed, plan
from nemo_rl.policy.config import MegatronConfig, PolicyConfig
from nemo_rl.policy.data_shard import DataShard
from nemo_rl.policy.megatron.mapping import HEAD, TensorSlice, embedding_name
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.source import Weights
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
        self.body = source.body
        self.tied = source.tied
        self.adapted: list[str] = []
        self.model_config = copy.deepcopy(source.model_config)
        self.config = config = self.model_config.get_text_config()
        self._source_layers = list(range(min(first_layers, config.num_hidden_layers)))  # their indices in the model
        if layer_types := getattr(config, "layer_types", None):
            self._source_layers = sorted({*self._source_layers, *(layer_types.index(kind) for kind in layer_types)})
            config.layer_types = [layer_types[layer] for layer in self._source_layers]
        config.num_hidden_layers = len(self._source_layers)
        config.tie_word_embeddings = self.model_config.tie_word_embeddings = source.tied
        config.vocab_size = min(config.vocab_size, MAX_VOCABULARY)
        config.pad_token_id = None
        config.intermediate_size = min(config.intermediate_size, MAX_MLP_UNITS_PER_RANK * parallel.tensor)
        if getattr(config, "sliding_window", None):
            config.sliding_window = min(config.sliding_window, MAX_WINDOW)
        if num_experts := pretrained.num_experts(config):
            config.num_experts = min(num_experts, lcm(2 * config.num_experts_per_tok, parallel.expert))
        self._meta_model = pretrained.meta_model(self.model_config)
        in_towers = tower_weights(self._meta_model)
        parameters = self._meta_model.named_parameters()
        self.shapes = {name: parameter.shape for name, parameter in parameters if name not in in_towers}

    def read(self, piece: TensorSlice) -> Tensor:
        name = piece.name
        if match := re.fullmatch(rf"{re.escape(self.body)}layers\.(?P<layer>\d+)\.(?P<path>.+)", name):
            name = f"{self.body}layers.{self._source_layers[int(match['layer'])]}.{match['path']}"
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
        for name in dict.fromkeys([*self.shapes, HEAD]):
            parameter = model.get_parameter(rename(name))
            source_name = embedding_name(self.body) if name == HEAD and self.tied else name
            parameter.copy_(self.read(TensorSlice(source_name, whole_box(parameter.shape))))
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
