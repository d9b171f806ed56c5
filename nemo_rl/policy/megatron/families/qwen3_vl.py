"""The language models of Qwen3-VL on the Megatron worker. `images.py` adds their deepstack features."""

from torch import Tensor

from nemo_rl.policy.megatron.families.base import interleaved_rope_axes
from nemo_rl.policy.megatron.families.qwen3 import Qwen3
from nemo_rl.policy.megatron.families.qwen3_moe import Qwen3Moe


class Qwen3VL(Qwen3):
    """A Qwen3 whose RoPE deals its frequencies to the axes of a 3-D position in turn."""

    model_types = ("qwen3_vl_text",)

    def rope_axes(self) -> Tensor:
        counts = self.hf_config.rope_parameters.get("mrope_section", (24, 20, 20))
        return interleaved_rope_axes(counts, self.rotary_width() // 2)


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    """The same, with experts."""

    model_types = ("qwen3_vl_moe_text",)

    def normalises_top_k(self) -> bool:
        return True
