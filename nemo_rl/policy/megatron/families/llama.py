"""Llama on the Megatron worker."""

from nemo_rl.policy.megatron.families.base import Family


class Llama(Family):
    model_types = ("llama",)

    def sliding_window(self, layer: int) -> None:
        """Return no window. Some Llama configs have the key `sliding_window`, but transformers' Llama ignores it."""
        return None
