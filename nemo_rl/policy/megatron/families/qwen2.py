"""Qwen2 and Qwen2.5 on the Megatron worker."""

from nemo_rl.policy.megatron.families.base import Family


class Qwen2(Family):
    """A Llama with biases on query, key and value. The config may give some layers a sliding window."""

    model_types = ("qwen2",)
