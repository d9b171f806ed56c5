"""Exporting, loading and chaining models that were trained on images."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import nemo_rl
from nemo_rl.checkpoint.export import export_checkpoint
from nemo_rl.checkpoint.folder import find_checkpoint
from tests.support import local, oracle, vision
from tests.support.image_training import conversations, negative_logprobs
from tests.support.training import TOLERANCE

PAIRS = [conversations()[index] for index in (0, 5, 9)]
TRAINED = {"train_vision_tower": True}
MODES = {"frozen": {}, "trained": TRAINED, "lora": {"lora": {"enabled": True}}}
UNSPLIT = {"processor_kwargs": {"do_image_splitting": False}}
QUICK = [("qwen3_5", "trained"), ("idefics3", "lora")]


def connect(folder, **keys):
    policy = {"model_name": str(folder), "precision": "float32", "optimizer": {"name": "SGD", "kwargs": {"lr": 0.5}}}
    return nemo_rl.connect({"policy": policy | keys, "cluster": {"runtime": "local", "gpus_per_node": 0}})


def batch_for(policy):
    prompts = [policy.prompt(messages) for messages, _ in PAIRS]
    sequences = [prompt + completion for prompt, (_, completion) in zip(prompts, PAIRS, strict=True)]
    masks = [[0] * len(prompt) + [1] * len(completion) for prompt, (_, completion) in zip(prompts, PAIRS, strict=True)]
    return nemo_rl.Batch.from_sequences(sequences, masks)


def logprobs(policy):
    return policy.forward(batch_for(policy), sampling=nemo_rl.Sampling())["logprobs"]


def train(policy):
    """Take a step, and return the logprobs after it."""
    policy.forward_backward(batch_for(policy), negative_logprobs)
    policy.optim_step()
    return logprobs(policy)


def error(plain, expected):
    return oracle.error(torch.cat([plain.logprobs(*pair) for pair in PAIRS]), expected)


def run_card(folder, monkeypatch, base=""):
    vision.picture(0).save(folder / "picture.png")
    monkeypatch.chdir(folder)
    for code in re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL):
        exec(code.replace("STARTING_MODEL", base), names := {})
    return names["inputs"]


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # those for the class without towers
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(family, mode, marks=() if (family, mode) in QUICK else pytest.mark.slow)
        for family in vision.FAMILIES
        for mode in MODES
    ],
)
def test_the_export_gives_the_trained_logprobs_in_plain_transformers(vision_folder, tmp_path, family, mode):
    folder = vision_folder(family)
    with connect(folder, **MODES[mode]) as session:
        trained = train(session.policy)
        session.policy.export(tmp_path / "out")
        if mode == "lora":
            session.policy.export(tmp_path / "adapter", adapter=True)
    original = vision.Oracle(folder)
    assert error(vision.Oracle(tmp_path / "out"), trained) < TOLERANCE < 1e-3 < error(original, trained)
    before, after = (load_file(f"{model}/model.safetensors") for model in (folder, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before if "vis" in name) == (mode == "trained")
    if mode == "lora":
        peft.PeftModel.from_pretrained(original.model, tmp_path / "adapter")  # which adapts the model in place
        assert error(original, trained) < TOLERANCE


def test_a_trained_tower_is_exported_without_the_starting_model(vision_folder, tmp_path):
    with connect(shutil.copytree(vision_folder("qwen3_5"), tmp_path / "model"), **TRAINED) as session:
        trained = train(session.policy)
        session.policy.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "model")
    out = export_checkpoint(find_checkpoint(str(tmp_path / "saved")), tmp_path / "out", warn=pytest.fail)
    assert error(vision.Oracle(out), trained) < TOLERANCE
    assert (
        load_file(out / "model.safetensors").keys() == load_file(f"{vision_folder('qwen3_5')}/model.safetensors").keys()
    )


def test_a_checkpoint_as_a_model_has_its_tower_and_its_processors_settings(vision_folder, tmp_path):
    with connect(vision_folder("idefics3"), **TRAINED, **UNSPLIT) as session:
        trained = train(session.policy)
        session.policy.save(tmp_path / "saved")
    with connect(tmp_path / "saved") as session:
        assert oracle.error(logprobs(session.policy), trained) < TOLERANCE


@pytest.mark.parametrize("adapter", [False, True])
def test_the_card_shows_how_to_give_an_image(vision_folder, tmp_path, monkeypatch, adapter):
    with connect(vision_folder("idefics3"), **MODES["lora"], **UNSPLIT) as session:
        session.policy.export(tmp_path / "out", adapter=adapter)
    assert run_card(tmp_path / "out", monkeypatch, vision_folder("idefics3"))["pixel_values"].shape[:2] == (1, 1)
    card = Path("README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card and "`policy.processor_kwargs.do_image_splitting` | false" in card


def test_settings_that_a_processors_files_cannot_hold_are_stated(vision_folder, tmp_path, monkeypatch):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4, "pan_and_scan_min_ratio_to_activate": 1.0}
    session = connect(vision_folder("gemma3"), processor_kwargs=crops)
    with session, pytest.warns(UserWarning, match="cannot hold policy.processor_kwargs.*do_pan_and_scan"):
        session.policy.export(tmp_path / "out")
    assert len(run_card(tmp_path / "out", monkeypatch)["pixel_values"]) > 1


def test_load_refuses_a_checkpoint_that_differs_in_whether_the_tower_is_trained(vision_folder, tmp_path):
    with connect(vision_folder("qwen3_5"), **TRAINED) as session:
        session.policy.save(tmp_path / "saved")
    refusal = r"saved with train_vision_tower=True, but policy\.train_vision_tower is False.*as model_name"
    with connect(vision_folder("qwen3_5")) as session, pytest.raises(nemo_rl.UserError, match=refusal):
        session.policy.load(tmp_path / "saved")


@pytest.mark.slow
def test_a_job_resumes_with_its_trained_tower_and_refuses_other_image_settings(vision_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(vision.png(0))
    messages = [{"role": "user", "content": "<image>what"}, {"role": "assistant", "content": "so"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "image": "a.png"}) + "\n")

    def run(name, steps, *overrides):
        settings = [f"policy.model_name={vision_folder('qwen3_5')}", "policy.train_vision_tower=true"]
        settings += [f"data.train={{data_path:{tmp_path / 'rows.jsonl'},split_validation_size:0}}"]
        settings += [f"sft={{max_num_steps:{steps},max_num_epochs:9,val_period:0}}", "policy.train_global_batch_size=1"]
        local.run("sft", [*settings, f"logger.log_dir={tmp_path / name}", *overrides])
        out = export_checkpoint(find_checkpoint(str(tmp_path / name)), tmp_path / f"{name}_{steps}")
        return load_file(out / "model.safetensors")

    run("resumed", 1)
    with pytest.raises(nemo_rl.UserError, match=r"policy\.train_vision_tower is False but was True"):
        run("resumed", 2, "policy.train_vision_tower=false")
    with pytest.raises(nemo_rl.UserError, match=r"policy\.processor_kwargs\.max_pixels is 256 but was None"):
        run("resumed", 2, "policy.processor_kwargs.max_pixels=256")
    torch.testing.assert_close(run("resumed", 2), run("straight", 2), rtol=0, atol=0)
