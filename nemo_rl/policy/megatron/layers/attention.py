"""Grouped-query attention over a packed microbatch. Tensor parallelism splits its heads."""

from torch import Tensor, nn

from nemo_rl.nn.attention import attend
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.layers.decoder import PackedInputs


class Attention(nn.Module):
    """It has biases, norms of query and key heads, and sinks wherever transformers' module has their tensors."""

    def __init__(self, build: LayerBuilder, head_dim: int, window: int | None = None) -> None:
        """`window` is the most tokens that a row sees, or None for all."""
        super().__init__()
        self.kernels = build.kernels
        self.head_dim = head_dim
        self.window = window
        self.qkv_proj = build.column_linear("q_proj", "k_proj", "v_proj")
        self.q_norm = build.norm("q_norm", of_heads=True) if build.has("q_norm.weight") else nn.Identity()
        self.k_norm = build.norm("k_norm", of_heads=True) if build.has("k_norm.weight") else nn.Identity()
        self.sinks = build.parameter("sinks", split_axis=0) if build.has("sinks") else None
        self.o_proj = build.row_linear("o_proj")

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        query, key, value = self.project(hidden)
        return self.o_proj(self.attend(query, key, value, pack).flatten(1))

    def project(self, hidden: Tensor) -> list[Tensor]:
        """This rank's heads of query, key and value, each [rows, heads, dim]."""
        parts = self.qkv_proj(hidden).split(self.qkv_proj.sizes, 1)
        return [part.unflatten(1, (-1, self.head_dim)) for part in parts]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pack: PackedInputs) -> Tensor:
        """Apply the norms, RoPE and attention. The result is [rows, heads, dim]."""
        query = self.q_norm(query)
        key = self.k_norm(key)
        if pack.rotation:
            query, key = rotate(query, key, pack, self.kernels)
        return attend(
            query,
            key,
            value,
            pack.segments,
            scale=self.head_dim**-0.5,
            window=self.window,
            context=pack.context,
            sinks=self.sinks,
            fused=self.kernels.are_fused,
        )


def rotate(query: Tensor, key: Tensor, pack: PackedInputs, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Apply RoPE to a query and a key, each [rows, heads, dim]."""
    query, key = kernels.rope(query.unsqueeze(0), key.unsqueeze(0), *pack.rotation)
    return query.squeeze(0), key.squeeze(0)
