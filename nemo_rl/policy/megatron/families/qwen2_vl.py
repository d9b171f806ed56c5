"""The language model of Qwen2-VL and Qwen2.5-VL on the Megatron worker."""

import torch
from torch import Tensor

from nemo_rl.policy.megatron.families.base import Family


class Qwen2VL(Family):
    """A Qwen2 whose RoPE gives each axis of a 3-D position a run of consecutive frequencies."""

    model_types = ("qwen2_vl_text", "qwen2_5_vl_text")

    def rope_axes(self) -> Tensor:
        counts = self.hf_config.rope_parameters.get("mrope_section", (16, 24, 24))
        return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)) % 3
