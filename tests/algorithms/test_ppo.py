"""PPO as a job, and with the features that it combines with. `test_ppo_oracle.py` checks its gradients."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import nemo_rl
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.policy_gradient import compared_across_prompts
from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.base.failure import Failure
from nemo_rl.checkpoint.retention import DivergenceMonitor
from nemo_rl.cli import main
from nemo_rl.config.compose import compose, recipes
from nemo_rl.errors import Diverged, UserError
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.stored.reader import StoredState
from nemo_rl.rollouts.scores import Score
from tests.support import jobs, local, oracle, ppo_oracle, tiny, tool_model, vision
from tests.support.data import write
from tests.support.episodes import episode
from tests.support.image_rows import ImageInputs
from tests.support.outcome import outcome
from tests.support.training import TOLERANCE

SMALL = ["ppo={num_prompts_per_step:2,num_generations_per_prompt:3,ppo_epochs:2,val_period:0}"]
VARYING = "env.reward=tests.support.rewards:largest_id"


def run(model, folder, steps, *overrides):
    local.run("ppo", [*jobs.tiny_job(model, folder, steps, "ppo"), *SMALL, *overrides])
    return [row for row in jobs.read_lines(folder / "run/metrics.jsonl") if row["step"]]


def record(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def test_a_resumed_run_is_the_unbroken_run_also_from_within_the_warm_up(model_folder, tmp_path):
    settings = ["ppo.policy_training_start_step=2", "value.train_global_batch_size=2", "value.lora.enabled=true"]
    run(model_folder(), tmp_path / "whole", 4, *settings)
    for steps in (1, 3, 4):
        run(model_folder(), tmp_path / "parts", steps, *settings)
    assert outcome(tmp_path / "parts/run") == outcome(tmp_path / "whole/run")
    last = tmp_path / "parts/run/checkpoints/step_4"
    assert [record(last)["optimizer_steps"], record(last / "models/value")["optimizer_steps"]] == [2 * 2, 4 * 2 * 3]


def test_each_models_schedule_spans_its_own_optimizer_steps(model_folder, tmp_path):
    settings = ["ppo.policy_training_start_step=2", "value.train_global_batch_size=2", "value.optimizer.kwargs.lr=1e-3"]
    settings += ["policy.scheduler.name=linear", "value.scheduler.name=linear"]
    run(model_folder(), tmp_path, 3, *settings)
    *warm_up, _, last = run(model_folder(), tmp_path, 4, *settings)
    assert all("critic/loss" in row and "train/loss" not in row for row in warm_up)
    assert [last["train/lr"], last["critic/lr"]] == pytest.approx([1e-2 / 4, 1e-3 / 24])


def test_the_critics_metrics_are_those_that_the_manual_lists(model_folder, tmp_path):
    (row,) = run(model_folder(), tmp_path, 1, VARYING)
    table = (jobs.ROOT / "docs/reference/metrics.md").read_text().partition("| PPO only")[2].partition("\n\n")[0]
    assert {name for name in row if "critic" in name or "value" in name} == set(re.findall(r"`(\w+/[\w/]+)`", table))


def test_a_checkpoint_without_its_critic_is_refused(model_folder, tmp_path):
    run(model_folder(), tmp_path, 1)
    shutil.rmtree(tmp_path / "run/checkpoints/step_1/models")
    with pytest.raises(UserError, match=r"models/value.* is missing"):
        run(model_folder(), tmp_path, 2)


def test_a_failed_save_of_the_critic_publishes_no_checkpoint(model_folder, tmp_path, monkeypatch):
    finish_save = Policy.finish_save

    def failing(self, folder):
        checksums = finish_save(self, folder)
        if self.config.section == "value" and ".step_2.partial" in folder.parts:
            raise OSError("No space left on device")
        return checksums

    monkeypatch.setattr(Policy, "finish_save", failing)
    with pytest.raises(UserError, match="Earlier checkpoints are intact"):
        run(model_folder(), tmp_path, 2, "checkpointing.save_period=1")
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step_*")] == ["step_1"]


def test_a_diverged_critic_leaves_a_checkpoint_from_before(model_folder, tmp_path):
    settings = ["checkpointing={save_period:1,keep_top_k:0}", "ppo.policy_training_start_step=99", "ppo.ppo_epochs=1"]
    settings += ["value.optimizer.name=SGD", "value.max_grad_norm=null", "value_loss_fn.cliprange=null"]
    run(model_folder(), tmp_path, 2, *settings, "value.optimizer.kwargs.lr=1e-3")
    with pytest.raises(Diverged, match=r"value\.optimizer\.kwargs\.lr.*goes on from \S*step_2"):
        run(model_folder(), tmp_path, 30, *settings, "value.optimizer.kwargs.lr=1e6")
    assert run(model_folder(), tmp_path, 4, *settings, "value.optimizer.kwargs.lr=1e-3")[-1]["critic/loss"] < 1


def test_a_runs_critic_exports_and_starts_the_next_run(model_folder, tmp_path):
    run(model_folder(), tmp_path / "first", 2)
    saved = tmp_path / "first/run/checkpoints/step_2/models/value"
    assert main(["export", str(saved), str(tmp_path / "critic"), "--dtype", "float32"]) == 0
    assert "A critic in float32" in (tmp_path / "critic/README.md").read_text()
    prompt, tokens = tiny.tokens(5, 0), tiny.tokens(4, 1)
    exported = AutoModelForSequenceClassification.from_pretrained(tmp_path / "critic")
    expected = ppo_oracle.values_of(exported, [(prompt, tokens, 0)])
    batch = nemo_rl.Batch.from_sequences([prompt + tokens], [[0] * 5 + [1] * 4])
    with nemo_rl.connect({"policy.model_name": model_folder(), "cluster.runtime": "local"}) as session:
        critic = session.add_model("critic", value_head=True)
        assert not critic.forward(batch, ["value"])["value"].any()
        critic.load(saved)
        assert oracle.error(critic.forward(batch, ["value"])["value"], expected) < TOLERANCE
        with pytest.raises(UserError, match="cannot sample"):
            critic.sample([prompt])

    named = f"value.model_name={tmp_path / 'first/run'}"
    (fresh,) = run(tmp_path / "first/run", tmp_path / "fresh", 1)
    (warm,) = run(tmp_path / "first/run", tmp_path / "warm", 1, named)
    assert fresh["critic/values_mean"] == 0 != warm["critic/values_mean"]
    shutil.rmtree(tmp_path / "first")  # each run has kept what it started from
    assert len(run(tmp_path / "first/run", tmp_path / "warm", 2, named)) == 2
    assert len(run(tmp_path / "first/run", tmp_path / "fresh", 2)) == 2


def test_a_runs_config_is_evaluated_and_its_policy_exported(model_folder, tmp_path, capsys):
    critic = shutil.copytree(model_folder(), tmp_path / "critic")
    last = run(model_folder(), tmp_path, 1, "ppo.val_period=1", f"value.model_name={critic}")[-1]
    shutil.rmtree(critic)
    folder = tmp_path / "run"
    assert main(["eval", "--config", str(folder / "config.yaml"), f"policy.model_name={folder}"]) == 0
    (measured,) = jobs.read_lines(next(folder.glob("eval_*/metrics.jsonl")))
    assert measured["validation/accuracy"] == pytest.approx(last["validation/accuracy"])
    assert main(["export", str(folder), str(tmp_path / "out")]) == 0
    card = (tmp_path / "out/README.md").read_text()
    assert "PPO" in card and "value_loss_fn.scale" in card


def test_asynchronous_rollouts_of_a_mixture_are_not_aged_by_the_warm_up(model_folder, tmp_path):
    sets = [
        f"{{name:{name},data_path:{write(tmp_path / f'{name}.jsonl', [{'prompt': f'{name} {n}'} for n in range(8)])}}}"
        for name in ("ab", "ba")
    ]
    settings = ["recipe=ppo_async", "ppo.policy_training_start_step=4", f"data.train=[{','.join(sets)}]", VARYING]
    run(model_folder(), tmp_path, 5, *settings)
    rows = run(model_folder(), tmp_path, 8, *settings)
    ages = [row["train/trajectory_age_max"] for row in rows]
    assert ages[:5] == [0] * 5 and 1 <= max(ages) <= 2
    assert all(row["train/ab/prompts"] == row["train/ba/prompts"] == 1 and row["critic/loss"] > 0 for row in rows)


def test_each_turn_of_an_episode_with_tools_is_credited_with_what_follows(tool_folder, tmp_path):
    rows = write(tmp_path / "rows.jsonl", [{"prompt": "hi"}, {"prompt": "ho"}])
    settings = [f"data.train.data_path={rows}", "env.tools=tests.support.programs:add", "ppo.max_rollout_turns=20"]
    settings += ["env.reward=tests.support.programs:counts_turns", "policy.generation.max_new_tokens=12"]
    settings.append("ppo.adv_estimator={gae_lambda:1,normalize_advantages:false}")  # a new critic's values are 0
    (row,) = run(tool_folder(tool_model.DROPS_REASONING), tmp_path, 1, *settings)
    assert row["train/turns_per_sample"] > 1 and row["train/token_mult_prob_error"] < 1.001
    assert row["critic/grad_norm"] > 0 and row["train/grad_norm"] > 0
    for sample in jobs.read_lines(tmp_path / "run/rollouts.jsonl"):
        rewards = sample["turn_rewards"]
        assert rewards == list(range(1, len(rewards) + 1))
        assert sample["turn_advantages"] == [sum(rewards[turn:]) for turn in range(len(rewards))]


def test_the_critic_does_not_replay_the_policys_experts(model_folder, tmp_path):
    settings = ["policy.router_replay.enabled=true", f"value.model_name={model_folder()}", VARYING]
    (row,) = run(model_folder("qwen3_moe"), tmp_path, 1, *settings)
    assert row["train/token_mult_prob_error"] < 1.001 and row["critic/grad_norm"] > 0


@pytest.mark.parametrize("megatron", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_critic_reads_images_in_a_family_without_a_classifier(vision_folder, tmp_path, megatron):
    given = ImageInputs(vision_folder("qwen2_5_vl"), tmp_path)
    rows = [{"prompt": "how?", "image": f"{seed}.png"} for seed in (1, 2)]
    settings = [*SMALL, VARYING, "ppo.max_num_steps=1", "ppo.ppo_epochs=1", "policy.generation.max_new_tokens=3"]
    settings += [f"value.megatron_cfg.enabled={megatron}", f"logger.log_dir={tmp_path / 'run'}"]
    local.run("ppo", given.overrides(rows, *settings, "cluster.gpus_per_node=0"))
    saved = tmp_path / "run/checkpoints/step_1/models/value"

    plain, answer = vision.Oracle(given.model), tiny.tokens(3, 0)
    with nemo_rl.connect({"policy.model_name": given.model, "cluster.runtime": "local"}) as session:
        critic = session.add_model("value", {"megatron_cfg.enabled": megatron}, value_head=True)
        critic.load(saved)
        prompts = [critic.prompt("how?", vision.picture(seed)) for seed in (1, 2)]
        batch = nemo_rl.Batch.from_sequences([p + answer for p in prompts], [[0] * len(p) + [1] * 3 for p in prompts])
        values = critic.forward(batch, ["value"])["value"]
        with pytest.raises(UserError, match="no sequence classifier"):
            critic.export(tmp_path / "out")
    # With a head of zeros, the first step has moved only the head, and the rest by weight decay alone.
    head = StoredState(saved / "state").whole("model/score.weight")
    plain.model.lm_head = torch.nn.Linear(head.shape[1], 1, bias=False)
    plain.model.lm_head.weight.data = head
    expected = torch.cat([plain.logits([vision.user(vision.picture(seed), "how?")], answer)[:, 0] for seed in (1, 2)])
    assert oracle.error(values, expected) < TOLERANCE < oracle.error(expected[:3], expected[3:])


def test_an_episode_alone_in_its_group_gains_nothing_by_failing_and_an_unscored_one_is_left_out(model_folder, tmp_path):
    def reward(completions, given):
        if given[0] == "fails":
            raise ValueError
        return [None if given[0] == "none" else float(given[0])]

    rows = [{"prompt": f"a{index}", "given": given} for index, given in enumerate(["-1", "-3", "fails", "none"])]
    config = {"policy.model_name": model_folder(), "cluster.runtime": "local", "logger.log_dir": tmp_path}
    config |= {"ppo": {"num_prompts_per_step": 4, "num_generations_per_prompt": 1, "max_num_steps": 1}}
    config |= {"ppo.adv_estimator": {"gae_lambda": 1, "normalize_advantages": False}}
    nemo_rl.train("ppo", config | {"policy.generation.max_new_tokens": 3}, data=rows, reward=reward)
    advantages = {row["columns"]["given"]: row["advantage"] for row in jobs.read_lines(tmp_path / "rollouts.jsonl")}
    assert advantages == {"-1": -1, "-3": -3, "fails": -3, "none": None}


def test_a_set_whose_episodes_have_all_failed_gets_the_worst_reward_of_the_step():
    def group(name, reward, failures=()):
        played = replace(episode([([4], [5], [0])], 0), score=Score(reward, failures=failures))
        return nemo_rl.Group(SimpleNamespace(dataset=name), 0, (played,))

    failed = [Failure("raised", "error")]
    groups = [group("a", 0.0, failed), group("b", -2.0), group("c", -7.0), group("b", 0.0, failed)]
    assert [each.episodes[0].reward for each in compared_across_prompts(groups)] == [-7, -2, -7, -2]


def test_a_critic_whose_loss_grows_with_the_rewards_has_not_diverged():
    monitor = DivergenceMonitor()
    for step, reward in enumerate([0.002, 1, 10, 500], 1):
        monitor.add(step, {"train/loss": 0, "train/grad_norm": 1, "critic/loss": reward**2, "critic/grad_norm": reward})
    assert monitor.is_sound and monitor.sound_step == 3


def test_a_failing_loss_leaves_both_models_of_the_step_before(model_folder, tmp_path):
    steps = []

    def loss(logprobs, batch):
        return -logprobs / (1 / (len(steps) < 2))

    config = [*jobs.tiny_job(model_folder(), tmp_path, 5, "ppo"), *SMALL, "cluster.runtime=local"]
    with pytest.raises(UserError, match="ZeroDivisionError"):
        nemo_rl.train("ppo", config, loss=loss, on_step=steps.append)
    saved = tmp_path / "run/checkpoints/step_2"
    assert record(saved)["optimizer_steps"] == record(saved / "models/value")["optimizer_steps"] == 2 * 2


def test_a_critic_of_another_vocabulary_is_refused(model_folder, tool_folder, tmp_path):
    with pytest.raises(UserError, match=r"value\.model_name=.* has another vocabulary"):
        run(model_folder(), tmp_path, 1, f"value.model_name={tool_folder()}", "dry_run=true")


def test_the_critic_takes_only_what_describes_the_data_from_the_policy():
    settings = ["policy={model_name:big,max_total_sequence_length:64,train_global_batch_size:8,lora:{enabled:true}}"]
    settings.append("policy.tokenizer.name=other")
    critic = compose(PPOJob, settings).models["value"]
    assert (critic.model_name, critic.max_total_sequence_length, critic.train_global_batch_size) == ("big", 64, 8)
    assert critic.tokenizer.name == "other" and not critic.lora.enabled
    assert compose(PPOJob, [*settings, "value.model_name=small"]).models["value"].tokenizer.name is None


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        (PPOJob, ["value.train_global_batch_size=5"], r"value\.train_global_batch_size=5 must divide"),
        (PPOJob, ["value.max_total_sequence_length=64"], "may not hold the policy's sequences"),
        (PPOJob, ["value.router_replay.enabled=true"], "a critic samples nothing"),
        (PPOJob, ["value.generation.temperature=1"], "value.generation"),
        (PPOJob, ["policy.max_total_sequence_length=512", "value.sequence_packing.train_mb_tokens=64"], "value.seq"),
        (PPOJob, ["policy.sequence_packing.train_mb_tokens=auto"], "another model's optimizer"),
        (PPOJob, ["loss_fn.sequence_level_importance_ratios=true"], "undo the credit"),
        (PPOJob, ["critic.optimizer.kwargs.lr=1"], r"mean value\.optimizer\.kwargs\.lr"),
        (PPOJob, ["grpo.max_num_steps=1"], r"mean ppo\.max_num_steps"),
        (PPOJob, ["recipe=async"], "ppo_async"),
        (PPOJob, ["ppo.async_ppo.enabled=true"], r"ppo\.async_ppo\.enabled=true needs.*recipe=ppo_async"),
        (PPOJob, ["ppo={use_dynamic_sampling:true,num_generations_per_prompt:1}"], "at least 2"),
        (GRPOJob, ["loss_fn.use_kl_in_reward=true"], "needs PPO or"),
        (GRPOJob, ["recipe=gspo", "grpo.adv_estimator.name=turn_returns"], "undo the credit"),
        (GRPOJob, ["grpo.adv_estimator.minus_baseline=false"], "needs adv_estimator.name"),
        (GRPOJob, ["recipe=reinforce_plus_plus", "grpo.normalize_rewards=false"], "would be ignored"),
        (GRPOJob, ["recipe=gdpo", "grpo.advantage_function=a.py:f"], "would be ignored"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_reason(kind, overrides, message):
    with pytest.raises(UserError, match=message):
        compose(kind, overrides)


def test_recipes_of_the_loss_alone_serve_ppo_too():
    assert {"ppo_async", "cispo", "tis"} <= set(recipes(PPOJob)) and "ppo_async" not in recipes(GRPOJob)
    assert "gspo" not in recipes(PPOJob)
    assert compose(PPOJob, ["recipe=dual_clip"]).loss_fn.ratio_clip_c == 3


def test_only_the_default_tasks_critic_gets_the_high_learning_rate():
    def rate(*overrides):
        critic = compose(PPOJob, overrides).with_defaults(on_gpus=False).models["value"]
        return critic.optimizer.kwargs["lr"], critic.scheduler.name

    assert rate() == (1e-4, "linear") and rate("value.optimizer.kwargs.lr=0") == (0, "linear")
    for other in ("policy.model_name=big", "value.model_name=big", "data.train.dataset_name=gsm8k"):
        assert rate(other) == (1e-5, "constant")
