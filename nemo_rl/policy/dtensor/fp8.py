"""FP8 matrix products in the layers' linear maps, through torchao."""

from typing import Any

import torch

from nemo_rl.nn.fp8 import fp8_layers, fp8_recipe


def convert_to_fp8(model: Any, tensor_parallel: int, device: torch.device) -> None:
    recipe, layers = fp8_recipe(device), fp8_layers(model, tensor_parallel)
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=lambda module, _: module in layers, config=recipe)
