import math
from textwrap import dedent

import pytest

from nemo_rl.data.problems import Problem
from nemo_rl.data.rows import Row
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards import Attempt, load_reward
from nemo_rl.errors import UserError

PLAIN = Problem("2+2?", [5], "4", Row({"question": "2+2?", "level": 3}, "a.jsonl, line 1"))
CHAT = Problem([{"role": "user", "content": "hi"}], [6], None, Row({"topic": "x"}, "a.jsonl, line 2"))


@pytest.fixture
def reward_from(tmp_path):
    def load(source, problems=(PLAIN,)):
        (tmp_path / "mine.py").write_text(dedent(source))
        return load_reward(EnvConfig(reward=f"{tmp_path}/mine.py:score"), [c for p in problems for c in p.row.columns])

    return load


def attempts(*texts):
    return [Attempt(PLAIN, text, [7, 8]) for text in texts]


def test_a_function_gets_prompts_completions_and_columns_as_in_trl(reward_from):
    reward = reward_from(
        """
        def score(prompts, completions, completion_ids, level, **columns):
            assert prompts == ["2+2?", [{"role": "user", "content": "hi"}]]
            assert completions == ["4", [{"role": "assistant", "content": "yo"}]]
            assert (completion_ids, level, columns["topic"]) == ([[7], [8]], [3, None], [None, "x"])
            return [0.25, True]
        """,
        [PLAIN, CHAT],
    )
    assert reward([Attempt(PLAIN, "4", [7]), Attempt(CHAT, "yo", [8])]).rewards == [0.25, 1.0]


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions): return [len(c) for c in completions]",
        "async def score(completions, **_): return [len(c) for c in completions]",
        "import torch\ndef score(completions, **_): return torch.tensor([len(c) for c in completions])",
    ],
)
def test_functions_may_be_narrow_asynchronous_or_return_tensors(reward_from, source):
    assert reward_from(source)(attempts("a", "abc")).rewards == [1, 3]


def test_a_module_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_rewards").mkdir()
    (tmp_path / "my_rewards" / "length.py").write_text("def score(completions, **_): return [2] * len(completions)")
    monkeypatch.chdir(tmp_path)
    assert load_reward(EnvConfig(reward="my_rewards.length:score"), [])(attempts("a")).rewards == [2]


@pytest.mark.parametrize("failure", ["1 / 0", "None", "float('nan')", "float('inf')"])
def test_g3_a_failure_costs_only_its_own_completion(reward_from, failure):
    reward = reward_from(f"def score(completions, **_): return [{failure} if c == 'bad' else 1 for c in completions]")
    scores = reward(attempts("a", "b", "bad", "c"))
    assert scores.rewards == pytest.approx([1, 1, math.nan, 1], nan_ok=True)
    assert "a.jsonl, line 1" in scores.first_failure


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(**_): ...", "Did you mean scores"),
        ("import not_installed", "No module named 'not_installed'"),
        ("def score(completions, solution): ...", "missing a required argument: 'solution'.*level"),
        ("def score(**_): return [1]", "one number per completion"),
        ("def score(**_): return 1.0", "one number per completion"),
        ("def score(**_): return ['1', '0']", "must return numbers"),
    ],
)
def test_a_function_that_breaks_the_convention_is_refused(reward_from, source, message):
    with pytest.raises(UserError, match=message):
        reward_from(source)(attempts("a", "b"))


def test_the_math_reward_grades():
    assert load_reward(EnvConfig(), [])(attempts("It is 4.", "5")).rewards == [1, 0]
