"""The `loss_fn` section."""

from pydantic import Field, NonNegativeFloat

from nemo_rl.section import Section


class LossConfig(Section):
    reference_policy_kl_penalty: NonNegativeFloat = 0.0
    ratio_clip_min: float = Field(0.2, ge=0, le=1)
    ratio_clip_max: NonNegativeFloat = 0.2
    token_level_loss: bool = True
