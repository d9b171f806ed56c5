"""Whole jobs on rows that have the same tokens and different images."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from tests.support import jobs, local, vision
from tests.support.image_rows import ImageInputs

ROWS = [{"prompt": "how?", "answer": "1", "image": f"{seed}.png"} for seed in (1, 2)]
DISTILLATION = ["distillation.num_prompts_per_step=2", "policy.generation.max_new_tokens=4"]


@pytest.fixture
def given(vision_folder, tmp_path):
    return ImageInputs(vision_folder("gemma3"), tmp_path)


def first_loss(given, command, rows, *overrides):
    folder = given.folder / "run"
    settings = [f"{command}.max_num_steps=1", f"logger.log_dir={folder}", "checkpointing.enabled=false"]
    local.run(command, given.overrides(rows, *settings, "cluster.gpus_per_node=0", *overrides))
    return next(line["train/loss"] for line in jobs.read_lines(folder / "metrics.jsonl") if "train/loss" in line)


def test_sft_has_the_loss_of_plain_transformers(given):
    oracle = vision.Oracle(given.model)
    answer = oracle.processor.tokenizer.encode("1</s>")
    prompts = [
        [vision.user(vision.picture(1), "how?")],
        [vision.user(vision.picture(2), "how?")],
        [vision.user("how?")],
    ]
    expected = -torch.cat([oracle.logprobs(prompt, answer) for prompt in prompts]).mean().item()
    rows = [*ROWS, {"prompt": "how?", "answer": "1"}]
    assert first_loss(given, "sft", rows, "policy.train_global_batch_size=3") == pytest.approx(expected, rel=1e-4)


def test_dpo_starts_at_its_reference_for_each_image(given):
    pairs = [{"prompt": "how?", "chosen": "1", "rejected": "2", "image": row["image"]} for row in ROWS]
    overrides = ["policy.train_global_batch_size=2", "dpo.reference_policy_kl_penalty=1"]
    assert first_loss(given, "dpo", pairs, *overrides) == pytest.approx(math.log(2), rel=1e-4)


def test_a_student_that_is_its_own_teacher_has_no_loss(given):
    loss = first_loss(given, "distillation", ROWS, *DISTILLATION, f"teacher.model_name={given.model}")
    assert loss == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("teacher", "message"), [("text", "reads only text"), ("coarser", "other tokens of an image")])
def test_a_teacher_that_cannot_read_the_images_is_refused_only_if_there_are_images(given, teacher, message):
    folder = given.folder / "teacher"
    oracle = vision.Oracle(given.model)
    if teacher == "text":
        AutoModelForCausalLM.from_config(oracle.model.config.text_config).save_pretrained(folder)
        oracle.processor.tokenizer.save_pretrained(folder)
    else:
        shutil.copytree(given.model, folder)
        oracle.processor.image_seq_length = 1
        oracle.processor.save_pretrained(folder)
    overrides = [*DISTILLATION, f"teacher.model_name={folder}", "dry_run=true", "cluster.gpus_per_node=0"]
    with pytest.raises(UserError, match=f"teacher.model_name=.*{message}"):
        local.run("distillation", given.overrides(ROWS, *overrides))
    local.run("distillation", given.overrides([{"prompt": "how?"}], *overrides))


def test_pack_counts_the_images_and_their_placeholders(given, capsys):
    assert main(["pack", *given.overrides(ROWS)]) == 0
    printed = capsys.readouterr().out
    assert "2 images, of 9 placeholder tokens each" in printed and "<image_soft_token>*9" in printed


def test_a_text_teachers_liking_for_a_placeholder_is_left_out_of_the_loss(given):
    oracle = vision.Oracle(given.model)
    AutoModelForCausalLM.from_config(oracle.model.config.text_config).save_pretrained(given.folder / "teacher")
    oracle.processor.tokenizer.save_pretrained(given.folder / "teacher")
    overrides = [*DISTILLATION, f"teacher.model_name={given.folder / 'teacher'}", "distillation.topk_logits_k=64"]
    rows = [{"prompt": "how?"}, {"prompt": "why?"}]
    assert 0 < first_loss(given, "distillation", rows, *overrides, "loss_fn.kl_type=forward") < 10
