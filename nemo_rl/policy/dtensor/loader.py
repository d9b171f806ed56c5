"""Making a rank's part of a pretrained model. It reads only the slices that it keeps."""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.nn import lora, memory, pretrained
from nemo_rl.nn.experts import enable_router_replay, group_experts
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.reward_head import SCORE_WEIGHT, add_score_head, initial_score
from nemo_rl.nn.weight_files import Box
from nemo_rl.nn.weight_source import WeightSource
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.fp8 import convert_to_fp8
from nemo_rl.policy.dtensor.fusing import fuse
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.sharding import layers_of, local_part, sharded_scorer

# A lone rank keeps a copy of the trained weights through a pass. It may take this share of the memory.
COPY_SHARE = 1 / 16
FEWEST_LAYERS = 2


class PretrainedLoader:
    def __init__(self, policy: PolicyConfig, device: torch.device, seed: int) -> None:
        self.policy, self.device, self._seed = policy, device, seed
        self.model_config, self._source = pretrained.load_config(policy.model_name), WeightSource(policy.model_name)
        self.fingerprint = self._source.fingerprint

    def load(
        self,
        dtype: torch.dtype,
        trainable: bool,
        split: bool = True,
        fp8: bool = True,
        kernels: Kernels = PLAIN,
        cut: bool = False,
    ) -> PackedModel:
        """Make a copy that computes in `dtype`, with float32 master weights for whatever is trained.

        Tensor and expert parallelism and FP8, if the config has them, can be left out, and with `cut` most layers. The
        copy stays in eval mode: dropout would make the gradient depend on the layout.
        """
        model, parallel = self._skeleton(cut), self.policy.parallelism
        is_alone = self._does_without_fsdp(model, dtype, trainable)
        _allocate(model, dtype, trainable, self.device if is_alone else torch.device("meta"))
        if fp8 and parallel.fp8:
            convert_to_fp8(model, parallel.tensor, self.device)
        if kernels.are_fused and not self.policy.compile:  # the compiler fuses the layers itself
            fuse(model, kernels)
        group_experts(model)
        if self.policy.router_replay.enabled:
            enable_router_replay(model)
        buffers = {module: dict(module.named_buffers(recurse=False)) for module in model.modules()}
        if is_alone:
            on_cpu_layers = self.device.type == "cpu" and dtype == torch.float32 and not self.policy.compile
            packed_model = PackedModel(model, self.device, kernels=kernels, cast_to=dtype, on_cpu_layers=on_cpu_layers)
        else:
            packed_model = sharded_scorer(model, self.policy, dtype, self.device, kernels, split)
        for module, own in buffers.items():  # FSDP moves only parameters to the GPU and back
            module._buffers |= {name: buffer.to(self.device) for name, buffer in own.items()}
        for name, parameter in model.named_parameters():
            values, box = local_part(parameter.detach())
            values.copy_(self._initial(name, parameter.shape, box))
        return packed_model.eval()

    def _skeleton(self, cut: bool) -> Any:
        model, loaded = pretrained.meta_model(self.model_config), self._source.model
        # Its ties are those of the files, which overrule the config's.
        copies = {
            own: nn.Parameter(torch.empty_like(own, device="meta"), own.requires_grad) for own in loaded.parameters()
        }
        for name, own in chain(
            loaded.named_parameters(remove_duplicate=False), loaded.named_buffers(remove_duplicate=False)
        ):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copies[own] if own in copies else own.clone())
        if cut:
            keep_first_layers(model)
        if self.policy.lora.enabled:
            with torch.device("meta"):
                lora.with_adapter(model, self.policy.lora)
        if self.policy.has_score_head:
            add_score_head(model)
        return model

    def _initial(self, name: str, shape: torch.Size, box: Box) -> Tensor:
        if name.endswith(lora.FACTORS):
            return lora.initial_factor(name, shape, self.policy.lora, self._seed)[box]
        if name == SCORE_WEIGHT:
            return initial_score(self.policy.model_name, self._seed)[box]
        return self._source.read(lora.base_name(name), box)

    def _does_without_fsdp(self, model: nn.Module, dtype: torch.dtype, trainable: bool) -> bool:
        if dist.get_world_size() > 1 or self.policy.dtensor_cfg.cpu_offload:
            return False
        copied = sum(own.numel() for own in model.parameters() if own.requires_grad and dtype != torch.float32)
        return not trainable or copied * dtype.itemsize <= COPY_SHARE * memory.total_bytes(self.device)


def keep_first_layers(model: Any) -> None:
    """Drop the layers after the first of each kind. Later ones may read what earlier ones compute, or their number."""
    layers, settings = layers_of(model), vars(model.config.get_text_config()).values()
    by_layer = [own for own in settings if isinstance(own, list | tuple) and len(own) == len(layers)]
    kinds = [
        (
            [own[number] for own in by_layer],
            [type(module) for module in layer.modules()],
            [(name, own.shape) for name, own in layer.named_parameters()],
        )
        for number, layer in enumerate(layers)
    ]
    for stack in [own for own in model.modules() if isinstance(own, nn.ModuleList) and layers and list(own) == layers]:
        del stack[max(FEWEST_LAYERS, 1 + max(map(kinds.index, kinds))) :]


def _allocate(model: nn.Module, dtype: torch.dtype, trainable: bool, device: torch.device) -> None:
    """Give the model empty parameters: what is trained in float32, and all others in `dtype`. Ties are kept."""
    made = {}
    for own in model.parameters():
        trained = trainable and own.requires_grad
        made[own] = nn.Parameter(
            torch.empty(own.shape, dtype=torch.float32 if trained else dtype, device=device), trained
        )
    for module in model.modules():
        module._parameters |= {name: made[own] for name, own in module._parameters.items() if own is not None}
