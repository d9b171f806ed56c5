"""The starting values of the Megatron worker's weights: the model's files, and a new LoRA adapter or scalar head."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.pretrained import SCORE_WEIGHT
from nemo_rl.nn.reward_head import initial_score
from nemo_rl.nn.towers import tower_weights, vision_parameters
from nemo_rl.nn.weight_source import WeightSource
from nemo_rl.policy.megatron.families import check_supported
from nemo_rl.policy.megatron.mapping import TensorSlice
from nemo_rl.policy.megatron.names import HEAD, TensorNames
from nemo_rl.policy.megatron.weights import language_model_tensors


class WeightReader:
    """Implements `Weights` for the starting model.

    Attributes:
        base_names: the language model's parameters and buffers, without the adapter and the scalar head.
        tower_tensors: the tensors of any towers that the model's class has, as a meta model holds them. `read` reads
            them too, but `shapes` leaves them out.
        vision_parameters: the names of the parameters among them that images reach.
    """

    def __init__(
        self, model_name: str, adapter: LoRAConfig, seed: int, scalar_output: str | None = None, section: str = "policy"
    ) -> None:
        """Open the model's files. Raises UserError if the Megatron worker does not support the model.

        `scalar_output`, as a `PolicyConfig` has it, adds a scalar head. `seed` initialises the adapter and that head.
        """
        self._model_name = model_name
        self._adapter = adapter
        self._seed = seed
        self._head_seed = None if scalar_output == "value" else seed
        self._section = section
        self.model_config: Any = pretrained.load_config(model_name, section=section)
        check_supported(self.model_config, section)
        self.config: Any = self.model_config.get_text_config()
        self._source = WeightSource(model_name, section=section)

        model = self._source.model
        self.names = TensorNames.of(model)
        self.padding_id: int | None = model.get_input_embeddings().padding_idx
        in_towers = tower_weights(model)
        self.tower_tensors = {
            name: tensor for name, tensor in pretrained.named_weights(model).items() if name in in_towers
        }
        self.vision_parameters = list(vision_parameters(model))
        self.shapes, self.buffers = language_model_tensors(model)
        self.base_names = [*self.shapes, *self.buffers]
        self.tied = HEAD not in self.shapes
        factor_shapes = lora.factor_shapes(model, adapter, section)
        self.adapted = lora.adapted_layers(factor_shapes)
        self.shapes |= factor_shapes
        if scalar_output:
            self.shapes[SCORE_WEIGHT] = torch.Size((1, self.config.hidden_size))

    def fingerprint(self) -> str:
        """A hash by which a resumed run recognises the starting weights."""
        return self._source.fingerprint()

    def read(self, piece: TensorSlice) -> Tensor:
        if lora.is_factor(piece.name):
            return lora.initial_factor(piece.name, self.shapes[piece.name], self._adapter, self._seed)[piece.index]
        if piece.name == SCORE_WEIGHT:
            return initial_score(self._model_name, self._head_seed, section=self._section)[piece.index]
        return self._source.read(piece.name, piece.index)
