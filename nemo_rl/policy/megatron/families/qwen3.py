"""The dense Qwen3 models on the Megatron worker."""

from nemo_rl.policy.megatron.families.base import Family


class Qwen3(Family):
    """A Llama that normalises each query and key head. The config may give some layers a sliding window."""

    model_types = ("qwen3",)
