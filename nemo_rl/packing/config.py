"""The config sections `policy.sequence_packing` and `policy.dynamic_batching`, which choose the batching mode."""

from typing import Literal, Self

from pydantic import PositiveInt, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from nemo_rl.base.section import Section
from nemo_rl.packing.bins import PACKERS


class TokenBudgets(Section):
    """The keys that both sections have: the most tokens in a microbatch, with and without a backward pass."""

    enabled: bool = True
    """Whether to use this batching mode. If both modes are on, sequence packing is used for every model that can be
    packed. If both are off, a microbatch has `policy.train_micro_batch_size` padded rows.
    """

    train_mb_tokens: PositiveInt | Literal["auto"] | None = None
    """The token budget of a microbatch in a training pass, including any padding. Null means 2,048 for each
    context-parallel rank, or the length of the longest sequence if that is more. `auto` measures at the start what fits
    in memory. See docs/reference/packing.md#the-token-budget.
    """

    logprob_mb_tokens: PositiveInt | None = None
    """The token budget of a microbatch in a pass without gradients. Null means the training budget."""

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
    """The packer, which assigns sequences to microbatches: `min_slack`, `concatenative`, `first_fit_decreasing`,
    `first_fit_shuffle` or `modified_first_fit_decreasing`. See docs/reference/packing.md#packers.
    """

    share_prefixes: bool = True
    """Whether a prefix that several sequences have in common is computed only once in a microbatch."""

    scheduler: Literal["dp_balanced", "dynamic_cp"] = "dp_balanced"
    """How many ranks share a microbatch under context parallelism. With `dp_balanced`, it is always
    `context_parallel_size` ranks. With `dynamic_cp`, it is the fewest ranks that hold the microbatch's longest
    sequence. See docs/reference/parallelism.md#context-parallelism.
    """

    max_seqlen_per_dp_cp_rank: PositiveInt | None = None
    """The token budget of a training microbatch, stated for one context-parallel rank. It is an alternative to
    `train_mb_tokens`, so set only one of the two. With null, `train_mb_tokens` decides.
    """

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
    """Rows are padded to a multiple of this number of tokens."""
