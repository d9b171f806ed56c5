"""`nemo-rl import`, on small recipes in NeMo RL's keys."""

import re

import pytest
import torch
import yaml

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.base.section import dotted
from nemo_rl.cli import main
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.policy.optimizer import lr_factor
from tests.support import jobs, local, tiny
from tests.support.data import write
from tests.support.their_recipes import COMMON, GRPO, importer


@pytest.fixture
def imported(tmp_path, capsys):
    return importer(tmp_path, capsys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chain_of_files_becomes_the_same_job(imported, encoding):
    job, _ = imported(GRPO, encoding=encoding)
    policy = job.policy
    assert (policy.model_name, policy.tokenizer.name, policy.precision) == ("some/model", None, "bfloat16")
    assert (policy.max_total_sequence_length, job.max_new_tokens, policy.generation.top_k) == (128, 128, None)
    assert (job.rows_per_step, job.grpo.num_generations_per_prompt, policy.train_global_batch_size) == (2, 4, 4)
    assert (policy.optimizer.kwargs, policy.max_grad_norm) == ({"lr": 3e-6, "betas": [0.8, 0.9]}, 0.5)
    loss = {"reference_policy_kl_penalty": 0.02, "kl_output_clamp_value": 10, "ratio_clip_c": 3}
    correction = {"use_importance_sampling_correction"}
    assert job.loss_fn.model_dump(exclude_defaults=True, exclude=correction) == loss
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
        for name, value in values.items():
            yield from keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]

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
    listed = [{"name": f"torch.optim.lr_scheduler.{phase}", "kwargs": kwargs} for phase, kwargs in phases]
    extra = {"defaults": "../common.yaml", "sft": {"seed": 1}, "policy": {"scheduler": [*listed, {"milestones": [5]}]}}
    job, _ = imported(yaml.dump(extra), algorithm="sft")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-6)
    schedulers = [getattr(torch.optim.lr_scheduler, phase)(optimizer, **kwargs) for phase, kwargs in phases]
    schedule = torch.optim.lr_scheduler.SequentialLR(optimizer, schedulers, [5])
    for step in range(17):
        assert 3e-6 * lr_factor(job.policy.scheduler, step, 1000) == pytest.approx(schedule.get_last_lr()[0], rel=1e-6)
        schedule.step()


@pytest.mark.parametrize(
    "override",
    [
        "grpo.adv_estimator.name=opd",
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
        "data.train.chosen_key=other",
        "grpo.max_num_steps=0",
        "policy.generation.vllm_cfg.quantization=awq",
        "teacher.quant_cfg=NVFP4",
        "data.default.system_prompt_file=missing.txt",
        "checkpointing.ft_keep_latest_k=3",
        "checkpointing.ft_save_period=1",
        "checkpointing.ft_never_heard_of=1",
        "grpo.val_start_at=50",
        "grpo.val_never_heard_of=8",
        "policy.generation.val_temperature=0.6",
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
        ("defaults: ../common.yaml\nkto: {seed: 1}", "but has none"),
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


MEGATRON = "policy.megatron_cfg."
SFT = "defaults: ../common.yaml\nsft: {seed: 1}\ncheckpointing: {metric_name: 'val:val_loss'}\n"


def written(tmp_path):
    return dict(dotted(yaml.safe_load((tmp_path / "out.yaml").read_text())))


@pytest.mark.parametrize("balancing", ["moe_router_load_balancing_type=aux_loss", "moe_router_bias_update_rate=0.001"])
def test_balancing_of_experts_is_dropped_only_for_a_model_that_is_known_to_have_none(imported, model_folder, balancing):
    keys = MEGATRON + "enabled=true", MEGATRON + "expert_model_parallel_size=1", MEGATRON + balancing
    for model in (model_folder("qwen3_moe"), "some/model"):
        assert f"{balancing}: " in imported(GRPO, *keys, f"policy.model_name={model}")
    assert "only for a model with experts" in imported(GRPO, *keys, f"policy.model_name={model_folder()}")[1]


def test_the_layout_of_experts_the_overlaps_and_the_optimizers_place_are_carried_over(imported):
    keys = ["enabled=true", "tensor_model_parallel_size=2", "expert_model_parallel_size=4"]
    keys += ["expert_tensor_parallel_size=1", "optimizer.optimizer_cpu_offload=true", "overlap_p2p_comm=false"]
    keys += [f"distributed_data_parallel_config.overlap_{kind}=false" for kind in ("grad_reduce", "param_gather")]
    ours = imported(GRPO, *(MEGATRON + key for key in keys))[0].policy.megatron_cfg
    assert (ours.expert_model_parallel_size, ours.expert_tensor_parallel_size) == (4, 1) and ours.optimizer_cpu_offload
    assert not (ours.overlap_grad_reduce or ours.overlap_param_gather or ours.overlap_p2p_comm)


def test_one_system_prompt_for_both_sets_is_carried_over(imported):
    both = [f"data.{section}.system_prompt_file=prompts/ask.txt" for section in ("train", "validation")]
    assert imported(GRPO, "data.validation.dataset_name=AIME2024", *both)[0].data.system_prompt == "solve {}\n"


@pytest.mark.parametrize("metric", ["val:pass_k", "val:format_accuracy", "val:validation-default_sft_loss", "null"])
def test_checkpoints_are_never_ranked_by_another_metric_than_the_recipes(imported, metric):
    text = "defaults: ../common.yaml\ndpo: {seed: 1}\ndata: {train: {dataset_name: HelpSteer3}}"
    chosen = f"checkpointing.metric_name={metric}"
    assert "\n  checkpointing.metric_name=" in imported(text, chosen, "checkpointing.keep_top_k=3", algorithm="dpo")
    for keeping_all in (["checkpointing.keep_top_k=null"], []):
        assert imported(text, chosen, *keeping_all, algorithm="dpo")[0].checkpointing.keep_top_k is None


def test_keeping_one_checkpoint_without_a_metric_keeps_the_latest(imported):
    job, _ = imported(GRPO, "checkpointing={metric_name: null, keep_top_k: 1, ft_keep_latest_k: 1}")
    assert job.checkpointing.keep_top_k == 0


def test_when_and_on_how_many_rows_a_recipe_validates_is_carried_over(imported):
    def loop(*overrides):
        return imported(SFT, *overrides, algorithm="sft")[0].sft

    assert loop("sft.val_batches=3", "sft.val_global_batch_size=5").max_val_samples == 15
    assert loop("sft.val_batches=-1").max_val_samples is None
    assert loop("sft.max_val_samples=9", "data.validation={dataset_name: squad, max_samples: 7}").max_val_samples == 7
    only_at_end = loop("sft={val_period: 0, val_at_start: false, val_at_end: true}")
    assert [step for step in range(21) if only_at_end.validates_at(step, 20)] == [20]


def test_what_a_recipe_leaves_unsaid_is_written_where_our_default_differs(imported, tmp_path):
    imported(GRPO)
    expected = {"policy.scheduler.name": "constant", "loss_fn.use_importance_sampling_correction": False}
    assert written(tmp_path).items() >= (expected | {"data.overlong": "truncate"}).items()
    imported(SFT, algorithm="sft")
    assert written(tmp_path)["data.overlong"] == "drop"


@pytest.mark.parametrize(
    ("value", "is_on"),
    [
        *(("0", False), ("'false'", False), ("'False'", False), ("'0'", False), ("'off'", False), ("null", False)),
        *(("${oc.env:SWITCH}", False), ("${oc.env:UNSET_SWITCH,false}", False), ("1", True), ("'TRUE'", True)),
    ],
)
def test_every_spelling_of_a_switch_gives_the_same_job(imported, monkeypatch, value, is_on):
    monkeypatch.setenv("SWITCH", "false")
    switches = [MEGATRON + "enabled", "grpo.use_leave_one_out_baseline", "grpo.reward_scaling.enabled"]
    others = "grpo.reward_scaling.target_max=2", "policy.generation.vllm_kwargs.extra=7"
    switches = switches[::2] if value == "null" else switches
    job, _ = imported(GRPO, *others, *(f"{key}={value}" for key in switches))
    assert job == imported(GRPO, *others, *(f"{key}={is_on}" for key in switches))[0]
    assert job.policy.optimizer.kwargs["lr"] == (4e-6 if is_on else 3e-6)


def test_a_switch_that_is_neither_on_nor_off_is_refused_and_one_that_is_missing_is_off(imported, tmp_path):
    assert "policy.megatron_cfg.enabled is a switch" in imported(GRPO, MEGATRON + "enabled=maybe")
    (tmp_path / "common.yaml").write_text(COMMON.replace("    enabled: false\n", ""))
    assert imported(GRPO)[0].policy.optimizer.kwargs["lr"] == 3e-6


def test_an_environment_variable_stays_an_interpolation_and_its_value_is_never_shown(imported, tmp_path, monkeypatch):
    for name, value in {"WHO": "hunter2", "RATE": "2e-5", "STEPS": "7", "PIN": "90210"}.items():
        monkeypatch.setenv(name, value)
    overrides = [
        "policy.model_name=${oc.env:WHO}/model",
        "data.train={dataset_name: ResponseDataset, data_path: 'https://${oc.env:WHO}@host/rows.jsonl'}",
        "logger.wandb={project: '${oc.env:PIN}', tags: ['${oc.env:WHO}'], group: '${oc.env:UNSET_GROUP,a b}'}",
        "policy.optimizer.kwargs.lr=${oc.env:RATE}",
        "grpo.max_num_steps=${oc.decode:${oc.env:STEPS}}",
        "policy.dtensor_cfg.env_vars.TOKEN=${oc.env:UNSET_TOKEN}",
    ]
    _, printed = imported(GRPO, *overrides)
    refusal = imported(GRPO, *overrides, "loss_fn.new=${oc.env:WHO}", "loss_fn.newer=${oc.env:PIN}")
    assert "loss_fn.new=${oc.env:WHO}: " in refusal
    imported(GRPO, *overrides)
    assert not re.search("hunter2|90210", printed + refusal + (tmp_path / "out.yaml").read_text())

    for name, value in {"WHO": "other", "RATE": "1e-3", "STEPS": "9", "PIN": "1"}.items():
        monkeypatch.setenv(name, value)
    job = compose(GRPOJob, [], str(tmp_path / "out.yaml"))
    wandb = job.logger.wandb
    assert (wandb.name, wandb.project, list(wandb.tags), wandb.group) == ("run-other/model", "1", ["other"], "a b")
    assert (job.policy.optimizer.kwargs["lr"], job.grpo.max_num_steps) == (1e-3, 9)
    assert job.data.train.data_path == "https://other@host/rows.jsonl"


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("policy.generation.temperature", "${oc.env:WHO}", "hunter2"),
        ("policy.generation.temperature", "a${oc.env:WHO}", "hunter2\n" * 30),
        ("policy.generation.temperature", "${oc.decode:${oc.env:WHO}}", "[hunter2]"),
        ("policy.generation.temperature", "${oc.decode:${oc.env:WHO}}", "${hunter2}"),
        ("policy.precision", "${oc.env:WHO}", "hunter2"),
    ],
)
def test_an_error_names_the_key_and_not_the_text_of_its_variable(imported, monkeypatch, key, value, text):
    monkeypatch.setenv("WHO", text)
    error = imported(GRPO, f"{key}={value}")
    assert key in error
    assert "hunter2" not in error


def test_arithmetic_on_a_variable_is_done_at_once_with_a_warning(imported, monkeypatch):
    monkeypatch.setenv("LENGTH", "256")
    job, printed = imported(GRPO, "policy.max_total_sequence_length=${oc.decode:${oc.env:LENGTH}}")
    assert (job.policy.max_total_sequence_length, job.policy.sequence_packing.train_mb_tokens) == (256, 768)
    assert "Environment variables give policy.max_total_sequence_length" in printed


def test_a_secret_that_a_recipe_spells_out_is_neither_written_nor_printed(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", secret := "s3cret" * 20)
    job, printed = imported(GRPO, f"data.train={{dataset_name: ResponseDataset, data_path: /{secret}/rows.jsonl}}")
    assert job.data.train.data_path == f"/{secret}/rows.jsonl"
    assert "s3cret" not in printed + (tmp_path / "out.yaml").read_text()
