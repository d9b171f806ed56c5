"""A rank's part of a checkpoint. Tensors go by name, so any number of ranks can read them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from nemo_rl.base import plain_json
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.lora import FACTORS, has_adapter, unfit_layers
from nemo_rl.nn.reward_head import SCORE_WEIGHT
from nemo_rl.nn.towers import tower_weights
from nemo_rl.policy.dtensor.sharding import local_part
from nemo_rl.policy.stored.parts import MODEL, OPTIMIZER, OPTIMIZER_GROUP, Part
from nemo_rl.policy.stored.reader import StoredState
from nemo_rl.policy.stored.writer import BackgroundSave


def save_state(model: nn.Module, optimizer: Optimizer, folder: str) -> BackgroundSave:
    parts, values = [], {}
    for number, (key, entry) in enumerate(_entries(model, optimizer).items()):
        if torch.is_tensor(entry):
            own, box = local_part(entry)
            parts += [Part(key, tuple(entry.shape), box, own)] * _writes(entry, number)
        elif _is_plain(entry):
            values[key] = entry
        elif key.startswith(OPTIMIZER):  # a group's are settings, which the config gives again
            raise UserError(
                f"The optimizer keeps a {type(entry).__name__} as {key}, which a checkpoint cannot hold. Choose "
                "another policy.optimizer.name, or set checkpointing.enabled=false."
            )
    return BackgroundSave(folder, parts, values)


def load_state(model: nn.Module, optimizer: Optimizer, folder: str, idle_step: Callable[[], object]) -> None:
    """Load weights and optimizer state. `idle_step` is run first, so that the optimizer allocates its state."""
    stored = StoredState(folder)
    saved = stored.shapes | stored.values
    if any(key.startswith(OPTIMIZER) for key in saved):
        idle_step()
    entries, slots = _entries(model, optimizer), _optimizer_slots(model, optimizer)
    known = entries.keys() | _no_longer_trained(model, saved)
    if unused := [key for key in saved if key not in known and key.startswith((MODEL, OPTIMIZER))]:
        raise UserError(f"The checkpoint in {folder} has {unused[0]}, which this model and optimizer lack.")
    for key, entry in entries.items():
        if key in stored.values:
            owner, field = slots[key]
            owner[field] = stored.values[key]
        # The Megatron worker stores no settings of the optimizer, and a newer torch may have more.
        elif key in saved or not key.startswith(OPTIMIZER_GROUP):
            own, box = local_part(torch.as_tensor(entry).detach())
            stored.read_into(own, key, tuple(getattr(entry, "shape", ())), box)


def _writes(tensor: Tensor, number: int) -> bool:
    """True on one of the ranks that have the same part. It rotates, to spread the work."""
    if not isinstance(tensor, DTensor):
        return dist.get_rank() == 0
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True)
    return all(place == number % size for placement, place, size in axes if placement.is_replicate())


def _is_plain(value: object) -> bool:
    with suppress(TypeError):
        return bool(plain_json.dumps(value))
    return False


def _no_longer_trained(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """Release 9a27119 kept optimizer state for towers, and adapters that no gradient reached. They affect nothing."""
    names = tower_weights(model) | {layer + factor for layer in unfit_layers(model) for factor in FACTORS}
    return {key for key in keys if key.startswith((MODEL, OPTIMIZER)) and key.split("/")[1] in names}


def _entries(model: Any, optimizer: Optimizer) -> dict[str, Any]:
    """Collect what a checkpoint holds, by key. It leaves out an adapter's base, and the head that a score replaces."""
    weights = pretrained.named_weights(model)
    if has_adapter(model):
        weights = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
    elif SCORE_WEIGHT in weights:
        unused = [own for own in model.get_output_embeddings().parameters() if not own.requires_grad]
        weights = {name: tensor for name, tensor in weights.items() if not any(tensor is own for own in unused)}
    return {
        **{MODEL + name: tensor.detach() for name, tensor in weights.items()},
        **{key: owner[field] for key, (owner, field) in _optimizer_slots(model, optimizer).items()},
    }


def _optimizer_slots(model: nn.Module, optimizer: Optimizer) -> dict[str, tuple[dict[str, Any], str]]:
    """For each value that the optimizer keeps, the dict and key that hold it."""
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    (group,) = optimizer.param_groups
    return {
        **{f"{OPTIMIZER}{name}/{field}": (state, field) for name, state in states.items() for field in state},
        **{OPTIMIZER_GROUP + field: (group, field) for field in group if field != "params"},
    }
