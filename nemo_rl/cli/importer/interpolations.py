"""Resolving the `${...}` interpolations of a recipe.

The imported config must not contain the value of an environment variable, because that may be a secret, and may differ
where the job runs. So a recipe is resolved twice: with the variables' current values, for the rules and the checks,
and with the variables kept as interpolations, for the file and the report.
"""

import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.config.limits import check_interpolations
from nemo_rl.errors import first_line

# Two marker characters, which Unicode reserves for a program's internal use.
# The first replaces the "${" of an interpolation that is kept, so that OmegaConf does not resolve it.
KEPT_OPENING = "\ufdd3"
# The second replaces the result of arithmetic on a variable. Our configs have no arithmetic, so it cannot be kept.
_COMPUTED = "\ufdd4"

_ARITHMETIC: dict[str, Callable[..., Any]] = {"mul": operator.mul, "div": operator.truediv, "max": max}


def resolve_with_current_values(config: dict[str, Any]) -> Any:
    """Resolve all interpolations. Only a variable that is not set, and has no default, stays an interpolation."""
    return _resolve(config, {"oc.env": _current_value, "oc.decode": _decode, **_ARITHMETIC})


def resolve_keeping_variables(config: dict[str, Any]) -> Any:
    """Resolve all interpolations but those of environment variables, which then begin with `KEPT_OPENING`."""
    arithmetic = {name: partial(_compute_unless_variable, function) for name, function in _ARITHMETIC.items()}
    return _resolve(config, {"oc.env": _kept_variable, "oc.decode": _decode, **arithmetic})


def has_variable(value: Any) -> bool:
    """Whether a resolved value contains a kept environment variable."""
    return _contains(value, KEPT_OPENING)


def is_computed(value: Any) -> bool:
    """Whether a resolved value comes from arithmetic on an environment variable."""
    return _contains(value, _COMPUTED)


def decoded(text: str) -> str:
    """Wrap a kept interpolation in `oc.decode`, which reads a variable's text as a number, a list and so on."""
    return f"{KEPT_OPENING}oc.decode:{text}}}"


def restore_interpolations(text: str) -> str:
    """Give kept interpolations their usual spelling again, for output."""
    return text.replace(KEPT_OPENING, "${")


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested dicts and lists, and apply `change` to each value in them that is neither."""
    if isinstance(value, dict):
        return {key: map_values(child, change) for key, child in value.items()}
    if isinstance(value, list):
        return [map_values(child, change) for child in value]
    return change(value)


def _contains(value: Any, marker: str) -> bool:
    if isinstance(value, dict):
        return any(_contains(child, marker) for child in value.values())
    if isinstance(value, list):
        return any(_contains(child, marker) for child in value)
    return isinstance(value, str) and marker in value


def _resolve(config: dict[str, Any], resolvers: dict[str, Callable[..., Any]]) -> Any:
    """Resolve the config's interpolations with `resolvers`.

    OmegaConf's resolvers are global to the process, so ours are registered under a prefix that no one else uses.
    """

    def with_prefixed_resolvers(value: Any) -> Any:
        if isinstance(value, str):
            for name in resolvers:
                value = value.replace("${" + name + ":", "${nemo_rl_import." + name + ":")
        return value

    check_interpolations(config)
    for name, function in resolvers.items():
        OmegaConf.register_new_resolver(f"nemo_rl_import.{name}", function, replace=True)
    prefixed = OmegaConf.create(map_values(config, with_prefixed_resolvers))
    return OmegaConf.to_container(prefixed, resolve=True, throw_on_missing=True)


def _current_value(name: str, *default: Any) -> str | None:
    """Like OmegaConf's `oc.env`, but a variable that is not set is no error."""
    if name in os.environ:
        return os.environ[name]
    if not default:
        return _kept_variable(name)
    return None if default[0] is None else str(default[0])


def _kept_variable(name: str, *default: Any) -> str:
    arguments = ",".join([name, *map(_as_argument, default)])
    return f"{KEPT_OPENING}oc.env:{arguments}}}"


def _as_argument(value: Any) -> str:
    """Write a value in OmegaConf's grammar for the arguments of a resolver."""
    if value is None:
        return "null"
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'") + "'"
    return str(value)


def _decode(text: str | None) -> Any:
    """Like OmegaConf's `oc.decode`, but the call stays an interpolation if its argument has a kept variable."""
    if text is not None and has_variable(text):
        return decoded(text)
    try:
        config = OmegaConf.create({"text": text, "value": "${oc.decode:${text}}"})
        resolved: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:  # it would name the key "text", instead of the recipe's key
        raise ValueError(first_line(error)) from error
    return resolved["value"]


def _compute_unless_variable(function: Callable[..., Any], *operands: Any) -> Any:
    if any(has_variable(operand) or is_computed(operand) for operand in operands):
        return _COMPUTED
    return function(*operands)
