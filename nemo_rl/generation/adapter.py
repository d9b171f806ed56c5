"""The policy's LoRA adapter on the transformers engine's model, beside the base weights and not merged into them."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.nn import lora
from nemo_rl.nn.config import LoRAConfig


def attach_adapter(model: Any, config: LoRAConfig) -> dict[str, Tensor]:
    """Make each adapted layer add its adapter's output. Return the factors, all zero, for a refit to fill in.

    Hooks do peft's arithmetic at less cost per decoding step, and leave the weights under their names.
    """
    like = model.get_input_embeddings().weight
    factors = {name: like.new_zeros(shape) for name, shape in lora.factor_shapes(model, config).items()}
    for layer in lora.adapted_layers(factors):
        down, up = (factors[layer + suffix] for suffix in lora.FACTORS)
        model.get_submodule(layer).register_forward_hook(partial(_add_adapter, down, up, config.scale))
    return factors


def _add_adapter(
    down: Tensor, up: Tensor, scale: float, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    return output + linear(linear(inputs[0].to(down.dtype), down), up) * scale
