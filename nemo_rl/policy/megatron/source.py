"""Reading pieces of a Hugging Face checkpoint, without ever holding the model."""

from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.reward_head import SCORE_WEIGHT, initial_score
from nemo_rl.nn.weight_files import open_weights
from nemo_rl.policy.megatron.mapping import EMBEDDING, HEAD, TensorSlice, check_supported


class Weights(Protocol):
    """A language model's tensors, by transformers' in-memory names."""

    config: Any
    shapes: dict[str, torch.Size]
    tied: bool
    adapted: list[str]  # the layers that have an adapter

    def read(self, piece: TensorSlice) -> Tensor:
        """In float32."""


class WeightReader:
    """Implements `Weights` for the starting model, with a new adapter or scalar head, and without towers."""

    def __init__(self, name: str, adapter: LoRAConfig, seed: int, with_score: bool = False) -> None:
        self._name, self._adapter, self._seed = name, adapter, seed
        check_supported(name, whole := pretrained.load_config(name))
        self.config: Any = whole.get_text_config()
        self._files = open_weights(name)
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
        if with_score:
            self.shapes[SCORE_WEIGHT] = torch.Size((1, self.config.hidden_size))

    def read(self, piece: TensorSlice) -> Tensor:
        name, index = piece.name, piece.index
        if name.endswith(lora.FACTORS):
            return lora.initial_factor(name, self.shapes[name], self._adapter, self._seed)[index]
        if name == SCORE_WEIGHT:
            return initial_score(self._name, self._seed)[index]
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
