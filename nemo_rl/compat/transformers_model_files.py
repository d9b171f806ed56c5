"""Replacing functions inside transformers' model files, and reading two private attributes (transformers 5).

The DTensor worker runs any model's code with packed operators and fused kernels. transformers has a registry for
attention, but none for RoPE, convolutions or recurrences: each `modeling_*.py` defines these as global functions,
under the same names in every file, and a layer looks them up when it runs. So they are replaced there.
"""

import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from torch import nn

type Function = Callable[..., Any]

_ROPE = "apply_rotary_pos_emb"
_WRAPPED_MARK = "is_wrapped_by_nemo_rl"


def attention_implementation(model: Any) -> str:
    """The name that `model.set_attn_implementation` last set. There is no public getter."""
    return model.config._attn_implementation


def layer_class_names(model: Any) -> Collection[str]:
    """The names of the classes that a model declares as its layers."""
    return model._no_split_modules or ()


def defines_function(model: nn.Module, name: str) -> bool:
    """Whether any of the files that define the model's modules has a global function of this name."""
    return any(name in vars(file) for file in _model_files(model))


def wrap_function(model: nn.Module, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace a global function of the model's files by `wrap(function)`, once and for the rest of the process."""
    for file in _model_files(model):
        function = vars(file).get(name)
        if function is not None and not hasattr(function, _WRAPPED_MARK):
            wrapped = wrap(function)
            setattr(wrapped, _WRAPPED_MARK, True)
            setattr(file, name, wrapped)


def rope_function(module: nn.Module) -> Function | None:
    """The function with which an attention module rotates queries and keys. None for any other module.

    Attention modules have no common base class, so they are recognised by their class names.
    """
    if "Attention" not in type(module).__name__:
        return None
    return getattr(sys.modules.get(type(module).__module__), _ROPE, None)


def forward_with_rope(module: nn.Module, rope: Function) -> Function:
    """Make a forward for an attention module that calls `rope` in place of its `rope_function`.

    The global is replaced only during each call, because other models in the process share the file.
    """
    forward = module.forward
    file_globals = vars(sys.modules[type(module).__module__])

    def patched_forward(*args: Any, **kwargs: Any) -> Any:
        original = file_globals[_ROPE]
        file_globals[_ROPE] = rope
        try:
            return forward(*args, **kwargs)
        finally:
            file_globals[_ROPE] = original

    return patched_forward


def _model_files(model: nn.Module) -> list[ModuleType]:
    names = {type(module).__module__ for module in model.modules()}
    return [sys.modules[name] for name in names if name.startswith("transformers.models.")]
