import pytest
import yaml

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from tests.support import jobs, local
from tests.support.data import write

VARIED, FLAT = [0, 1], [1, 1]


@pytest.fixture
def train(model_folder, tmp_path):
    """Each row says what its group of two is paid. Returns the metrics, and the prompts that each step sampled."""

    def run(rewards, *overrides, folder="run"):
        rows = [{"prompt": str(n), "rewards": values} for n, values in enumerate(rewards)]
        job = [f"policy.model_name={model_folder()}", f"data.train.data_path={write(tmp_path / 'a.jsonl', rows)}"]
        job += ["data.shuffle=false", "env.reward=tests.support.rewards:given", "policy.generation.max_new_tokens=4"]
        job += ["grpo={num_prompts_per_step:2,num_generations_per_prompt:2,max_num_epochs:1}"]
        local.run("grpo", [*job, f"logger.log_dir={tmp_path / folder}", *overrides])
        metrics, rollouts = (jobs.read_lines(tmp_path / folder / f"{name}.jsonl") for name in ("metrics", "rollouts"))
        return metrics, ["".join(r["prompt"] for r in rollouts[::2] if r["step"] == row["step"]) for row in metrics]

    return run


def test_dynamic_sampling_draws_until_a_step_is_full_and_resumes_where_it_was(train):
    rewards = [FLAT, VARIED, FLAT, FLAT, VARIED, VARIED, VARIED, VARIED, FLAT, VARIED]
    settings = ["grpo.use_dynamic_sampling=true", "policy.scheduler.name=linear", "policy.optimizer.kwargs.lr=0.003"]
    metrics, prompts = train(rewards, *settings)
    assert [row["train/lr"] for row in metrics] == pytest.approx([0.003, 0.002, 0.001])
    assert prompts == ["012345", "67", "89"]
    assert [row["train/sampled_groups"] for row in metrics] == [6, 2, 2]
    assert metrics[0]["train/reward"] == 0.75  # of all that was sampled
    assert metrics[0]["packing/real_tokens"] <= 4 * (len("<u:0>a:") + 4)

    train(rewards, *settings, "grpo.max_num_steps=1", folder="broken")
    resumed, prompts_again = train(rewards, *settings, folder="broken")
    assert prompts_again == prompts
    for name in ("train/grad_norm", "train/lr"):
        assert [row[name] for row in resumed] == [row[name] for row in metrics]
    assert all(row["train/grad_norm"] > 0 for row in metrics)


def test_dynamic_sampling_gives_up_with_a_warning(train, capsys):
    _, prompts = train([FLAT] * 6, "grpo.use_dynamic_sampling=true", "grpo.dynamic_sampling_max_gen_batches=2")
    assert prompts == ["0123", "45"]
    assert "Only 0 of 4 groups had rewards that differ" in capsys.readouterr().out


def test_a_step_whose_completions_were_all_filtered_out_does_no_harm(train):
    settings = ["grpo.overlong_filtering=true", "loss_fn.reference_policy_kl_penalty=1", "policy.generation.top_k=1"]
    ((row,), _) = train([VARIED] * 2, *settings, "policy.generation.max_new_tokens=1")
    assert row["train/truncation_rate"] == 1
    assert (row["train/global_valid_toks"], row["train/loss"], row["train/kl_penalty"]) == (0, 0, 0)


def test_each_reward_and_the_entropy_are_logged_and_a_bonus_trains_without_an_advantage(train):
    rewards = "env={reward:[tests.support.rewards:given,tests.support.rewards:length],reward_weights:[2,0]}"
    ((row,), _) = train([FLAT] * 2, rewards, "recipe=entropy_bonus")
    assert (row["train/reward"], row["train/rewards/given"]) == (2, 1)
    assert row["train/rewards/length"] > 1 and row["train/entropy"] > 1 and row["train/grad_norm"] > 0


@pytest.mark.slow
def test_drift_warns_and_names_likely_causes(train, model_folder, capsys):
    model = model_folder(hidden_size=64, intermediate_size=64, initializer_range=0.5)
    train([VARIED] * 2, f"policy.model_name={model}", "policy.fp8=true")
    assert "Likely causes: rounding (bfloat16, FP8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "is_corrected"),
    [
        ([], False),
        (["loss_fn.truncated_importance_sampling_ratio=2"], True),
        (["policy.precision=bfloat16"], True),
        (["policy.precision=bfloat16", "loss_fn.use_importance_sampling_correction=false"], False),
        (["grpo.async_grpo.enabled=true", "policy.generation.colocated.enabled=false"], True),
    ],
)
def test_importance_weights_are_on_where_the_generator_differs_from_the_trainer(
    model_folder, tmp_path, settings, is_corrected
):
    local.run("grpo", [*jobs.tiny_job(model_folder(), tmp_path, 1), "grpo.val_period=0", *settings])
    (metrics,) = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    loss = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["loss_fn"]
    assert ("train/is_oob_ratio" in metrics) == is_corrected
    assert loss["truncated_importance_sampling_ratio"] == (2 if is_corrected else None)


def test_a_default_job_on_gpus_has_truncated_importance_weights():
    loss = compose(GRPOJob).with_defaults(on_gpus=True).loss_fn
    assert (loss.use_importance_sampling_correction, loss.truncated_importance_sampling_ratio) == (True, 2)


@pytest.mark.parametrize(
    ("settings", "schedule"),
    [([], "linear"), (["policy.scheduler.name=constant"], "constant"), (["data.train.data_path=a.jsonl"], "constant")],
)
def test_only_the_default_task_decays_its_rate_by_default(settings, schedule):
    assert compose(GRPOJob, settings).with_defaults(on_gpus=False).policy.scheduler.name == schedule
