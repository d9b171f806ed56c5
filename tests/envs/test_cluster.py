"""Episodes with env.on_other_nodes, on a real Ray cluster of two nodes. The last test kills one of them."""

import math
import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from unittest.mock import Mock, patch

import psutil
import pytest
import ray

from nemo_rl.base.secrets import redacted
from nemo_rl.envs.cluster import hosts, scheduler
from nemo_rl.errors import UserError
from nemo_rl.tracking.metrics import Timer
from tests.support.cluster import find_raylets, joined, kill_node, two_nodes
from tests.support.image_programs import png
from tests.support.jobs import ROOT
from tests.support.scripted import call, player, requests, shown
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow

NAMES = "tests.support.node_programs"
NODE_SECRET = "a-key-that-only-the-nodes-have"
TOOLS = [f"{NAMES}:TOOLS", "tests.support.programs:add", "tests.support.image_programs:look"]
SERVER = shlex.join([sys.executable, str(ROOT / "tests/support/mcp_server.py")])
SIZE = 4


@pytest.fixture(scope="module")
def raylets(tmp_path_factory):
    """The processes of the driver's node and of the other node."""
    with (
        patch.dict(os.environ, NODE_API_KEY=NODE_SECRET, DOOR="the-door-of-the-nodes"),
        two_nodes(tmp_path_factory.mktemp("cluster")) as nodes,
        joined(nodes),
    ):
        del os.environ["NODE_API_KEY"]
        os.environ.update(DOOR="the-door-of-the-driver", PASSED="from the driver", NOT_PASSED="from the driver")
        ray.init(nodes["address"])
        yield find_raylets()


def settings(folder, names=("tools", "agent", "game"), **env):
    """The rows are of a set with tools, one with an agent, and one with a game and an MCP server."""
    (folder / "red.png").write_bytes(png("red"))
    (folder / "rows.jsonl").write_text('{"prompt": "hi", "image": "red.png"}\n')
    sets = {
        "tools": {"tools": TOOLS, "reward": f"{NAMES}:turn_count"},
        "agent": {"agent": f"{NAMES}:agent"},
        "game": {"gym": "tests.support.games:Toll", "mcp_servers": [{"command": SERVER, "env": {"KEY": "$DOOR"}}]},
    }
    train = [{"name": name, "data_path": str(folder / "rows.jsonl"), "env": sets[name]} for name in names]
    return {"data.train": train, "env": {"pass_variables": ["PASSED"], "num_workers": 1, **env}}


@pytest.fixture(scope="module")
def play(raylets, image_tool_folder, tmp_path_factory):
    config = settings(tmp_path_factory.mktemp("data"), on_other_nodes=True)
    with patch.object(hosts, "SURVEY_SECONDS", 0.5), player(image_tool_folder, config, None, SIZE) as play:
        yield play


def results(episode):
    return [message["content"] for message in episode.interaction.messages if message["role"] == "tool"]


def test_an_episode_is_the_same_as_on_the_driver(play, image_tool_folder, tmp_path):
    turns = call("add", a=1, b=2), call("look", how="parts"), call("nothing"), "3"
    with player(image_tool_folder, settings(tmp_path, ["tools"]), None, SIZE) as on_driver:
        expected = on_driver.group(*turns)
    group = play.group(*turns)
    for episode, other in zip(group.episodes, expected.episodes, strict=True):
        (branch,), (other_branch,) = episode.branches, other.branches
        assert (shown(branch), branch.images) == (shown(other_branch), other_branch.images)
        assert (episode.interaction, episode.score) == (other.interaction, other.score)
    assert (group.episodes[0].reward, len(branch.images), len(play.reports)) == (4, 3, len(on_driver.reports))

    # The driver holds each image once, and only the path of one that is from a file.
    images = [image.image for episode in group.episodes for image in episode.branches[0].images]
    assert len(set(map(id, images))) == len(set(images))
    assert images[0].data is None and images[0].open().getpixel((0, 0)) == (255, 0, 0)


def test_agents_run_on_both_nodes(play, raylets):
    episodes = play.group("abc", row=1).episodes
    assert [episode.reward for episode in episodes] == [3] * SIZE
    assert sorted(episode.score.metrics["node"] for episode in episodes) == sorted([node.pid for node in raylets] * 2)


def test_episodes_have_their_nodes_variables_and_the_passed_ones_and_its_secrets_are_redacted(play):
    names = "PASSED", "NOT_PASSED", "RAY_AUTH_TOKEN", "NODE_API_KEY"
    values = results(play(*(call("variable", key=name) for name in names), "3"))
    assert values == ["from the driver", "unset", "unset", NODE_SECRET]
    assert redacted([NODE_SECRET, "the-door-of-the-nodes"]) == ["<redacted:NODE_API_KEY>", "<redacted:DOOR>"]


def test_a_game_with_an_mcp_server_is_scored_by_turn(play):
    for episode in play.group(call("add", a=1, b=2), "No!", "win", row=2).episodes:
        assert (results(episode), episode.turn_rewards.tolist()) == (["3"], [0, -3, -2])


def test_the_generators_error_ends_the_step_and_hosts_drop_the_episodes_of_a_closed_runner(play, tmp_path):
    with pytest.raises(ZeroDivisionError):
        play(call("add", a=1, b=2), ZeroDivisionError())
    play.engine.running.clear()

    play.restart()
    (tmp_path / "doomed").write_text("")
    play.engine.turns = [call("wait_at", folder=str(tmp_path))]
    with play.runner.waiting(Timer()):
        play.runner.start(requests([play.task.problems.train[0]], (1,), SIZE, play.task.sampling))
        until(lambda: len(processes_at(tmp_path)) == 2 * SIZE)
    play.restart()
    until(lambda: not processes_at(tmp_path))
    assert play(call("add", a=1, b=2), "3").reward == 2


def processes_at(folder, node="*"):
    """The ids of the running episodes that have called `wait_at`, and of their children."""
    ids = {int(word) for file in folder.glob(f"{node}-*.here") for word in file.stem.split("-")[1:]}
    return {process.pid for process in psutil.process_iter() if process.pid in ids and is_running(process)}


def test_code_that_does_not_start_on_another_node_is_refused_at_start(raylets, tool_folder, tmp_path):
    (tmp_path / "tools.py").write_text(
        "import psutil\n"
        "from tests.support.programs import add\n"
        f"if {raylets[1].pid} in [parent.pid for parent in psutil.Process().parents()]:\n"
        "    import not_installed_there\n"
    )
    config = {"env.tools": f"{tmp_path}/tools.py:add", "env.on_other_nodes": True, "env.num_workers": 1}
    with (
        pytest.raises(UserError, match=r"(?s)cannot start on the node 127\.0\.0\.1: .*not_installed_there"),
        player(tool_folder(), config),
    ):
        pass


def test_only_the_episode_that_keeps_killing_its_host_is_left_out_and_hosts_come_back(play, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "SHARES_BY_ATTEMPT", (0, 1))
    episodes = play.group(call("kill_host", folder=str(tmp_path)), "3").episodes
    (culprit,) = (episode for episode in episodes if results(episode) != ["spared"])
    assert culprit.branches == () and math.isnan(culprit.reward)
    assert "lost its host 2 times" in culprit.score.failures[0].cause
    until(lambda: len({episode.score.metrics["node"] for episode in play.group("abc", row=1).episodes}) == 2)


def test_an_error_while_looking_for_nodes_is_outlasted_and_ends_the_run_only_without_hosts(monkeypatch):
    answers = [[], ConnectionError("no head")]
    monkeypatch.setattr(hosts, "living_nodes", Mock(side_effect=chain(answers, repeat([]))))
    monkeypatch.setattr(hosts, "SURVEY_SECONDS", 0.01)
    outcomes, pool = [], None

    def note():
        try:
            outcomes.append(pool and pool.ready())
        except UserError as error:
            outcomes.append(str(error))

    with patch.object(hosts.Hosts, "_keep_surveying"):
        pool = hosts.Hosts(b"", print, note)
    threading.Thread(target=pool._keep_surveying).start()
    until(lambda: len(outcomes) > 3)
    pool.close()
    assert "Ray starts none (" in outcomes[1] and outcomes[-1] == []


def test_a_host_exits_when_it_no_longer_hears_from_the_driver():
    code = """
import pickle, time
from nemo_rl.envs.cluster import host, messages
host.POLL_SECONDS, host.SILENCE_SECONDS = 0.01, 1
episode_host = host.EpisodeHost()
episode_host.start(pickle.dumps(messages.HostSetup([], [], {}, ".")))
for _ in range(200):
    episode_host.receive()
print("still alive", flush=True)
time.sleep(600)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (1, "still alive\n")


def test_a_lost_node_costs_only_its_running_episodes_which_start_again(play, raylets, tmp_path):
    survivor, doomed = raylets
    (tmp_path / "doomed").write_text(str(doomed.pid))
    play.engine.turns, play.reports[:] = [call("wait_at", folder=str(tmp_path)), "3"], []
    groups = requests([play.task.problems.train[0]] * 2, (2,), SIZE, play.task.sampling)
    with ThreadPoolExecutor(1) as thread:
        collecting = thread.submit(play.runner.collect, groups)
        try:
            until(lambda: len(list(tmp_path.glob("*.here"))) == 2 * SIZE)
            assert len(list(tmp_path.glob(f"{doomed.pid}-*.here"))) == SIZE
            kill_node(doomed)  # the reward process is on that node too
        finally:
            (tmp_path / "open").touch()
        episodes = [episode for group in collecting.result() for episode in group.episodes]

    assert [(episode.reward, results(episode)) for episode in episodes] == [(2, [str(survivor.pid)])] * 2 * SIZE
    assert not play.reports and len(list(tmp_path.glob("*.here"))) == 3 * SIZE
