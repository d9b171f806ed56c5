"""Linear layers for decoding on a CPU."""

from functools import partial

from torch import Tensor, nn
from torch.nn.functional import linear

# Up to so many rows, MKL multiplies about twice as fast when the weight is the left operand.
FEW_ROWS = 64


def speed_up_few_rows(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.shape[:-1].numel() > FEW_ROWS:
        return linear(inputs, layer.weight, layer.bias)
    product = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    return (product if layer.bias is None else product + layer.bias).view(*inputs.shape[:-1], layer.out_features)
