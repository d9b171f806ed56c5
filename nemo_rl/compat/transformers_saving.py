"""The internals of transformers' `save_pretrained` that an export needs. Written for transformers 5.25.

`save_pretrained` needs the whole model in memory. An export writes one tensor at a time instead, so it has to repeat
the steps that decide which tensors are stored, and under which names.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

# The keys of a serialised config that say only where and with which version it was saved.
PROVENANCE_KEYS = ("_name_or_path", "transformers_version")


def to_file_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming, fusing and splitting that transformers applies to these tensors when it loads the model."""
    return revert_weight_conversion(model, tensors)


def unsaved_names(model: Any) -> Collection[str]:
    """The names of the model's tensors that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def keep_name_prefixes(model: Any) -> None:
    """Make `to_file_layout` treat a model that was built from a config as if `from_pretrained` had loaded it.

    Otherwise it skips the conversions that add a prefix to names. vLLM needs that prefix on a vision tower's tensors.
    """
    model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
