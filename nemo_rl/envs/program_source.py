"""The user's episode code on its way from the config to the fork server, where it becomes a `Program`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from nemo_rl.envs.program import Program
from nemo_rl.runtime.user_code import UserImporter, object_digest, pickled, unpickled

if TYPE_CHECKING:  # the fork server starts sooner without the config classes
    from nemo_rl.envs.config import EnvConfig


@dataclass(frozen=True)
class ProgramSource:
    """All that another process needs to load the episode code. Data sets with equal sources share a fork server.

    Attributes:
        names_by_key: As `EnvConfig.program`.
        digests: Of the code that was given as Python objects, by its names.
        payload: Those objects, pickled in the same order.
    """

    names_by_key: Mapping[str, Sequence[str]]
    digests: Mapping[str, str] = field(compare=False)
    payload: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, config: "EnvConfig", objects: Mapping[str, Callable[..., Any]]) -> Self:
        """`objects` is the code that a Python caller has passed, by name. Raises UserError if it cannot be copied."""
        names = {name for names in config.program.values() for name in names}
        used = {name: code for name, code in objects.items() if name in names}
        payload = pickled(f"The code of {_keys(config.program)}", list(used.values()), copy_imports=False)
        return cls(config.program, {name: object_digest(code) for name, code in used.items()}, payload)

    @property
    def what(self) -> str:
        """How messages name the code."""
        return _keys(self.names_by_key)

    def load(self, importer: UserImporter) -> Program:
        """Import the code into this process. Raises UserError if that fails."""
        first_key = next(iter(self.names_by_key))
        objects = dict(zip(self.digests, unpickled(f"env.{first_key}", self.payload), strict=True))
        tools: list[Any] = []
        other_code = {}
        for key, names in self.names_by_key.items():
            for name in names:
                code = objects[name] if name in objects else importer.load(f"env.{key}", name)
                if key != "tools":
                    other_code[key] = code
                elif isinstance(code, list | tuple):
                    tools += code
                else:
                    tools.append(code)
        return Program(tools, **other_code)


def _keys(names_by_key: Mapping[str, Sequence[str]]) -> str:
    return " and ".join(f"env.{key}" for key in names_by_key)
