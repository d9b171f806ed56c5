"""Runs on models that ship with a vision tower, from training to export."""

import json
import shutil
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from nemo_rl.cli import main
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.towers import towers as towers_of
from nemo_rl.policy.backends import check_backend
from tests.checkpoint.test_export import LORA, error, export
from tests.support import jobs, local, oracle, tiny, towers
from tests.support.layouts import parse
from tests.support.training import TOLERANCE, Case, config

QUICK = ["qwen3_5", "mistral3"]
FAMILIES = [pytest.param(family, marks=() if family in QUICK else pytest.mark.slow) for family in towers.FAMILIES]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda family, seed=0: towers.save_model(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture
def train(tmp_path):
    def run(model, *overrides, steps=1, ranks=None):
        settings = [f"sft={{max_num_steps:{steps},val_period:0}}", "policy.train_global_batch_size=4"]
        settings += ["policy.optimizer.kwargs={lr:1e-2,weight_decay:0.5}", f"logger.log_dir={tmp_path / 'run'}"]
        return local.run("sft", [f"policy.model_name={model}", *settings, *overrides], ranks)

    return run


def files_of(folder):
    settings = json.loads(
        Path(folder, "config.json").read_text(), object_hook=lambda section: section | {"dtype": None}
    )
    return load_file(f"{folder}/model.safetensors"), settings


def check_is_whole(out, folder):
    (weights, settings), (original, expected) = files_of(out), files_of(folder)
    assert settings == expected
    assert {name: tensor.shape for name, tensor in weights.items()} == {
        name: tensor.shape for name, tensor in original.items()
    }
    tower = [name for name in original if "vis" in name or "projector" in name]
    assert tower and all(torch.equal(weights[name], original[name]) for name in tower)
    assert all(json.loads((out / file).read_text()) == content for file, content in towers.PROCESSOR.items())


def test_towers_are_found_and_frozen(base, model_folder):
    model = pretrained.load_model(base("gemma3"), torch.float32)
    assert towers_of(model) == [model.model.vision_tower, model.model.multi_modal_projector]
    assert {p for p in model.parameters() if p.requires_grad} == set(model.model.language_model.parameters())
    assert not towers_of(pretrained.load_model(model_folder("gpt2"), torch.float32))


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_on_text_match_the_oracle(ranks, base, monkeypatch, family):
    folder = base(family)
    if not pretrained.leaves_towers_out(pretrained.load_config(folder)):
        monkeypatch.setattr(oracle, "load", lambda folder, *_: towers.load(folder))
    plan = Case.of(folder, *tiny.conversations()).check(ranks.build(config(folder)), config(folder))
    assert any(any(microbatch.shared) for microbatch in plan.microbatches)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gemma3", "tp2 sp"),
        ("mistral3", "tp2 sp"),
        ("gemma4", "cp2"),
        ("qwen3_vl", "cp2 recompute"),
        ("qwen3_vl_moe", "ep2"),
    ],
)
def test_a_tower_is_no_hindrance_to_a_layout(two_ranks, base, monkeypatch, family, layout):
    settings = config(base(family), **parse(f"dtensor {layout}")[1])
    check_backend(settings, pretrained.load_config(base(family)))
    monkeypatch.setattr(oracle, "load", lambda folder, *_: towers.load(folder))
    Case.of(base(family), *tiny.nested()).check(two_ranks.build(settings), settings)


@pytest.mark.parametrize("adapter", [[], pytest.param([LORA], marks=pytest.mark.slow)], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_is_the_whole_model_with_its_tower_unchanged(train, base, tmp_path, family, adapter):
    folder = base(family)
    workers = train(folder, *adapter)
    check_is_whole(out := export(tmp_path), folder)
    assert error(towers.load(out), workers, folder) < TOLERANCE < 1e-3 < error(towers.load(folder), workers, folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # those for the other class
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "llama4"])
def test_the_adapter_leaves_the_tower_out_and_loads_onto_the_base(train, base, tmp_path, family):
    workers, out = train(folder := base(family), LORA), export(tmp_path, "--adapter")
    for load in (towers.load, oracle.load):
        model = peft.PeftModel.from_pretrained(load(folder), out)
        assert error(model, workers, folder) < TOLERANCE
        assert not any("vis" in name and "lora_" in name for name in model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_export_without_its_starting_model_has_all_that_the_checkpoint_has(train, base, tmp_path, capsys, family):
    workers = train(shutil.copytree(base(family), tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    out = export(tmp_path)
    assert error(oracle.load(out), workers, base(family)) < TOLERANCE
    if family == "gemma3":
        check_is_whole(out, base(family))
    assert ("language model alone" in "".join(capsys.readouterr())) == (family == "qwen3_5")
    shutil.rmtree(out)
    export(tmp_path, "--base-model", base(family, seed=1), status=1)
    check_is_whole(export(tmp_path, "--base-model", base(family)), base(family))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [[], [LORA]], ids=["full", "lora"])
def test_a_model_whose_files_lack_the_tower_of_its_config_exports_as_it_was_trained(train, base, tmp_path, adapter):
    file = shutil.copytree(base("qwen3_5"), tmp_path / "model") / "model.safetensors"
    save_file(
        {name: tensor for name, tensor in load_file(file).items() if "visual" not in name}, file, {"format": "pt"}
    )
    workers = train(file.parent, *adapter)
    assert error(oracle.load(export(tmp_path)), workers, base("qwen3_5")) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter"), [("gemma3", []), ("gemma3", [LORA]), ("jamba", [LORA])], ids=["full", "lora", "mamba"]
)
def test_a_checkpoint_with_state_for_layers_that_are_no_longer_trained_resumes_and_exports(
    train, base, model_folder, tmp_path, monkeypatch, family, adapter
):
    folder = model_folder(family) if family == "jamba" else base(family)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(pretrained, "freeze_towers", lambda _: None)
        earlier_release.setattr(lora, "unfit_layers", lambda _: {})
        workers = train(folder, *adapter)
    assert error(oracle.load(export(tmp_path)), workers, folder) < TOLERANCE
    shutil.rmtree(tmp_path / "out")
    train(folder, *adapter, steps=2)
    resumed = files_of(export(tmp_path))[0]
    for name in ("run", "out"):
        shutil.rmtree(tmp_path / name)
    train(folder, *adapter, steps=2)
    torch.testing.assert_close(resumed, files_of(export(tmp_path))[0])


@pytest.mark.slow
def test_a_template_that_only_the_processor_has_is_used_until_the_run_gives_its_own(train, base, tmp_path):
    folder = shutil.copytree(base("mistral3"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    train(folder)
    assert AutoTokenizer.from_pretrained(out := export(tmp_path)).chat_template == tiny.TEMPLATE
    assert (out / "chat_template.json").exists()
    (tmp_path / "custom.jinja").write_text(tiny.TEMPLATE.replace(":", "="))
    train(
        folder, f"policy.tokenizer.chat_template={tmp_path / 'custom.jinja'}", f"logger.log_dir={tmp_path / 'custom'}"
    )
    assert main(["export", str(tmp_path / "custom"), str(tmp_path / "custom_out")]) == 0
    assert not (tmp_path / "custom_out/chat_template.json").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_keeps_the_transformers_engine_on_the_policys_weights(base, tmp_path, family):
    few = ["grpo={num_prompts_per_step:1,val_period:0}", "env.reward=tests.support.rewards:largest_id"]
    local.run("grpo", [*jobs.tiny_job(base(family), tmp_path, 2), *few, "checkpointing.enabled=false"])
    steps = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    assert [row["train/token_mult_prob_error"] < 1.001 and row["train/grad_norm"] > 0 for row in steps] == [True] * 2
