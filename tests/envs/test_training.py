"""Whole runs on episodes of several turns, with a model that really samples its calls."""

import html
import re
from collections import defaultdict

import numpy as np
import pytest
import torch

import nemo_rl
from nemo_rl.cli import main
from nemo_rl.generation.protocol import Request
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.sampling import Sampling
from tests.support import jobs, local, oracle, papers, programs, tiny, tool_model, vllm_jobs
from tests.support.combinations import each_once
from tests.support.data import write
from tests.support.ranks import master_weights
from tests.support.training import TOLERANCE

ROWS = [{"prompt": f"task {n}", "start": n} for n in range(4)]
RATE = 1024  # so high that the rounding of a weight does not hide its change
AGREES = "env.reward=tests.support.programs:agrees"
WAYS = {
    "tools": ["env.tools=tests.support.programs:add", AGREES],
    "environment": ["env.environment=tests.support.programs:Tally"],
    "user": ["env.user=tests.support.programs:two_more_turns", "env.reward=tests.support.programs:wordy"],
    "agent": ["env.agent=tests.support.openai_agent:with_openai"],
}
FRAMEWORK = ["env.agent=tests.support.framework_agent:with_pydantic_ai"]


def job(model, folder, *overrides):
    return [
        *(f"policy.model_name={model}", f"logger.log_dir={folder / 'run'}", "checkpointing.enabled=false"),
        *(f"data.train.data_path={write(folder / 'rows.jsonl', ROWS)}", "env.num_workers=1"),
        "grpo={max_num_steps:2,num_prompts_per_step:2,num_generations_per_prompt:4,max_rollout_turns:3}",
        *("policy.generation.max_new_tokens=8", "policy.optimizer.kwargs.lr=1e-4", *overrides),
    ]


def check_trained(folder):
    metrics = jobs.read_lines(folder / "run" / "metrics.jsonl")
    assert [row["train/grad_norm"] > 0 and row["train/turns_per_sample"] > 1 for row in metrics] == [True] * 2
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 and not row["train/reward_failures"] for row in metrics)
    return metrics


@pytest.mark.slow
@pytest.mark.parametrize(("way", "worker"), each_once(WAYS, ["dtensor", "megatron"]))
def test_each_way_trains_on_two_ranks(tool_folder, two_ranks, tmp_path, way, worker):
    overrides = job(tool_folder(tool_model.DROPS_REASONING), tmp_path, *WAYS[way], "cluster.cpu_workers=2")
    local.run("grpo", [*overrides, f"policy.megatron_cfg.enabled={worker == 'megatron'}"], two_ranks)
    assert any(row["train/branches_per_sample"] > 1 for row in check_trained(tmp_path))


@pytest.mark.slow
def test_an_agent_framework_trains_unchanged(tool_folder, tmp_path):
    local.run("grpo", job(tool_folder(), tmp_path, *FRAMEWORK))
    assert all(row["train/tool_calls_per_sample"] > 0 for row in check_trained(tmp_path))


def test_episodes_add_the_metrics_that_the_manual_lists(tool_folder, tmp_path):
    table = (jobs.ROOT / "docs/reference/metrics.md").read_text().partition("| Episodes only")[2].partition("\n\n")[0]
    reasons = (
        (jobs.ROOT / "docs/reference/episodes.md").read_text().partition("| `stop_reason`")[2].partition("\n\n")[0]
    )
    listed = {
        f"{part}/{name.replace('REASON', reason)}"
        for part in ("train", "validation")
        for name in re.findall(r"^\| `train/(.*?)`", table, re.MULTILINE)
        for reason in re.findall(r"^\| `(\w+)`", reasons, re.MULTILINE)
    }
    names = []
    for folder, way in (tmp_path / "a", []), (tmp_path / "b", WAYS["user"][:1]):
        overrides = ["env.reward=tests.support.rewards:largest_id", "grpo={max_num_steps:1,max_rollout_turns:1}", *way]
        local.run("grpo", job(tool_folder(), folder, "data.train.split_validation_size=1", *overrides))
        names.append(set(jobs.read_lines(folder / "run/metrics.jsonl")[-1]))
    assert names[1] - names[0] == listed


def recorded_turns(monkeypatch):
    """By group and episode, each prompt that the engine was given, with what it sampled."""
    turns, asked, generate = defaultdict(lambda: defaultdict(list)), {}, TransformersEngine.generate

    def recording(engine, requests):
        asked.update(requests)
        for number, completion in (done := generate(engine, requests)).items():
            turns[asked[number].seed][asked[number].episode].append((asked[number].prompt, completion.tokens))
        return done

    monkeypatch.setattr(TransformersEngine, "generate", recording)
    return turns


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "objective"), [("tis", papers.tis), ("gspo", papers.gspo)])
def test_sampled_episodes_that_fork_give_the_gradient_of_each_turn_alone(
    tool_folder, tmp_path, monkeypatch, recipe, objective
):
    folder, turns = tool_folder(tool_model.DROPS_REASONING), recorded_turns(monkeypatch)
    overrides = [*WAYS["tools"], WAYS["user"][0], f"recipe={recipe}", "policy.train_global_batch_size=8"]
    overrides += ["grpo={max_num_steps:1,num_prompts_per_step:1,num_generations_per_prompt:8,max_rollout_turns:5}"]
    overrides += [f"policy.optimizer={{name:SGD,kwargs:{{lr:{RATE}}}}}", "policy.max_grad_norm=null"]
    workers = local.run("grpo", job(folder, tmp_path, *overrides))
    (metrics,), (episodes,) = jobs.read_lines(tmp_path / "run/metrics.jsonl"), turns.values()
    assert metrics["train/turns_per_sample"] > metrics["train/branches_per_sample"] > 1

    model, group = oracle.load(folder), []
    for number, sample in enumerate(jobs.read_lines(tmp_path / "run/rollouts.jsonl")):
        alone = [([*prompt, *new], [0] * len(prompt) + [1] * len(new)) for prompt, new in episodes[number]]
        new = torch.cat([oracle.logprobs(model, list(map(int, ids)), mask) for ids, mask in alone])
        group.append(papers.Sample(sample["reward"], False, new, new.detach(), new.detach(), None))
    after = workers.apply(master_weights)[0]
    changes = {name: (after[name] - param) / RATE for name, param in model.named_parameters()}
    assert oracle.gradient_error(changes, oracle.gradients(model, objective([group]))) < TOLERANCE


@pytest.mark.slow
def test_objects_train_from_python_and_compare_shows_whole_conversations(tool_folder, tmp_path, monkeypatch):
    local.without_ray(monkeypatch)
    offset = 100

    def add(a: int, b: int) -> str:
        """Add.

        Args:
            a: One.
            b: Another.
        """
        return f"<b>{a + b + offset}"

    def user(messages, start):
        return None if messages[-2]["content"] == f"more {start}" else f"more {start}"

    code = {"tools": [add], "user": user, "reward": programs.agrees}
    nemo_rl.train("grpo", job(tool_folder(), tmp_path), **code)
    check_trained(tmp_path)
    samples = jobs.read_lines(tmp_path / "run/rollouts.jsonl")
    assert {m["content"] for sample in samples for m in sample["messages"] if m["role"] == "tool"} == {
        "<b>103",
        "<b>107",
    }
    assert main(["compare", str(tmp_path / "run"), "--out", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert 'assistant: → add({"a": 1, "b": 2})\ntool: <b>103' in html.unescape(page) and "<b>103" not in page

    settings = {"policy.model_name": tool_folder(), "logger.log_dir": tmp_path / "eval", "grpo.max_rollout_turns": 3}
    scores = nemo_rl.evaluate(settings | {"grpo.num_generations_per_prompt": 2}, data=ROWS, **code)
    assert scores["validation/turns_per_sample"] > 1 and "validation/pass@2" in scores


EQUAL_SUMS = ["env.user=tests.support.programs:two_more_turns", "env.reward=tests.support.programs:early_or_late"]


@pytest.mark.parametrize(("estimator", "groups", "learns"), [("grpo", 4, False), ("turn_returns", 2, True)])
def test_rewards_per_turn_reach_dynamic_sampling_the_update_and_the_run_folder(
    tool_folder, tmp_path, estimator, groups, learns
):
    settings = [f"grpo.adv_estimator.name={estimator}", "grpo.max_num_steps=1", "grpo.num_generations_per_prompt=12"]
    settings += ["grpo.use_dynamic_sampling=true", "grpo.dynamic_sampling_max_gen_batches=2"]
    local.run("grpo", job(tool_folder(), tmp_path, *EQUAL_SUMS, *settings))
    (metrics,) = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert (metrics["train/reward"], metrics["train/sampled_groups"]) == (1, groups)
    assert 0 < metrics["train/logged/early"] < 1 and bool(metrics.get("train/grad_norm")) == learns
    for sample in jobs.read_lines(tmp_path / "run" / "rollouts.jsonl") if learns else ():
        first, second, third = sample["turn_advantages"]
        assert first == 0 and second == third and (third > 0) == (sample["turn_rewards"] == [0, 0, 1])


def test_a_dry_run_accepts_a_list_for_more_turns_than_it_makes_up(tool_folder, tmp_path, capsys):
    local.run("grpo", job(tool_folder(), tmp_path, *EQUAL_SUMS, "dry_run=true"))
    assert "reward 1 (early_or_late 1.0)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_dry_run_checks_the_code_and_starts_no_worker(tool_folder, tmp_path, capsys, way):
    assert local.run("grpo", job(tool_folder(), tmp_path, *WAYS[way], "dry_run=true")) is None
    assert "Episodes have up to 3 turns" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_way_trains_with_vllm(in_vllm, tool_folder, tmp_path, way):
    overrides = ["grpo.num_prompts_per_step=1", "policy.max_total_sequence_length=256"]
    in_vllm(vllm_jobs.grpo, job(tool_folder(tool_model.DROPS_REASONING), tmp_path, *WAYS[way], *overrides))
    check_trained(tmp_path)


def _reuses_stops_and_releases(folder):
    engine, cached = vllm_jobs.start(folder), []
    step = engine.llm.llm_engine.step

    def counting_step():
        outputs = step()
        cached.extend(output.num_cached_tokens for output in outputs)
        return outputs

    def turn(prompt, count, **more):
        return engine.generate({0: Request(np.int32(prompt), Sampling(), count, 1, episode=0, **more)}).get(0)

    engine.llm.llm_engine.step = counting_step
    first = turn(opening := tiny.tokens(29, 0), 6).tokens.tolist()
    turn([*opening, *first, 5, 6], 1)
    assert cached == [0, 32]  # a block that sampled tokens have filled
    assert turn(opening, 6, stop_strings=(tiny.tokenizer().decode(first[1:3]),)).tokens.tolist() == first[:3]
    assert turn(opening, 30) is None
    engine.release({1})
    assert not engine.llm.llm_engine.has_unfinished_requests()


@pytest.mark.slow
def test_vllm_reuses_an_earlier_turns_cache_stops_at_a_requests_own_string_and_drops_a_group(in_vllm, model_folder):
    in_vllm(_reuses_stops_and_releases, model_folder(head_dim=32))
