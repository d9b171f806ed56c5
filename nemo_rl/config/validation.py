"""Validating a job's values, with messages that name the key."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from nemo_rl.base.section import Section
from nemo_rl.config.dataset_jobs import DPOJob, RMJob, SFTJob
from nemo_rl.config.job import Job
from nemo_rl.config.rollout_jobs import DistillationJob, GRPOJob
from nemo_rl.errors import UserError, nearest

ALGORITHMS: dict[str, type[Job]] = {kind.algorithm: kind for kind in (GRPOJob, SFTJob, DPOJob, RMJob, DistillationJob)}


def validate[J: Job](kind: type[J], values: Mapping[str, Any]) -> J:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(_explain(problem, list(keys(kind))) for problem in error.errors())) from None


def keys(section: type[Section], prefix: str = "", only_text: bool = False) -> Iterator[str]:
    """Every key with a value, in dotted form; or only those that take text or a list of it."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from keys(field.annotation, f"{prefix}{name}.", only_text)
        elif not only_text or _is_text(field.annotation):
            yield prefix + name


def _is_text(annotation: Any) -> bool:
    return annotation is str or (get_origin(annotation) is not dict and any(map(_is_text, get_args(annotation))))


def _explain(error: Mapping[str, Any], known: list[str]) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    if error["type"] == "extra_forbidden":
        return _unknown(key, value, known)
    if error["type"] == "missing":
        return f"{key} needs a value."
    if error["type"] == "model_type":
        return f"{key} is a section; set its keys, such as {next(k for k in known if k.startswith(key + '.'))}."
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not key:
        return f"{message}."
    return f"{key}: {message}." if isinstance(value, Mapping) else f"{key}={value}: {message}."


def _unknown(key: str, value: Any, known: list[str]) -> str:
    for kind in ALGORITHMS.values():
        if any(f"{own}.".startswith(f"{key}.") for own in keys(kind)):
            return f"{key} would be ignored: it belongs to {kind.title}. Remove it."
    while isinstance(value, Mapping) and value:  # a misspelt section: judge by the whole key
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    known = [*known, "policy.optimizer.kwargs.lr", "recipe"]
    guess = nearest(key, known)
    # A near miss is a typo. Otherwise the name may be right and the section wrong.
    if SequenceMatcher(None, key, guess).ratio() < 0.9:
        name = key.rpartition(".")[2]
        guess = nearest(key, [other for other in known if other.rpartition(".")[2] == name] or known)
    return f"Unknown key {key}. Did you mean {guess}?"
