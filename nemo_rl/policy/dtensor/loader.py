"""Building a rank's shard of a pretrained model, for the DTensor worker. It reads only the slices that it keeps."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.compat.torch_modules import parameter_slots
from nemo_rl.nn import lora, memory, pretrained
from nemo_rl.nn.experts import enable_router_replay, group_experts
from nemo_rl.nn.fp8 import fp8_layers, fp8_recipe
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.pretrained import SCORE_WEIGHT
from nemo_rl.nn.reward_head import add_score_head, initial_score
from nemo_rl.nn.towers import unfreeze_vision_tower
from nemo_rl.nn.weight_files import Box
from nemo_rl.nn.weight_source import WeightSource
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.fusing import fuse
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.sharding import layers_of, local_part, shard_model

# Without FSDP, a lone rank keeps a copy of the trained weights in the compute dtype through a pass. The copy may take
# this share of the device's memory; a larger model uses FSDP.
CAST_COPY_SHARE = 1 / 16
MIN_KEPT_LAYERS = 2  # the fewest layers that `keep_first_layers` leaves


class PretrainedLoader:
    """Makes copies of the starting model: the one to train, the reference, and small ones for the self-check.

    Attributes:
        config: the model's config section.
        model_config: its transformers config.
    """

    def __init__(self, config: PolicyConfig, device: torch.device, seed: int, reads_pixels: bool = False) -> None:
        """Open the model's files. `seed` initialises a LoRA adapter and a scalar head.

        With `reads_pixels`, the copies run their towers themselves, as the self-check's plain forward needs.
        """
        self._reads_pixels = reads_pixels
        self._whole = reads_pixels or config.train_vision_tower  # some families otherwise leave their towers out
        self.config = config
        self.model_config = pretrained.load_config(config.model_name, section=config.section)
        self._source = WeightSource(config.model_name, self._whole, section=config.section)
        self._device = device
        self._seed = seed

    def reading_pixels(self) -> "PretrainedLoader":
        """The same loader with `reads_pixels`."""
        return PretrainedLoader(self.config, self._device, self._seed, reads_pixels=True)

    def fingerprint(self) -> str:
        """A hash by which a resumed run recognises the starting weights."""
        return self._source.fingerprint()

    def load(
        self,
        dtype: torch.dtype,
        *,
        trainable: bool,
        kernels: Kernels = PLAIN,
        model_parallel: bool = True,
        fp8: bool = True,
        first_layers_only: bool = False,
    ) -> PackedModel:
        """Build a copy of the model, which all ranks must do together.

        The copy stays in eval mode, because dropout would make the gradient depend on the layout.

        Args:
            dtype: the compute dtype.
            trainable: keep float32 master weights of whatever the config trains. Otherwise all weights are frozen.
            kernels: the kernels to compute with.
            model_parallel: apply tensor and expert parallelism, if the config has them.
            fp8: apply FP8, if the config has it.
            first_layers_only: drop most layers, as `keep_first_layers` does.
        """
        config = self.config
        model = self._meta_model(first_layers_only)
        needs_fsdp = self._needs_fsdp(model, dtype, trainable)
        _allocate_parameters(model, dtype, trainable, torch.device("meta") if needs_fsdp else self._device)
        if fp8 and config.fp8:
            self._convert_to_fp8(model)
        if kernels.are_fused and not config.compile:  # the compiler fuses the layers itself
            fuse(model, kernels)
        group_experts(model)
        if config.router_replay.enabled:
            enable_router_replay(model)

        buffers = dict(model.named_buffers(remove_duplicate=False))  # sharding replaces them by empty ones
        if needs_fsdp:
            packed_model = shard_model(model, config, dtype, self._device, kernels, model_parallel, self._reads_pixels)
        else:
            on_cpu_layers = self._device.type == "cpu" and dtype == torch.float32 and not config.compile
            packed_model = PackedModel(model, self._device, kernels=kernels, cast_to=dtype, on_cpu_layers=on_cpu_layers)
        for name, buffer in buffers.items():  # they stay on the device: with CPU offload, FSDP moves only parameters
            _set_tensor(model, name, buffer.to(self._device))
        for name, parameter in model.named_parameters():
            shard, box = local_part(parameter.detach())
            shard.copy_(self._starting_values(name, parameter.shape, box))
        return packed_model.eval()

    def _meta_model(self, first_layers_only: bool) -> Any:
        """The model with its adapter and head. Its parameters are on the meta device, and its buffers have values."""
        model = pretrained.meta_model(self.model_config, self._whole)
        # Take the parameters from the source, since the model's files overrule its config on which weights are tied.
        source_model = self._source.model
        copies = {
            parameter: nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            for parameter in source_model.parameters()
        }
        for name, parameter in source_model.named_parameters(remove_duplicate=False):
            _set_tensor(model, name, copies[parameter])
        for name, buffer in source_model.named_buffers(remove_duplicate=False):
            _set_tensor(model, name, buffer.clone())
        if self.config.train_vision_tower:
            unfreeze_vision_tower(model)
        if first_layers_only:
            keep_first_layers(model)
        # A new adapter adds zero, and its layers may have other names in the class with towers.
        if self.config.lora.enabled and not self._reads_pixels:
            with torch.device("meta"):
                lora.with_adapter(model, self.config.lora, section=self.config.section)
        if self.config.has_score_head:
            add_score_head(model)
        return model

    def _convert_to_fp8(self, model: nn.Module) -> None:
        """Run the matrix products of the suitable linear layers in FP8, through torchao."""
        recipe = fp8_recipe(self._device, self.config.section)
        layers = fp8_layers(model, self.config.parallelism.tensor, self.config.section)
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda module, _: module in layers, config=recipe)

    def _starting_values(self, name: str, shape: torch.Size, box: Box) -> Tensor:
        if lora.is_factor(name):
            return lora.initial_factor(lora.base_name(name), shape, self.config.lora, self._seed)[box]
        if name == SCORE_WEIGHT:
            seed = None if self.config.scalar_output == "value" else self._seed
            return initial_score(self.config.model_name, seed, section=self.config.section)[box]
        return self._source.read(lora.base_name(name), box)

    def _needs_fsdp(self, model: nn.Module, dtype: torch.dtype, trainable: bool) -> bool:
        """Whether to wrap the model in FSDP.

        A lone rank is faster without it, unless it offloads or a cast copy of its weights would be too large.
        """
        if dist.get_world_size() > 1 or self.config.dtensor_cfg.cpu_offload:
            return True
        if not trainable or dtype == torch.float32:
            return False
        num_trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        return num_trained * dtype.itemsize > CAST_COPY_SHARE * memory.total_bytes(self._device)


def keep_first_layers(model: Any) -> None:
    """Drop the decoder layers after the point where every kind of layer has appeared, in place.

    No layer before that point is dropped, because a layer may depend on its index or on what earlier layers compute.
    """
    layers = layers_of(model)
    if not layers:
        return
    settings = vars(model.config.get_text_config()).values()
    per_layer_settings = [value for value in settings if isinstance(value, list | tuple) and len(value) == len(layers)]
    kinds = []
    for index, layer in enumerate(layers):
        layer_settings = [values[index] for values in per_layer_settings]
        module_types = [type(module) for module in layer.modules()]
        shapes = [(name, parameter.shape) for name, parameter in layer.named_parameters()]
        kinds.append((layer_settings, module_types, shapes))
    last_new_kind = max(kinds.index(kind) for kind in kinds)
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList) and list(module) == layers:
            del module[max(MIN_KEPT_LAYERS, last_new_kind + 1) :]


def _allocate_parameters(model: nn.Module, dtype: torch.dtype, trainable: bool, device: torch.device) -> None:
    """Give the model empty parameters: the trained ones in float32, and all others in `dtype`. Ties are kept."""
    allocated = {}
    for parameter in model.parameters():
        is_trained = trainable and parameter.requires_grad
        values = torch.empty(parameter.shape, dtype=torch.float32 if is_trained else dtype, device=device)
        allocated[parameter] = nn.Parameter(values, requires_grad=is_trained)
    for module, name, parameter in parameter_slots(model):
        setattr(module, name, allocated[parameter])


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the parameter or buffer that has this dotted name."""
    module_path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_path), attribute, tensor)
