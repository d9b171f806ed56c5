from itertools import combinations
from statistics import fmean

import pytest
import yaml

from nemo_rl.errors import UserError
from nemo_rl.rollouts.metrics import pass_at_k
from tests.support import local
from tests.support.data import write

REWARD = """
from collections import Counter
seen = Counter()
def score(prompts, passes):
    '''The greedy completion comes first, and then the first `passes` of the samples pass.'''
    results = []
    for prompt, count in zip(prompts, passes):
        results.append(float(seen[prompt] <= count if seen[prompt] else count == 3))
        seen[prompt] += 1
    return results
"""


@pytest.mark.parametrize("passed", range(6))
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass(passed):
    samples = [True] * passed + [False] * (5 - passed)
    for k in range(1, 6):
        assert pass_at_k(5, passed, k) == pytest.approx(fmean(map(any, combinations(samples, k))))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_eval_reports_greedy_accuracy_and_pass_at_k_without_training_data(model_folder, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(REWARD)
    path = write(tmp_path / "a.jsonl", [{"prompt": str(n), "passes": n} for n in range(4)])
    job = [f"policy.model_name={model_folder()}", f"env.reward={tmp_path / 'reward.py'}:score"]
    job += [
        "data.train.data_path=none.jsonl",
        "env.num_workers=1",  # the function keeps count
        "grpo.num_generations_per_prompt=3",
        "policy.generation.max_new_tokens=2",
    ]
    local.run("eval", [*job, f"data.validation.data_path={path}"])
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-5:-1]]
    assert lines == [["accuracy", "0.2500"], ["pass@1", "0.5000"], ["pass@2", "0.6667"], ["pass@3", "0.7500"]]
    with pytest.raises(UserError, match=r"Set data\.validation"):
        local.run("eval", job)


def test_eval_on_real_data_is_not_cut_to_the_length_of_the_built_in_task(model_folder, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"question": "q", "answer": 1}])
    model = model_folder(max_position_embeddings=999)
    local.run("eval", [f"policy.model_name={model}", f"data.validation.data_path={path}", "dry_run=true"])
    assert "up to 256 new tokens" in capsys.readouterr().out


def test_the_folders_config_names_the_data_as_it_was_given(model_folder, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "q", "answer": 1}])
    job = [f"policy.model_name={model_folder()}", "policy.generation.max_new_tokens=2", "data.train.data_path=b.jsonl"]
    local.run("eval", [*job, f"data.validation.data_path={path}"])
    (stored,) = tmp_path.glob("results/eval_*/config.yaml")
    data = yaml.safe_load(stored.read_text())["data"]
    assert (data["train"]["data_path"], data["validation"]["data_path"]) == ("b.jsonl", str(path))
