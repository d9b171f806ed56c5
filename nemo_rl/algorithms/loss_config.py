"""The config classes of the losses. They are separate from `losses.py`, which imports torch."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

import nemo_rl

DEFAULT_TRUNCATION = 2.0  # the upper bound of an importance weight


class LossFunctionConfig(nemo_rl.Section):
    """A `loss_fn` section in which the user may name a loss of their own, as `file.py:name`."""

    function: str | None = Field(None, min_length=1)
    """Your own loss, as `file.py:name`. In GRPO and PPO it replaces the clipped policy-gradient term, and in SFT
    and distillation the whole loss. With null, the built-in loss is used. See docs/reference/grpo.md#custom-functions.
    """

    def _refuse_beside_a_function(self, *keys: str) -> None:
        """Refuse changes to `keys` if `function` is set, because they affect only the built-in loss."""
        for key in keys:
            if self.function and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} would be ignored, because your function replaces that part of the loss")


class LossConfig(LossFunctionConfig):
    """The `loss_fn` section of GRPO and PPO: the settings of `ClippedLoss`."""

    reference_policy_kl_penalty: NonNegativeFloat = 0.0
    """The weight of the KL term, which keeps the policy close to its starting weights. At 0, no reference model is
    loaded.
    """

    use_kl_in_reward: bool = False
    """Whether the KL term is subtracted from each token's reward, instead of being added to the loss. It is for PPO and
    REINFORCE++, and has no effect at a weight of 0. See docs/reference/ppo.md#the-kl-term.
    """

    kl_output_clamp_value: PositiveFloat | None = None
    """The upper bound of one token's KL term, before its weight is applied. With null, there is no bound."""

    entropy_bonus: NonNegativeFloat = 0.0
    """The weight of a bonus for the entropy of each next-token distribution."""

    ratio_clip_min: float = Field(0.2, ge=0, le=1)
    """The probability ratio is clipped from below at 1 minus this value."""

    ratio_clip_max: NonNegativeFloat = 0.2
    """The probability ratio is clipped from above at 1 plus this value."""

    ratio_clip_c: float | None = Field(None, gt=1)
    """The bound of dual-clip PPO: where the advantage is negative, the ratio counts as at most this value. With null,
    there is no dual clip.
    """

    use_cispo: bool = False
    """Whether to use CISPO's loss, in which the clipped ratio is only a weight, so that every token keeps its gradient.
    """

    sequence_level_importance_ratios: bool = False
    """Whether to use one ratio for a whole completion, as GSPO does. It is the geometric mean of the tokens' ratios."""

    use_importance_sampling_correction: bool | None = None
    """Whether to weight each token by its probability under the trainer divided by its probability under the generator.
    Null turns the weights on, truncated at 2, in asynchronous runs and whenever the trainer or the generator computes
    in less than float32, unless `function` is set. With null, setting `truncated_importance_sampling_ratio` also turns
    them on. See docs/reference/grpo.md#importance-weights.
    """

    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """What happens to an importance weight outside its bounds. `tis` clamps it, and `icepop` sets it to 0.
    `seq-mask-tis` sets all the weights of an episode to 0 if their geometric mean is outside the bounds. Null means
    `tis`.
    """

    truncated_importance_sampling_ratio: float | None = Field(None, ge=1)
    """The upper bound of an importance weight. Null means 2 where the weights are on by default, and no bound with
    `use_importance_sampling_correction=true`.
    """

    truncated_importance_sampling_ratio_min: float | None = Field(None, ge=0, le=1)
    """The lower bound of an importance weight. It needs an upper bound too. With null, there is no lower bound."""

    token_level_loss: bool = True
    """Whether the loss is the mean over all the tokens of an optimizer step. With false, each sequence's tokens are
    averaged first, and then the sequences.
    """

    normalize_by_max_length: bool = False
    """Whether to divide the loss by the number of completions times `policy.generation.max_new_tokens`, as Dr. GRPO
    does, instead of by the number of sampled tokens. It needs `token_level_loss`.
    """

    @property
    def has_kl_in_reward(self) -> bool:
        return self.use_kl_in_reward and self.reference_policy_kl_penalty > 0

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


class ValueLossConfig(nemo_rl.Section):
    """PPO's `value_loss_fn` section: the settings of `ValueLoss`."""

    scale: PositiveFloat = 0.4
    """The factor by which the critic's loss is multiplied."""

    cliprange: PositiveFloat | None = 0.2
    """How far a step may move a value towards its return before the token stops giving a gradient. It is in the units
    of the reward. With null, values are not clipped.
    """


class DivergenceConfig(LossFunctionConfig):
    """Distillation's `loss_fn` section: the settings of `Divergence`."""

    kl_type: Literal["forward", "reverse", "mixed"] = "mixed"
    """The divergence to minimise: `forward` is KL(teacher, student), `reverse` is KL(student, teacher), and `mixed` is
    a weighted sum of the two.
    """

    mixed_kl_weight: float = Field(0.5, ge=0, le=1)
    """The weight of the forward KL under `kl_type=mixed`. The reverse KL gets 1 minus this value."""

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
