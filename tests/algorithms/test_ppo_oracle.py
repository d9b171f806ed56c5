"""Whole PPO jobs against `ppo_oracle`: both models' raw gradients at every optimizer step.

The jobs train on hand-built episodes, which have tool results, forks and a reward for each turn.
"""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.api import run_job
from nemo_rl.client.model import Model
from nemo_rl.config.compose import compose
from nemo_rl.rollouts.scores import Score
from nemo_rl.run.rollouts import Rollouts
from tests.support import jobs, local, oracle, ppo_oracle, tiny
from tests.support.episodes import episode
from tests.support.layouts import as_overrides, parse
from tests.support.ranks import OneRank, Ranks, master_weights, take_gradients
from tests.support.training import TOLERANCE

STEPS = 2
SETTINGS = ppo_oracle.Settings(
    gamma=0.9, lam=0.8, kl=0.3, kl_in_reward=True, ratio_clip=0.05, value_clip=0.01, scale=0.4, epochs=2,
    policy_batch=4, critic_batch=8, policy_lr=0.02, critic_lr=0.05, temperature=0.8,
)  # fmt: skip


def problem(seed):
    """Four episodes: of one turn, of two turns around a tool's result, without its reasoning, and with a sub-task."""
    opening, thought, reply, tool, more, summary = (tiny.tokens(n, seed + n) for n in (6, 4, 3, 2, 5, 7))
    later = opening + reply + tool
    return [
        [(opening, reply, 1.0)],
        [(opening, thought, -0.5), (opening + thought + tool, more, 0.25)],
        [(opening, thought + reply, 0.5), (later, more, 0.0), (later + more + tool, tool, 2.0)],
        [(opening, more, 0.0), (summary, reply, 1.0), (opening + more + tool, thought, -1.0)],
    ]


def problems(step):
    return [problem(100 * step), problem(100 * step + 20)]


def as_episode(turns):
    rewards = [reward for _, _, reward in turns]
    built = episode([(prompt, tokens, [-1.0] * len(tokens)) for prompt, tokens, _ in turns], 0)
    return replace(built, score=Score(sum(rewards), turn_rewards=rewards))


def overrides_of(s):
    return [
        f"ppo={{num_prompts_per_step:2,num_generations_per_prompt:4,val_period:0,ppo_epochs:{s.epochs}}}",
        f"ppo.adv_estimator={{gae_gamma:{s.gamma},gae_lambda:{s.lam}}}",
        f"loss_fn={{reference_policy_kl_penalty:{s.kl},use_kl_in_reward:{s.kl_in_reward}}}",
        f"loss_fn={{ratio_clip_min:{s.ratio_clip},ratio_clip_max:{s.ratio_clip}}}",
        f"value_loss_fn={{scale:{s.scale},cliprange:{s.value_clip}}}",
        f"policy={{train_global_batch_size:{s.policy_batch},optimizer:{{name:SGD,kwargs:{{lr:{s.policy_lr}}}}}}}",
        f"value={{train_global_batch_size:{s.critic_batch},optimizer:{{name:SGD,kwargs:{{lr:{s.critic_lr}}}}}}}",
        f"policy.generation={{temperature:{s.temperature},max_new_tokens:1}}",
        *("policy.max_grad_norm=null", "value.max_grad_norm=null", "policy.max_total_sequence_length=24"),
        *("checkpointing.enabled=false", "data.overlong=drop"),
    ]


@pytest.fixture(scope="module")
def critic_ranks(tmp_path_factory):
    """By their number. The shared ranks hold the policy."""
    started = {}
    yield lambda size: started.setdefault(size, Ranks(size, tmp_path_factory.mktemp("critic")))
    for ranks in started.values():
        ranks.close()


@pytest.fixture(scope="module")
def reward_model(model_folder, tmp_path_factory):
    """Of another family and width than the policy."""
    folder = tmp_path_factory.mktemp("reward_model")
    torch.manual_seed(5)
    base = model_folder("qwen3", hidden_size=48, seed=3)
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def seen(monkeypatch):
    """By model: its weights at the start, and then each gradient. Also gives the job the hand-built episodes."""
    seen, take, forward_backward = {}, Rollouts.take, Model.forward_backward

    def take_built(self, step):
        pairs = zip(take(self, step), problems(step), strict=True)
        return [replace(group, episodes=tuple(map(as_episode, episodes))) for group, episodes in pairs]

    def recording(self, *arguments, **keywords):
        workers = self.driver.workers
        if self.name not in seen:
            seen[self.name] = [workers.apply(master_weights)[0]]
        on_result, self.on_result = self.on_result, lambda result: None
        forward_backward(self, *arguments, **keywords)
        seen[self.name].append(workers.apply(take_gradients)[0])  # which clears them, so the pass is repeated
        self.on_result = on_result
        return forward_backward(self, *arguments, **keywords)

    monkeypatch.setattr(Rollouts, "take", take_built)
    monkeypatch.setattr(Model, "forward_backward", recording)
    return seen


def load_critic(folder, is_reward_model):
    critic = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, attn_implementation="eager")
    if not is_reward_model:
        torch.nn.init.zeros_(critic.score.weight)
    return critic.eval()


def run_oracle(folder, critic, settings):
    ppo = ppo_oracle.PPO(oracle.load(folder), critic, settings)
    metrics = [ppo.step([turns for episodes in problems(step + 1) for turns in episodes]) for step in range(STEPS)]
    return ppo.gradients, metrics


@cache
def expected_without_lora(folder, critic_folder, kl_in_reward):
    critic = load_critic(critic_folder or folder, bool(critic_folder))
    return run_oracle(folder, critic, replace(SETTINGS, kl_in_reward=kl_in_reward))


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("policys", "critics", "features"),
    [
        ("dtensor", "dtensor", ""),
        ("dtensor", "dtensor", "reward_model lora kl_in_loss"),
        ("megatron pp2", "megatron pp2", "kl_in_loss"),
        slow("dtensor dp3", "dtensor dp3", "reward_model"),
        slow("dtensor tp2", "megatron pp2", "reward_model lora"),
        slow("megatron cp2", "megatron tp2 sp", "reward_model"),
        slow("megatron pp2", "dtensor cp2", ""),
        slow("dtensor dp2", "dtensor tp2 sp", "reward_model"),
    ],
)
def test_both_models_gradients_match_the_oracle(
    processes, critic_ranks, model_folder, reward_model, seen, tmp_path, policys, critics, features
):
    folder, settings = model_folder(), replace(SETTINGS, kl_in_reward="kl_in_loss" not in features)
    critic_folder = reward_model if "reward_model" in features else None
    overrides = [*jobs.tiny_job(folder, tmp_path, STEPS, "ppo"), *overrides_of(settings)]
    for name, layout in {"policy": policys, "value": critics}.items():
        size, keys = parse(layout, 12 if "cp2" in layout else 24, precision="float32")
        overrides += as_overrides(keys, name)
    overrides += [f"value.model_name={critic_folder or 'null'}", f"value.lora.enabled={'lora' in features}"]
    overrides.append(f"cluster.cpu_workers={size}" if size > 1 else "cluster.runtime=local")
    ranks = (processes(size), critic_ranks(size)) if size > 1 else (OneRank(), OneRank())
    job = compose(PPOJob, overrides)
    with local.Runtime(policy=ranks[0], value=ranks[1]).installed():
        run_job(job)

    start, *critics_gradients = seen["value"]
    if "lora" in features:
        layers = [name.removesuffix(".lora_A.default.weight") for name in start if ".lora_A." in name]
        factors = {layer: [start[f"{layer}.lora_{factor}.default.weight"] for factor in "AB"] for layer in layers}
        critic = oracle.add_lora(load_critic(critic_folder, True), factors, job.value.lora.alpha / job.value.lora.dim)
        critic.score.requires_grad_()
        gradients, metrics = run_oracle(folder, critic, settings)
        names = {"score.weight": "score.weight"}
        for layer in layers:
            names |= {
                f"{layer}.lora_A.default.weight": f"{layer}.down",
                f"{layer}.lora_B.default.weight": f"{layer}.up",
            }
    else:
        gradients, metrics = expected_without_lora(folder, critic_folder, settings.kl_in_reward)
        names = {name: name for name in gradients["value"][0]}

    assert [len(gradients[name]) for name in ("policy", "value")] == [8, 4]
    for actual, expected in zip(seen["policy"][1:], gradients["policy"], strict=True):
        assert oracle.gradient_error(actual, expected) < TOLERANCE
    for actual, expected in zip(critics_gradients, gradients["value"], strict=True):
        assert not any(gradient.any() for name, gradient in actual.items() if name not in names)
        renamed = {theirs: actual[ours] for ours, theirs in names.items()}
        assert oracle.gradient_error(renamed, {name: expected[name] for name in renamed}) < TOLERANCE
    for logged, expected in zip(jobs.read_lines(tmp_path / "run/metrics.jsonl"), metrics, strict=True):
        assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=TOLERANCE, abs=1e-6)
        assert 0 < logged["critic/vf_clipfrac"] < 1 and 0 < logged["train/clip_fraction"] < 1
        assert logged["packing/computed_tokens"] < logged["packing/real_tokens"]
