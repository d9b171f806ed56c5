"""The config classes of the `loss_fn` section. They are separate from `losses.py`, which imports torch."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

import nemo_rl

DEFAULT_TRUNCATION = 2.0  # the upper bound of an importance weight


class LossFunctionConfig(nemo_rl.Section):
    """A `loss_fn` section in which the user may name a loss of their own, as `file.py:name`."""

    function: str | None = Field(None, min_length=1)

    def _refuse_beside_a_function(self, *keys: str) -> None:
        """Refuse changes to `keys` if `function` is set, because they affect only the built-in loss."""
        for key in keys:
            if self.function and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} would be ignored, because your function replaces that part of the loss")


class LossConfig(LossFunctionConfig):
    """GRPO's `loss_fn` section: the settings of `ClippedLoss`."""

    reference_policy_kl_penalty: NonNegativeFloat = 0.0
    kl_output_clamp_value: PositiveFloat | None = None
    entropy_bonus: NonNegativeFloat = 0.0
    ratio_clip_min: float = Field(0.2, ge=0, le=1)
    ratio_clip_max: NonNegativeFloat = 0.2
    ratio_clip_c: float | None = Field(None, gt=1)
    use_cispo: bool = False
    sequence_level_importance_ratios: bool = False
    use_importance_sampling_correction: bool | None = None
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    truncated_importance_sampling_ratio: float | None = Field(None, ge=1)
    truncated_importance_sampling_ratio_min: float | None = Field(None, ge=0, le=1)
    token_level_loss: bool = True
    normalize_by_max_length: bool = False

    def with_default_correction(self) -> Self:
        """Turn on truncated importance sampling, unless the user has said whether to correct."""
        if self.use_importance_sampling_correction is not None:
            return self
        ratio = self.truncated_importance_sampling_ratio or DEFAULT_TRUNCATION
        changes = {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio": ratio}
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        self._refuse_beside_a_function(
            "ratio_clip_min", "ratio_clip_max", "ratio_clip_c", "use_cispo", "sequence_level_importance_ratios"
        )
        if self.use_cispo and self.ratio_clip_c:
            raise ValueError("use_cispo=true would ignore ratio_clip_c; ratio_clip_max is its bound")
        if self.truncated_importance_sampling_ratio and self.use_importance_sampling_correction is False:
            raise ValueError("truncated_importance_sampling_ratio needs use_importance_sampling_correction=true")
        for key in ("truncated_importance_sampling_type", "truncated_importance_sampling_ratio_min"):
            if getattr(self, key) and not self.truncated_importance_sampling_ratio:
                raise ValueError(f"{key} needs truncated_importance_sampling_ratio, the upper bound of a weight")
        if self.normalize_by_max_length and not self.token_level_loss:
            raise ValueError("normalize_by_max_length=true weighs all tokens alike, so it needs token_level_loss=true")
        return self


class DivergenceConfig(LossFunctionConfig):
    """Distillation's `loss_fn` section: the settings of `Divergence`."""

    kl_type: Literal["forward", "reverse", "mixed"] = "mixed"
    mixed_kl_weight: float = Field(0.5, ge=0, le=1)

    @property
    def forward_weight(self) -> float:
        """The share of the forward KL in the loss. The reverse KL has the rest."""
        return {"forward": 1.0, "reverse": 0.0, "mixed": self.mixed_kl_weight}[self.kl_type]

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        self._refuse_beside_a_function("kl_type", "mixed_kl_weight")
        if self.kl_type != "mixed" and self.mixed_kl_weight != type(self).model_fields["mixed_kl_weight"].default:
            raise ValueError(f"kl_type={self.kl_type} would ignore mixed_kl_weight; remove it, or set kl_type=mixed")
        return self
