"""The reference for LoRA on experts: plain transformers, with each adapter merged into its weight under autograd.

It imports nothing from nemo_rl.
"""

import torch
from torch.nn.utils.parametrize import register_parametrization

DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"
STORE_INPUTS_FIRST = ("gpt_oss", "llama4", "llama4_text")


class _Merge(torch.nn.Module):
    def __init__(self, down, up, scale, formula):
        super().__init__()
        self.factors, self.scale, self.formula = (down, up), scale, formula

    def forward(self, weight):
        return (weight + self.scale * torch.einsum(self.formula, *self.factors)).to(weight.dtype)


def merge(model, weights, scale):
    """Merge the factors among `weights` into the model. Returns copies of them by name, which get the gradients."""
    model.requires_grad_(False)
    model.set_experts_implementation("eager")
    factors = {name: weights[name].float().clone().requires_grad_() for name in weights if name.endswith((DOWN, UP))}
    for name in [name.removesuffix(DOWN) for name in factors if name.endswith(DOWN)]:
        down, up = factors[name + DOWN], factors[name + UP]
        if down.ndim == 2:
            module, attribute, formula = name, "weight", "ri,or->oi"
        else:
            module, _, attribute = name.rpartition(".")
            formula = "eri,eor->eio" if model.config.model_type in STORE_INPUTS_FIRST else "eri,eor->eoi"
        register_parametrization(model.get_submodule(module), attribute, _Merge(down, up, scale, formula))
    return factors
