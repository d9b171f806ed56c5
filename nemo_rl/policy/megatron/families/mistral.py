"""Mistral on the Megatron worker. Its weight mapping, settings and layer spec are those of `Family`."""

from nemo_rl.policy.megatron.families.base import Family


class Mistral(Family):
    """A Llama whose layers all use the config's sliding window, if it has one."""
