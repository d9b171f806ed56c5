"""`nemo-rl import`, on small recipes in NeMo RL's keys."""

import pytest
import torch
import yaml

from nemo_rl.cli import main
from nemo_rl.compose import compose
from nemo_rl.config import ALGORITHMS, GRPOJob
from nemo_rl.errors import UserError
from nemo_rl.policy.optimizer import lr_factor
from tests.support import jobs, local, tiny
from tests.support.data import write

COMMON = """
policy:
  model_name: some/model
  tokenizer: {name: "${policy.model_name}", chat_template_kwargs: null}
  precision: bfloat16
  max_total_sequence_length: 128
  train_global_batch_size: 4
  train_micro_batch_size: 2
  logprob_batch_size: 2
  max_grad_norm: 0.5
  dtensor_cfg: {enabled: true, tensor_parallel_size: 1, lora_cfg: {enabled: false, dropout: 0.1}}
  megatron_cfg:
    enabled: false
    apply_rope_fusion: true
    optimizer: {optimizer: adam, lr: 4.0e-6, min_lr: 1.0e-6, weight_decay: 0.2, adam_beta2: 0.9, clip_grad: 0}
    scheduler: {lr_decay_style: cosine, lr_decay_iters: 30, lr_warmup_iters: 10, lr_warmup_init: 1.0e-6}
  sequence_packing: {enabled: true, train_mb_tokens: "${mul:${policy.max_total_sequence_length}, 3}"}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 3e-6, betas: [0.8, 0.9], fused: false}}
data:
  max_input_seq_length: ${policy.max_total_sequence_length}
  train: {dataset_name: DeepScaler}
checkpointing: {metric_name: "val:accuracy", higher_is_better: true, checkpoint_must_save_by: "00:01:30:00"}
logger: {monitor_gpus: true, wandb: {name: "run-${policy.model_name}"}}
"""
GRPO = """
defaults: ../common.yaml
grpo: {num_prompts_per_step: 2, num_generations_per_prompt: 4, use_leave_one_out_baseline: true, val_period: -1}
loss_fn: {reference_policy_kl_penalty: 0.02, reference_policy_kl_type: k3, kl_output_clamp_value: 10, ratio_clip_c: 3}
policy:
  generation: {backend: sglang, max_new_tokens: 500, top_k: -1, sglang_cfg: {tp_size: 2}}
data:
  default: {prompt_file: prompts/ask.txt, env_name: math, processor: math_hf_data_processor}
"""


@pytest.fixture
def imported(tmp_path, capsys):
    """It returns the job and what was printed, or only the error."""
    (tmp_path / "recipes").mkdir()
    (tmp_path / "prompts").mkdir()
    (tmp_path / "common.yaml").write_text(COMMON)
    (tmp_path / "prompts/ask.txt").write_text("solve {}\n")

    def run(text, *overrides, algorithm="grpo", encoding="utf-8"):
        (tmp_path / "recipes/one.yaml").write_text(text, encoding)
        (out := tmp_path / "out.yaml").unlink(missing_ok=True)
        status = main(["import", str(tmp_path / "recipes/one.yaml"), *overrides, "--out", str(out)])
        printed = capsys.readouterr()
        assert out.exists() == (status == 0)
        return printed.err if status else (compose(ALGORITHMS[algorithm], [], str(out)), printed.out + printed.err)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chain_of_files_becomes_the_same_job(imported, encoding):
    job, _ = imported(GRPO, encoding=encoding)
    policy = job.policy
    assert (policy.model_name, policy.tokenizer.name, policy.precision) == ("some/model", None, "bfloat16")
    assert (policy.max_total_sequence_length, job.max_new_tokens, policy.generation.top_k) == (128, 128, None)
    assert (job.rows_per_step, job.grpo.num_generations_per_prompt, policy.train_global_batch_size) == (2, 4, 4)
    assert (policy.optimizer.kwargs, policy.max_grad_norm) == ({"lr": 3e-6, "betas": [0.8, 0.9]}, 0.5)
    loss = {"reference_policy_kl_penalty": 0.02, "kl_output_clamp_value": 10, "ratio_clip_c": 3}
    assert job.loss_fn.model_dump(exclude_defaults=True) == loss
    assert (job.grpo.use_leave_one_out_std, job.grpo.val_period, job.grpo.max_num_steps) == (True, 0, None)
    assert (job.data.train.dataset_name, job.data.prompt_template) == (
        "agentica-org/DeepScaleR-Preview-Dataset",
        "solve {}\n",
    )
    assert (policy.sequence_packing.train_mb_tokens, job.checkpointing.stop_after_minutes) == (384, 90)
    assert (job.logger.wandb.name, job.env.reward, policy.lora.enabled) == ("run-some/model", ["math"], False)


def test_the_report_names_every_key_once(imported):
    _, printed = imported(GRPO)
    dropped, rest = printed.split("Carried over")
    carried, translated = rest.split("Translated")

    def keys(values, prefix=""):
        for name, own in values.items():
            yield from keys(own, f"{prefix}{name}.") if isinstance(own, dict) else [prefix + name]

    named = [*(dropped + carried).replace(",", " ").split(), *(line.split()[0] for line in translated.splitlines()[1:])]
    for key in {*keys(yaml.safe_load(COMMON)), *keys(yaml.safe_load(GRPO))} - {"defaults"}:
        assert named.count(key) == 1, key
    assert (
        "logger.monitor_gpus" in dropped
        and "policy.precision" in carried
        and "data.default.prompt_file →" in translated
    )


def test_megatrons_optimizer_replaces_the_other_workers(imported):
    job, _ = imported(GRPO, "++policy.megatron_cfg.enabled=true", "policy.megatron_cfg.freeze_moe_router=true")
    assert job.policy.optimizer.kwargs == {"lr": 4e-6, "weight_decay": 0.2, "betas": [0.9, 0.9], "eps": 1e-8}
    assert job.policy.max_grad_norm is None and job.policy.megatron_cfg.freeze_moe_router
    # A step has two optimizer steps.
    rates = [lr_factor(job.policy.scheduler, 2 * step, 1000) for step in (0, 5, 10, 20, 30, 99)]
    assert rates == pytest.approx([0.25, 0.625, 1, 0.625, 0.25, 0.25])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConstantLR", {"factor": 1.0, "total_iters": 10**10}),
        ("CosineAnnealingLR", {"T_max": 12, "eta_min": 6e-7}),
        ("LinearLR", {"start_factor": 1.0, "end_factor": 0.25, "total_iters": 8}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_schedule_gives_the_rates_of_torchs(imported, name, settings):
    phases = [("LinearLR", {"start_factor": 0.1, "end_factor": 1.0, "total_iters": 5}), (name, settings)]
    listed = [{"name": f"torch.optim.lr_scheduler.{own}", "kwargs": kwargs} for own, kwargs in phases]
    extra = {"defaults": "../common.yaml", "sft": {"seed": 1}, "policy": {"scheduler": [*listed, {"milestones": [5]}]}}
    job, _ = imported(yaml.dump(extra), algorithm="sft")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-6)
    schedulers = [getattr(torch.optim.lr_scheduler, own)(optimizer, **kwargs) for own, kwargs in phases]
    schedule = torch.optim.lr_scheduler.SequentialLR(optimizer, schedulers, [5])
    for step in range(17):
        assert 3e-6 * lr_factor(job.policy.scheduler, step, 1000) == pytest.approx(schedule.get_last_lr()[0], rel=1e-6)
        schedule.step()


@pytest.mark.parametrize(
    "override",
    [
        "grpo.adv_estimator.name=reinforce_plus_plus",
        "grpo.advantage_clip_low=-2",
        "grpo.max_rollout_turns=4",
        "grpo.batch_multiplier=2",
        "loss_fn.reference_policy_kl_type=k1",
        "loss_fn.use_kl_in_reward=True",
        "loss_fn.never_heard_of=3",
        "policy.hf_config_overrides.rope_theta=5",
        "policy.generation.vllm_cfg.max_model_len=64",
        "policy.scheduler.name=torch.optim.lr_scheduler.StepLR",
        "policy.scheduler=[5]",
        "data.train.dataset_name=Unheard",
        "data.default.env_name=code",
        "data.train.data_path=mine.jsonl",
        "data.validation.chosen_key=other",
        "grpo.max_num_steps=0",
        "policy.generation.vllm_cfg.quantization=awq",
        "teacher.quant_cfg=NVFP4",
        "data.default.system_prompt_file=missing.txt",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(imported, override):
    assert f"\n  {override}: " in imported(GRPO, override)


def test_a_data_sets_own_key_overrules_the_default_even_if_null(imported):
    job, _ = imported(GRPO, "data.train.prompt_file=null", "data.default.split_validation_size=0.1")
    assert (job.data.prompt_template, job.data.train.split_validation_size) == (None, 0.1)


def test_only_the_auxiliary_loss_of_each_sequence_is_carried_over(imported):
    keys = [f"policy.megatron_cfg.{key}" for key in ("enabled=true", "moe_aux_loss_coeff=0.01")]
    kind = "policy.megatron_cfg.moe_router_load_balancing_type="
    assert imported(GRPO, *keys, kind + "seq_aux_loss")[0].policy.megatron_cfg.moe_aux_loss_coeff == 0.01
    assert imported(GRPO, *keys, kind + "none")[0].policy.megatron_cfg.moe_aux_loss_coeff == 0
    assert f"{kind}aux_loss: " in imported(GRPO, *keys, kind + "aux_loss")


@pytest.mark.parametrize(
    ("template", "override", "expected"),
    [
        (None, "data.shuffle=true", "<s>12</s>"),
        (None, "data.add_bos=false", "12</s>"),
        ("{% for m in messages %}{{ m.content }}:{% endfor %}", "data.add_eos=false", "<s>1:2:"),
        (tiny.TEMPLATE, "data.add_eos=true", "<s>u:1</s>a:2</s>"),
    ],
)
def test_a_recipes_template_gets_the_special_tokens_that_it_lacks(imported, template, override, expected):
    recipe = {"defaults": "../common.yaml", "sft": {"seed": 1}, "policy": {"tokenizer": {"chat_template": template}}}
    job, _ = imported(yaml.dump(recipe), override, algorithm="sft")
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    assert tiny.tokenizer(job.policy.tokenizer.chat_template).apply_chat_template(turns, tokenize=False) == expected
    assert "extract_answer=false" in imported(yaml.dump(recipe), "data.train.dataset_name=gsm8k", algorithm="sft")


def test_a_key_that_we_lack_is_harmless_where_it_is_off(imported):
    assert (
        imported(GRPO, "loss_fn.never_heard_of=false", "policy.new={enabled: false, size: 3}")[0] == imported(GRPO)[0]
    )
    assert "lora_cfg.dropout=0.1" in imported(GRPO, "policy.dtensor_cfg.lora_cfg.enabled=true")


def test_lora_a_teacher_and_a_section_that_replaces_its_parents(imported):
    text = GRPO.replace("grpo:", "distillation:").replace("use_leave_one_out_baseline: true", "topk_logits_k: 9")
    text = (
        text.partition("loss_fn")[0]
        + """
loss_fn: {kl_type: reverse, mixed_kl_weight: 0.7, zero_outside_topk: false}
policy:
  generation: {max_new_tokens: 20}
  dtensor_cfg: {_override_: true, lora_cfg: {enabled: true, dim: 4, target_modules: ["*.q_proj"], lora_A_init: xavier}}
teacher:
  model_name: some/teacher
  dtensor_cfg: {enabled: true, tensor_parallel_size: 2, activation_checkpointing: true}
  optimizer: {name: torch.optim.AdamW}
data:
  default: {env_name: math}
"""
    )
    job, printed = imported(text, "cluster.gpus_per_node=3", algorithm="distillation")
    assert (job.distillation.topk_logits_k, job.loss_fn.forward_weight) == (9, 0)
    assert (job.teacher.model_name, job.models["teacher"].parallelism.tensor) == ("some/teacher", 2)
    assert (job.policy.lora.dim, job.policy.lora.target_modules, job.policy.lora.lora_A_init) == (
        4,
        ["q_proj"],
        "xavier",
    )
    assert "The layout needs a change. With teacher.dtensor_cfg.tensor_parallel_size=2" in printed


def test_an_imported_dpo_recipe_runs(imported, tmp_path, model_folder):
    write(tmp_path / "pairs.jsonl", [{"ask": f"{n}?", "good": str(n), "bad": "no"} for n in range(8)])
    text = f"""
defaults: [../common.yaml]
dpo: {{reference_policy_kl_penalty: 0.2, val_batches: 3}}
policy: {{model_name: {model_folder()}}}
checkpointing: {{metric_name: "val:validation-default_loss", higher_is_better: false}}
data:
  train: {{_override_: true, data_path: pairs.jsonl, prompt_key: ask, chosen_key: good, rejected_key: bad}}
  default: {{dataset_name: BinaryPreferenceDataset}}
"""
    job, _ = imported(text, algorithm="dpo")
    assert (job.dpo.reference_policy_kl_penalty, job.ranking.metric_name) == (0.2, "validation/loss")
    local.run("dpo", [f"logger.log_dir={tmp_path / 'run'}"], config_file=str(tmp_path / "out.yaml"))
    assert [row["step"] for row in jobs.read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2]


def test_a_prompt_file_that_is_not_found_stays_a_path_with_a_warning(imported):
    job, printed = imported(GRPO, "data.default.prompt_file=elsewhere.txt")
    assert job.data.prompt_template == "elsewhere.txt" and "elsewhere.txt was not found" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: one.yaml", "inherits from itself"),
        ("defaults: gone.yaml", "gone.yaml, which one.yaml names in defaults"),
        ("grpo: [", "Cannot read"),
        ("- grpo", "must be a YAML mapping"),
        ("", "must have one of the sections"),
        ("defaults: ../common.yaml\nppo: {seed: 1}", "but has none"),
        ("grpo: {seed: 1}", "no value for policy.model_name"),
        ("grpo: {seed: '${nothing}'}", "Cannot resolve"),
        (GRPO.replace("num_prompts_per_step: 2", "num_prompts_per_step: many"), "grpo.num_prompts_per_step=many"),
    ],
)
def test_a_broken_recipe_is_named(imported, text, message):
    assert message in imported(text)


def test_no_file_is_overwritten(imported, tmp_path, capsys):
    imported(GRPO)
    assert main(["import", str(tmp_path / "recipes/one.yaml"), "--out", str(tmp_path / "common.yaml")]) == 1
    assert "Give a new file" in capsys.readouterr().err and (tmp_path / "common.yaml").read_text() == COMMON


@pytest.mark.parametrize("text", [GRPO, COMMON])
def test_a_recipe_given_to_config_points_to_the_command(tmp_path, text):
    (tmp_path / "theirs.yaml").write_text(text)
    with pytest.raises(UserError, match=r"nemo-rl import .*theirs\.yaml --out"):
        compose(GRPOJob, [], str(tmp_path / "theirs.yaml"))
