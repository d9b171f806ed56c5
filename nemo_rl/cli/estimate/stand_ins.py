"""Stand-ins for the parts of our workers that need the values of tensors, which the simulated GPU does not have.

They replace the reading of weights, the checks and timings at a worker's start, and the routing of tokens to experts.
"""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.compat.megatron_import import import_megatron
from nemo_rl.compat.simulated_gpu import patch
from nemo_rl.nn import pretrained, vision_tower
from nemo_rl.nn.kernels import table
from nemo_rl.nn.weight_files import Box, shape_of
from nemo_rl.policy import worker
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor import expert_parallel, loader, self_check


class EmptySource:
    """Stands in for `WeightSource`. It reads only the model's config, so the weights need not be on this machine."""

    def __init__(self, name: str, whole: bool = False, section: str = "policy") -> None:
        self.model = pretrained.meta_model(pretrained.load_config(name), whole)
        self._shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        for module in self.model.modules():
            for buffer_name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, buffer_name, torch.zeros(buffer.shape, dtype=buffer.dtype))

    def read(self, name: str, box: Box) -> Tensor:
        return torch.empty(shape_of(box))

    def whole(self, name: str) -> Tensor:
        return torch.empty(self._shapes[name])

    def fingerprint(self) -> str:
        return ""


def install_stand_ins(config: PolicyConfig) -> None:
    """Patch our modules for the rest of this process. Call it inside `simulated_gpu`, before building the worker."""
    from nemo_rl.compat.simulated_gpu.device import skip_strided_shard_search  # which imports Triton

    patch(loader, "WeightSource", EmptySource)
    patch(loader, "initial_score", _zero_score_head)
    patch(vision_tower, "WeightSource", EmptySource)
    patch(vision_tower, "use_cpu_layers", lambda _: None)  # `tower.py` measures on the host what a GPU would run
    patch(vision_tower.VisionTower, "load_weights", _load_without_fingerprint)
    # Every kernel passes its check.
    patch(table, "fused_faults", lambda *_: {})
    patch(table, "attention_fault", lambda *_: None)
    patch(table, "recurrent_fault", lambda *_: None)
    # With this batch the self-check makes fewer passes, which are as large as the real ones.
    patch(self_check, "probe_batch", lambda _: Batch.from_sequences([[0] * 16], [[True] * 16]))
    patch(worker, "matmul_rate", lambda *_: 1.0)
    patch(expert_parallel, "rows_by_rank", _even_rows_by_rank)
    if config.parallelism.tensor == config.parallelism.expert == 1:
        skip_strided_shard_search()
    if config.megatron_cfg.enabled:
        _install_megatron_stand_ins()


def _install_megatron_stand_ins() -> None:
    import_megatron()
    from nemo_rl.policy.megatron import self_check as megatron_self_check
    from nemo_rl.policy.megatron import source
    from nemo_rl.policy.megatron.layers import dispatch

    patch(source, "WeightSource", EmptySource)
    patch(source, "initial_score", _zero_score_head)
    patch(dispatch, "counts_on_host", _even_counts)
    # The real `transformers_logprobs` runs on the CPU, so leaving it out changes no count.
    patch(megatron_self_check, "transformers_logprobs", lambda _, probe: torch.zeros(probe.num_targets))


def _load_without_fingerprint(tower: vision_tower.VisionTower, weights: vision_tower.NamedTensors) -> None:
    for name, tensor in weights:
        tower.parameters[name].data = tensor.detach().to(tower.device, tower.dtype)


def _zero_score_head(model_name: str, seed: int | None, section: str = "policy") -> Tensor:
    model = pretrained.meta_model(pretrained.load_config(model_name))
    return torch.zeros(1, model.get_output_embeddings().in_features)


def _even_counts(counts: Tensor, rows_of_this_rank: int) -> Tensor:
    """Each rank's rows for each expert, if all ranks have as many rows as this one, and spread them evenly."""
    torch.cuda.synchronize()  # the real `counts_on_host` waits for the router's counts
    experts = counts.shape[-1]
    return ((rows_of_this_rank + torch.arange(experts)) // experts).expand(counts.shape).contiguous()


def _even_rows_by_rank(leaving: Tensor, arriving: Tensor, ranks: int, total: int) -> list[list[int]]:
    """The rows that this rank sends to each rank, and those that it receives, if tokens spread evenly over experts."""
    torch.cuda.synchronize()  # the real `rows_by_rank` waits for the router's counts
    rows = [(total + rank) // ranks for rank in range(ranks)]
    return [rows, rows]
