"""The layers of a Llama-like transformers model, written once for any set of `Operators`.

The query, key and value weights of a layer are joined into one matrix, and so are its gate and up weights. The model's
parameters become views of the joined matrices, so nothing is held twice, and a refit writes to both at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nemo_rl.nn import lora

# A check on a few tokens would miss what a family does only at length, so the families are listed.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The image-text families that give such a language model an image's features as embeddings, and change nothing else.
IMAGE_MODEL_TYPES = ("idefics3", "smolvlm", "llava")
# The other kinds of RoPE change their frequencies with the length of the longest row.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def covers(model: Any) -> bool:
    """Whether `DenseModel` computes what this transformers model does."""
    config = model.config.text_config if model.config.model_type in IMAGE_MODEL_TYPES else model.config
    if config.model_type not in MODEL_TYPES:
        return False
    return (
        config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in _FIXED_ROPE_TYPES
        and getattr(config, "sliding_window", None) is None
    )


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which adds `scale * inputs @ down.T @ up.T` to some outputs of a projection."""

    outputs: slice
    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Projection:
    """One or more linear layers with the same input."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()


@dataclass(frozen=True)
class Layer:
    index: int
    attention_norm: Tensor
    qkv: Projection
    query_norm: Tensor | None  # over each head, as in Qwen3
    key_norm: Tensor | None
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


class Operators(Protocol):
    """What the layers are made of. States are [tokens, width]. An operator may overwrite its own previous result."""

    def norm(self, states: Tensor, weight: Tensor) -> Tensor:
        """RMSNorm."""

    def project(self, states: Tensor, projection: Projection) -> Tensor: ...

    def add_projection(self, residual: Tensor, states: Tensor, projection: Projection) -> None:
        """Add the projection of `states` to `residual`, in place."""

    def attend(self, qkv: Tensor, layer: Layer) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and attend. It may overwrite `qkv`."""

    def swiglu(self, gate_up: Tensor) -> Tensor: ...


class DenseModel:
    """The weights and sizes of a model that `covers` accepts. `factors` are its LoRA factors by name, if it has any."""

    def __init__(self, model: Any, factors: Mapping[str, Tensor], lora_scale: float) -> None:
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        body = model.get_decoder()
        self.hidden_size: int = body.config.hidden_size
        self.heads: int = body.config.num_attention_heads
        self.kv_heads: int = body.config.num_key_value_heads
        self.head_dim: int = body.layers[0].self_attn.head_dim
        self.eps = float(body.config.rms_norm_eps)
        self.attention_scale: float = self.head_dim**-0.5

        self._model = model
        self._factors = factors
        self._lora_scale = float(lora_scale)
        self._body = body
        body_name = next(name for name, module in model.named_modules() if module is body)
        self.layers = [self._layer(f"{body_name}.layers.{index}", index) for index in range(len(body.layers))]
        self.final_norm: Tensor = body.norm.weight
        self.head = self._projection("lm_head")

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens' first hidden states, and the cosines and sines of their positions, each [tokens, head_dim]."""
        hidden = self._body.embed_tokens(tokens)
        cos, sin = self._body.rotary_emb(hidden, positions[None])
        return hidden, cos[0], sin[0]

    def run_layers(self, operators: Operators, hidden: Tensor) -> None:
        """Take `hidden` through all layers, in place."""
        for layer in self.layers:
            qkv = operators.project(operators.norm(hidden, layer.attention_norm), layer.qkv)
            operators.add_projection(hidden, operators.attend(qkv, layer), layer.output)
            gate_up = operators.project(operators.norm(hidden, layer.mlp_norm), layer.gate_up)
            operators.add_projection(hidden, operators.swiglu(gate_up), layer.down)

    def _layer(self, name: str, index: int) -> Layer:
        module = self._model.get_submodule(name)
        attention = module.self_attn
        has_head_norms = hasattr(attention, "q_norm")
        return Layer(
            index=index,
            attention_norm=module.input_layernorm.weight,
            qkv=self._projection(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            query_norm=attention.q_norm.weight if has_head_norms else None,
            key_norm=attention.k_norm.weight if has_head_norms else None,
            output=self._projection(f"{name}.self_attn.o_proj"),
            mlp_norm=module.post_attention_layernorm.weight,
            gate_up=self._projection(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            down=self._projection(f"{name}.mlp.down_proj"),
        )

    def _projection(self, *names: str) -> Projection:
        layers = [self._model.get_submodule(name) for name in names]
        adapters = []
        start = 0
        for name, layer in zip(names, layers, strict=True):
            end = start + layer.out_features
            if name + lora.DOWN_SUFFIX in self._factors:
                down, up = (self._factors[name + suffix] for suffix in lora.FACTORS)
                adapters.append(Adapter(slice(start, end), down, up, self._lora_scale))
            start = end
        bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
        return Projection(_joined([layer.weight for layer in layers]), bias, tuple(adapters))


def _joined(parameters: Sequence[nn.Parameter]) -> Tensor:
    """One contiguous tensor with the parameters' rows. They are moved into it, unless they form one already."""
    first = parameters[0]
    row_counts = [len(parameter) for parameter in parameters]
    is_contiguous = all(parameter.is_contiguous() for parameter in parameters)
    if is_contiguous and all(follows(later, earlier) for earlier, later in pairwise(parameters)):
        return first.data.as_strided((sum(row_counts), *first.shape[1:]), first.stride())
    joined = torch.cat([parameter.data for parameter in parameters]).contiguous()
    for parameter, rows in zip(parameters, joined.split(row_counts), strict=True):
        parameter.data = rows
    return joined


def follows(later: Tensor, earlier: Tensor) -> bool:
    """Whether one tensor begins where the other ends, in the same storage."""
    is_same_storage = later.untyped_storage().data_ptr() == earlier.untyped_storage().data_ptr()
    return is_same_storage and later.data_ptr() == earlier.data_ptr() + earlier.nbytes
