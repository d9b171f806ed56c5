"""What episodes' processes need of the system, and that they never outlive the run."""

import asyncio
import resource
from contextlib import closing

import psutil

from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.content import ContentReader
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.program_source import ProgramSource
from tests.support.scripted import call, player
from tests.support.waiting import is_running, until

NAMES = "tests.support.programs"


def test_a_hung_episode_ends_with_its_children_although_the_fork_server_was_killed_first(tmp_path):
    file = tmp_path / "ids"
    hang = [{"name": "misbehave", "arguments": {"how": "hang", "file": str(file)}}]

    async def play(processes):
        async with processes.start() as process:
            asking = asyncio.create_task(process.ask("", None, "call_tools", hang, ContentReader(9, False)))
            await asyncio.to_thread(until, lambda: file.exists() and file.read_text())
            running = [psutil.Process(int(word)) for word in file.read_text().split()]
            running[0].parent().kill()
            asking.cancel()
        return running

    source = ProgramSource.of(EnvConfig(tools=f"{NAMES}:misbehave"), {})
    with closing(EpisodeProcesses(source, ())) as processes:
        running = asyncio.run(play(processes))
        until(lambda: not any(map(is_running, running)), seconds=60)


def test_the_limit_on_open_files_is_raised_for_the_episodes_as_far_as_it_goes(tool_folder, capsys):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    config = {"env.tools": f"{NAMES}:add", "cluster.runtime": "local"}
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, hard))
    try:
        with player(tool_folder(), config, size=32) as play:
            assert [episode.reward for episode in play.group(call("add", a=1, b=2), "3").episodes] == [1] * 32
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    with player(tool_folder(), config | {"env.max_concurrent_episodes": 2**40}) as play:
        assert play("3").reward == 1
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert "open files, and the system allows" in "".join(capsys.readouterr())
