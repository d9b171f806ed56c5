"""A model's safetensors files, for reading single tensors or slices of them."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import cached_file

from nemo_rl.errors import UserError, first_line

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_BESIDE_TOWER = "model.language_model."


def open_weights(name: str) -> dict[str, Callable[[], Any]]:
    """Open the model's safetensors files, and map each tensor's name to a function that gives it, unread."""
    try:
        try:
            files = {*json.loads(Path(str(cached_file(name, _INDEX))).read_bytes())["weight_map"].values()}
        except OSError:
            files = {_SINGLE}
        opened = [safe_open(str(cached_file(name, file)), "pt") for file in sorted(files)]
    except Exception as error:  # the hub and safetensors have exceptions of their own
        raise UserError(
            f"Cannot load the weights of policy.model_name={name} ({first_line(error)}). This job "
            "needs complete safetensors files."
        ) from error
    stored = {key: partial(file.get_slice, key) for file in opened for key in file.keys()}  # noqa: SIM118
    return {key.replace(_BESIDE_TOWER, "model."): tensor for key, tensor in stored.items()}
