"""The config sections `policy.sequence_packing` and `policy.dynamic_batching`, which choose the batching mode."""

from typing import Literal, Self

from pydantic import PositiveInt, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from nemo_rl.base.section import Section
from nemo_rl.packing.bins import PACKERS


class TokenBudgets(Section):
    """The keys that both sections have: the most tokens in a microbatch, with and without a backward pass."""

    enabled: bool = True
    train_mb_tokens: PositiveInt | Literal["auto"] | None = None
    logprob_mb_tokens: PositiveInt | None = None

    @field_validator("train_mb_tokens", mode="wrap")
    @classmethod
    def _merge_errors(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Give one message, where pydantic would give one for each type of the union."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be a whole number greater than 0, or auto") from None


class SequencePackingConfig(TokenBudgets):
    """`sequence_packing`: a microbatch is its sequences concatenated, with no padding between them."""

    algorithm: str = "min_slack"
    share_prefixes: bool = True
    scheduler: Literal["dp_balanced", "dynamic_cp"] = "dp_balanced"
    max_seqlen_per_dp_cp_rank: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_one_budget(self) -> Self:
        if self.train_mb_tokens and self.max_seqlen_per_dp_cp_rank:
            raise ValueError("set train_mb_tokens (per microbatch) or max_seqlen_per_dp_cp_rank (per rank), not both")
        return self

    @field_validator("algorithm")
    @classmethod
    def _check_algorithm(cls, name: str) -> str:
        if name not in PACKERS:
            raise ValueError(f"choose one of {', '.join(PACKERS)}")
        return name


class DynamicBatchingConfig(TokenBudgets):
    """`dynamic_batching`: a microbatch is padded sequences of similar length."""

    sequence_length_round: PositiveInt = 1
