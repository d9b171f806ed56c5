"""A rank's part of a distributed checkpoint. Tensors go by name, so any number of ranks can read them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.lora import FACTORS, has_adapter, unfit_layers
from nemo_rl.nn.reward_head import SCORE_WEIGHT
from nemo_rl.nn.towers import tower_weights
from nemo_rl.policy import stored
from nemo_rl.policy.stored import MODEL, OPTIMIZER, OPTIMIZER_GROUP


def save_state(model: nn.Module, optimizer: Optimizer, folder: str) -> dict[str, str]:
    """Save weights and optimizer state. Return the checksums of the files that this rank wrote."""
    with stored.as_user_error("A rank failed to save"):
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save(_entries(model, optimizer), checkpoint_id=folder, planner=planner)
        return stored.own_checksums(folder)


def load_state(model: nn.Module, optimizer: Optimizer, folder: str, idle_step: Callable[[], object]) -> None:
    """Load weights and optimizer state. `idle_step` is run first, so that the optimizer allocates its state."""
    with stored.as_user_error(f"Cannot read the checkpoint in {folder}"):
        saved = stored.stored_tensors(folder)
        if any(key.startswith(OPTIMIZER) for key in saved):
            idle_step()
        # The Megatron worker stores no settings of the optimizer, and a newer torch may have more.
        entries = {
            k: v for k, v in _entries(model, optimizer).items() if k in saved or not k.startswith(OPTIMIZER_GROUP)
        }
        known = entries.keys() | _no_longer_trained(model, saved)
        if unused := [key for key in saved if key not in known and key.startswith((MODEL, OPTIMIZER))]:
            raise UserError(f"The checkpoint in {folder} has {unused[0]}, which this model and optimizer lack.")
        stored.read_into(entries, folder)
    for key, (owner, field) in _optimizer_slots(model, optimizer).items():
        owner[field] = entries.get(key, owner[field])  # tensors were filled in place, but plain values replaced


def _no_longer_trained(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """Release 9fd2471 kept optimizer state for towers, and adapters that no gradient reached. They affect nothing."""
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
