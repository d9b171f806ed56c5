"""An entry of `env.mcp_servers`."""

import os
import re
import shlex
from collections.abc import Mapping
from string import Template
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from nemo_rl.base.section import Section
from nemo_rl.envs.mcp.keys import NamedValue, is_key, may_be_key, parts_of_command, parts_of_url
from nemo_rl.errors import UserError

_URL = re.compile(r"\s*(?:[A-Za-z][\w+.-]*://|\$\{?\w+\}?\s*$)")  # a variable alone can only be a URL
_HTTP_URL = re.compile(r"(?i)https?://[^/?#:\s]")
_LAUNCHER = re.compile(r"python[\d.]*|node|npx|uvx?|docker|bash|sh")  # none is a server without arguments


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
        return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()

    @property
    def key_variables(self) -> list[str]:
        """The names of the environment variables that the entry refers to, and that may hold a key."""
        return [
            variable
            for name, text in self._named_values
            for variable in Template(text).get_identifiers()
            if may_be_key(name, os.environ.get(variable, "").strip())
        ]

    def expanded_url(self) -> str:
        """The URL with its variables' values. Raises UserError if one is not set, or if the result is no URL."""
        url = self.expanded(str(self.url)).strip()
        if not _HTTP_URL.match(url):
            raise UserError(
                f"The URL of the MCP server {self.label} must begin with http:// or https:// and a host. Check the "
                "values of its variables."
            )
        return url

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
    def _named_values(self) -> list[NamedValue]:
        """The texts that may have variables, and the parts of the URLs in them."""
        texts = [("url", self.url or ""), *self.env.items(), *self.headers.items()]
        return texts + [part for _, text in texts for part in parts_of_url(text)]

    @model_validator(mode="before")
    @classmethod
    def _join_words(cls, entry: Any) -> Any:
        """Accept a command as a list of words, or as a program with `args`, as other MCP clients' configs have it."""
        if not isinstance(entry, Mapping) or not ("args" in entry or isinstance(entry.get("command"), list)):
            return entry
        rest = dict(entry)
        command, args = rest.pop("command", None), rest.pop("args", None) or []
        if command is None:
            raise ValueError("args needs a command")
        words = [*(command if isinstance(command, list) else [command]), *(args if isinstance(args, list) else [None])]
        if not all(type(word) in (str, int, float) for word in words):
            raise ValueError("give a server's args as a list of words, such as [server.py, --debug, 'true']")
        return rest | {"command": shlex.join(map(str, words))}

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give each server either a command or a url")
        if self.url is not None:
            urlsplit(self.url)  # raises ValueError for a malformed host
            if not (self.url.startswith("$") or _HTTP_URL.match(self.url)):  # `expanded_url` checks a variable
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
        if len(words) == 1 and _LAUNCHER.fullmatch(os.path.basename(words[0])):
            raise ValueError(f"{words[0]} alone is no server; give each as one command, such as 'python server.py'")
        if self.headers:
            raise ValueError("headers would be ignored, because a command is not reached over HTTP; use env")
        return self

    @model_validator(mode="after")
    def _check_has_no_secret(self) -> Self:
        if not all(Template(text).is_valid() for _, text in self._named_values):
            raise ValueError("a $ begins the name of an environment variable; for the sign itself, write $$")
        for name, text in self._named_values:
            if not Template(text).get_identifiers() and is_key(name, text):
                raise ValueError(
                    f"the key in {name} would be stored with the run; put it in an environment variable, and write "
                    "$NAME in its place"
                )
        for name, text in parts_of_command(shlex.split(self.command or "")):
            # The server, or a shell that the command names, may expand a variable of `env`.
            if not Template(text).get_identifiers() and is_key(name, text):
                raise ValueError(
                    f"the key in {name} would be stored with the run; put it in an environment variable, and give it "
                    "to the server with env: {ITS_NAME: $NAME}"
                )
        return self
