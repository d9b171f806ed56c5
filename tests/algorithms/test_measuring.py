"""What validation and evaluation measure, and on which rows."""

import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import nemo_rl
from tests.support import jobs
from tests.support.bare_agent import ask
from tests.support.python_api import prompts, tiny_grpo


@pytest.fixture
def config(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny_grpo(model_folder(), generations=2) | {"policy.generation.max_new_tokens": 1}


def stored_samples():
    (file,) = Path("run").glob("eval_*/rollouts.jsonl")
    return jobs.read_lines(file)


def is_even(number):
    return [float(n % 2 == 0) for n in number]


def well_formed(completions):
    return [1.0] * len(completions)


def is_easy(number):
    return [float(n < 300) for n in number]


def test_accuracy_and_passes_are_of_the_first_function_without_its_weight(config):
    config["env.reward_weights"] = [2, 1]
    metrics = nemo_rl.evaluate(config, data=prompts(4), reward=[is_even, well_formed])
    assert (metrics["validation/accuracy"], metrics["validation/pass@2"]) == (0.5, 0.5)
    assert metrics["validation/reward"] == 2


@pytest.mark.parametrize(
    ("reward", "shown"), [(is_even, "50.0% ± 50.0"), (lambda number: [0.5] * len(number), "0.50 ± 0.00")]
)
def test_accuracy_is_a_percentage_only_for_rewards_of_zero_or_one(config, capsys, reward, shown):
    nemo_rl.train("grpo", config, data=prompts(2), validation=prompts(2, first=2), reward=reward)
    assert f"Validation at step 0: accuracy {shown}\n" in capsys.readouterr().out


def test_a_step_whose_prompts_no_function_applies_to_does_not_stop_the_run(config):
    def first_only(number):
        return [1.0] * len(number) if number[0] == 0 else None

    config |= {"grpo.max_num_steps": 2, "data.shuffle": False}
    result = nemo_rl.train("grpo", config, data=prompts(2), reward=first_only)
    assert [row.get("train/reward") for row in result.metrics] == [1, None]


def test_an_agent_needs_to_return_no_reward_in_distillation(config):
    def agent(base_url, api_key, row):
        ask(base_url, api_key)

    model = config["policy.model_name"]
    settings = {"policy.model_name": model, "teacher.model_name": model, "policy.generation.max_new_tokens": 2}
    settings["cluster.runtime"] = "local"
    settings["distillation"] = {"max_num_steps": 1, "num_prompts_per_step": 2}
    result = nemo_rl.train("distillation", settings, data=prompts(2), agent=agent)
    assert result.metrics[-1]["train/reward_failures"] == 0 and "train/reward" not in result.metrics[-1]


class Lottery:
    def reset(self):
        self._secret = random.randrange(10**6)
        return f" {self._secret}"

    def get_reward(self):
        return float(random.randrange(10**6) == self._secret)


def test_an_episode_does_not_repeat_the_random_numbers_that_drew_its_task(config):
    metrics = nemo_rl.evaluate(config, data=[{"prompt": "guess"}] * 4, environment=Lottery)
    assert metrics["validation/accuracy"] == metrics["validation/pass@2"] == 0


def test_an_environment_draws_another_task_for_each_row_of_an_evaluation(config):
    nemo_rl.evaluate(config, data=[{"prompt": "guess"}] * 70, environment=Lottery)
    assert len({row["prompt"] for row in stored_samples() if row["decoding"] == "greedy"}) == 70


@pytest.mark.parametrize("generator", [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)])
def test_a_generator_that_was_made_at_import_draws_one_task_for_each_group(config, generator):
    class Drawing:
        def reset(self):
            return f" {generator.random():.9f}"

        def get_reward(self):
            return 0

    nemo_rl.evaluate(config, data=[{"prompt": "guess"}] * 3, environment=Drawing)
    tasks = Counter(row["prompt"] for row in stored_samples() if row["decoding"] == "sampled")
    assert list(tasks.values()) == [2, 2, 2]


@pytest.mark.slow
def test_an_evaluation_takes_all_rows(config):
    assert nemo_rl.evaluate(config, data=prompts(600), reward=is_easy)["validation/accuracy"] == 0.5


@pytest.mark.slow
def test_a_capped_validation_is_a_random_sample_that_no_seed_changes(config):
    accuracies = set()
    for seed in (1, 2):
        settings = config | {"grpo.seed": seed, "logger.log_dir": f"run{seed}", "grpo.val_at_end": False}
        result = nemo_rl.train("grpo", settings, data=prompts(1, first=600), validation=prompts(600), reward=is_easy)
        accuracies.add(result.metrics[0]["validation/accuracy"])
    (accuracy,) = accuracies
    assert 0.4 < accuracy < 0.6 and (accuracy * 256).is_integer()


def test_a_hold_out_that_the_user_sized_is_used_whole(config, capsys):
    config |= {"data.train.split_validation_size": 0.5, "dry_run": True}
    nemo_rl.train("grpo", config, data=prompts(600), reward=is_easy)
    assert "300 training and 300 validation examples" in capsys.readouterr().out


def test_the_steps_line_and_the_summary_count_the_failures(config, capsys):
    def mostly_failing(number):
        return [1 / (n == 0) for n in number]

    config |= {"grpo.num_prompts_per_step": 3, "grpo.num_generations_per_prompt": 4}
    nemo_rl.train("grpo", config, data=prompts(3), reward=mostly_failing)
    shown = capsys.readouterr().out
    assert re.search(r"^Step 1/1 .*8 failed", shown, re.M)
    assert "8 rewards failed in training" in shown.partition("Finished")[2]
