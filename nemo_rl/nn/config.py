"""The config section `policy.lora`. `nn/lora.py` implements the adapter."""

from typing import Literal

from pydantic import Field, PositiveInt

from nemo_rl.base.section import Section


class LoRAConfig(Section):
    """Train a low-rank adapter on the model's linear layers, and freeze the model itself."""

    enabled: bool = False
    """Whether to train only LoRA adapters."""

    dim: PositiveInt = 8
    """The rank of each adapter."""

    alpha: PositiveInt = 32
    """An adapter's output is multiplied by `alpha` divided by `dim`."""

    target_modules: list[str] | None = Field(None, min_length=1)
    """The linear layers that get an adapter, by the endings of their names, such as `[q_proj,v_proj]`. Null means every
    linear layer that can take one, which excludes the head. See docs/reference/lora.md#which-layers-get-an-adapter.
    """

    lora_A_init: Literal["uniform", "xavier"] = "uniform"
    """How an adapter's first factor is initialised: `uniform`, as in peft, or `xavier`."""

    @property
    def scale(self) -> float:
        """The factor on the adapter's output."""
        return self.alpha / self.dim
