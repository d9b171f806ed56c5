"""`loss_fn.function` and `grpo.advantage_function`, as keys and as arguments of `nemo_rl.train`."""

from pathlib import Path

import pytest
import torch

import nemo_rl
from tests.support import jobs, local
from tests.support.training import TOLERANCE

HOOKS = """
import torch

def ppo(logprobs, batch):
    columns = batch.per_target
    assert {"advantage", "old_logprobs", "generation_logprobs"} <= columns.keys()
    ratio = (logprobs - columns["old_logprobs"]).exp()
    return -torch.minimum(ratio * columns["advantage"], ratio.clamp(0.8, 1.2) * columns["advantage"])

def standardised(rewards, episodes):
    values = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    return [value.expand(len(episode.sampled_tokens)) for value, episode in zip(values, episodes)]
"""
FIGURES = ("train/reward", "train/loss", "train/grad_norm", "train/kl_penalty")


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local.without_ray(monkeypatch)
    Path("hooks.py").write_text(HOOKS)

    def train(*overrides, folder="run", steps=2, **functions):
        settings = [*jobs.tiny_job(model_folder(), tmp_path / folder, steps), "grpo.val_period=0"]
        settings.append("cluster.runtime=local")
        return nemo_rl.train("grpo", [*settings, "policy.optimizer.name=SGD", *overrides], **functions).metrics

    return train


@pytest.mark.parametrize("runtime", ["ray", "local"])
def test_hooks_that_restate_grpo_give_its_figures_beside_minibatches_kl_and_importance_weights(train, runtime):
    common = ["policy.train_global_batch_size=16", "policy.optimizer.kwargs.lr=0.5", f"cluster.runtime={runtime}"]
    common += ["loss_fn={reference_policy_kl_penalty:0.1,entropy_bonus:0.01,truncated_importance_sampling_ratio:2}"]
    built_in = train(*common, folder="built_in")
    hooked = train(*common, "loss_fn.function=hooks.py:ppo", "grpo.advantage_function=hooks.py:standardised")
    for ours, theirs in zip(hooked, built_in, strict=True):
        assert [ours[name] for name in FIGURES] == pytest.approx([theirs[name] for name in FIGURES], rel=TOLERANCE)
    stored = [
        [row["advantage"] for row in jobs.read_lines(f"{name}/run/rollouts.jsonl")] for name in ("run", "built_in")
    ]
    assert stored[0] == pytest.approx(stored[1], abs=1e-5)


def test_a_users_loss_also_trains_where_the_advantage_is_zero(train):
    def no_advantage(rewards, episodes):
        return torch.zeros_like(rewards)

    (line,) = train(steps=1, advantage=no_advantage, loss=lambda logprobs, batch: -logprobs)
    assert line["train/grad_norm"] > 0 and line["train/loss"] == pytest.approx(line["train/approx_entropy"], rel=1e-4)


def test_a_resume_notices_a_changed_or_missing_function(train):
    train("loss_fn.function=hooks.py:ppo", steps=1)
    assert len(train("loss_fn.function=hooks.py:ppo", steps=2)) == 2
    with pytest.raises(nemo_rl.UserError, match=r"loss_fn.function is None but was 'hooks.py:ppo'"):
        train(steps=3)
    Path("hooks.py").write_text(HOOKS.replace("0.8", "0.9"))
    with pytest.raises(nemo_rl.UserError, match=r"loss_fn.function has changed"):
        train("loss_fn.function=hooks.py:ppo", steps=3)
    assert len(train("loss_fn.function=hooks.py:ppo", "checkpointing.allow_changes=true", steps=3)) == 3


@pytest.mark.parametrize(
    ("overrides", "functions", "message"),
    [
        (["loss_fn.function=hooks.py:poo"], {}, "Did you mean ppo"),
        (["loss_fn={function:'hooks.py:ppo',ratio_clip_max:0.3}"], {}, "ratio_clip_max would be ignored"),
        (
            ["grpo.normalize_rewards=false"],
            {"advantage": "hooks.py:standardised"},
            "normalize_rewards would be ignored",
        ),
        ([], {"loss": lambda logprobs: logprobs}, "function of logprobs and batch"),
        ([], {"advantage": 3}, "advantage= takes a function"),
        (["loss_fn.entropy_bonus=0.1"], {"loss": lambda logprobs, _: logprobs.mean()}, "one value for each target"),
    ],
)
def test_a_mistake_names_its_cause(train, overrides, functions, message):
    with pytest.raises(nemo_rl.UserError, match=message):
        train(*overrides, **functions)


@pytest.mark.parametrize("algorithm", ["sft", "distillation"])
def test_other_algorithms_take_a_loss(train, model_folder, algorithm):
    config = {"policy.model_name": model_folder(), algorithm: {"max_num_steps": 1, "val_period": 0}}
    config |= {"teacher.model_name": model_folder(seed=1)} if algorithm == "distillation" else {}
    (line,) = nemo_rl.train(algorithm, config, loss=lambda logprobs, batch: logprobs - logprobs.detach() + 7).metrics
    assert line["train/loss"] == pytest.approx(7) and line["train/grad_norm"] > 0


def test_an_algorithm_without_that_hook_refuses_it():
    with pytest.raises(nemo_rl.UserError, match="DPO takes no loss function"):
        nemo_rl.train("dpo", loss=print)
