"""The user's episode code on its way from the config to the fork server, where it becomes a `Program`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nemo_rl.base.secrets import register_secret
from nemo_rl.envs.names import is_code_name
from nemo_rl.envs.program import Program
from nemo_rl.errors import UserError
from nemo_rl.runtime.user_code import UserImporter, object_digest, pickled, unpickled
from nemo_rl.runtime.user_code.loading import explaining_import_errors

if TYPE_CHECKING:  # the fork server starts sooner without the config classes
    from nemo_rl.envs.config import EnvConfig
    from nemo_rl.envs.gym.game import Game
    from nemo_rl.envs.mcp.client import McpServers
    from nemo_rl.envs.mcp.config import McpServerConfig


@dataclass(frozen=True)
class ProgramSource:
    """All that another process needs to load the episode code. Data sets with equal sources share a fork server.

    Attributes:
        names_by_key: As `EnvConfig.program`.
        digests: Of the code that was given as Python objects, by its names.
        payload: Those objects, pickled in the same order.
        gym_kwargs: The value of that key.
        mcp_servers: As `EnvConfig.servers`.
        mcp_start_seconds: How long such a server may take to start.
    """

    names_by_key: Mapping[str, Sequence[str]]
    digests: Mapping[str, str] = field(compare=False)
    payload: bytes = field(compare=False, repr=False)
    gym_kwargs: Mapping[str, Any] = field(default_factory=dict)
    mcp_servers: Sequence["McpServerConfig"] = ()
    mcp_start_seconds: float = 0

    @classmethod
    def of(cls, config: "EnvConfig", objects: Mapping[str, Callable[..., Any]]) -> Self:
        """`objects` is the code that a Python caller has passed, by name. Raises UserError if it cannot be copied."""
        names = {name for names in config.program.values() for name in names}
        used = {name: code for name, code in objects.items() if name in names}
        payload = pickled(f"The code of {_keys(config.program)}", list(used.values()), copy_imports=False)
        return cls(
            names_by_key=config.program,
            digests={name: object_digest(code) for name, code in used.items()},
            payload=payload,
            gym_kwargs=config.gym_kwargs if config.gym else {},
            mcp_servers=config.servers,
            mcp_start_seconds=config.timeout_seconds if config.servers else 0,
        )

    def register_secrets(self) -> None:
        """Have this process redact the keys that MCP servers get, since a server may quote its key."""
        for server in self.mcp_servers:
            for variable in server.key_variables:
                register_secret(variable)

    @property
    def what(self) -> str:
        """How messages name the code."""
        return _keys(self.names_by_key)

    def load(self, importer: UserImporter) -> Program:
        """Import the code into this process. Raises UserError if that fails."""
        for key, package, extra in (("gym", "gymnasium", "gym"), ("mcp_servers", "mcp", "mcp")):
            if key in self.names_by_key:
                _check_is_installed(key, package, extra)
        first_key = next(iter(self.names_by_key))
        objects = dict(zip(self.digests, unpickled(f"env.{first_key}", self.payload), strict=True))
        tools: list[Any] = []
        other_code: dict[str, Any] = {}
        for key, names in self.names_by_key.items():
            if key == "gym":
                other_code["game"] = self._load_game(names[0], objects, importer)
                continue
            if key == "mcp_servers":
                other_code[key] = self._load_servers()
                continue
            for name in names:
                code = objects[name] if name in objects else importer.load(f"env.{key}", name)
                if key != "tools":
                    other_code[key] = code
                elif isinstance(code, list | tuple):
                    tools += code
                else:
                    tools.append(code)
        return Program(tools, **other_code)

    def _load_game(self, name: str, objects: Mapping[str, Any], importer: UserImporter) -> "Game":
        from nemo_rl.envs.gym.game import Game

        if name in objects:
            source = objects[name]
        elif is_code_name(name):
            source = importer.load("env.gym", name)
        else:
            location, _, source = name.rpartition(":")
            if location:
                _import_to_register(location)
        return Game(source, self.gym_kwargs)

    def _load_servers(self) -> "McpServers":
        with explaining_import_errors("mcp", "env.mcp_servers, which needs the version of the extra nemo-rl[mcp]"):
            from nemo_rl.envs.mcp.client import McpServers

        return McpServers(self.mcp_servers, self.mcp_start_seconds)


def _check_is_installed(key: str, package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(
            f"env.{key} needs the package {package}, which comes with the extra {extra}. Run uv sync --extra {extra}, "
            f"or pip install 'nemo-rl[{extra}]'."
        )


def _import_to_register(location: str) -> None:
    """Import the module or file of `location:Id-v0`, which registers the id. It may be in the working folder."""
    path = Path(location).expanduser().resolve()
    folder, module = (path.parent, path.stem) if location.endswith(".py") else (Path.cwd(), location)
    sys.path.append(str(folder))
    with explaining_import_errors(location, "env.gym"):
        importlib.import_module(module)


def _keys(names_by_key: Mapping[str, Sequence[str]]) -> str:
    return " and ".join(f"env.{key}" for key in names_by_key)
