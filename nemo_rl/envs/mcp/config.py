"""An entry of `env.mcp_servers`."""

import os
import re
import shlex
from string import Template
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, model_validator

from nemo_rl.base.section import Section
from nemo_rl.errors import UserError

_URL = re.compile(r"\s*[A-Za-z][\w+.-]*://")
_NAME_OF_A_SECRET = re.compile(r"(?i)authorization|cookie|secret|passw|(?:api|access).?key|token$")
_USE_A_VARIABLE = "put it in an environment variable, and write $NAME in its place"


class McpServerConfig(Section):
    """One MCP server. In `url`, `headers` and `env`, `$NAME` stands for an environment variable, and `$$` for `$`.

    Variables are read only when a session starts, so the stored config has their names, and not their values.
    """

    command: str | None = None
    """The command that starts a server on stdio. It is split into words as a shell would, but no shell runs it."""

    url: str | None = None
    """The address of a server that is running already."""

    env: dict[str, str] = Field(default_factory=dict)
    """The environment variables that a command gets, in addition to a few basic ones such as `PATH`."""

    headers: dict[str, str] = Field(default_factory=dict)
    """The HTTP headers that are sent to a URL."""

    @classmethod
    def of(cls, entry: "str | McpServerConfig") -> "McpServerConfig":
        """An entry may be a bare command or URL."""
        if not isinstance(entry, str):
            return entry
        return cls(url=entry.strip()) if _URL.match(entry) else cls(command=entry)

    @property
    def label(self) -> str:
        """How messages name the server. A URL is without the parts that may hold a key."""
        if self.url is None:
            return str(self.command)
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def variables(self) -> list[str]:
        """The names of the environment variables that the entry refers to."""
        return [name for text in self._templates for name in Template(text).get_identifiers()]

    def expanded(self, text: str) -> str:
        """Put the variables' values into one of the entry's texts. Raises UserError if one is not set."""
        try:
            return Template(text).substitute(os.environ)
        except KeyError as error:
            raise UserError(
                f"The MCP server {self.label} needs the environment variable {error.args[0]}. Set it. If it is one of "
                "the run's own credentials, also name it in env.pass_variables."
            ) from None

    @property
    def _templates(self) -> list[str]:
        return [self.url or "", *self.env.values(), *self.headers.values()]

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give each server either a command or a url")
        if self.url is not None:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("a server's url begins with http:// or https:// and a host")
            if self.env:
                raise ValueError("env would be ignored, because the server at a url is running already; use headers")
            return self
        try:
            words = shlex.split(str(self.command))
        except ValueError as error:
            raise ValueError(f"a server's command cannot be split into words ({error})") from None
        if not words:
            raise ValueError("a server's command is empty")
        if self.headers:
            raise ValueError("headers would be ignored, because a command is not reached over HTTP; use env")
        return self

    @model_validator(mode="after")
    def _check_has_no_secret(self) -> Self:
        if not all(Template(text).is_valid() for text in self._templates):
            raise ValueError("a $ begins the name of an environment variable; for the sign itself, write $$")
        url = urlsplit(self.url or "")
        values = self.env | self.headers | dict(parse_qsl(url.query))
        secrets = {name: text for name, text in values.items() if _NAME_OF_A_SECRET.search(name)}
        secrets["the url's password"] = url.password or ""
        for name, text in secrets.items():
            if text and not Template(text).get_identifiers():
                raise ValueError(f"the value of {name} would be stored with the run; {_USE_A_VARIABLE}")
        return self
