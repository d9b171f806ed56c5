"""Whole jobs on several data sets."""

import json
import random
import signal
import time
from collections import Counter
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import nemo_rl
from nemo_rl.checkpoint.folder import Checkpoint
from nemo_rl.checkpoint.retention import are_comparable
from nemo_rl.cli import main
from nemo_rl.errors import UserError
from tests.support import forked, jobs, local, programs, rewards
from tests.support.bare_agent import ask
from tests.support.python_api import prompts, tiny_grpo

ASYNC = {"grpo.async_grpo.enabled": True, "policy.generation.colocated.enabled": False}
DYNAMIC = {"grpo.use_dynamic_sampling": True, "grpo.dynamic_sampling_max_gen_batches": 2}
CURRICULUM = {"grpo.curriculum.enabled": True}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def some_vary(number):
    """The rewards of a third of the prompts differ, whatever the model writes."""
    return [float(n % 3 == 0 and index % 2) for index, n in enumerate(number)]


def noise(completions):
    return [random.random() for _ in completions]


def chats(count, first=0):
    return [{"prompt": f"what is {n}?", "completion": "x" * (1 + n % 5)} for n in range(first, first + count)]


def pairs(count, first=0):
    return [{"prompt": f"what is {n}?", "chosen": str(n), "rejected": "no"} for n in range(first, first + count)]


def history(result):
    timed = ("timing", "perf")
    return [{name: value for name, value in line.items() if not name.startswith(timed)} for line in result.metrics]


def prompts_by_step(folder):
    samples = jobs.read_lines(Path(folder, "rollouts.jsonl"))
    return list(dict.fromkeys((sample["step"], sample["group"], sample["row"]) for sample in samples))


def tensors(folder, step):
    files = sorted(Path(folder, "checkpoints", f"step_{step}", "state").glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def stop_at(step):
    def on_step(metrics):
        if metrics["step"] == step:
            raise InterruptedError

    return on_step


def test_each_set_has_its_own_columns_prompt_limit_and_reward(model_folder):
    sets = [
        {"name": "short", "weight": 3, "max_new_tokens": 1, "system_prompt": ""},
        {"name": "long", "input_key": "task", "prompt_template": "<{}>", "env": {"reward": lambda seven: seven}},
    ]
    config = tiny_grpo(model_folder(), prompts=4) | {"data.train": sets, "data.system_prompt": "be brief"}
    config |= {"policy.generation.max_new_tokens": 3, "policy.generation.temperature": 100}
    data = {"short": prompts(5), "long": [{"task": "t", "seven": 7}]}
    result = nemo_rl.train("grpo", config, data=data, reward=lambda number: [1] * len(number))

    (step,) = result.metrics
    assert (step["train/short/prompts"], step["train/long/prompts"]) == (3, 1)
    assert (step["train/short/reward"], step["train/long/reward"], step["train/reward"]) == (1, 7, 2.5)
    assert step["train/short/mean_gen_tokens_per_sample"] == 1 < step["train/long/mean_gen_tokens_per_sample"] <= 3
    # `short` has no system prompt, and `long` has the job's.
    short, long = len("u:what is 0?a:") + 2, len("s:be briefu:<t>a:") + 3
    sampled = 4 * (3 + step["train/long/mean_gen_tokens_per_sample"])
    assert step["packing/real_tokens"] == 4 * (3 * short + long) + sampled
    samples = jobs.read_lines("run/rollouts.jsonl")
    assert Counter(sample["dataset"] for sample in samples) == {"short": 12, "long": 4}


def test_one_step_holds_single_turns_tool_episodes_and_an_agents_episodes(tool_folder):
    def agent(base_url, api_key, row):
        ask(base_url, api_key)
        return 5.0

    sets = [
        {"name": "plain"},
        {"name": "tools", "env": {"tools": [programs.add]}, "max_rollout_turns": 2},
        {"name": "agent", "env": {"agent": agent, "reward": None}},
    ]
    config = tiny_grpo(tool_folder(), prompts=3, generations=2) | {"data.train": sets}
    data = {name: [{"prompt": "hi"}] for name in ("plain", "tools", "agent")}
    (step,) = nemo_rl.train("grpo", config, data=data, reward=noise).metrics
    assert [step[f"train/{name}/prompts"] for name in data] == [1, 1, 1]
    assert "train/plain/turns_per_sample" not in step
    assert step["train/tools/turns_per_sample"] >= 1 and step["train/agent/turns_per_sample"] == 1
    assert step["train/agent/reward"] == 5 and 0 < step["train/plain/reward"] < 1
    assert step["train/token_mult_prob_error"] < 1.001 and step["train/grad_norm"] > 0


@pytest.mark.slow
def test_over_100_steps_each_share_is_within_one_prompt_of_its_weight(model_folder):
    weights = {"a": 0.55, "b": 0.32, "c": 0.13}
    config = tiny_grpo(model_folder(), steps=100, prompts=3, generations=2) | {"checkpointing.enabled": False}
    config |= {f"data.train.{name}.weight": weight for name, weight in weights.items()}
    config["policy.generation.max_new_tokens"] = 1
    data = {"a": prompts(7), "b": prompts(500), "c": prompts(2)}
    metrics = nemo_rl.train("grpo", config, data=data, reward=lambda number: number).metrics
    for name, weight in weights.items():
        totals = accumulate(line[f"train/{name}/prompts"] for line in metrics)
        assert all(abs(total - weight * 3 * step) < 1 for step, total in enumerate(totals, 1))
    assert len(metrics) == 100


@pytest.mark.parametrize(
    "keys", [DYNAMIC | CURRICULUM, pytest.param(ASYNC | DYNAMIC | CURRICULUM, marks=pytest.mark.slow)]
)
def test_a_resumed_mixture_equals_an_unbroken_one(model_folder, monkeypatch, keys):
    is_async = ASYNC.items() <= keys.items()
    config = tiny_grpo(model_folder(), steps=7, prompts=2, generations=2) | keys
    config |= {"data.train.a.weight": 2, "policy.optimizer.kwargs.lr": 1e-2, "policy.generation.max_new_tokens": 2}
    if is_async:
        local.without_ray(monkeypatch)
        config["cluster.runtime"] = "ray"
    arguments = {"data": {"a": prompts(5), "b": prompts(4, first=9)}, "reward": some_vary}
    unbroken = nemo_rl.train("grpo", config | {"logger.log_dir": "unbroken"}, **arguments)
    with pytest.raises(InterruptedError):
        nemo_rl.train("grpo", config, on_step=stop_at(4), **arguments)
    resumed = nemo_rl.train("grpo", config, **arguments)

    assert prompts_by_step("run") == prompts_by_step("unbroken")
    assert sum(line["train/curriculum_skipped"] for line in resumed.metrics[4:]) > 0
    counts = [sum(line[f"train/{name}/prompts"] for line in resumed.metrics) for name in "ab"]
    assert abs(counts[0] - sum(counts) * 2 / 3) < 1
    assert all(line["train/a/trained_prompts"] + line["train/b/trained_prompts"] == 2 for line in resumed.metrics)
    if not is_async:  # or else timing decides which weights sample a group
        assert history(resumed) == history(unbroken)
        torch.testing.assert_close(tensors("run", 7), tensors("unbroken", 7), rtol=0, atol=0)


@pytest.mark.slow
def test_in_an_asynchronous_run_a_quick_set_does_not_overtake_a_slow_one(model_folder, monkeypatch):
    def slow(number):
        time.sleep(1)
        return number

    local.without_ray(monkeypatch)
    config = tiny_grpo(model_folder(), steps=2, prompts=2, generations=2) | ASYNC
    config |= {"cluster.runtime": "ray", "data.train.slow.env.reward": slow}
    data = {"quick": prompts(2), "slow": prompts(2, first=2)}
    metrics = nemo_rl.train("grpo", config, data=data, reward=lambda number: number).metrics
    assert [line["train/slow/prompts"] for line in metrics] == [1, 1]


@pytest.mark.slow
def test_the_curriculum_halves_the_share_of_groups_with_equal_rewards(model_folder):
    def mostly_settled(number):
        return [float(random.random() < 0.5 if n % 5 == 0 else n % 2) for n in number]

    def share(seed, enabled):
        config = tiny_grpo(model_folder(), steps=25, prompts=8) | {"policy.generation.max_new_tokens": 1}
        config |= {"grpo.seed": seed, "grpo.curriculum.enabled": enabled, "logger.log_dir": f"{seed}_{enabled}"}
        result = nemo_rl.train("grpo", config, data=prompts(40), reward=mostly_settled)
        return fmean(line["train/equal_reward_groups"] for line in result.metrics)

    assert all(share(seed, True) < share(seed, False) / 2 for seed in range(3))


@pytest.mark.parametrize(("algorithm", "rows"), [("sft", chats), ("dpo", pairs), ("rm", pairs)])
def test_algorithms_without_rollouts_mix_and_validate_each_set(model_folder, algorithm, rows):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "policy.train_global_batch_size": 4}
    config |= {f"{algorithm}.max_num_steps": 2, "data.train.a.weight": 3, "policy.optimizer.kwargs.lr": 1e-2}
    data = {"a": rows(3), "b": rows(9, first=3)}
    validation = {"x": rows(1, first=20), "y": rows(3, first=21)}
    loss = "val_loss" if algorithm == "sft" else "loss"

    last = nemo_rl.train(algorithm, config, data=data, validation=validation).metrics[-1]
    assert (last["train/a/prompts"], last["train/b/prompts"]) == (3, 1)
    together = nemo_rl.train(algorithm, config, data=data, validation=rows(4, first=20)).metrics[-1]
    alone = nemo_rl.train(algorithm, config, data=data, validation=validation["y"]).metrics[-1]
    assert last[f"validation/{loss}"] == pytest.approx(together[f"validation/{loss}"], rel=1e-5)
    assert last[f"validation/y/{loss}"] == pytest.approx(alone[f"validation/{loss}"], rel=1e-5)
    assert last[f"validation/x/{loss}"] != last[f"validation/y/{loss}"]


def test_distillation_mixes_and_validates_each_set(model_folder):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "policy.generation.max_new_tokens": 3}
    config |= {"teacher.model_name": model_folder("qwen2"), "distillation.max_num_steps": 1}
    config["data.validation.y.env.reward"] = rewards.digits
    validation = {"x": prompts(1, first=20), "y": prompts(2, first=21)}
    last = nemo_rl.train(
        "distillation", config, data={"a": prompts(2), "b": prompts(2, 2)}, validation=validation
    ).metrics[-1]
    assert last["train/a/prompts"] == last["train/b/prompts"] > 0
    tokens = {name: last[f"validation/{name}/avg_length"] * len(rows) for name, rows in validation.items()}
    pooled = sum(last[f"validation/{name}/loss"] * count for name, count in tokens.items()) / sum(tokens.values())
    assert last["validation/loss"] == pytest.approx(pooled, rel=1e-5)
    assert "validation/y/accuracy" in last and "validation/x/accuracy" not in last


def test_no_validation_row_is_in_any_training_set(model_folder, capsys):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "dry_run": True}
    config["data.train.a.split_validation_size"] = 3
    with pytest.raises(UserError, match=r"All 3 rows that are held out of data\.train\.a .* are also in data\.train"):
        nemo_rl.train("sft", config, data={"a": chats(8), "b": chats(8)})
    nemo_rl.train("sft", config, data={"a": chats(8), "b": chats(2, first=8)}, validation={"x": chats(5, first=8)})
    output = capsys.readouterr().out
    assert "2 left out of validation" in output and "7 training and 6 validation examples" in output


@pytest.mark.parametrize(("algorithm", "rows"), [("sft", chats), ("grpo", prompts)])
def test_a_sets_system_prompt_does_not_hide_that_it_has_a_validation_row(model_folder, capsys, algorithm, rows):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "dry_run": True}
    config |= {"data.train.a.system_prompt": "hello", "data.train.a.prompt_template": "Q: {}"}
    reward = {"reward": noise} if algorithm == "grpo" else {}
    validation = {"x": [row | {"id": 7} for row in rows(3, first=3)]}
    nemo_rl.train(algorithm, config, data={"a": rows(4)}, validation=validation, **reward)
    assert "1 left out of validation" in capsys.readouterr().out


def says_nothing(messages):
    return None


def test_nor_does_its_environment(model_folder, capsys):
    config = tiny_grpo(model_folder()) | {"data.train.a.env.user": says_nothing, "dry_run": True}
    nemo_rl.train("grpo", config, data={"a": prompts(4)}, validation={"x": prompts(3, first=3)}, reward=noise)
    assert "1 left out of validation" in capsys.readouterr().out


def test_a_resume_that_changes_no_result_keeps_ranking_the_earlier_checkpoints(model_folder):
    entry = {"name": "a", "split_validation_size": 1, "env": {"timeout_seconds": 5}}
    config = tiny_grpo(model_folder()) | {"data.train": [entry, {"name": "b"}], "checkpointing.keep_top_k": None}
    config["data.validation.x.env.user"] = says_nothing
    arguments = {"data": {"a": prompts(3), "b": prompts(2, 3)}, "validation": {"x": prompts(1, 9)}}
    nemo_rl.train("grpo", config, reward=some_vary, **arguments)
    entry["env"]["timeout_seconds"] = 6
    nemo_rl.train("grpo", config | {"grpo.max_num_steps": 2}, reward=some_vary, **arguments)
    assert not Path("run/events.jsonl").exists()
    first, second = (Checkpoint.open(Path(f"run/checkpoints/step_{step}")).record for step in (1, 2))
    assert are_comparable(first, second)


def test_a_change_may_not_hold_out_rows_that_were_trained_on(model_folder):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "logger.log_dir": "run"}
    config |= {"data.train.split_validation_size": 2, "checkpointing.allow_changes": True}
    nemo_rl.train("sft", config, data={"a": chats(9)})
    for keys, rows in (({}, chats(20)), ({"data.train.split_validation_size": 4}, chats(9))):
        with pytest.raises(UserError, match="would now hold out other rows"):
            nemo_rl.train("sft", config | keys, data={"a": rows})
    added = nemo_rl.train("sft", config | {"data.system_prompt": "hi"}, data={"a": chats(9), "b": chats(3, first=9)})
    replaced = nemo_rl.train("sft", config, data={"a": chats(5, first=20)})
    assert (added.metrics[-1]["step"], replaced.metrics[-1]["step"]) == (2, 3)


KILLED_AT_STEP_5 = """
import json, os, signal, sys
import nemo_rl
from tests.run.test_mixtures import noise, prompts

def kill(metrics):
    if metrics["step"] == 5 and sys.argv[2] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)

data = {"a": prompts(5), "b": prompts(4, first=9)}
nemo_rl.train("grpo", json.loads(sys.argv[1]), data=data, validation={"x": prompts(2, 50)}, reward=noise, on_step=kill)
"""


@pytest.mark.slow
def test_after_a_kill_the_run_equals_an_unbroken_one(model_folder):
    config = tiny_grpo(model_folder(), steps=8, prompts=3, generations=2) | CURRICULUM
    config |= {"data.train.a.weight": 2.5, "checkpointing.save_period": 2, "grpo.val_period": 5}
    forked.succeed(["-c", KILLED_AT_STEP_5, json.dumps(config | {"logger.log_dir": "unbroken"}), "go on"])
    assert forked.run(["-c", KILLED_AT_STEP_5, json.dumps(config), "kill"]).returncode == -signal.SIGKILL
    assert "Resuming from" in forked.succeed(["-c", KILLED_AT_STEP_5, json.dumps(config), "go on"]).stdout
    for log in ("rollouts.jsonl", "validation.jsonl"):
        assert Path("run", log).read_text() == Path("unbroken", log).read_text()
    torch.testing.assert_close(tensors("run", 8), tensors("unbroken", 8), rtol=0, atol=0)


def changes(folder="run"):
    return {event["what"] for event in jobs.read_lines(Path(folder, "events.jsonl")) if event["event"] == "changed"}


def test_with_permission_a_run_goes_on_with_other_data_and_keeps_its_optimizer_state(model_folder):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "policy.train_global_batch_size": 2}
    config |= {"data.shuffle": False, "policy.optimizer.kwargs.lr": 1e-2, "logger.log_dir": "run"}
    nemo_rl.train("sft", config | {"logger.log_dir": "unbroken"}, data=chats(8))
    nemo_rl.train("sft", config, data=chats(4))
    with pytest.raises(UserError, match=r"has other rows .* checkpointing\.allow_changes=true"):
        nemo_rl.train("sft", config, data=chats(4, first=4))
    nemo_rl.train("sft", config | {"checkpointing.allow_changes": True}, data=chats(4, first=4))
    assert any("exp_avg" in name for name in tensors("run", 4))
    torch.testing.assert_close(tensors("run", 4), tensors("unbroken", 4), rtol=0, atol=0)
    assert changes() == {"the content of data.train"}


def test_weights_sets_and_limits_change_only_with_permission_and_a_later_resume_needs_none(model_folder):
    config = tiny_grpo(model_folder(), steps=1, prompts=4, generations=2) | CURRICULUM
    data = {"a": prompts(6), "b": prompts(6, first=6)}
    nemo_rl.train("grpo", config, data=data, reward=noise)

    data["c"] = prompts(6, first=12)
    config |= {"data.train.a.weight": 0, "data.train.b.weight": 3, "data.train.b.max_new_tokens": 1}
    config["grpo.max_num_steps"] = 2
    with pytest.raises(UserError, match=r"data\.train\.b\.weight is 3\.0 but was None.* checkpointing\.allow_changes"):
        nemo_rl.train("grpo", config, data=data, reward=noise)
    nemo_rl.train("grpo", config | {"checkpointing.allow_changes": True}, data=data, reward=noise)
    metrics = nemo_rl.train("grpo", config | {"grpo.max_num_steps": 3}, data=data, reward=noise).metrics
    assert [[line.get(f"train/{name}/prompts") for name in "abc"] for line in metrics] == [
        [2, 2, None],
        *[[0, 3, 1]] * 2,
    ]
    assert metrics[-1]["train/b/mean_gen_tokens_per_sample"] == 1
    of_b = [row for _, _, row in prompts_by_step("run") if "'b'" in row]
    assert len(set(of_b[:6])) == 6  # it has finished its first pass before any row comes again
    assert changes() == {"data.train", "data.train.a.weight", "data.train.b.weight", "data.train.b.max_new_tokens"}
    assert Path("run/checkpoints/step_1").exists()  # from before the change, so it is not ranked with the later ones
    with pytest.raises(UserError, match=r"grpo\.seed is 1 but was 42\. To start"):
        nemo_rl.train("grpo", config | {"checkpointing.allow_changes": True, "grpo.seed": 1}, data=data, reward=noise)


def test_dpo_goes_on_with_new_pairs_against_the_same_reference(model_folder):
    config = {"cluster.runtime": "local", "policy.model_name": model_folder(), "policy.train_global_batch_size": 2}
    config |= {"data.shuffle": False, "policy.optimizer.kwargs.lr": 1e-2, "checkpointing.allow_changes": True}
    unbroken = nemo_rl.train("dpo", config, data=pairs(4))
    nemo_rl.train("dpo", config | {"logger.log_dir": "run"}, data=pairs(2))
    resumed = nemo_rl.train("dpo", config | {"logger.log_dir": "run"}, data={"new": pairs(2, first=2)})
    assert resumed.metrics[-1]["train/loss"] == pytest.approx(unbroken.metrics[-1]["train/loss"], rel=1e-5)


@pytest.mark.parametrize(("limit", "stored"), [({}, 64), ({"logger.num_samples_to_store": None}, 80)])
def test_all_rollouts_can_be_stored(model_folder, limit, stored):
    config = tiny_grpo(model_folder(), prompts=10, generations=8) | {"policy.generation.max_new_tokens": 1}
    (step,) = nemo_rl.train("grpo", config | limit, data=prompts(10), reward=some_vary).metrics
    assert len(jobs.read_lines("run/rollouts.jsonl")) == stored
    # Four of the ten groups have four ones and four zeros.
    assert (step["train/equal_reward_groups"], step["train/group_reward_std"]) == (0.6, 0.2)
    assert step["train/reward_std"] == pytest.approx(0.4)
    assert step["train/clip_fraction"] == 0 and step["train/entropy"] > 0


def test_the_model_card_has_each_sets_weight_reward_and_limit(model_folder):
    config = tiny_grpo(model_folder()) | {"data.train.a": {"weight": 3, "max_new_tokens": 2, "env": {"reward": noise}}}
    sums = [{"prompt": "1+1", "answer": "2"}]
    nemo_rl.train("grpo", config, data={"a": prompts(2), "b": sums}, validation={"a": prompts(2, first=5)})
    assert main(["export", "run", "model"]) == 0
    card = Path("model/README.md").read_text()
    assert "| `a` | training | rows given in Python | 3 | `noise` | `max_new_tokens` 2 |" in card
    assert "| `b` | training | rows given in Python | 1 | `math` |  |" in card
    assert "| `a` | validation | rows given in Python |  | `noise` | `max_new_tokens` 2 |" in card


@pytest.mark.parametrize("steps", [2, 3])
def test_a_curriculum_warns_if_no_prompt_comes_twice(model_folder, capsys, steps):
    config = tiny_grpo(model_folder(), steps=steps) | CURRICULUM | {"dry_run": True}
    nemo_rl.train("grpo", config, data=prompts(2), reward=noise)
    assert ("will have no effect" in "".join(capsys.readouterr())) == (steps == 2)


def test_rows_for_a_list_of_sets_need_names(model_folder):
    with pytest.raises(UserError, match="pass the rows as a dict"):
        nemo_rl.train("sft", {"data.train": [{"data_path": "a.csv"}]}, data=chats(2))
    with pytest.raises(UserError, match=r"data\['prompt'\]\[0\] is a str"):
        nemo_rl.train("sft", {"policy.model_name": model_folder()}, data={"prompt": ["a"]})
