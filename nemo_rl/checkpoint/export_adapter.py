"""Writing a LoRA adapter in peft's format, with targets that peft resolves to the layers that were trained."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file
from torch import Tensor, nn

from nemo_rl.compat.peft_experts import flat_factors, wrapper_of
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.experts import stacked_matrices, stores_transpose
from nemo_rl.nn.towers import renamer

_PEFT_PREFIX = "base_model.model."  # of every name in an adapter's file


@dataclass(frozen=True)
class TrainedAdapter:
    """An adapter, and the model that it belongs to."""

    base: Any  # on the meta device, with any towers
    config: LoRAConfig
    factors: Mapping[str, tuple[Tensor, Tensor]]  # down and up, by the base's name of a linear layer or stacked matrix


def write_adapter(adapter: TrainedAdapter, folder: Path) -> None:
    """Write the adapter's config and weights into `folder`. This wraps the layers of its base in place."""
    base = adapter.base
    stacked = stacked_matrices(base)
    matrices = [name for name in adapter.factors if name in stacked]
    layers = [name for name in adapter.factors if name not in stacked]
    peft_model = lora.wrap_in_peft(base, adapter.config, layers, matrices)
    for name, factors in adapter.factors.items():
        if name in stacked:
            wrapper = wrapper_of(base, name)
            factors = flat_factors(wrapper, *factors, is_transposed=stores_transpose(stacked[name]))
        else:
            wrapper = base.get_submodule(name)
        for suffix, factor in zip(lora.FACTORS, factors, strict=True):
            wrapper.get_submodule(suffix.removeprefix(".").removesuffix(".weight")).weight = nn.Parameter(factor)

    peft_config = peft_model.active_peft_config
    if stacked:
        # peft has shortened a long list of targets to endings such as `up_proj`. As it loads the adapter, it would take
        # those for the names of experts in transformers 4, and adapt the stacked matrices at twice the rank.
        peft_config.target_modules = set(layers)
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    if not pretrained.leaves_towers_out(base.config):
        return

    # The base model can be loaded with or without towers. If the adapter lacked the names of the loaded class, peft
    # would only warn of missing keys, and go on without the adapter.
    to_text_only_name = renamer(base, pretrained.meta_model(base.config))
    _store_under_both_names(folder / "adapter_model.safetensors", to_text_only_name)
    peft_config.target_modules = _targets_in_both_classes(base, layers, to_text_only_name)
    peft_config.target_parameters = sorted({*matrices, *map(to_text_only_name, matrices)}) or None
    peft_config.inference_mode = True
    peft_config.save_pretrained(folder)


def _store_under_both_names(file: Path, to_text_only_name: Callable[[str], str]) -> None:
    """Store each factor of a written adapter a second time, under its name in the model's class without towers."""
    factors = {name.removeprefix(_PEFT_PREFIX): factor for name, factor in load(file.read_bytes()).items()}
    factors |= {to_text_only_name(name): factor.clone() for name, factor in factors.items()}
    save_file({_PEFT_PREFIX + name: factor for name, factor in factors.items()}, file, {"format": "pt"})


def _targets_in_both_classes(
    base: Any, layers: Collection[str], to_text_only_name: Callable[[str], str]
) -> set[str] | str:
    """A value of `target_modules` that selects these layers of `base`, also in the class without towers."""
    # In a mixture of experts, peft takes a target that matches no layer for an expert's name. So each target is an
    # ending that matches in both classes.
    targets = {_common_ending(layer, to_text_only_name(layer)) for layer in layers}
    endings = tuple(f".{target}" for target in targets)
    if not any(name.endswith(endings) and name not in layers for name, _ in base.named_modules()):
        return targets
    # The endings select a tower's layer too. A regular expression has to match the whole name.
    return "|".join(map(re.escape, sorted({*layers, *map(to_text_only_name, layers)})))


def _common_ending(first: str, second: str) -> str:
    """The last components that two dotted names share."""
    pairs = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    shared = [component for component, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return ".".join(reversed(shared))
