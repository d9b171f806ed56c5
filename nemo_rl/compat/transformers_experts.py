"""Adding a term to the matrix products of stacked experts, for LoRA (transformers 5.25).

transformers runs the experts of nearly every family through one function, which sorts the rows by expert and calls the
private `_grouped_linear` for each stacked matrix. It has no hook there. So we run a copy of the function that finds our
`_grouped_linear`, which keeps each family's biases, gating and norms as transformers has them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor
from transformers.integrations import moe

# From the rows [rows, inputs], sorted by expert, and the row at which each expert ends, to [rows, outputs].
type Term = Callable[[Tensor, Tensor], Tensor]


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows, which stop at `ends`, by its slice of `matrices` [experts, inputs, outputs].

    Unlike torch's `grouped_mm`, it also works on older GPUs, and when it is compiled in float32.
    """
    return moe._grouped_mm(rows, matrices, ends)


def forward_with_terms(experts: Any, terms: Mapping[str, Term]) -> Callable[..., Tensor]:
    """Make a forward for stacked experts that adds a term to the product with each matrix, by the matrix's name."""

    def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor, **options: Any) -> Tensor:
        product = moe._grouped_linear(rows, weight, ends, **options)
        for name, term in terms.items():
            if getattr(experts, name) is weight:
                return product + term(rows, ends)
        raise RuntimeError(f"{type(experts).__name__} multiplies by a matrix that is none of {list(terms)}")

    file_globals = vars(moe) | {"_grouped_linear": grouped_linear}
    return partial(FunctionType(moe.grouped_mm_experts_forward.__code__, file_globals), experts)
