"""Whole DPO and reward-model jobs against plain transformers: two optimizer steps, a validation and the export."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.policy.driver import Policy
from tests.support import jobs, local, oracle, pairs, tiny, towers
from tests.support.data import write
from tests.support.layouts import as_overrides, parse
from tests.support.training import TOLERANCE

RATE, BETA, ROWS = 0.05, 0.3, pairs.rows(13)
STEPS, HELD_OUT = [ROWS[:5], ROWS[5:10]], ROWS[10:]
SPLIT = ["policy.sequence_packing.train_mb_tokens=24"]  # which holds a sequence, but not every pair
PADDED = ["policy.sequence_packing.enabled=false", "policy.dynamic_batching.enabled=false"]
LAYOUTS = [
    ("dtensor", []),
    ("dtensor", SPLIT),
    ("dtensor", [*PADDED, "policy.train_micro_batch_size=3"]),
    pytest.param("dtensor cp2", SPLIT, marks=pytest.mark.slow),
    pytest.param("dtensor tp2 sp", [], marks=pytest.mark.slow),
    ("megatron pp2", SPLIT),
    pytest.param("megatron tp2 sp", [], marks=pytest.mark.slow),
    pytest.param("dtensor dp3", [], marks=pytest.mark.slow),
    pytest.param("megatron cp2", [], marks=pytest.mark.slow),
]


@pytest.fixture
def run(tmp_path, processes):
    def run(command, model, layout="dtensor", extra=(), steps=2, folder="run"):
        size, settings = parse(layout)
        overrides = [
            *(f"policy.model_name={model}", f"logger.log_dir={tmp_path / folder}", "data.shuffle=false"),
            f"data.train.data_path={write(tmp_path / 'train.jsonl', ROWS[:10])}",
            f"data.validation.data_path={write(tmp_path / 'held.jsonl', HELD_OUT)}",
            *("policy.train_global_batch_size=5", "policy.max_total_sequence_length=24", "policy.max_grad_norm=null"),
            *("policy.optimizer.name=SGD", f"policy.optimizer.kwargs.lr={RATE}", f"{command}.max_num_steps={steps}"),
            *[f"dpo.reference_policy_kl_penalty={BETA}"] * (command == "dpo"),
        ]
        ranks = processes(size) if layout != "dtensor" else None
        local.run(command, [*overrides, *as_overrides(settings), f"cluster.cpu_workers={size}", *extra], ranks)
        return jobs.read_lines(tmp_path / folder / "metrics.jsonl")

    return run


@pytest.fixture
def export(tmp_path):
    def export(folder="run"):
        assert main(["export", str(tmp_path / folder), str(tmp_path / f"{folder}_out")]) == 0
        return tmp_path / f"{folder}_out"

    return export


def check(logged, model, metrics_of, exported):
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    expected = [*pairs.train(model, metrics_of, STEPS, RATE), metrics_of(HELD_OUT)]
    for row, part, figures in zip([*logged[1:], logged[-1]], ["train", "train", "validation"], expected, strict=True):
        figures = {name: float(torch.as_tensor(value).detach()) for name, value in figures.items()}
        assert {name: row[f"{part}/{name}"] for name in figures} == pytest.approx(figures, rel=TOLERANCE, abs=1e-5)
    changes = [{n: param.detach() - before[n] for n, param in m.named_parameters()} for m in (exported, model)]
    assert oracle.gradient_error(*changes) < TOLERANCE


@pytest.mark.parametrize(("layout", "extra"), LAYOUTS)
def test_dpo_matches_the_oracle(run, export, model_folder, layout, extra):
    folder = model_folder("qwen3")
    logged = run("dpo", folder, layout, [*extra, "dpo.sft_loss_weight=0.02"])
    model, reference = oracle.load(folder), oracle.load(folder)
    check(logged, model, lambda rows: pairs.dpo(model, reference, rows, BETA, sft=0.02), oracle.load(export()))


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ("loss_type:ipo", {"ipo": True, "average": True}),
        ("preference_average_log_probs:true,preference_loss_weight:2", {"average": True, "weight": 2}),
        ("sft_loss_weight:0.5,sft_average_log_probs:true", {"sft": 0.5, "sft_average": True}),
    ],
)
def test_each_variant_of_dpo_matches_its_formula(run, export, model_folder, keys, settings):
    logged = run("dpo", model_folder(), extra=[*SPLIT, f"dpo={{{keys}}}"])
    model, reference = oracle.load(model_folder()), oracle.load(model_folder())
    check(logged, model, lambda rows: pairs.dpo(model, reference, rows, BETA, **settings), oracle.load(export()))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_dpo_agrees_with_trl(run, model_folder, tmp_path, loss):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [
        {"prompt": [{"role": "user", "content": f"{n} + 1?"}]}
        | {
            side: [{"role": "assistant", "content": text}]
            for side, text in (("chosen", str(n + 1)), ("rejected", "no" * n))
        }
        for n in range(1, 5)
    ]
    extra = [f"data.train.data_path={write(tmp_path / 'text.jsonl', rows)}", "policy.train_global_batch_size=4"]
    ours = run("dpo", model_folder(), extra=[*extra, f"dpo.loss_type={loss}", "dpo.val_period=0"], steps=3)
    settings = {"learning_rate": RATE, "optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 1e9}
    settings |= {"per_device_train_batch_size": 4, "max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
    trainer = trl.DPOTrainer(
        oracle.load(model_folder()),
        oracle.load(model_folder()),
        trl.DPOConfig(
            tmp_path / "trl", **settings, beta=BETA, loss_type=loss, bf16=False, use_cpu=True, report_to="none"
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    trainer.train()
    for name in ("loss", "grad_norm"):
        theirs = [row[name] for row in trainer.state.log_history[:3]]
        assert [row[f"train/{name}"] for row in ours] == pytest.approx(theirs, rel=TOLERANCE)


@pytest.mark.parametrize(("layout", "extra"), LAYOUTS)
def test_a_reward_model_matches_the_oracle(run, export, tmp_path, layout, extra):
    folder = pairs.save_classifier(tmp_path / "start", "qwen3")
    logged, model = run("rm", folder, layout, extra), pairs.load_classifier(folder)
    check(logged, model, lambda rows: pairs.bradley_terry(model, rows), pairs.load_classifier(export()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout", "lora"),
    [
        *((name, "dtensor", False) for name in ("llama", "gemma2", "phi", "qwen3_5_text")),
        ("qwen3", "dtensor dp2", True),
        ("qwen3", "megatron pp2", False),
        ("llama", "megatron pp2", True),
    ],
)
def test_the_export_of_a_new_head_gives_the_runs_scores(run, export, model_folder, architecture, layout, lora):
    logged = run("rm", model_folder(architecture), layout, [f"policy.lora.enabled={lora}"])
    expected = pairs.bradley_terry(pairs.load_classifier(export()), HELD_OUT)
    assert oracle.error([logged[-1][f"validation/{name}"] for name in expected], list(expected.values())) < TOLERANCE
    assert logged[-1]["validation/loss"] != pytest.approx(logged[0]["validation/loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "lora"), [("dpo", False), ("rm", True)])
def test_a_run_is_extended_on_the_other_worker_as_if_unbroken(run, model_folder, command, lora):
    """The second step's pairs were no part of the first run, so their reference is computed at the resume."""
    folder, extra = model_folder("qwen3"), [f"policy.lora.enabled={lora}"]
    unbroken = run(command, folder, extra=extra, steps=3, folder="unbroken")
    for steps, layout in enumerate(["dtensor", "megatron pp2", "dtensor dp2"], 1):
        resumed = run(command, folder, layout, extra, steps)
    for name in ("train/loss", "train/grad_norm", "train/rewards_chosen_mean"):
        ours, theirs = ([row[name] for row in rows[1:]] for rows in (resumed, unbroken))
        assert ours == pytest.approx(theirs, rel=TOLERANCE, abs=1e-5)


def test_under_lora_the_reference_is_the_base(run, export, model_folder):
    logged = run("dpo", model_folder(), extra=["policy.lora.enabled=true", "dpo.val_at_start=false"])
    expected = pairs.dpo(oracle.load(export()), oracle.load(model_folder()), HELD_OUT, BETA)["rewards_chosen_mean"]
    assert logged[-1]["validation/rewards_chosen_mean"] == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(("extra", "splits"), [([], False), (SPLIT, True)])
def test_the_reference_is_computed_once_and_only_a_split_pair_takes_another_forward(
    run, model_folder, monkeypatch, tmp_path, extra, splits
):
    sequences, forward = [], Policy.forward
    monkeypatch.setattr(
        Policy, "forward", lambda policy, batch, *rest: sequences.append(len(batch)) or forward(policy, batch, *rest)
    )
    for steps in (2, 4):
        logged = run("dpo", model_folder(), extra=[*extra, "dpo.val_period=0"], steps=steps)
    assert sequences[0] == 20 and bool(sequences[1:]) == splits and all(count < 10 for count in sequences[1:])
    assert len(load_file(tmp_path / "run/checkpoints/step_4/reference.safetensors")["pairs"]) == 10
    fed = sum(2 * len(r["prompt_ids"]) + len(r["chosen_ids"]) + len(r["rejected_ids"]) - 2 for r in STEPS[0])
    assert splits or logged[0]["packing/computed_tokens"] == fed - sum(len(r["prompt_ids"]) for r in STEPS[0][1:4]) - 2


@pytest.mark.slow
def test_a_reward_model_of_text_drives_grpo_with_the_scores_of_transformers(model_folder, tmp_path, export):
    common = [f"policy.model_name={model_folder()}", "rm={max_num_steps:1,val_period:0}"]
    local.run("rm", [*common, f"logger.log_dir={tmp_path / 'run'}"])
    folder, overrides = export(), jobs.tiny_job(model_folder(), tmp_path / "rl", 2)
    local.run("grpo", [*overrides, f"env.reward={folder}", "grpo.val_period=0"])
    model, tokenizer = pairs.load_classifier(folder), AutoTokenizer.from_pretrained(folder)
    samples = [
        sample for sample in jobs.read_lines(tmp_path / "rl/run/rollouts.jsonl") if "<" not in sample["completion"]
    ]
    assert len(samples) > 20
    for sample in samples:
        turns = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["completion"]}]
        score = model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
        assert sample["rewards"] == {"run_out": pytest.approx(score, abs=1e-4)}
    assert all(row["train/grad_norm"] > 0 for row in jobs.read_lines(tmp_path / "rl/run/metrics.jsonl"))


def test_what_is_no_reward_model_is_refused_with_the_remedy(run, model_folder, tmp_path, capsys):
    run("rm", model_folder(), extra=["policy.lora.enabled=true"])
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--adapter"]) == 1
    assert "Export it merged" in capsys.readouterr().err
    job = jobs.tiny_job(model_folder(), tmp_path / "rl", 1)
    for override, message in [
        (f"policy.model_name={tmp_path / 'run'}", "goes in env.reward"),
        (f"env.reward={model_folder()}", "no sequence classifier"),
        (f"policy.model_name={pairs.save_classifier(tmp_path / 'rm', 'llama')}", "goes in env.reward"),
    ]:
        with pytest.raises(UserError, match=message):
            local.run("grpo", [*job, override])
    with pytest.raises(UserError, match="no sequence classifier of cohere"):
        run("rm", model_folder("cohere"), folder="cohere")


@pytest.mark.parametrize(("family", "lora"), [("gemma3", False), ("qwen3_5", True)])
def test_a_reward_model_with_a_tower_exports_with_the_runs_scores(run, export, tmp_path, family, lora):
    logged = run("rm", towers.save_model(tmp_path / "start", family), extra=[f"policy.lora.enabled={lora}"])
    expected = pairs.bradley_terry(pairs.load_classifier(export()), HELD_OUT)
    assert oracle.error([logged[-1][f"validation/{name}"] for name in expected], list(expected.values())) < TOLERANCE
