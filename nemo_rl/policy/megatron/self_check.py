"""The Megatron worker's start-up check that its model computes the same logprobs as transformers' model.

It catches a wrong weight mapping, and a config key that the family ignores. No rank could hold a large model twice,
so Megatron and transformers each build a *miniature*: a small part of the model, in float32. The Megatron miniature is
split by tensor, expert and context parallelism as the real model is. Every pipeline stage has all of its layers.
"""

import copy
import re
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch
from nemo_rl.nn import memory, pretrained
from nemo_rl.nn.kernels.table import PLAIN
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.weight_files import whole_box
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.packing.plan import FlopsModel, Packed, plan
from nemo_rl.policy.config import MegatronConfig, PolicyConfig
from nemo_rl.policy.data_shard import DataShard
from nemo_rl.policy.megatron.families import unsupported
from nemo_rl.policy.megatron.mapping import EMBEDDING, HEAD, TensorSlice
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.source import Weights
from nemo_rl.policy.probe import TOLERANCE, probe_batch, without_slow_kernel_warning

# The limits of a miniature.
MAX_VOCABULARY = 1024
MAX_MLP_UNITS_PER_RANK = 256
MAX_WINDOW = 4  # narrow enough for a sliding window to show in the probe's short sequences


class Miniature:
    """Implements `Weights` for a small part of a model.

    It has the first layer of each kind, and only the first token ids, MLP units and experts.
    """

    def __init__(self, source: Weights, parallel: Parallelism) -> None:
        self._source = source
        self.tied = source.tied
        self.adapted: list[str] = []
        config = copy.deepcopy(source.config)
        self._source_layers = [0]  # for each layer, its index in the whole model
        if layer_types := getattr(config, "layer_types", None):
            self._source_layers = sorted({layer_types.index(kind) for kind in layer_types})
            config.layer_types = [layer_types[layer] for layer in self._source_layers]
        config.num_hidden_layers = len(self._source_layers)
        config.tie_word_embeddings = source.tied
        config.vocab_size = min(config.vocab_size, MAX_VOCABULARY)
        config.pad_token_id = None
        config.intermediate_size = min(config.intermediate_size, MAX_MLP_UNITS_PER_RANK * parallel.tensor)
        if getattr(config, "sliding_window", None):
            config.sliding_window = min(config.sliding_window, MAX_WINDOW)
        if num_experts := pretrained.num_experts(config):
            config.num_experts = min(num_experts, lcm(2 * config.num_experts_per_tok, parallel.expert))
        self.config = config
        self.shapes = {name: parameter.shape for name, parameter in pretrained.meta_model(config).named_parameters()}

    def read(self, piece: TensorSlice) -> Tensor:
        name = piece.name
        if match := re.fullmatch(r"model\.layers\.(?P<layer>\d+)\.(?P<path>.+)", name):
            name = f"model.layers.{self._source_layers[int(match['layer'])]}.{match['path']}"
        return self._source.read(TensorSlice(name, piece.index))


def check(source: Weights, config: PolicyConfig, data_shard: DataShard, device: torch.device) -> None:
    """Raise UserError if the logprobs of the two miniatures differ. All ranks must call it, and all raise alike."""
    miniature = Miniature(source, config.parallelism)
    probe = probe_batch(miniature.config.vocab_size)
    actual = _megatron_logprobs(miniature, probe, config, data_shard, device)
    expected = transformers_logprobs(miniature, probe) if dist.get_rank() == 0 else torch.zeros(len(actual))
    expected = upload(expected, device)
    dist.broadcast(expected, 0)
    error = ((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    memory.release(device)
    if not error <= TOLERANCE[torch.float32]:
        reason = f"in a check of its first layers, its logprobs differ from transformers' by a relative {error:.1e}"
        raise unsupported(reason, config.section)


@torch.no_grad()
@without_slow_kernel_warning()
def transformers_logprobs(miniature: Miniature, probe: Batch) -> Tensor:
    """The probe's logprobs from transformers' plain forward, on the host, one sequence at a time."""
    with no_init_weights():
        model: Any = AutoModelForCausalLM.from_config(
            copy.deepcopy(miniature.config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        ).eval()
    for name, parameter in model.named_parameters():
        source_name = EMBEDDING if name == HEAD and miniature.tied else name
        parameter.copy_(miniature.read(TensorSlice(source_name, whole_box(parameter.shape))))
    logprobs = []
    for tokens in probe.tokens.split(probe.offsets.diff().tolist()):
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        logprobs.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
    return torch.cat(logprobs)


@torch.no_grad()
def _megatron_logprobs(
    miniature: Miniature, probe: Batch, config: PolicyConfig, data_shard: DataShard, device: torch.device
) -> Tensor:
    """The probe's logprobs from Megatron's model, with all sequences in one pack."""
    one_stage = MegatronConfig(**{field: value for field, value in config.megatron_cfg if "pipeline" not in field})
    config = config.model_copy(update={"megatron_cfg": one_stage, "fp8": False, "compile": False})
    model = MegatronModel(miniature, config, torch.float32, device, PLAIN)

    parallel = config.parallelism
    alignment = parallel.alignment * parallel.context
    modes = {parallel.context: Packed(budget=len(probe.tokens) * alignment, alignment=alignment)}
    [microbatch] = plan(probe, modes, FlopsModel(), parallel.context).shards[0]
    local = data_shard.localise(probe.select(microbatch.sequences), microbatch)
    outputs: Any = model.forward(model.chunks[0], local, OutputSpec())
    in_probe_order = probe.target_indices(microbatch.sequences).argsort()
    return outputs["logprobs"][upload(in_probe_order, device)]
