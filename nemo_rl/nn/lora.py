"""LoRA adapters, through peft. It is imported only where an adapter is made."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.towers import tower_weights

_ADAPTER = "default"
# The suffixes that turn a layer's name into the names of its two LoRA factors, down and up.
FACTORS = (f".lora_A.{_ADAPTER}.weight", f".lora_B.{_ADAPTER}.weight")
# peft 0.22 adapts no `out_proj` in these families, so it would not load an adapter that has one.
_PLAIN_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def with_adapter(model: Any, config: LoRAConfig, seed: int = 0, targets: Sequence[str] = ()) -> Any:
    """Adds the adapter to `model` in place, freezes the rest, and returns peft's wrapper around it.

    `targets` names the layers, in place of the config's choice.
    """
    import peft

    targets = list(targets or target_layers(model, config))
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.dim,
        lora_alpha=config.alpha,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )
    with warnings.catch_warnings(action="ignore"):
        try:
            wrapped = peft.get_peft_model(model, settings).eval()
        except ValueError as error:
            raise UserError(
                f"peft refuses this model ({first_line(error)}). Set policy.lora.target_modules."
            ) from error
    for name, parameter in model.named_parameters():
        if name.endswith(FACTORS) and not parameter.is_meta:
            parameter.data.copy_(initial_factor(name, parameter.shape, config, seed))
    return wrapped


def initial_factor(name: str, shape: torch.Size, config: LoRAConfig, seed: int) -> Tensor:
    """Draw a factor, seeded by its name, so that every worker and layout starts alike. `uniform` is peft's way."""
    if name.endswith(FACTORS[1]):
        return torch.zeros(shape)
    generator, bound = _generator(f"{seed} {name}", torch.device("cpu")), shape[1] ** -0.5
    if config.lora_A_init == "xavier":
        return nn.init.xavier_normal_(torch.empty(shape), generator=generator)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def is_factor(name: str) -> bool:
    return name.endswith(FACTORS)


def factor_shapes(model: Any, config: LoRAConfig) -> dict[str, torch.Size]:
    """The factors that the config gives a model, by name: down is [rank, inputs], and up is [outputs, rank]."""
    shapes = {}
    for name in target_layers(model, config) if config.enabled else ():
        layer = model.get_submodule(name)
        outputs, inputs = layer.weight.T.shape if isinstance(layer, Conv1D) else layer.weight.shape
        shapes[name + FACTORS[0]] = torch.Size((config.dim, inputs))
        shapes[name + FACTORS[1]] = torch.Size((outputs, config.dim))
    return shapes


def adapted_layers(factors: Mapping[str, object]) -> list[str]:
    return [name.removesuffix(FACTORS[0]) for name in factors if name.endswith(FACTORS[0])]


def merged(base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return (base + scale * up.float() @ down.float()).to(base.dtype)


def merge_stochastically(base: Tensor, delta: Tensor, name: str) -> Tensor:
    """Return `base + delta` in the dtype of `base`, rounded up or down at random so that its expectation is exact.

    An adapter's early updates are below half a bfloat16 step of the base, so rounding to nearest would drop them.
    The noise is seeded by the tensor's `name`, so every rank, replica and resumed run gets the same weights.
    """
    exact = base.float() + delta
    if base.dtype != torch.bfloat16:
        return exact.to(base.dtype)
    # A bfloat16 is the upper half of a float32. Adding noise to the lower half carries with just the right odds.
    generator = _generator(name, base.device)
    noise = torch.randint(2**16, exact.shape, dtype=torch.int32, device=base.device, generator=generator)
    exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    return exact.to(base.dtype)


def target_layers(model: Any, config: LoRAConfig, report: Callable[[str], None] = lambda _: None) -> list[str]:
    """Name the linear layers to adapt. The head is never one, as the chunked head reads its weight directly.

    `report` is told of each given target that names only layers that cannot be adapted.
    """
    head, unfit = model.get_output_embeddings(), unfit_layers(model)
    linear = [name for name, m in model.named_modules() if type(m) in (nn.Linear, Conv1D) and m is not head]
    endings = sorted({name.rpartition(".")[2] for name in linear if name not in unfit})
    wanted = tuple(f".{target}" for target in config.target_modules or endings)
    chosen = [name for name in linear if f".{name}".endswith(wanted) and name not in unfit]
    for target in config.target_modules or []:
        if not (named := [name for name in linear if f".{name}".endswith(f".{target}")]):
            raise UserError(
                f"policy.lora.target_modules has {target}, which is no linear layer below the head. "
                f"Did you mean {nearest(target, endings)}? The model has {', '.join(endings)}."
            )
        if all(name in unfit for name in named):
            fault = f"policy.lora.target_modules has {target}, which gets no adapter: {unfit[named[0]]}."
            if not chosen:
                raise UserError(f"{fault} Choose from {', '.join(endings)}.")
            report(fault)
    return chosen


def unfit_layers(model: Any) -> dict[str, str]:
    """The layers on which an adapter would do nothing or not load, with the reason."""
    unfit = {name.rpartition(".")[0]: "text never reaches it" for name in tower_weights(model)}
    bypassed = "the model reads its weight without calling it"
    for name, module in model.named_modules():
        if hasattr(module, "A_log") and hasattr(module, "dt_proj"):  # Mamba's mixer
            unfit[f"{name}.dt_proj"] = bypassed
        elif name.endswith(".router.classifier"):
            unfit[name] = bypassed
        elif name.endswith(".out_proj") and model.config.model_type in _PLAIN_OUT_PROJ:
            unfit[name] = "peft refuses it in this family"
    return unfit


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Scale the adapter to zero. peft's own switch changes `requires_grad`, which must stay as FSDP found it."""
    layers = _adapted(model).values()
    for layer in layers:
        layer.set_scale(_ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1)


def unmerged_weights(model: nn.Module, with_base: bool) -> dict[str, Tensor]:
    """The adapter's factors, if any, and then the other weights under the names that they have without an adapter."""
    weights = pretrained.named_weights(model)
    factors = {name: tensor for name, tensor in weights.items() if is_factor(name)}
    base = {base_name(name): tensor for name, tensor in weights.items() if not is_factor(name)}
    return factors | base if with_base else factors


def base_name(name: str) -> str:
    """What a tensor of an adapted model is called without the adapter."""
    return name.replace(".base_layer.", ".")


def has_adapter(model: nn.Module) -> bool:
    return bool(_adapted(model))


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _generator(key: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]))
