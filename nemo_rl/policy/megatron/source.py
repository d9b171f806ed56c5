"""Reading pieces of a Hugging Face checkpoint, without ever holding the model."""

import json
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.policy.megatron.mapping import EMBEDDING, HEAD, TensorSlice, check_supported

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_BESIDE_TOWER = "model.language_model."


class Weights(Protocol):
    """A language model's tensors, by transformers' in-memory names."""

    config: Any
    shapes: dict[str, torch.Size]
    tied: bool
    adapted: list[str]  # the layers that have an adapter

    def read(self, piece: TensorSlice) -> Tensor:
        """In float32."""


class WeightReader:
    """Implements `Weights` for the starting model, with a new adapter's tensors and without any tower's."""

    def __init__(self, name: str, adapter: LoRAConfig, seed: int) -> None:
        self._name, self._seed = name, seed
        check_supported(name, whole := pretrained.load_config(name))
        self.config: Any = whole.get_text_config()
        self._files = _open(name)
        model = pretrained.skeleton(self.config)
        self.shapes = {key: p.shape for key, p in model.named_parameters(remove_duplicate=False)}
        # As in transformers, two different tensors overrule a config that ties them.
        self.tied = self.config.tie_word_embeddings and (
            HEAD not in self._files or torch.equal(self._stored(HEAD)[:], self._stored(EMBEDDING)[:])
        )
        if self.tied:
            del self.shapes[HEAD]
        self.base_names = list(self.shapes)
        self.adapted = lora.target_layers(model, adapter) if adapter.enabled else []
        for layer in self.adapted:
            rows, columns = self.shapes[f"{layer}.weight"]
            down, up = (layer + factor for factor in lora.FACTORS)
            self.shapes |= {down: torch.Size((adapter.dim, columns)), up: torch.Size((rows, adapter.dim))}

    def read(self, piece: TensorSlice) -> Tensor:
        name, index = piece.name, piece.index
        if name.endswith(lora.FACTORS):
            return lora.initial_factor(name, self.shapes[name], self._seed)[index]
        if name in self._files or ".experts." not in name:
            return self._stored(name, self.shapes[name])[index].float()
        # Files have a tensor for each expert and each of its maps.
        prefix, _, kind = name.rpartition(".")
        maps = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        _, rows, columns = self.shapes[name]
        shape, values = torch.Size((rows // len(maps), columns)), torch.empty(piece.shape)
        for expert, own in enumerate(values, index[0].start):
            own[:] = torch.cat([self._stored(f"{prefix}.{expert}.{part}.weight", shape)[:] for part in maps])[index[1:]]
        return values

    def fingerprint(self) -> str:
        def start(name: str) -> Tensor:
            first, *rest = self.shapes[name]
            rows = min(first, -(-pretrained.FINGERPRINT_VALUES // prod(rest)))
            return self.read(TensorSlice(name, tuple(slice(0, size) for size in (rows, *rest))))

        return pretrained.fingerprint(map(start, self.base_names))

    def _stored(self, name: str, shape: torch.Size | None = None) -> Any:
        if name not in self._files:
            raise UserError(f"policy.model_name={self._name} has no weights for {name}. Give a complete checkpoint.")
        stored = self._files[name]()
        if shape not in (None, tuple(stored.get_shape())):
            raise UserError(f"In policy.model_name={self._name}, {name} has another shape than config.json gives it.")
        return stored


def _open(name: str) -> dict[str, Callable[[], Any]]:
    """Open the model's safetensors files, and map each tensor's name to a function that gives it, unread."""
    try:
        try:
            files = {*json.loads(Path(str(cached_file(name, _INDEX))).read_bytes())["weight_map"].values()}
        except OSError:
            files = {_SINGLE}
        opened = [safe_open(str(cached_file(name, file)), "pt") for file in sorted(files)]
    except Exception as error:  # the hub and safetensors have exceptions of their own
        raise UserError(
            f"Cannot load the weights of policy.model_name={name} ({first_line(error)}). The Megatron worker "
            "needs complete safetensors files."
        ) from error
    stored = {key: partial(file.get_slice, key) for file in opened for key in file.keys()}  # noqa: SIM118
    return {key.replace(_BESIDE_TOWER, "model."): tensor for key, tensor in stored.items()}
