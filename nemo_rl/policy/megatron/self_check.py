"""The start-up check that Megatron's model, as it is built and mapped here, computes what transformers' does.

No rank could hold a large model, so both are built as a miniature of it, in float32. It is split by tensors,
experts and context as the run is. Every pipeline stage has all of it.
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
from nemo_rl.policy.megatron.mapping import EMBEDDING, HEAD, TensorSlice, refusal
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.source import Weights
from nemo_rl.policy.probe import TOLERANCE, probe_batch, without_kernel_advice

VOCABULARY, UNITS_PER_RANK, WINDOW = 1024, 256, 4


class Miniature:
    """The first layer of each kind, with the first of the model's tokens, MLP units and experts.

    Its window is narrow enough to show in the probe.
    """

    def __init__(self, source: Weights, parallel: Parallelism) -> None:
        self._source, self.tied = source, source.tied
        self.adapted: list[str] = []
        hf = self.config = copy.deepcopy(source.config)
        kinds = getattr(hf, "layer_types", None) or [None]
        self._layers = sorted({kinds.index(kind) for kind in kinds})
        hf.num_hidden_layers, hf.tie_word_embeddings = len(self._layers), source.tied
        if kinds[0]:
            hf.layer_types = [kinds[layer] for layer in self._layers]
        hf.vocab_size, hf.pad_token_id = min(hf.vocab_size, VOCABULARY), None
        hf.intermediate_size = min(hf.intermediate_size, UNITS_PER_RANK * parallel.tensor)
        if getattr(hf, "sliding_window", None):
            hf.sliding_window = min(hf.sliding_window, WINDOW)
        if experts := pretrained.num_experts(hf):
            hf.num_experts = min(experts, lcm(2 * hf.num_experts_per_tok, parallel.expert))
        self.shapes = {name: own.shape for name, own in pretrained.meta_model(hf).named_parameters()}

    def read(self, piece: TensorSlice) -> Tensor:
        name = re.sub(r"(?<=^model\.layers\.)\d+", lambda layer: str(self._layers[int(layer[0])]), piece.name)
        return self._source.read(TensorSlice(name, piece.index))


def check(source: Weights, config: PolicyConfig, data_shard: DataShard, device: torch.device) -> None:
    """All ranks must call it, and all raise alike."""
    miniature = Miniature(source, config.parallelism)
    probe = probe_batch(miniature.config.vocab_size)
    ours = _packed_logprobs(miniature, probe, config, data_shard, device)
    expected = upload(own_logprobs(miniature, probe) if dist.get_rank() == 0 else torch.zeros(len(ours)), device)
    dist.broadcast(expected, 0)
    error = ((ours - expected).norm() / expected.norm()).nan_to_num(torch.inf)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    memory.release(device)
    if not error <= TOLERANCE[torch.float32]:
        raise refusal(
            f"in a check of its first layers, its logprobs differ from transformers' by a relative {error:.1e}"
        )


@torch.no_grad()
@without_kernel_advice()
def own_logprobs(miniature: Miniature, probe: Batch) -> Tensor:
    """From transformers' plain forward, on the host, one sequence at a time."""
    with no_init_weights():
        model: Any = AutoModelForCausalLM.from_config(
            copy.deepcopy(miniature.config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        ).eval()
    for name, parameter in model.named_parameters():
        whole = whole_box(parameter.shape)
        parameter.copy_(miniature.read(TensorSlice(EMBEDDING if name == HEAD and miniature.tied else name, whole)))
    results = []
    for tokens in probe.tokens.split(probe.offsets.diff().tolist()):
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        results.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
    return torch.cat(results)


@torch.no_grad()
def _packed_logprobs(
    miniature: Miniature, probe: Batch, config: PolicyConfig, data_shard: DataShard, device: torch.device
) -> Tensor:
    one_stage = MegatronConfig(**{key: own for key, own in config.megatron_cfg if "pipeline" not in key})
    config = config.model_copy(update={"megatron_cfg": one_stage, "fp8": False, "compile": False})
    model, parallel = MegatronModel(miniature, config, torch.float32, device, PLAIN), config.parallelism
    multiple = parallel.alignment * parallel.context
    modes = {parallel.context: Packed(len(probe.tokens) * multiple, multiple)}
    [microbatch] = plan(probe, modes, FlopsModel(), parallel.context).shards[0]
    local = data_shard.localise(probe.select(microbatch.sequences), microbatch)
    outputs: Any = model.forward(model.chunks[0], local, OutputSpec())
    return outputs["logprobs"][upload(probe.target_indices(microbatch.sequences).argsort(), device)]
