"""A model's lineage: the base model that it began as, and the stages of training that it has been through since.

An export has its lineage in the front matter of its card. A run reads it from its starting model's card, and copies it
into each checkpoint, so that the next export can add to it. It holds only names that are fit to be published.
"""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from pydantic import BaseModel

from nemo_rl.base.secrets import redacted
from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.base.streams import printable

CARD = "README.md"
CARD_KEY = "nemo_rl"  # of the lineage in a card's front matter
LINEAGE_FILE = "lineage.json"  # in a checkpoint's huggingface/: the lineage of the starting model

_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", re.ASCII)
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---\n", re.DOTALL)
_LONGEST_NAME = 200


class Stage(BaseModel):
    """One run that trained the model."""

    algorithm: str  # empty for a training loop outside a job
    steps: int
    data: list[str] = []
    lora: bool = False


class Lineage(BaseModel):
    """Where a model comes from. `stages` has the earliest first."""

    base: str
    base_is_on_hub: bool
    stages: list[Stage] = []


def read_lineage(model_name: str) -> Lineage:
    """The lineage in the card of a model's folder. Any other model is its own base."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError, RecursionError):
        if front_matter := _FRONT_MATTER.match(Path(model_name, CARD).read_text("utf-8-sig")):
            return Lineage.model_validate(yaml.safe_load(front_matter[1])[CARD_KEY])
    on_hub = hub_id(model_name)
    return Lineage(base=on_hub or public_name(model_name), base_is_on_hub=bool(on_hub))


def stored_lineage(model_files: Path, starting_model: str) -> Lineage:
    """The lineage of a checkpoint's starting model. `model_files` is the checkpoint's huggingface/ folder."""
    with suppress(OSError, ValueError):
        return Lineage.model_validate_json((model_files / LINEAGE_FILE).read_bytes())
    return read_lineage(starting_model)


def hub_id(name: str) -> str | None:
    """The id on the hub that a name stands for, or None if it is a path."""
    if cached := _IN_HUB_CACHE.search(name):
        return f"{cached[1]}/{cached[2]}"
    is_id = _HUB_ID.fullmatch(name) and not os.path.exists(name) and redacted(name) == name
    return name if is_id else None


def public_name(location: Any) -> str:
    """What a card calls a file, a folder or a model: its last part, which says nothing of where it is."""
    text = printable(str(location))
    if text == FROM_PYTHON:
        return "rows from Python"
    if "://" in text:
        return "a remote source"
    path = PurePosixPath(os.path.normpath(text.replace("\\", "/") if re.match(r"[A-Za-z]:\\", text) else text))
    is_home = path.name.startswith("~") or path.parent.name in ("home", "Users") or path == Path.home()
    return "a local folder" if is_home or path.name in ("", "..") else path.name[:_LONGEST_NAME]
