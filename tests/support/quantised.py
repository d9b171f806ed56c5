"""Quantised copies of a tiny model, in the formats that are published, each with its weights dequantised by hand."""

import json
import shutil
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = 32  # a matrix of 48 rows then has a short last block, and yet divides evenly by its two scales
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SETTINGS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}


def _fp8(name, weight):
    if weight.ndim != 2 or not name.endswith("_proj.weight") or "vis" in name:
        return {name: weight}, weight
    scales = torch.empty(-(-weight.shape[0] // BLOCK), -(-weight.shape[1] // BLOCK))
    small, plain = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    for row, column in product(*map(range, scales.shape)):
        block = slice(row * BLOCK, (row + 1) * BLOCK), slice(column * BLOCK, (column + 1) * BLOCK)
        scales[row, column] = weight[block].abs().max() / 448
        small[block] = (weight[block] / scales[row, column]).to(small.dtype)
        plain[block] = small[block].float() * scales[row, column]
    return {name: small, f"{name}_scale_inv": scales}, plain


def _mxfp4(name, weight):
    """Random codes, two to a byte, with a power of two for each 32 inputs. Files have [experts, out, in]."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-5, -2, codes.shape[:3])
    plain = (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2).contiguous()
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": (exponents + 127).to(torch.uint8)}, plain


def set_quantisation(folder, settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


def save_pair(source, folder, method):
    """Returns the folders of the quantised model, and of the plain one that has the same values."""
    torch.manual_seed(0)
    stored, plain = {}, {}
    for name, weight in load_file(f"{source}/model.safetensors").items():
        parts, plain[name] = {"fp8": _fp8, "mxfp4": _mxfp4}[method](name, weight)
        stored |= parts
    assert stored.keys() != plain.keys()
    for kind, weights in ((method, stored), ("plain", plain)):
        save_file(weights, shutil.copytree(source, folder / kind) / "model.safetensors", {"format": "pt"})
    set_quantisation(folder / method, SETTINGS[method])
    return str(folder / method), str(folder / "plain")
