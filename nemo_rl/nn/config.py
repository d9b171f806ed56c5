"""The config section `policy.lora`. `nn/lora.py` implements the adapter."""

from typing import Literal

from pydantic import Field, PositiveInt

from nemo_rl.base.section import Section


class LoRAConfig(Section):
    """Train a low-rank adapter on the model's linear layers, and freeze the model itself."""

    enabled: bool = False
    dim: PositiveInt = 8  # the rank
    alpha: PositiveInt = 32
    target_modules: list[str] | None = Field(None, min_length=1)  # None means every layer that can be adapted
    lora_A_init: Literal["uniform", "xavier"] = "uniform"

    @property
    def scale(self) -> float:
        """The factor on the adapter's output."""
        return self.alpha / self.dim
