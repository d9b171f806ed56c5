"""What a simulated worker gets in place of values: a model's weights, its routing, and its neighbours' shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import _sharding_prop

from nemo_rl.batch import Batch
from nemo_rl.nn import pretrained
from nemo_rl.nn.kernels import table
from nemo_rl.nn.weight_files import Box, shape_of
from nemo_rl.policy import protocol
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor import expert_parallel, loader, self_check
from nemo_rl.policy.megatron.importing import import_megatron


def stand_in(config: PolicyConfig, tokens: Callable[[], int]) -> None:
    """Change this process for good. `tokens` gives those that this rank has of each microbatch in the pass."""
    vars(loader)["WeightSource"] = EmptySource
    vars(table).update(fused_faults=lambda *_: {}, attention_fault=lambda *_: None, recurrent_fault=lambda *_: None)
    # Fewer passes, as large.
    vars(self_check)["probe_batch"] = lambda _: Batch.from_sequences([[0] * 16], [[True] * 16])
    vars(loader)["initial_score"] = lambda name, _: torch.zeros(1, _head_width(name))
    vars(protocol)["matmul_rate"] = lambda *_: 1.0
    vars(expert_parallel)["rows_by_rank"] = _exchange_evenly
    # Then no shard is strided, and looking takes time quadratic in the parameters.
    if config.parallelism.tensor == config.parallelism.expert == 1:
        vars(_sharding_prop)["_propagate_use_strided_shard_flag"] = lambda *_: None
    if config.megatron_cfg.enabled:
        _stand_in_for_megatron(config, tokens)


def _head_width(name: str) -> int:
    return pretrained.meta_model(pretrained.load_config(name)).get_output_embeddings().in_features


class EmptySource:
    """As `WeightSource`, from a config alone."""

    def __init__(self, name: str) -> None:
        self.model = pretrained.meta_model(pretrained.load_config(name))
        for module in self.model.modules():
            for key, own in module.named_buffers(recurse=False):
                module._buffers[key] = torch.zeros(own.shape, dtype=own.dtype)

    def read(self, name: str, box: Box) -> Tensor:
        return torch.empty(shape_of(box))

    def fingerprint(self) -> str:
        return ""


def _exchange_evenly(leaving: Tensor, arriving: Tensor, ranks: int, total: int) -> list[list[int]]:
    torch.cuda.synchronize()
    return [[(total + rank) // ranks for rank in range(ranks)]] * 2


def _stand_in_for_megatron(config: PolicyConfig, tokens: Callable[[], int]) -> None:
    import_megatron()
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    from nemo_rl.policy.megatron import self_check as megatron_check
    from nemo_rl.policy.megatron import source

    def shapes(stage: Any, *_: Any) -> tuple[list[int], list[int]]:
        torch.cuda.synchronize()
        parallel = config.parallelism
        shape = [tokens() // (parallel.tensor if parallel.sequence else 1), 1, stage.config.hidden_size]
        return shape, shape

    vars(source)["WeightSource"] = EmptySource
    vars(megatron_check)["own_logprobs"] = lambda _, probe: torch.zeros(probe.num_targets)  # which uses no GPU
    for owner, name, value in (
        (P2PCommunicator, "_communicate_shapes", shapes),
        (MoEAlltoAllTokenDispatcher, "_maybe_dtoh_and_synchronize", _route_evenly),
    ):
        setattr(owner, name, value)


def _route_evenly(dispatcher: Any, point: str, tokens_per_expert: Tensor) -> Tensor:
    """Where Megatron would read the router's counts, every expert gets as many tokens as can be from every rank."""
    if point == dispatcher.cuda_sync_point:
        torch.cuda.synchronize()
    if point != dispatcher.cuda_dtoh_point:
        return tokens_per_expert
    ranks, tensor, experts = dispatcher.ep_size, dispatcher.tp_size, dispatcher.num_experts
    counts = (dispatcher.num_out_tokens + torch.arange(experts)) // experts  # what a rank sends to each expert
    by_rank = counts.view(ranks, -1)
    own = by_rank[-1].expand(tensor * ranks, -1)
    dispatcher.input_splits, dispatcher.output_splits = by_rank.sum(1).numpy(), own[:ranks].sum(1).numpy()
    dispatcher.output_splits_tp, dispatcher.num_global_tokens_per_local_expert = (
        own.sum(1)[:tensor].numpy() * ranks,
        own,
    )
    return own.sum(0)
