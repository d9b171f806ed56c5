"""From the template to rollouts, rewards and exports."""

import json

import pytest
import torch

from nemo_rl.cli import main
from tests.support import jobs, local, oracle, templates
from tests.support.data import write
from tests.support.templates import CHATML, NEXT_ROLE, OPENS_REASONING, TWO_ENDS, VOCABULARY


@pytest.fixture
def sample(tmp_path):
    """Train for a step a model that always says the same. Returns its rollout and the step's metrics."""

    def run(template, says):
        model = templates.save_model(tmp_path / "model", template, says)
        data = write(tmp_path / "a.jsonl", [{"prompt": "1", "answer": "5"}])
        job = [f"policy.model_name={model}", f"data.train.data_path={data}", f"logger.log_dir={tmp_path / 'run'}"]
        job += ["grpo={max_num_steps:1,num_prompts_per_step:1,num_generations_per_prompt:2}"]
        local.run("grpo", [*job, f"policy.generation.max_new_tokens={len(says) - 1}"])
        return (jobs.read_lines(tmp_path / f"run/{name}.jsonl")[0] for name in ("rollouts", "metrics"))

    return run


@pytest.mark.parametrize(
    ("template", "says", "text", "ends"),
    [
        (CHATML, [":", "5", "<|end|>", "7"], "5", ["<|end|>"]),
        (NEXT_ROLE, ["<|assistant|>", "5", "<|user|>", "7"], "5", ["<|user|>", "<|tool|>"]),
        (TWO_ENDS, ["a", "r", "<|end|>", "5", "<|return|>", "7"], "r<|end|>5", ["<|return|>", "<|tool|>"]),
    ],
    ids=["chatml", "next role", "two ends"],
)
def test_a_base_models_rollouts_and_export_end_where_the_template_ends_a_turn(
    sample, tmp_path, template, says, text, ends
):
    rollout, metrics = sample(template, says)
    assert (rollout["completion"], metrics["train/truncation_rate"]) == (text, 0)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    listed = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert [VOCABULARY[index] for index in listed] == ["<|endoftext|>", *ends]


def test_the_reward_sees_special_tokens_but_neither_padding_nor_the_end(sample):
    rollout, _ = sample(CHATML, [":", "<think>", "7", "</think>", "<|pad|>", "5", "<|endoftext|>"])
    assert (rollout["completion"], rollout["reward"]) == ("<think>7</think>5", 1)


def test_reasoning_that_the_prompt_opened_and_the_model_never_closed_earns_nothing(sample):
    rollout, _ = sample(OPENS_REASONING, ["<think>", "5", "<|end|>"])
    assert (rollout["completion"], rollout["reward"]) == ("5", 0)


@pytest.mark.parametrize("layout", [[], ["policy.megatron_cfg.enabled=true"]], ids=["dtensor", "megatron"])
def test_a_fractional_weight_scales_the_loss_and_gradient_of_its_tokens(tmp_path, two_ranks, layout):
    folder, texts = templates.save_model(tmp_path / "model", NEXT_ROLE), ["1", "xy", "2", "z"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages[1]["loss_weight"] = 0.25
    data = write(tmp_path / "a.jsonl", [{"messages": messages}])
    job = [f"policy.model_name={folder}", f"data.train.data_path={data}", f"data.validation.data_path={data}"]
    job += ["data.allow_validation_overlap=true"]
    local.run("sft", [*job, f"logger.log_dir={tmp_path / 'run'}", *layout], two_ranks)
    before, step = jobs.read_lines(tmp_path / "run/metrics.jsonl")

    tokens = ["<|user|>", "1", "<|assistant|>", "x", "y", "<|user|>", "2", "<|assistant|>", "z", "<|user|>"]
    model, mask = oracle.load(folder), [0, 0, 0, 1, 1, 1, 0, 0, 1, 1]
    (logprobs,) = oracle.all_logprobs(model, [list(map(VOCABULARY.index, tokens))], [mask])
    loss = -(logprobs * torch.tensor([0.25, 0.25, 0.25, 1, 1])).mean()
    norm = torch.cat([gradient.flatten() for gradient in oracle.gradients(model, loss).values()]).norm()
    figures = before["validation/val_loss"], step["train/loss"], step["train/grad_norm"]
    assert figures == pytest.approx((loss.item(), loss.item(), norm.item()), rel=1e-4)
