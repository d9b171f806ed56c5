"""`TensorNames`: where the parts of a language model are in the names of transformers' tensors."""

import re
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl.nn.experts import expert_layers

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class TensorNames:
    """The *body* is what the names in the language model begin with, apart from the head's.

    It is "model." in a causal LM, and longer in a multimodal model, as in "model.language_model.".
    """

    body: str
    embedding: str  # the name of its weight
    expert_layers: tuple[int, ...]  # the indices of the decoder layers that have experts

    @classmethod
    def of(cls, model: Any) -> Self:
        """Read them from a transformers model, which may be on the meta device."""
        module_names = {module: name for name, module in model.named_modules()}
        embedding = module_names[model.get_input_embeddings()]
        body = embedding.rpartition(".")[0] + "."
        layers = (_layer_of(body, module_names[experts]) for experts in expert_layers(model))
        return cls(body, f"{embedding}.weight", tuple(layer for layer in layers if layer is not None))

    def layer_prefix(self, layer: int) -> str:
        """What the names in a decoder layer begin with."""
        return f"{self.body}layers.{layer}."

    def layer_of(self, name: str) -> int | None:
        """The index of the decoder layer that a name lies in, if any."""
        return _layer_of(self.body, name)


def _layer_of(body: str, name: str) -> int | None:
    match = re.match(rf"{re.escape(body)}layers\.(\d+)\.", name)
    return int(match[1]) if match else None
