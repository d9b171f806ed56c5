"""Resolving a recipe's interpolations, except that those of environment variables stay as they are written.

A variable may hold a secret, and may have another value where the job runs.
"""

import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.base.config_limits import check_interpolations
from nemo_rl.errors import first_line

# It stands for the "${" of an interpolation that stays. Unicode reserves it for a program's internal use.
OPENING = "\ufdd3"
# The result of arithmetic on a variable. It cannot stay an interpolation, as our configs have no arithmetic.
COMPUTED = "\ufdd4"
_ARITHMETIC: dict[str, Callable[..., Any]] = {"mul": operator.mul, "div": operator.truediv, "max": max}


def with_current_values(config: dict[str, Any]) -> Any:
    """The config with all interpolations resolved. A variable that is not set, and has no default, stays."""
    return _resolved(config, {"oc.env": _current_value, "oc.decode": _decode, **_ARITHMETIC})


def with_variables(config: dict[str, Any]) -> Any:
    """The config with all interpolations resolved but those of variables, which begin with `OPENING`."""
    arithmetic = {name: partial(_compute, function) for name, function in _ARITHMETIC.items()}
    return _resolved(config, {"oc.env": _interpolation, "oc.decode": _decode, **arithmetic})


def has_variable(value: Any) -> bool:
    return _holds(value, OPENING)


def is_computed(value: Any) -> bool:
    return _holds(value, COMPUTED)


def spelled_out(text: str) -> str:
    return text.replace(OPENING, "${")


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts and lists, with `change` applied to each value in them."""
    if isinstance(value, dict):
        return {key: map_values(item, change) for key, item in value.items()}
    return [map_values(item, change) for item in value] if isinstance(value, list) else change(value)


def _holds(value: Any, mark: str) -> bool:
    if isinstance(value, dict | list):
        return any(_holds(item, mark) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and mark in value


def _resolved(config: dict[str, Any], resolvers: dict[str, Callable[..., Any]]) -> Any:
    """OmegaConf's resolvers belong to the whole process, so ours get names that no one else uses."""

    def renamed(value: Any) -> Any:
        for name in resolvers if isinstance(value, str) else ():
            value = value.replace(f"${{{name}:", f"${{nemo_rl_import.{name}:")
        return value

    check_interpolations(config)
    for name, function in resolvers.items():
        OmegaConf.register_new_resolver(f"nemo_rl_import.{name}", function, replace=True)
    return OmegaConf.to_container(OmegaConf.create(map_values(config, renamed)), resolve=True, throw_on_missing=True)


def _current_value(name: str, *default: Any) -> str | None:
    if name in os.environ:
        return os.environ[name]
    if not default:
        return _interpolation(name)
    return None if default[0] is None else str(default[0])


def _interpolation(name: str, *default: Any) -> str:
    return f"{OPENING}oc.env:{','.join([name, *map(_as_argument, default)])}}}"


def _as_argument(value: Any) -> str:
    if value is None:
        return "null"
    return "'" + value.replace("'", "\\'") + "'" if isinstance(value, str) else str(value)


def _decode(text: str | None) -> Any:
    if has_variable(text):
        return f"{OPENING}oc.decode:{text}}}"
    try:
        config = OmegaConf.create({"text": text, "value": "${oc.decode:${text}}"})
        resolved: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:  # which would name the key "text", and not the recipe's
        raise ValueError(first_line(error)) from error
    return resolved["value"]


def _compute(function: Callable[..., Any], *operands: Any) -> Any:
    return COMPUTED if has_variable(list(operands)) or is_computed(list(operands)) else function(*operands)
