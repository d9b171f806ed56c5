"""The `Operators` of `model.py` in torch. Every prefill runs them, and so does a decoding step on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import linear

from nemo_rl.generation.paged.model import DenseModel, Layer, Projection
from nemo_rl.generation.paged.store import KVStore
from nemo_rl.nn import cpu_layers
from nemo_rl.nn.kernels import plain

# From queries [tokens, heads, dim], and a layer's keys and values in the store, to [tokens, heads, dim].
type Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TorchOperators:
    """The operators for one forward, whose tokens go into `new_slots`."""

    model: DenseModel
    store: KVStore
    new_slots: Tensor  # [tokens]
    cos: Tensor  # [tokens, head dim]
    sin: Tensor
    attention: Attention

    def norm(self, states: Tensor, weight: Tensor) -> Tensor:
        return plain.rms_norm(states, weight, self.model.eps)

    def project(self, states: Tensor, projection: Projection) -> Tensor:
        return project(states, projection)

    def add_projection(self, residual: Tensor, states: Tensor, projection: Projection) -> None:
        residual += project(states, projection)

    def attend(self, qkv: Tensor, layer: Layer) -> Tensor:
        model = self.model
        heads = qkv.unflatten(1, (-1, model.head_dim))
        query, key, value = heads.split([model.heads, model.kv_heads, model.kv_heads], 1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query = self.norm(query, layer.query_norm)
            key = self.norm(key, layer.key_norm)
        query, key = plain.rope(query[None], key[None], self.cos, self.sin)

        keys = self.store.keys[layer.index]
        values = self.store.values[layer.index]
        keys.index_copy_(0, self.new_slots, key[0])
        values.index_copy_(0, self.new_slots, value)
        return self.attention(query[0], keys, values).flatten(1)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return plain.joined_swiglu(gate_up)


def project(states: Tensor, projection: Projection) -> Tensor:
    outputs = cpu_layers.product(states, projection.weight, native=True)  # which on a GPU is torch's product
    if projection.bias is not None:
        outputs += projection.bias
    for adapter in projection.adapters:
        outputs[:, adapter.outputs].add_(linear(linear(states, adapter.down), adapter.up), alpha=adapter.scale)
    return outputs
