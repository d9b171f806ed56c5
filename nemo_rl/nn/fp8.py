"""Which linear maps run in FP8, and by which of torchao's recipes. Both workers follow this."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nemo_rl.base.imports import reveal
from nemo_rl.errors import UserError
from nemo_rl.nn.towers import towers
from nemo_rl.packing.parallelism import FP8_ROWS

# Each token has its own scale, and the weight's gradient, which sums over tokens, is not in FP8. Under any other
# recipe a token's rounding would depend on what it is batched with.
_RECIPE = "rowwise_with_gw_hp"


def fp8_layers(model: Any, tensor_parallel: int, section: str = "policy") -> dict[nn.Module, str]:
    """Name the linear layers whose sizes suit FP8 kernels, also when split. Head, towers and adapters stay out."""
    multiple, head = FP8_ROWS * tensor_parallel, model.get_output_embeddings()
    unused = {module for tower in towers(model) for module in tower.modules()}
    layers: dict[nn.Module, str] = {
        module: name
        for name, module in model.named_modules()
        if type(module) is nn.Linear and module is not head and module not in unused and ".lora_" not in name
        if module.in_features % multiple == module.out_features % multiple == 0
    }
    if not layers:
        raise UserError(f"No linear layer of this model has sizes that {multiple} divides. Set {section}.fp8=false.")
    return layers


def fp8_recipe(device: torch.device, section: str = "policy") -> Any:
    """torchao's config, which emulates FP8 on a CPU. Call this before importing torchao."""
    reveal("torchao")
    from torchao.float8 import Float8LinearConfig

    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"This GPU has no FP8 arithmetic, which came with Ada and Hopper. Set {section}.fp8=false.")
    return replace(Float8LinearConfig.from_recipe_name(_RECIPE), emulate=device.type != "cuda")
