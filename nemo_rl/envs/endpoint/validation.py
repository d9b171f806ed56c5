"""Checking the JSON of a request. Each function raises an `ApiError` that names the field that is wrong.

A `path` says where a value is in the body, such as `input.0.content`.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_rl.chat.values import MAX_DEPTH, check_depth
from nemo_rl.envs.endpoint.errors import ApiError, invalid_value, unsupported
from nemo_rl.errors import UserError

MAX_STOPS = 16  # stop strings in a request
MAX_STOP_CHARACTERS = 1000  # in each stop string

type Name = Annotated[str, Field(min_length=1)]
type StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]], Field(max_length=MAX_STOPS)
]


class Fields(BaseModel):
    """The fields of a JSON object that the endpoint reads. Their types must match exactly. Other fields are ignored."""

    model_config = ConfigDict(strict=True)


def read_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None


def read_as[M: BaseModel](model: type[M], value: Any, path: str = "") -> M:
    """Validate an object as a `model`."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise invalid_value(".".join(map(str, [path, *first["loc"]])).lstrip("."), cause) from None


def read_by_type[M: BaseModel](
    models: Mapping[str, type[M]], value: Any, path: str, advice: str, default: str | None = None
) -> M:
    """Validate an object as the model that its field `type` names.

    Args:
        models: The model of each supported type.
        value: The object.
        path: Where the object is in the body.
        advice: What the error for any other type tells the user to do.
        default: The type of an object that has none.
    """
    if not isinstance(value, dict):
        raise invalid_value(path, "Input should be an object")
    kind = default if value.get("type") is None else value["type"]
    if not isinstance(kind, str):
        raise invalid_value(f"{path}.type", f"Input should be one of {', '.join(models)}")
    if kind not in models:
        raise unsupported(f"{path}.type", f"{kind!r:.80} is not supported here, only {', '.join(models)}. {advice}")
    return read_as(models[kind], value, path)


def as_list(value: Any, path: str, text_type: str) -> list[Any]:
    """Read content that is either a list of parts, or a string that stands for one part of the type `text_type`."""
    if isinstance(value, str):
        return [{"type": text_type, "text": value}]
    if not isinstance(value, list):
        raise invalid_value(path, "Input should be a string or a list")
    return value


def refuse_deep_nesting(value: list[Any], path: str) -> None:
    try:
        check_depth(value, path)
    except UserError:
        raise invalid_value(path, f"Nest at most {MAX_DEPTH} levels of lists and objects") from None


def schema_field(body: dict[str, Any], *paths: str) -> str | None:
    """Return the first of these paths at which a request asks for a reply that follows a JSON schema, if any."""
    for path in paths:
        value: Any = body
        for key in (*path.split("."), "type"):
            value = value.get(key) if isinstance(value, dict) else None
        if value == "json_schema":
            return path
    return None


def refuse_fields(body: dict[str, Any], advice_by_field: Mapping[str, str]) -> None:
    """Refuse a request that sets one of these fields."""
    for name, advice in advice_by_field.items():
        if body.get(name):
            raise unsupported(name, f"This field is not supported. {advice}")
