"""Mistral on the Megatron worker."""

from nemo_rl.policy.megatron.families.base import Family


class Mistral(Family):
    """A Llama whose layers all use the config's sliding window, if it has one."""

    model_types = ("mistral",)
