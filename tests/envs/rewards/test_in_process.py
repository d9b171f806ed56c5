"""`Rewards(in_process=True)`, for the local runtime. test_pool.py has what it shares with reward processes."""

import asyncio
import bdb
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.errors import Stopped
from nemo_rl.rollouts.scores import Call
from tests.support.jobs import ROOT

NAME = "<python>:reward"


def in_process(function, **keys):
    return closing(Rewards(EnvConfig(reward=NAME, **keys), [], {NAME: function}, in_process=True))


def scored(rewards, *groups, answer=""):
    async def together():
        return await asyncio.gather(
            *(rewards.score(Call("", answer, {}, texts, [[]] * len(texts))) for texts in groups)
        )

    return [score.reward for scores in asyncio.run(together()) for score in scores]


def test_the_function_itself_is_called_one_call_at_a_time_with_no_time_limit():
    seen = []
    lock = threading.Lock()  # which cannot be pickled

    def reward(completions):
        assert lock.acquire(blocking=False)
        time.sleep(0.02)
        seen.extend(completions)
        lock.release()
        return [1]

    with in_process(reward, timeout_seconds=0.001, num_workers=4) as rewards:
        assert scored(rewards, "a", "b", "c") == [1, 1, 1]
    assert seen == ["a", "b", "c"]


def test_the_callers_random_generators_are_left_as_they_were():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    with in_process(lambda: [random.random() + np.random.rand() + torch.rand(())]) as rewards:
        scored(rewards, "a")
    assert states() == before


@pytest.mark.parametrize(("raised", "expected"), [(bdb.BdbQuit, bdb.BdbQuit), (KeyboardInterrupt, Stopped)])
def test_quitting_ends_the_run_and_no_further_call_is_made(raised, expected):
    calls = []

    def reward(completions):
        calls.append(completions)
        raise raised

    with in_process(reward) as rewards, pytest.raises(expected):
        scored(rewards, "ab", "cd")
    assert len(calls) == 1


SCRIPT = """
import asyncio, os, signal, time
from contextlib import closing
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.rollouts.scores import Call

def reward(completions):
    breakpoint()
    return [1]

with closing(Rewards(EnvConfig(reward="x:reward"), [], {"x:reward": reward}, in_process=True)) as rewards:
    print("reward", asyncio.run(rewards.score(Call("", "", {}, ["a text"], [[]])))[0].reward)
"""


@pytest.mark.parametrize(
    ("commands", "shown"),
    [
        ("p completions\ncontinue\n", "['a text']\n(Pdb) reward 1.0"),
        ("quit\n", "BdbQuit"),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(999)\n", "KeyboardInterrupt"),
    ],
)
def test_a_breakpoint_stops_in_the_function(commands, shown, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, input=commands, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert shown in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["mine.py:score", "mine:score"])
def test_digests_are_those_of_a_process_and_no_import_outlasts_close(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    Path("mine.py").write_text("def score():\n    from parts import scale\n    return [scale.FACTOR]")
    before = list(sys.path), list(sys.meta_path)
    results = []
    for factor, is_in_process in (1, True), (2, True), (2, False):
        Path("parts/scale.py").write_text(f"FACTOR = {factor}")
        with closing(Rewards(EnvConfig(reward=name), [], in_process=is_in_process)) as rewards:
            assert scored(rewards, "a") == [factor]
            results.append(rewards.code())
    assert results[0] != results[1] == results[2]
    assert (sys.path, sys.meta_path) == before
    assert not {"mine", "nemo_rl_user_mine", "parts", "parts.scale"} & set(sys.modules)


def test_a_module_that_the_caller_has_imported_is_shared_and_still_has_a_digest():
    from tests.support import rewards as module

    with closing(Rewards(EnvConfig(reward=f"{module.__name__}:length"), [], in_process=True)) as rewards:
        assert module.__name__ in rewards.code()
    assert sys.modules[module.__name__] is module


def test_the_math_grader_compares_formulas_and_leaves_no_process():
    before = set(psutil.Process().children())
    with closing(Rewards(EnvConfig(), [], in_process=True)) as rewards:
        assert scored(rewards, [r"\boxed{\sqrt{8}}", r"\boxed{\sqrt{7}}"], answer=r"2\sqrt{2}") == [1, 0]
    assert set(psutil.Process().children()) <= before


def test_on_the_waiting_thread_a_function_may_use_signals():
    async def reward(completions):
        from math_verify import parse, verify  # whose time limit is a signal

        return [verify(parse("1/2"), parse(text)) for text in completions]

    rewards = Rewards(EnvConfig(reward=NAME), [], {NAME: reward}, in_process=True, on_waiting_thread=True)
    with ThreadPoolExecutor(1) as rollouts, closing(rewards):
        rewards.wait_for_any([Future()], timeout_seconds=0.01)
        future = rollouts.submit(scored, rewards, ["0.5", "3"], ["2/4"])
        rewards.wait_for_any([future, Future()])
        assert future.result(timeout=0) == [1, 0, 1]


def test_one_wait_serves_all_rewards_of_a_job_and_outlasts_the_first():
    def on_main_thread():
        return [threading.current_thread() is threading.main_thread()]

    config, objects = EnvConfig(reward=NAME), {NAME: on_main_thread}
    first = Rewards(config, [], objects, in_process=True, on_waiting_thread=True)
    second = Rewards(config, [], objects, in_process=True, beside=first)
    with ThreadPoolExecutor(1) as rollouts, closing(second):
        with closing(first):
            future = rollouts.submit(scored, second, "a")
            first.wait_for_any([future])
            assert future.result(timeout=0) == [1]
        future = rollouts.submit(scored, second, "a")
        second.wait_for_any([future])
        assert future.result(timeout=0) == [1]


def test_on_the_waiting_thread_ctrl_c_is_raised_at_once():
    def reward():
        raise KeyboardInterrupt

    rewards = Rewards(EnvConfig(reward=NAME), [], {NAME: reward}, in_process=True, on_waiting_thread=True)
    with ThreadPoolExecutor(1) as rollouts, closing(rewards), pytest.raises(KeyboardInterrupt):
        rewards.wait_for_any([rollouts.submit(scored, rewards, "a", "b")])


def test_under_a_running_event_loop_the_functions_get_a_background_thread():
    async def reward():
        return [1]

    async def notebook_cell():
        rewards = Rewards(EnvConfig(reward=NAME), [], {NAME: reward}, in_process=True, on_waiting_thread=True)
        with ThreadPoolExecutor(1) as rollouts, closing(rewards):
            future = rollouts.submit(scored, rewards, "a")
            rewards.wait_for_any([future])
            return future.result(timeout=0)

    assert asyncio.run(notebook_cell()) == [1]
