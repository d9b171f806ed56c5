"""Reading an argument in a format that writes every value as text, so that only its schema tells 7 from "7"."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from transformers.utils.chat_parsing.response_parser import _coerce

type Schema = dict[str, Any]

_JSON_TYPES = {
    "str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "list": "array",
    "nonetype": "null",
}  # fmt: skip
_ALL_TYPES = tuple(_JSON_TYPES.values())


def read_argument(text: str, name: str, parameters: Schema) -> Any:
    """The value that `text` spells for the parameter `name`, where `parameters` is the tool's whole schema.

    Raises:
        ValueError: The parameter takes a list or an object, and the text is neither.
    """
    schema = (parameters.get("properties") or {}).get(name, parameters.get("additionalProperties"))
    types: list[str] = []
    for choice in _choices(schema, parameters, followed=()):
        if "enum" not in choice:
            types += _declared_types(choice)
        elif text in choice["enum"]:
            return text
        else:
            types += [_type_of(value) for value in choice["enum"] if not isinstance(value, str)]
    if "string" in types:
        return _exact_reading(text, types)
    value = _coerce(text, tuple(types))
    if isinstance(value, str) and {"object", "array"} & {*types}:
        try:  # some templates write lists and objects as Python prints them
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError):
            raise ValueError(f"{text!r:.80} is no {' or '.join(types)}.") from None
    return value


def _choices(schema: Any, root: Schema, followed: tuple[str, ...]) -> Iterator[Schema]:
    """The alternatives that a schema allows, without references and unions, and with `const` as an `enum`."""
    if not isinstance(schema, dict):
        yield {}
        return
    if schema.get("nullable"):  # transformers marks an Optional so
        yield {"type": "null"}
    reference = schema.get("$ref")
    union = schema.get("anyOf") or schema.get("oneOf")
    if "const" in schema:
        yield {"enum": [schema["const"]]}
    elif isinstance(schema.get("enum"), list):
        yield {"enum": schema["enum"]}
    elif schema.get("type"):
        yield {"type": schema["type"]}
    elif isinstance(reference, str):
        if reference not in followed:
            yield from _choices(_referenced(reference, root), root, (*followed, reference))
    elif isinstance(union, list):
        for member in union:
            yield from _choices(member, root, followed)
    elif isinstance(schema.get("allOf"), list):
        # All of its members hold, so the first that limits the value gives its type.
        members = (list(_choices(member, root, followed)) for member in schema["allOf"])
        yield from next((choices for choices in members if {} not in choices), [{}])
    else:
        yield {}


def _referenced(reference: str, root: Schema) -> Any:
    """The part of the tool's schema that a reference such as "#/$defs/Point" names, or None."""
    document, *path = unquote(reference).split("/")
    target: Any = root if document == "#" else None
    for step in path:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _declared_types(choice: Schema) -> list[str]:
    """Some data sets give Python's names, such as "int" or "List[str]". A type that is unknown is taken as text."""
    declared = choice.get("type", "any")
    types: list[str] = []
    for written in declared if isinstance(declared, list) else [declared]:
        name = re.split(r"\W", str(written).lower())[0]
        name = _JSON_TYPES.get(name, name)
        types += _ALL_TYPES if name == "any" else [name if name in _ALL_TYPES else "string"]
    return types


def _type_of(value: Any) -> str:
    return _JSON_TYPES.get(type(value).__name__.lower(), "string")


def _exact_reading(text: str, types: list[str]) -> Any:
    """A value of another type that is written exactly as `text`, in JSON or as Python prints it. Else the text."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text), allow_nan=False))
            kind = _type_of(value)
            is_allowed = kind in types or (kind == "integer" and "number" in types)
            if is_allowed and kind != "string" and text in (json.dumps(value, ensure_ascii=False), str(value)):
                return value
    return text
