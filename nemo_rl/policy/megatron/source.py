"""The starting model's tensors, with those of a new adapter or scalar head."""

from typing import Any, Protocol

import torch
from torch import Tensor

from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.reward_head import SCORE_WEIGHT, initial_score
from nemo_rl.nn.weight_source import WeightSource
from nemo_rl.policy.megatron.mapping import HEAD, TensorSlice, check_supported


class Weights(Protocol):
    """A language model's tensors, by transformers' in-memory names."""

    config: Any
    shapes: dict[str, torch.Size]
    tied: bool
    adapted: list[str]  # the layers that have an adapter

    def read(self, piece: TensorSlice) -> Tensor:
        """Copy the result; it may be a view of a file."""


class WeightReader:
    """Implements `Weights` for the starting model, without towers."""

    def __init__(
        self, name: str, adapter: LoRAConfig, seed: int, with_score: bool = False, section: str = "policy"
    ) -> None:
        self._name, self._adapter, self._seed = name, adapter, seed
        check_supported(whole := pretrained.load_config(name))
        self.config: Any = whole.get_text_config()
        self._source = WeightSource(name)
        self.fingerprint, model = self._source.fingerprint, self._source.model
        self.shapes = {key: own.shape for key, own in model.named_parameters()}
        self.tied, self.base_names = HEAD not in self.shapes, list(self.shapes)
        factors = lora.factor_shapes(model, adapter)
        self.adapted = lora.adapted_layers(factors)
        self.shapes |= factors
        if with_score:
            self.shapes[SCORE_WEIGHT] = torch.Size((1, self.config.hidden_size))

    def read(self, piece: TensorSlice) -> Tensor:
        name, index = piece.name, piece.index
        if name.endswith(lora.FACTORS):
            return lora.initial_factor(name, self.shapes[name], self._adapter, self._seed)[index]
        if name == SCORE_WEIGHT:
            return initial_score(self._name, self._seed)[index]
        return self._source.read(name, index)
