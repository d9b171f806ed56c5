"""`data.prompt_template`: text with `{}` for a row's prompt, and `{name}` for one of its columns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Formatter
from typing import Any, Self

from nemo_rl.data.rows import Row, as_text, is_blank, unwrapped
from nemo_rl.errors import UserError, first_line

_KEY = "data.prompt_template"


@dataclass(frozen=True)
class PromptTemplate:
    text: str

    @classmethod
    def read(cls, given: str) -> Self:
        """`given` is the template, or the path of a file that holds it."""
        try:
            text = given if "{" in given else Path(given).expanduser().read_text("utf-8-sig")
            fields = [field for _, *field in Formatter().parse(text) if field[0] is not None]
        except (OSError, ValueError) as error:
            raise UserError(
                f"{_KEY} is neither text with {{}} nor a readable file of that ({first_line(error)})."
            ) from error
        names = [name for name, _, _ in fields]
        if not names or names.count("") > 1 or any(form or conversion for _, form, conversion in fields):
            raise UserError(
                f"{_KEY} needs one {{}} for the prompt, or names of columns, as in {{context}}. Write other braces "
                "twice: \\boxed{{}}."
            )
        return cls(text)

    @property
    def wraps_prompt(self) -> bool:
        """Whether it has `{}`. If not, the columns that it names are the whole prompt."""
        return any(name == "" for _, name in self._parts)

    def columns(self, row: Row) -> dict[str, str]:
        """The row's column for each name in the template. Raises if the row lacks one."""
        return {name: str(row.choose(name, (), _KEY)) for _, name in self._parts if name}

    def fill(self, row: Row, prompt: str = "") -> str:
        values: Mapping[str | None, str] = {
            None: "",
            "": prompt,
            **{name: _shown(row.columns[column], row) for name, column in self.columns(row).items()},
        }
        return "".join(literal + values[name] for literal, name in self._parts)

    @cached_property
    def _parts(self) -> list[tuple[str, str | None]]:
        """Each stretch of literal text, with the name of the field that follows it."""
        return [(literal, name) for literal, name, _, _ in Formatter().parse(self.text)]


def _shown(value: Any, row: Row) -> str:
    """Text as it is, a list of texts with one to a line, and anything else as JSON."""
    if is_blank(value):
        return ""
    items = unwrapped(value, row.origin)
    if isinstance(items, list) and None not in (texts := list(map(as_text, items))):
        return "\n".join(map(str, texts))
    return as_text(value) or json.dumps(value, ensure_ascii=False, default=str)
