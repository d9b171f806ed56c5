"""`nemo-rl import`, on recipes for PPO, REINFORCE++ and GDPO."""

import pytest
import yaml

from nemo_rl.base.section import dotted
from nemo_rl.policy.optimizer import lr_factor
from tests.support import jobs, local
from tests.support.data import write
from tests.support.their_recipes import GRPO, PPO, importer

KL_IN_REWARD = "loss_fn.use_kl_in_reward=true", "loss_fn.reference_policy_kl_penalty=0.1"
K1 = "loss_fn.reference_policy_kl_type=k1"
REINFORCE = "grpo.adv_estimator.name=reinforce_plus_plus"
# The first decimal of a reward is the completion's length. Half of the rewards are above 1.
REWARD = """
def score(completion_ids, **_):
    return [ids[0] % 2 + len(ids) / 10 for ids in completion_ids]
"""


@pytest.fixture
def imported(tmp_path, capsys):
    return importer(tmp_path, capsys)


@pytest.fixture
def ppo(imported):
    return lambda *overrides, text=PPO: imported(text, *overrides, algorithm="ppo")


def test_the_critic_gets_its_own_settings_and_the_policy_keeps_its(ppo):
    job, printed = ppo()
    assert (job.ppo.ppo_epochs, job.ppo.policy_training_start_step, job.ppo.adv_estimator.gae_lambda) == (2, 1, 0.9)
    assert (job.value_loss_fn.scale, job.value_loss_fn.cliprange) == (0.5, 0.3)
    assert not job.ppo.async_ppo.enabled and job.value.model_name is None

    def settings(model):
        batching = model.train_global_batch_size, model.sequence_packing.train_mb_tokens
        return model.model_name, model.precision, model.optimizer.kwargs["lr"], model.max_grad_norm, *batching

    assert settings(job.models["policy"]) == ("some/model", "bfloat16", 3e-6, 0.5, 4, 384)
    assert settings(job.models["value"]) == ("some/model", "bfloat16", 1e-5, 2, 2, 640)
    # One pass over a step's 8 rollouts has four of the critic's optimizer steps.
    assert [lr_factor(job.value.scheduler, 4 * passes, 1000) for passes in (0, 2.5, 5)] == pytest.approx([1, 0.55, 0.1])
    assert job.policy.scheduler.name == "constant"
    for key, _ in dotted(yaml.safe_load(PPO)):
        assert key == "defaults" or key in printed.replace(",", " ").split(), key


def test_the_critic_has_its_own_worker_model_and_adapter(ppo):
    job, _ = ppo("value.megatron_cfg.enabled=true", "value.model_name=some/reward_model")
    critic = job.models["value"]
    assert (critic.model_name, critic.optimizer.name, critic.max_grad_norm) == (
        "some/reward_model",
        "torch.optim.SGD",
        3,
    )
    assert critic.optimizer.kwargs == {"lr": 8e-6, "momentum": 0.7, "weight_decay": 0.3}
    assert [lr_factor(critic.scheduler, 4 * passes, 1000) for passes in (1, 2, 7)] == pytest.approx([0.5, 1, 0.5])
    assert critic.megatron_cfg.enabled and job.policy == ppo()[0].policy

    job, _ = ppo("value.dtensor_cfg.lora_cfg.enabled=true")
    assert (job.value.lora.enabled, job.value.lora.dim, job.value.lora.target_modules) == (True, 4, ["q_proj"])
    assert not job.policy.lora.enabled


def test_each_model_trains_its_tower_unless_its_section_freezes_it(ppo):
    images = "data.train.dataset_name=geometry3k"
    freeze = "value.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower"
    for is_frozen in (False, True):
        job, _ = ppo(images, f"{freeze}={is_frozen}")
        assert (job.policy.train_vision_tower, job.value.train_vision_tower) == (True, not is_frozen)


def test_what_a_recipe_leaves_out_has_their_default_and_not_ours(ppo):
    text = PPO.replace("value_loss_fn: {scale: 0.5, cliprange: 0.3}", "").replace("  ppo_epochs: 2\n", "")
    job, _ = ppo(text=text)
    assert (job.ppo.ppo_epochs, job.value_loss_fn.scale, job.value_loss_fn.cliprange) == (4, 1, None)
    assert ppo("value_loss_fn.cliprange=0")[0].value_loss_fn.cliprange is None
    assert "no value for value.optimizer.kwargs.lr" in ppo("value.optimizer=null", "value.scheduler=null")


def test_asynchronous_ppo_and_dynamic_sampling_are_imported(ppo):
    needs = "policy.generation.colocated.enabled=false", "loss_fn.use_importance_sampling_correction=true"
    job, _ = ppo("ppo.async_ppo.enabled=true", *needs, "ppo.use_dynamic_sampling=true", "ppo.batch_multiplier=2")
    assert (job.async_rollouts.max_staleness, job.max_draws) == (3, 20)


def test_the_kl_term_in_the_reward_must_be_the_log_ratio(ppo):
    assert "reference_policy_kl_type=k3: " in ppo(*KL_IN_REWARD)
    assert "=k1" in ppo(*KL_IN_REWARD, "loss_fn.reference_policy_kl_type=null")
    job, _ = ppo(*KL_IN_REWARD, K1, "loss_fn.kl_output_clamp_value=3")
    assert job.loss_fn.has_kl_in_reward and job.loss_fn.kl_output_clamp_value == 10
    assert not ppo(KL_IN_REWARD[0])[0].loss_fn.use_kl_in_reward


@pytest.mark.parametrize(
    "override",
    [
        "ppo.adv_estimator.name=raw_reward",
        "ppo.adv_estimator.gae_lambda_value=1.0",
        "ppo.adv_estimator.gae_lambda_policy=0.5",
        "ppo.adv_estimator.length_adaptive_alpha=0.05",
        "loss_fn.positive_example_nll_weight=0.1",
        "loss_fn.disable_ppo_ratio=True",
        "ppo.critic_ppo_epochs=3",
        "ppo.warm_start_value_checkpoint=some/step_9",
        "ppo.seq_logprob_error_threshold=2",
        "ppo.reward_shaping.stop_properly_penalty_coef=0",
        "value.reward_model_cfg.reward_model_type=bradley_terry",
        "value.hf_config_overrides.rope_theta=5",
        "value.never_heard_of=3",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(ppo, override):
    assert f"\n  {override}: " in ppo(override)


def test_the_ratio_is_one_only_with_a_single_epoch(ppo):
    forced = "loss_fn.force_on_policy_ratio=true", "policy.train_global_batch_size=8"
    assert "force_on_policy_ratio=True: " in ppo(*forced)
    assert ppo(*forced, "ppo.ppo_epochs=1")[0].ppo.ppo_epochs == 1


def test_the_critic_of_an_imported_recipe_learns_their_scaled_and_shaped_rewards(ppo, tmp_path, model_folder):
    write(tmp_path / "rows.jsonl", [{"input": f"{n}?", "output": str(n)} for n in range(8)])
    (tmp_path / "reward.py").write_text(REWARD)
    data = "data.train.dataset_name=ResponseDataset", "data.train.data_path=rows.jsonl"
    models = f"policy.model_name={model_folder()}", "policy.precision=float32"
    ppo(*data, *models, "ppo.max_num_steps=1", "ppo.adv_estimator.gae_lambda=1", "ppo.val_period=0")
    overrides = [f"logger.log_dir={tmp_path / 'run'}", f"env.reward={tmp_path / 'reward.py'}:score"]
    local.run("ppo", [*overrides, "policy.generation.backend=transformers"], config_file=str(tmp_path / "out.yaml"))

    rewards = [row["reward"] for row in jobs.read_lines(tmp_path / "run/rollouts.jsonl")]
    assert len(rewards) == 8 and min(rewards) < 1 < max(rewards)
    returns = []  # with a lambda of 1, each token's return is its episode's final reward
    for reward in rewards:
        length = round(reward % 1 * 10)
        returns += [2 * min(reward, 1) - 1 - 0.5 * max(length - (4 - 2), 0) / 2] * length
    [step] = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    assert step["critic/returns_mean"] == pytest.approx(sum(returns) / len(returns), abs=1e-6)


def test_reinforce_plus_plus_ignores_how_grpo_compares_a_group(imported):
    unread = "grpo.normalize_rewards=false", "grpo.adv_estimator.use_leave_one_out_baseline=false"
    job, printed = imported(GRPO, REINFORCE, "grpo.adv_estimator.minus_baseline=false", *unread, *KL_IN_REWARD, K1)
    assert (job.grpo.adv_estimator.name, job.grpo.adv_estimator.minus_baseline) == ("reinforce_plus_plus", False)
    assert job.loss_fn.has_kl_in_reward and "from that token on" in printed
    assert imported(GRPO, REINFORCE)[0].grpo.adv_estimator.minus_baseline
    assert imported(GRPO, "grpo.adv_estimator.minus_baseline=false")[0].grpo.adv_estimator.minus_baseline


def test_gdpo_keeps_the_comparison_and_leaves_rewards_unshaped(imported):
    gdpo = "grpo.adv_estimator.name=gdpo"
    unread = "grpo.reward_shaping.enabled=true", "grpo.reward_scaling={enabled: true, target_max: 2}"
    job, printed = imported(GRPO, gdpo, *unread, "grpo.adv_estimator.reward_weights=[2, 2]")
    assert job.grpo.adv_estimator.name == "gdpo" and job.grpo.use_leave_one_out_std and "env.reward" in printed
    assert not job.grpo.reward_shaping.enabled and not job.env.reward_weights
    assert "reward_weights=[1, 2]: " in imported(GRPO, gdpo, "grpo.adv_estimator.reward_weights=[1, 2]")


def test_only_ppo_has_a_critic(imported):
    assert "value.model_name=some/model: " in imported(GRPO, "value.model_name=some/model")
