"""The `policy.lora` section."""

from typing import Literal

from pydantic import Field, PositiveInt

from nemo_rl.base.section import Section


class LoRAConfig(Section):
    enabled: bool = False
    dim: PositiveInt = 8
    alpha: PositiveInt = 32
    target_modules: list[str] | None = Field(None, min_length=1)
    lora_A_init: Literal["uniform", "xavier"] = "uniform"

    @property
    def scale(self) -> float:
        return self.alpha / self.dim
