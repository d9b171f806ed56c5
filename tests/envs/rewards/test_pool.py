import asyncio
import math
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from textwrap import dedent

import psutil
import pytest

from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call
from tests.support.jobs import ROOT, status_with_no_reader
from tests.support.waiting import is_running, until

OBEY, LENGTH = "tests.support.rewards:obey", "tests.support.rewards:length"


def call(*texts, seed=0):
    return Call("2+2?", "4", {"question": "2+2?", "level": 3}, texts, [[7, 8]] * len(texts), seed)


def scores_of(rewards, *groups):
    async def together():
        return await asyncio.gather(*map(rewards.score, groups))

    return [score for scores in asyncio.run(together()) for score in scores]


def scored(rewards, *groups):
    return [score.reward for score in scores_of(rewards, *groups)]


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start_rewards(in_process=False, **keys):
            rewards = Rewards(EnvConfig(**keys), ["question", "level", "topic"], in_process=in_process)
            return stack.enter_context(closing(rewards))

        yield start_rewards


@pytest.fixture(params=["in a child", "in this process"])
def reward_from(start, tmp_path, request):
    def load(source):
        (tmp_path / "mine.py").write_text(dedent(source))
        return start(in_process=request.param == "in this process", reward=f"{tmp_path}/mine.py:score")

    return load


def test_a_function_gets_prompts_completions_and_columns_as_in_trl(reward_from):
    rewards = reward_from(
        """
        def score(prompts, completions, completion_ids, level, **columns):
            assert (completion_ids, level, columns["topic"]) == ([[7, 8]], [3], [None])
            if prompts == ["2+2?"]:
                return [0.25 * (completions == ["4"])]
            return [completions == [[{"role": "assistant", "content": "yo"}]] and prompts[0][0]["content"] == "hi"]
        """
    )
    assert scored(rewards, call("4")) == [0.25]
    assert scored(rewards, replace(call("yo"), prompt=[{"role": "user", "content": "hi"}])) == [1]


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions): return [len(c) for c in completions]",
        "async def score(completions, **_): return [len(c) for c in completions]",
        "import numpy\ndef score(completions, **_): return numpy.array([len(c) for c in completions])",
    ],
)
def test_functions_may_be_narrow_asynchronous_or_return_arrays(reward_from, source):
    assert scored(reward_from(source), call("a", "abc")) == [1, 3]


def test_what_a_function_draws_follows_from_the_calls_seed(reward_from):
    rewards = reward_from(
        "import random, numpy, torch\ndef score(): return [random.random(), numpy.random.rand(), torch.rand(())]"
    )
    first, other, again = (scored(rewards, call(*"abc", seed=seed)) for seed in (1, 2, 1))
    assert first == again and not set(first) & set(other)


def test_a_module_is_found_in_the_working_folder(start, tmp_path, monkeypatch):
    (tmp_path / "my_rewards").mkdir()
    (tmp_path / "my_rewards" / "length.py").write_text("def score(completions, **_): return [2] * len(completions)")
    monkeypatch.chdir(tmp_path)
    assert scored(start(reward="my_rewards.length:score"), call("a")) == [2]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("None", "returned None"),
        ("float('nan')", "returned nan"),
        ("float('inf')", "returned inf"),
        ("os._exit(1)", "ended its process"),
        ("sys.exit()", "ended its process"),
    ],
)
def test_a_failure_costs_only_its_own_completion(start, failure, cause):
    scores = scores_of(start(reward=OBEY), call("1", "1", failure, "1"))
    assert [score.reward for score in scores] == pytest.approx(
        [1, 1, math.nan if failure == "None" else 0, 1], nan_ok=True
    )
    assert scores[2].failures[0].cause.startswith(f"env.reward={OBEY} {cause}")


def test_a_function_that_fails_only_on_whole_groups_is_reported_once(reward_from, capsys):
    rewards = reward_from("def score(completions):\n    (text,) = completions\n    return [len(text)]")
    assert scored(rewards, call("a", "bb"), call("ccc", "")) == [1, 2, 3, 0]
    shown = capsys.readouterr().out
    assert shown.count("scored each of its completions alone") == 1 and "mine.py:2" in shown


@pytest.mark.slow
def test_more_endless_calls_than_workers_each_end_at_the_deadline_and_the_next_is_scored(start):
    rewards = start(reward=OBEY, num_workers=2, timeout_seconds=1)
    scores = scores_of(rewards, *[call("_spin()")] * 3, call("2", "time.sleep(999)"), call("3"))
    assert [score.reward for score in scores] == [0, 0, 0, 2, 0, 3]
    causes = {failure.cause for score in scores for failure in score.failures}
    assert causes == {f"env.reward={OBEY} did not return within 1 s"}


def test_calls_run_in_parallel(start, tmp_path):
    rewards = start(reward=OBEY, num_workers=2)
    assert scored(rewards, *(call(f"_meet({str(tmp_path)!r}, {name!r})") for name in "ab")) == [1, 1]


def test_a_function_that_is_stuck_and_its_child_end_with_a_killed_driver(tmp_path):
    stuck = f"_spin_with_a_child({str(tmp_path / 'ids')!r})"
    code = "from nemo_rl.envs.rewards.pool import *\n"
    code += f"asyncio.run(Rewards(EnvConfig(reward={OBEY!r}), []).score(Call('', '', {{}}, [{stuck!r}], [[]])))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as driver:
        until((tmp_path / "ids").exists)
        processes = [psutil.Process(int(pid)) for pid in (tmp_path / "ids").read_text().split()]
        driver.kill()
    assert until(lambda: not any(map(is_running, processes)), seconds=10)


def test_a_function_may_print_into_a_closed_pipe():
    call = "Call('', '', {}, ['print(1) or 7'], [[]], 0)"
    code = "from nemo_rl.envs.rewards.pool import *\n"
    code += f"raise SystemExit(int(asyncio.run(Rewards(EnvConfig(reward={OBEY!r}), []).score({call}))[0].reward))"
    assert status_with_no_reader([sys.executable, "-c", code]) == 7


def test_functions_are_weighted_and_one_that_gives_a_whole_group_none_does_not_apply(start):
    rewards = start(reward=[OBEY, LENGTH], reward_weights=[2, -0.5])
    first, _ = scores_of(rewards, call("3", "10"))
    assert (first.reward, first.parts) == (5.5, {"obey": 3, "length": 1})
    assert scored(rewards, call("None", "(None)")) == [-2, -3]
    assert scored(rewards, call("None", "1")) == pytest.approx([math.nan, 1.5], nan_ok=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(**_): ...", "Did you mean scores"),
        ("import not_installed", "No module named 'not_installed'"),
        ("raise SystemExit", "Importing env.reward=.* ended its process"),
        ("def score(completions, solution): ...", "missing a required argument: 'solution'.*level"),
        ("def score(**_): return [1]", "one number per completion"),
        ("def score(log_extra): return log_extra('a', [1]) or [1, 2]", "log_extra one value per completion"),
        ("x = 1\ny = x / 0", "(?s)ZeroDivisionError.*line 2"),
        ("def score(**_): return 1.0", "one number per completion"),
        ("def score(**_): return ['1', '0']", "must return numbers"),
    ],
)
def test_a_function_that_breaks_the_convention_is_refused(reward_from, source, message):
    with pytest.raises(UserError, match=message):
        scored(reward_from(source), call("a", "b"))


def test_the_math_reward_grades(start):
    assert scored(start(), call("It is 4.", "5")) == [1, 0]


@pytest.mark.parametrize("name", ["mine.py:score", "mine:score"])
def test_a_run_keeps_the_code_that_it_started_with(start, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    source = "import os, scale\ndef score(completions): return [eval(text) * scale.FACTOR for text in completions]"
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "scale.py").write_text("FACTOR = 2")
    rewards = start(reward=name, num_workers=1)
    (tmp_path / "mine.py").write_text("half an edit(")
    (tmp_path / "scale.py").unlink()
    assert scored(rewards, call("os._exit(1)", "3")) == [0, 6]


@pytest.mark.slow
def test_a_function_that_hangs_from_some_point_on_is_given_up_but_not_one_that_completions_make_hang(start, tmp_path):
    rewards = start(reward=OBEY, num_workers=1, timeout_seconds=1)
    fragile = f"time.sleep(9 * os.path.exists({str(tmp_path / 'down')!r})) or 1"
    assert scored(rewards, call(fragile, *["time.sleep(9)"] * 3)) == [1, 0, 0, 0]
    (tmp_path / "down").touch()
    with pytest.raises(UserError, match=r"hangs.*scored before"):
        scored(rewards, call(*[fragile] * 99))


def test_the_math_reward_says_what_it_compared(start):
    texts = "So it is \\boxed{4}.", "The answer is 5 apples.", "The answer is not 4.", "<think>4"
    details = [score.details for score in scores_of(start(), call(*texts))]
    assert [logged["extracted_answer"] for logged in details] == ["4", "5", None, None]
    assert [logged["verdict"].partition(":")[0] for logged in details] == [
        "equal",
        "not equal",
        "no final answer",
        "no reply",
    ]
    assert {logged["expected_answer"] for logged in details} == {"4"}


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_failure_has_the_users_frames_and_a_kind_that_ignores_its_values(reward_from, prefix):
    source = f"def parse(text):\n    return 1 / int(text)\n{prefix}def score(completions):\n"
    scores = scores_of(reward_from(source + "    return [parse(text) for text in completions]"), call("a", "b", "0"))
    first, second, third = (score.failures[0] for score in scores)
    assert first.kind == second.kind != third.kind and first.cause != second.cause
    assert "in score" in first.traceback and "return 1 / int(text)" in first.traceback
    assert first.traceback.count('File "') == 2


@pytest.mark.parametrize(
    "header",
    [
        "def score(completions, trainer_state, log_extra, log_metric):",
        "def score(completions, **kwargs):\n"
        "    trainer_state, log_extra, log_metric = kwargs['trainer_state'], kwargs['log_extra'], kwargs['log_metric']",
    ],
)
def test_trls_state_and_callbacks_go_to_named_parameters_and_to_kwargs(reward_from, header):
    body = "log_extra('size', map(len, completions)); log_metric('m', 1); log_metric('m', 2)"
    rewards = reward_from(f"{header}\n    {body}\n    return [trainer_state.global_step] * 2")
    scores = scores_of(rewards, replace(call("a", "abc"), trainer_state={"global_step": 7}))
    results = [(score.reward, score.details, score.metrics) for score in scores]
    assert results == [(7, {"size": n}, {"m": 1.5}) for n in (1, 3)]


def test_a_function_that_goes_through_its_columns_finds_only_lists(reward_from):
    rewards = reward_from("def score(**columns): return [all(type(column) is list for column in columns.values())]")
    assert scored(rewards, call("a")) == [1]


def test_a_single_turn_takes_a_list_of_one_or_a_dict_and_a_longer_list_fails_alone(reward_from):
    rewards = reward_from("def score(completions, **_): return [eval(text) for text in completions]")
    listed, logged, too_long = scores_of(rewards, call("[2]", "{'reward': 3, 'n': 4}", "[1, 1]"))
    assert (listed.reward, listed.turn_rewards, logged.reward, logged.metrics) == (2, (2,), 3, {"n": 4})
    assert (too_long.reward, too_long.turn_rewards) == (0, ()) and "took 1 turn" in too_long.failures[0].cause
