"""The patches and private names with which vLLM 0.35 reads image features that it has not computed.

vLLM has a mode without towers, in which requests bring embeddings. Only some families' classes accept
them, and each in its own form. But every family's language model takes the result of `embed_multimodal`, so this file
replaces that one method. Importing this file imports vLLM.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from vllm import LLM
from vllm.inputs.engine import MultiModalInput, mm_input
from vllm.multimodal import encoder_budget
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from nemo_rl.base.image import ImageInput

# The arguments of `LLM` that build no tower, and yet keep the means to schedule and insert features.
# `language_model_only` would also choose kernels that ignore 3-D positions.
ARGUMENTS = {
    "limit_mm_per_prompt": {"image": 0, **{kind: {"count": 0, "allow_embeds": False} for kind in ("video", "audio")}},
    "enable_mm_embeds": True,
    "mm_processor_cache_gb": 0,
}
# The families whose later layers read features too, which Qwen calls DeepStack.
_DEEPSTACK_FAMILIES = ("qwen3_vl", "qwen3_vl_moe")

type PlacedImages = Sequence[tuple[ImageInput, Tensor]]  # each image, with the indices of its placeholders


def prepare(model_type: str) -> None:
    """Apply the patches that must come before an engine starts with `ARGUMENTS`."""
    assert hasattr(encoder_budget, "get_mm_max_toks_per_item")
    vars(encoder_budget)["get_mm_max_toks_per_item"] = _largest_image
    if model_type in _DEEPSTACK_FAMILIES:
        # The class turns DeepStack off if its tower is an instance of this placeholder, its only use of the name.
        module = import_module(f"vllm.model_executor.models.{model_type}")
        assert hasattr(module, "StageMissingLayer")
        vars(module)["StageMissingLayer"] = ()


def _largest_image(processor: Any, mm_counts: Mapping[str, int], cache: object) -> dict[str, int]:
    """The tokens for which vLLM makes room. It would ask its own processor, which knows nothing of our settings."""
    model_config = processor.info.ctx.model_config
    # An image with bidirectional attention is computed in one step, so its limit is `max_num_batched_tokens`.
    return {"image": 1 if model_config.is_mm_prefix_lm else model_config.max_model_len}


def supply_features(llm: LLM, features_of: Callable[[str], Tensor]) -> None:
    """Have vLLM call `features_of` with an image's digest, when it needs features that its encoder cache lacks."""

    def embed_multimodal(digest: Tensor, **_grids: Tensor) -> list[Tensor]:
        return [features_of(bytes(row.tolist()).hex()) for row in digest]

    llm.apply_model(lambda model: setattr(model, "embed_multimodal", embed_multimodal))


def prompt_with_images(tokens: list[int], images: PlacedImages) -> MultiModalInput:
    """A prompt in the form that vLLM's processor returns, so that vLLM takes the tokens as they are.

    The digests identify the images in the encoder cache and in the prefix cache.
    """
    return mm_input(
        tokens,
        mm_kwargs=MultiModalKwargsItems({"image": [_item(image) for image, _ in images]}),
        mm_hashes={"image": [image.digest for image, _ in images]},
        mm_placeholders={"image": [_placeholder_range(indices) for _, indices in images]},
    )


def positions(llm: LLM, tokens: list[int], images: PlacedImages) -> Tensor | None:
    """[axes, tokens]: the 3-D positions that vLLM gives a prompt. None if it uses plain positions."""
    if not llm.model_config.uses_mrope:
        return None
    features = [
        MultiModalFeatureSpec(_item(image), "image", image.digest, _placeholder_range(indices))
        for image, indices in images
    ]
    return _model(llm).get_mrope_input_positions(tokens, features)[0]


def feature_width(llm: LLM) -> int:
    """The length of a row of features as vLLM's model reads it: an embedding, and one more for each DeepStack level."""
    has_deepstack = llm.model_config.hf_config.model_type in _DEEPSTACK_FAMILIES
    levels = _model(llm).deepstack_num_level if has_deepstack else 0
    return llm.model_config.get_hidden_size() * (1 + levels)


def has_bidirectional_images(llm: LLM) -> bool:
    """Whether an image's tokens should attend to each other in both directions, as in Gemma 3."""
    return llm.model_config.is_mm_prefix_lm


def backend_without_bidirectional_images(llm: LLM) -> str | None:
    """The name of an attention backend in use that would treat such images as causal, without a word."""
    for module in _model(llm).modules():
        if getattr(module, "use_mm_prefix", False) and not module.attn_backend.supports_mm_prefix():
            return str(module.attn_backend.get_name())
    return None


def longest_bidirectional_run(llm: LLM) -> int | None:
    """vLLM treats a run of placeholders as causal if it is longer than this. None means no limit."""
    if getattr(_model(llm), "mm_prefix_clamp_sliding_window", False):
        return None
    return llm.model_config.get_sliding_window()


def _model(llm: LLM) -> Any:
    return llm.apply_model(lambda model: model)[0]


def _item(image: ImageInput) -> MultiModalKwargsItem:
    """All that a request carries of an image. vLLM computes 3-D positions from the grid."""
    values = {"digest": torch.tensor(list(bytes.fromhex(image.digest)), dtype=torch.uint8)}
    if image.grid:
        values["image_grid_thw"] = torch.tensor(image.grid)
    on_host = MultiModalBatchedField(keep_on_cpu=True)
    return MultiModalKwargsItem({name: MultiModalFieldElem(value, on_host) for name, value in values.items()})


def _placeholder_range(indices: Tensor) -> PlaceholderRange:
    """An image's span in its prompt. Other tokens may stand between its placeholders, as between SmolVLM's tiles."""
    offset = int(indices[0])
    is_placeholder = torch.zeros(int(indices[-1]) + 1 - offset, dtype=torch.bool)
    is_placeholder[indices - offset] = True
    return PlaceholderRange(offset, len(is_placeholder), None if is_placeholder.all() else is_placeholder)
