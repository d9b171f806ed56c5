"""`env.mcp_servers`, with the real server of tests/support/mcp_server.py."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.dialogue import Dialogue
from nemo_rl.errors import UserError
from tests.support import games, jobs, local, programs, tool_model
from tests.support.data import write
from tests.support.image_programs import png
from tests.support.scripted import call, player
from tests.support.waiting import is_running, until

SERVER = [sys.executable, str(jobs.ROOT / "tests/support/mcp_server.py")]
COMMAND = shlex.join(SERVER)
KEY = "the-key-of-the-http-server"


@pytest.fixture(autouse=True)
def no_registered_secrets(monkeypatch):
    monkeypatch.setenv("NEMO_RL_REDACTED_VARIABLES", "")


@contextmanager
def http_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*SERVER, "http", str(listener.fileno())], pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    try:
        yield {"url": url, "headers": {"Authorization": "Bearer $DOOR"}}, process
    finally:
        process.kill()
        process.wait()


def results(episode):
    return [message["content"] for message in episode.interaction.messages if message["role"] == "tool"]


def wait_until_gone(file):
    for number in file.read_text().split():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(number))
            until(lambda process=process: not is_running(process), seconds=20)


def test_the_limit_on_starting_servers_works_again_after_a_restart():
    dialogue = Dialogue(EnvConfig(mcp_servers=[COMMAND]), None, None, 1)
    at_once = []

    async def start():
        async with dialogue.server_starts:
            at_once.append(at_once[-1] + 1)
            await asyncio.sleep(0)
            at_once.append(at_once[-1] - 1)

    async def start_many():
        await asyncio.gather(*(start() for _ in range(4 * os.cpu_count())))

    for _ in range(2):
        at_once[:] = [0]
        asyncio.run(start_many())
        assert max(at_once) == 2 * os.cpu_count()


def test_a_server_on_stdio_is_called_and_its_crash_ends_only_one_episode(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "CLOUD_SECRET", "MINE"):
        monkeypatch.setenv(name, f"value of {name}")
    (tmp_path / "red.png").write_bytes(png("red"))
    monkeypatch.chdir(tmp_path)
    server = {"command": f"{COMMAND} 'a b' $HOME ;", "env": {"ITS_API_KEY": "$MINE"}}
    config = {"env.mcp_servers": [server], "env.max_tool_output_chars": 50}
    with player(tool_model.save_model(tmp_path / "model", positions=2048), config, tools=[programs.echo]) as play:
        tools = [tool["function"]["name"] for tool in play.environment.processes.description.tools]
        assert tools == ["echo", "add", "count", "variable", "give", "misbehave"]

        crashed = play(call("count"), call("misbehave", how="crash", file=str(tmp_path / "ids")), "3")
        assert (crashed.stop_reason, crashed.is_unfinished, crashed.reward) == ("crash", True, 0)
        assert "my last words\n[The server exited with status 3.]" in play.reports[0].traceback
        wait_until_gone(tmp_path / "ids")

        episode = play(
            call("count") + call("count") + call("echo", text="mine") + call("add", a=1, b=2),
            "".join(call("variable", key=name) for name in ("HF_TOKEN", "CLOUD_SECRET", "ITS_API_KEY")),
            "".join(call("give", what=what) for what in ("structure", "argument", "much", "nothing")),
            call("give", what="image", file="red.png"),
            "3",
        )
    assert results(episode) == [
        *("1", "2", "mine", "3"),
        *("None", "None", "value of MINE"),
        *('{"é": [1]}', "['a b', '$HOME', ';']", "x" * 50 + "\n[450 more characters were cut off]"),
        *("Error: I cannot do that", "look\n[image/png content that cannot be shown]"),
    ]
    assert (episode.stop_reason, episode.reward, episode.interaction.tool_failures) == ("finished", 1, 1)


@pytest.mark.slow
def test_a_server_that_hangs_dies_with_its_episode(tool_folder, tmp_path):
    with player(tool_folder(), {"env.mcp_servers": COMMAND}) as play:
        dialogue = play.environment
        dialogue.config = dialogue.config.model_copy(update={"timeout_seconds": 1.5})  # which leaves it time to start
        hung = play(call("misbehave", how="hang", file=str(tmp_path / "ids")), "3")
        assert (hung.stop_reason, hung.is_unfinished) == ("timeout_seconds", True)
        wait_until_gone(tmp_path / "ids")
        dialogue.config = dialogue.config.model_copy(update={"timeout_seconds": 60})
        assert play(call("add", a=1, b=2), "3").reward == 1


DRIVER = """
import asyncio, sys
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.content import ContentReader
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.program_source import ProgramSource

async def hang(processes):
    async with processes.start() as process:
        await process.ask("", None, "connect", processes.description.server_of_tool)
        call = {"name": "misbehave", "arguments": {"how": "hang", "file": sys.argv[2]}}
        await process.ask("", None, "call_tools", [call], ContentReader(100, False))

asyncio.run(hang(EpisodeProcesses(ProgramSource.of(EnvConfig(mcp_servers=sys.argv[1]), {}), ())))
"""


@pytest.mark.slow
def test_a_server_that_hangs_dies_if_the_driver_is_killed(tmp_path):
    ids = tmp_path / "ids"
    command = [sys.executable, "-c", DRIVER, COMMAND, ids]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as driver:
        try:
            until(lambda: ids.exists() or driver.poll())
        finally:
            driver.kill()
    wait_until_gone(ids)


@pytest.mark.slow
def test_a_server_on_http_gets_its_key_and_shows_images_in_a_game(image_tool_folder, tmp_path, monkeypatch):
    (tmp_path / "red.png").write_bytes(png("red"))
    with http_server() as (server, process):
        config = {"env.mcp_servers": [server]}
        monkeypatch.setenv("DOOR", "a-key-that-is-wrong")
        with pytest.raises(UserError, match="HTTP status 401"), player(image_tool_folder, config):
            pass
        monkeypatch.setenv("DOOR", KEY)
        with player(image_tool_folder, config, gym=games.Toll) as play:
            episode = play(call("give", what="image", file=str(tmp_path / "red.png")), "win")
            (image,) = episode.branches[0].images
            assert image.image.open().getpixel((0, 0)) == (255, 0, 0)
            assert episode.turn_rewards.tolist() == [0, -2]

            assert play(call("misbehave", how="crash", file=str(tmp_path / "ids"))).stop_reason == "crash"
            psutil.Process(int((tmp_path / "ids").read_text().split()[1])).kill()  # the server's child
            process.wait()
            assert not play("win").branches
            assert "cannot be reached" in play.reports[0].cause


@pytest.mark.slow
def test_a_run_trains_with_a_server_and_stores_no_key(tool_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR", KEY)
    rows = write(tmp_path / "rows.jsonl", [{"prompt": f"task {n}"} for n in range(2)])
    with http_server() as (server, _):
        overrides = [
            *(f"policy.model_name={tool_folder()}", f"logger.log_dir={tmp_path / 'run'}"),
            *(f"data.train.data_path={rows}", "env.reward=tests.support.programs:agrees"),
            "grpo={max_num_steps:1,num_prompts_per_step:2,num_generations_per_prompt:4,max_rollout_turns:3}",
            "policy.generation.max_new_tokens=8",
        ]
        local.run("grpo", overrides, config_file={"env.mcp_servers": [server]})
    (metrics,) = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    assert metrics["train/grad_norm"] > 0 and metrics["train/token_mult_prob_error"] < 1.001
    assert metrics["train/tool_calls_per_sample"] > 0 == metrics["train/tool_failures"]
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env.mcp_servers": COMMAND, "env.tools": "tests.support.programs:add"}, "Two tools are called add"),
        ({"env.mcp_servers": "no-such-program"}, "(?s)did not start.*Cannot run no-such-program"),
        ({"env.mcp_servers": "sleep 600", "env.timeout_seconds": 0.1}, "no answer within env.timeout_seconds=0.1"),
        ({"env.mcp_servers": [{"command": "true", "env": {"A": "$HF_TOKEN"}}]}, "HF_TOKEN.*env.pass_variables"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused_at_the_start(tool_folder, monkeypatch, config, message):
    monkeypatch.setenv("HF_TOKEN", "of the run alone")
    with pytest.raises(UserError, match=message), player(tool_folder(), config):
        pass


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("python 'server.py", "cannot be split"),
        (" ", "is empty"),
        (["python", "server.py"], "as one command"),
        ("ws://127.0.0.1/mcp", "begins with http"),
        ({"command": "a", "url": "http://127.0.0.1"}, "either a command or a url"),
        ({"command": "a", "args": ["b"]}, "no key args"),
        ({"command": "a", "headers": {"A": "b"}}, "headers would be ignored"),
        ({"url": "http://127.0.0.1", "headers": {"Authorization": "Bearer hunter2"}}, "would be stored"),
        ({"url": "http://127.0.0.1/mcp?api_key=hunter2"}, "would be stored"),
        ({"command": "a", "env": {"MY_API_KEY": "hunter2"}}, "would be stored"),
    ],
)
def test_a_wrong_entry_is_refused_without_showing_its_key(entry, message):
    with pytest.raises(UserError, match=message) as refusal:
        compose(GRPOJob, config={"env.mcp_servers": [entry]})
    assert "hunter2" not in str(refusal.value)
