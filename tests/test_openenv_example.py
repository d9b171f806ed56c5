"""examples/openenv_task, against a mock of OpenEnv's protocol and against the example's real server.

The real server needs `OPENENV_PYTHON` to name an interpreter that has `openenv`, and its tests are skipped otherwise.
"""

import asyncio
import os
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest
from aiohttp import WSMsgType, web

from tests.support import jobs, scripted, waiting
from tests.support.scripted import call

EXAMPLE = jobs.ROOT / "examples/openenv_task"
Session = runpy.run_path(str(EXAMPLE / "openenv_session.py"))["Session"]


class MockServer:
    """It pays each guess its number, ends the game at 7, refuses 0, and hangs up at 13."""

    def __init__(self):
        self.sessions = []  # the messages of each
        self.pongs = 0

    async def serve(self, request):
        connection = web.WebSocketResponse(autoping=False)
        await connection.prepare(request)
        self.sessions.append(messages := [])
        async for frame in connection:
            if frame.type == WSMsgType.PONG:
                self.pongs += 1
                continue
            messages.append(message := frame.json())
            number = message.get("data", {}).get("number")
            if message["type"] == "close" or number == 13:
                break
            result = {"observation": {"text": f"saw {number}"}, "reward": number, "done": number == 7}
            refusal = {"type": "error", "data": {"message": "Invalid message", "code": "VALIDATION_ERROR"}}
            await connection.send_json(refusal if number == 0 else {"type": "observation", "data": result})
            await connection.ping()
        return connection


@pytest.fixture
def mock():
    server, app, loop = MockServer(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/ws", server.serve)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


@pytest.fixture(scope="module")
def real_url(tmp_path_factory):
    if not (python := os.environ.get("OPENENV_PYTHON")):
        pytest.skip("OPENENV_PYTHON is not set")
    log = tmp_path_factory.mktemp("openenv") / "log"
    with log.open("w") as file, subprocess.Popen([python, EXAMPLE / "server.py", "--port", "0"], stderr=file) as server:
        try:
            waiting.until(lambda: "running on" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield log.read_text().partition("running on ")[2].split()[0]
        finally:
            server.terminate()


@pytest.fixture
def player(tool_folder, tmp_path, monkeypatch):
    """Plays groups of two episodes on the example's rows, against the server at a URL."""
    subprocess.run([sys.executable, EXAMPLE / "write_games.py", tmp_path], check=True)
    config = {"env.environment": f"{EXAMPLE}/remote_game.py:RemoteGame", "grpo.max_rollout_turns": 6}

    def start(url):
        monkeypatch.setenv("OPENENV_URL", url)
        return scripted.player(tool_folder(), config, jobs.read_lines(tmp_path / "games.jsonl")[:1], size=2)

    return start


def guesses(*numbers):
    return "".join(call("guess", number=number) for number in numbers)


def hints(episode):
    messages = episode.interaction.messages[episode.interaction.opening :]
    return [message["content"] for message in messages if message["role"] == "tool"]


def test_each_episode_has_a_session_and_each_turn_its_reward(mock, player):
    with player(mock.url) as play:
        episodes = play.group(guesses(1, 2), guesses(0), guesses(7), guesses(5), "done").episodes
    steps = [{"type": "step", "data": {"number": number}} for number in (1, 2, 0, 7)]
    assert mock.sessions == [[{"type": "reset", "data": {"seed": 0}}, *steps, {"type": "close"}]] * 2
    for episode in episodes:
        assert list(episode.score.turn_rewards) == [3, 0, 7, 0, 0]
        assert hints(episode)[:2] == ["saw 1", "saw 2"] and "VALIDATION_ERROR" in hints(episode)[2]


def test_a_session_answers_pings_while_the_model_takes_its_turn(mock):
    with closing(Session(mock.url)) as session:
        session.request("reset", {})
        assert waiting.until(lambda: mock.pongs) == 1


def test_every_request_fails_once_the_server_has_hung_up(mock):
    with closing(Session(mock.url)) as session:
        for number in (13, 1):
            with pytest.raises(ConnectionError, match="closed the session"):
                session.request("step", {"number": number})


def test_a_missing_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=url):
            Session(url)


def test_the_real_server_pays_for_each_turn(real_url, player):
    with player(real_url) as play:
        episodes = play.group(guesses(5), guesses(5), guesses(8), guesses(7), "done").episodes
    for episode in episodes:  # seed 0 draws 7
        assert hints(episode) == ["higher", "higher", "lower", "right"]
        assert episode.score.turn_rewards == pytest.approx([5 / 9, 0, 2 / 9, 2 / 9, 0])


def test_the_real_server_holds_a_session_for_each_concurrent_episode(real_url):
    with ExitStack() as stack:
        sessions = [stack.enter_context(closing(Session(real_url))) for _ in range(256)]
        for session in sessions:
            session.request("reset", {"seed": 0})
        with closing(Session(real_url)) as extra, pytest.raises(RuntimeError, match="CAPACITY_REACHED"):
            extra.request("reset", {})
        sessions[0].request("step", {"number": 7})
        assert sessions[1].request("step", {"number": 7})["reward"] == 1
    with closing(Session(real_url)) as session:
        assert not session.request("reset", {})["done"]
