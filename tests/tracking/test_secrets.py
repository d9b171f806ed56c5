"""The values of secret variables reach no episode, no file and no terminal."""

import os
from pathlib import Path

import pytest
import wandb

import nemo_rl
from nemo_rl.cli import main
from tests.support import jobs
from tests.support.local import without_ray
from tests.support.python_api import prompts, tiny_grpo
from tests.support.rewards import largest_id

SECRETS = {"HF_TOKEN": "hf_0a1b2c3d4e", "WANDB_API_KEY": "5f" * 20, "JUDGE_API_KEY": "sk9z8y7x6w"}


@pytest.fixture
def config(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    without_ray(monkeypatch)
    yield tiny_grpo(model_folder(), generations=2) | {"cluster.runtime": "ray"}  # so that rewards have their processes
    wandb.teardown()


def check_nothing_leaks(capture):
    wandb.teardown()
    written = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    written["the terminal"] = "".join(capture.readouterr()).encode()
    assert [(place, name) for place in written for name in SECRETS if SECRETS[name].encode() in written[place]] == []


class Printenv:
    def reset(self):
        return " ".join(os.environ.get(name, "unset") for name in SECRETS)

    def get_reward(self):
        return sum(name in os.environ for name in SECRETS)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "seen"), [({}, 1), ({"env.pass_variables": ["HF_TOKEN"]}, 2)])
def test_an_episode_gets_the_runs_credentials_only_if_named_and_what_it_shows_is_redacted(
    config, capsys, settings, seen
):
    result = nemo_rl.train(
        "grpo", config | settings | {"logger.wandb_enabled": True}, data=prompts(1), environment=Printenv
    )
    assert result.metrics[-1]["train/reward"] == seen
    assert "<redacted:JUDGE_API_KEY>" in jobs.read_lines("run/rollouts.jsonl")[0]["prompt"]
    check_nothing_leaks(capsys)


def test_a_secret_in_an_exception_or_a_detail_is_redacted(config, capsys):
    def careless(number, log_extra):
        log_extra("header", [os.environ["JUDGE_API_KEY"]] * len(number))
        if number[0]:
            raise ConnectionError("x" * 280 + os.environ["JUDGE_API_KEY"])
        return [0] * len(number)

    nemo_rl.train("grpo", config | {"grpo.num_prompts_per_step": 2}, data=prompts(2), reward=careless)
    check_nothing_leaks(capsys)


def test_a_secret_in_the_config_is_not_stored_and_the_run_still_resumes(config, capsys, monkeypatch):
    settings = [f"{name}={value}" for name, value in config.items()] + [
        "data.system_prompt='use ${oc.env:JUDGE_API_KEY}'"
    ]
    assert main(["grpo", *settings, "--cfg", "job"]) == 0
    nemo_rl.train("grpo", [*settings, "logger.wandb_enabled=true"], data=prompts(2), reward=largest_id)
    assert (
        nemo_rl.train("grpo", [*settings, "grpo.max_num_steps=2"], data=prompts(2), reward=largest_id).metrics[-1][
            "step"
        ]
        == 2
    )
    assert nemo_rl.train("grpo", "run/config.yaml", data=prompts(2), reward=largest_id).metrics[-1]["step"] == 2
    check_nothing_leaks(capsys)
    monkeypatch.delenv("JUDGE_API_KEY")
    with pytest.raises(nemo_rl.UserError, match="Set the variable JUDGE_API_KEY"):
        nemo_rl.train("grpo", "run/config.yaml", data=prompts(2), reward=largest_id)


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("HF_TOKEN_WRITE", "hf_abcdefgh", True),
        ("OPENAI_API_KEY_PROD", "plainletters", True),
        ("SERVICE_KEY", "k3y-0f-ours", True),
        ("DB_URL", "postgres://me:hunter2@db/prod", True),
        ("OUTPUT_KEY", "completion", False),
        ("EOS_TOKEN", "<|im_end|>", False),
        ("HF_TOKEN_PATH", "/some/where", False),
    ],
)
def test_a_setting_is_not_taken_for_a_secret_nor_a_secret_for_a_setting(monkeypatch, capsys, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert main(["grpo", f"data.system_prompt='{value}'", "--cfg", "job"]) == 0
    assert (value in capsys.readouterr().out) != is_secret
