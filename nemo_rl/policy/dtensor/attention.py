"""Our attention function as a transformers attention implementation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nemo_rl.base.upload import upload
from nemo_rl.nn.attention import attend
from nemo_rl.policy.dtensor.operators import PACK, CannotPack

PACKED_ATTENTION = "nemo_rl_packed"


@dataclass(frozen=True)
class _LocalMask:
    size: int
    is_chunked: bool = False

    def __getitem__(self, index: tuple[slice, ...]) -> "_LocalMask":
        """Gemma 4 cuts its masks to the rows that it keeps, which are all."""
        if any(part.start or part.stop is not None for part in index):
            raise CannotPack("it cuts its attention mask")
        return self


def _describe_mask(*, local_size: int | None = None, config: Any = None, **_: Any) -> _LocalMask | None:
    """Stand in for transformers' mask builder: build none, and only tell each layer the size of its window or chunk."""
    if local_size is None:
        return None
    return _LocalMask(local_size, local_size == getattr(config, "attention_chunk_size", None))


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, rows, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    position_ids: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    pack = PACK.get()
    assert pack is not None
    # These variants may only show beyond the length of the self-check's probe, so they are refused by name.
    if unknown := [name for name, extra in extras.items() if isinstance(extra, Tensor)]:
        raise CannotPack(f"its attention takes {', '.join(unknown)}")
    chunk = attention_mask.size if isinstance(attention_mask, _LocalMask) and attention_mask.is_chunked else None
    expected = _LocalMask(sliding_window) if sliding_window else _LocalMask(chunk, True) if chunk else None
    if isinstance(attention_mask, Tensor) or attention_mask != expected:
        raise CannotPack("its attention mask is not causal, chunked or a declared sliding window")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _tempered_by_position(module, query, pack.layout.positions[0])
    settings = scaling, sliding_window, softcap, pack.recurrences.context, s_aux
    return attend(query, key, value, pack.segments(chunk), *settings)[None], None


def _tempered_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its row, which it takes for its position. That shows only in long packs."""

    def factor(places: Tensor) -> Tensor:
        return 1 + module.attn_scale * ((places + 1) // module.floor_scale).log1p()

    ratio = factor(positions) / factor(torch.arange(len(positions)))
    return query if (ratio == 1).all() else (query * upload(ratio, query.device)[:, None, None]).to(query.dtype)


AttentionInterface.register(PACKED_ATTENTION, _attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)
