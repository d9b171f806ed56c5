"""Building the multi-turn environments of one process: the driver, or an episode host on a node of the cluster."""

import resource
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_rl.base.streams import warn
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.dialogue import Dialogue
from nemo_rl.envs.gym.dialogue import GameDialogue
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.program_source import ProgramSource
from nemo_rl.envs.transcript import Chat
from nemo_rl.rollouts.runner import Environment

if TYPE_CHECKING:
    from nemo_rl.envs.endpoint import Endpoint

_FILES_FOR_OTHER_USES = 256
_FILES_PER_EPISODE = 3  # the connection to its process, its lifeline, and an agent's connection to the endpoint


@dataclass(frozen=True)
class EnvironmentSpec:
    """All that is needed to build a multi-turn environment. It can be pickled."""

    config: EnvConfig
    source: ProgramSource
    withheld_variables: frozenset[str]  # the environment variables that episodes do not get
    chat: Chat
    max_turns: int
    model_name: str  # which the endpoint reports


class EnvironmentBuilder:
    """Builds environments, which share their fork servers and endpoints where they can. `stack` closes those."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._processes: dict[tuple[str, frozenset[str]], EpisodeProcesses] = {}
        self._endpoints: dict[tuple[str, int], Endpoint] = {}  # by host and port

    def processes_of(
        self, source: ProgramSource, withheld_variables: frozenset[str], snapshot_files: Mapping[str, bytes] = {}
    ) -> EpisodeProcesses:
        """Return the processes that run this code. The arguments and errors are those of `EpisodeProcesses`."""
        key = (repr(source), withheld_variables)
        if key not in self._processes:
            source.register_secrets()
            processes = EpisodeProcesses(source, withheld_variables, snapshot_files)
            self._processes[key] = self._stack.enter_context(closing(processes))
        return self._processes[key]

    def build(self, spec: EnvironmentSpec, snapshot_files: Mapping[str, bytes] = {}, plays: bool = True) -> Environment:
        """Build an environment. Unless it `plays`, it only scores episodes. Raises UserError if it cannot start."""
        config = spec.config
        if plays:
            _allow_open_files(config.max_concurrent_episodes)
        processes = self.processes_of(spec.source, spec.withheld_variables, snapshot_files)
        if config.gym:
            return GameDialogue(config, spec.chat, processes, spec.max_turns)
        if not config.agent:
            return Dialogue(config, spec.chat, processes, spec.max_turns)

        from nemo_rl.envs.agent import Agent  # only agents need a web server, which is slow to import

        return Agent(config, spec.chat, processes, spec.max_turns, self._endpoint_of(spec) if plays else None)

    def _endpoint_of(self, spec: EnvironmentSpec) -> "Endpoint":
        from nemo_rl.envs.endpoint import Endpoint

        address = (spec.config.endpoint_host, spec.config.endpoint_port)
        if address not in self._endpoints:
            self._endpoints[address] = self._stack.enter_context(closing(Endpoint(*address, spec.model_name)))
        return self._endpoints[address]


def _allow_open_files(episodes: int) -> None:
    """Raise the limit on open files, which is often as low as 1,024. Warns if it stays too low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _FILES_FOR_OTHER_USES + _FILES_PER_EPISODE * episodes
    if hard != resource.RLIM_INFINITY and hard < needed:
        warn(
            f"{episodes:,} episodes at once would need {needed:,} open files, and the system allows {hard:,}. If so "
            "many run, lower env.max_concurrent_episodes, or raise the limit that ulimit -Hn shows."
        )
    generous = 4 * needed  # an agent may open several connections, and other data sets have episodes too
    wanted = generous if hard == resource.RLIM_INFINITY else min(generous, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
