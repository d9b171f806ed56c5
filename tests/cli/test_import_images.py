"""`nemo-rl import`, on recipes with images."""

import datasets
import pytest

from nemo_rl.client.model_info import ModelInfo
from nemo_rl.envs.rewards.answer_tags import exact_answer, math_answer, tag_format
from nemo_rl.run.rows import load_rows
from nemo_rl.runtime.user_code import load_object
from tests.support import vision
from tests.support.image_rows import ImageInputs, pictures, pixels
from tests.support.their_recipes import importer

VLM_GRPO = """
defaults: ../common.yaml
grpo: {num_prompts_per_step: 2, num_generations_per_prompt: 4, val_period: 5, deduplicate_multimodal_data: true}
policy:
  generation: {max_new_tokens: 16, vllm_kwargs: {mm_processor_cache_gb: 0}}
data:
  train: {dataset_name: clevr-cogent, split: train}
  validation: {dataset_name: clevr-cogent, split: valB}
  default: {prompt_file: prompts/ask.txt, env_name: clevr-cogent, processor: vlm_hf_data_processor}
env:
  clevr-cogent: {reward_functions: [{name: format, weight: 1}, {name: exact_alnum, weight: 3}]}
  geometry3k: {reward_functions: [{name: format, weight: 0.5}, {name: math_expr, weight: 0.5}]}
  refcoco: {reward_functions: [{name: bbox_giou, weight: 1}]}
"""
VLM_SFT = """
defaults: ../common.yaml
sft: {max_num_steps: 2}
checkpointing: {metric_name: null}
data: {train: {dataset_name: clevr-cogent}}
"""
GEOMETRY = ["data.train.dataset_name=geometry3k", "data.validation=null", "data.default.env_name=geometry3k"]
FREEZE = "policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower"
MEGATRON = "policy.megatron_cfg.enabled=true"


@pytest.fixture
def imported(tmp_path, capsys):
    return importer(tmp_path, capsys)


def rewards(names):
    return [load_object("env.reward", name).__name__ for name in names]


def test_a_recipe_keeps_its_data_and_rewards_with_the_accuracy_first(imported):
    job, _ = imported(VLM_GRPO)
    validation = job.data.validation
    assert (validation.dataset_name, validation.split) == ("MMInstruction/Clevr_CoGenT_ValB", "train")
    assert (rewards(job.env.reward), job.env.reward_weights) == (["exact_answer", "tag_format"], [0.75, 0.25])
    assert not job.policy.generation.vllm_kwargs


def test_sets_with_different_environments_get_their_own_rewards(imported):
    job, _ = imported(
        VLM_GRPO, "data.train=[{dataset_name: clevr-cogent}, {dataset_name: geometry3k, env_name: geometry3k}]"
    )
    found = [rewards(settings.env.reward)[0] for settings in job.rollout_settings]
    assert found == ["exact_answer", "math_answer", "exact_answer"]


@pytest.mark.parametrize(
    ("overrides", "is_trained", "warning"),
    [
        ([], True, ""),
        ([f"{FREEZE}=false"], True, ""),
        ([f"{FREEZE}=true"], False, ""),
        ([MEGATRON], False, "keeps the vision tower frozen"),
        (["policy.dtensor_cfg.lora_cfg={enabled: true, dropout: 0}"], False, "only the language model"),
    ],
)
def test_the_tower_is_trained_as_in_the_recipe_or_a_warning_says_why_not(imported, overrides, is_trained, warning):
    job, printed = imported(VLM_GRPO, *overrides)
    assert job.policy.train_vision_tower == is_trained and warning in printed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.default.env_name=refcoco"], "bbox_giou has no counterpart"),
        (["data.train.dataset_name=refcoco"], "this data set has no counterpart"),
        (["data.train.split=valC"], "has the splits train, valA, valB"),
        ([MEGATRON, "policy.megatron_cfg.freeze_vision_model=false"], "training the vision tower on the Megatron"),
        (["policy.generation.vllm_kwargs.mm_processor_kwargs.max_pixels=9"], "another processor for the generator"),
    ],
)
def test_what_cannot_run_here_is_refused(imported, overrides, message):
    assert message in imported(VLM_GRPO, *overrides)


def test_the_imported_jobs_read_rows_in_the_layout_of_the_hubs_data_sets(imported, tmp_path, monkeypatch):
    given = ImageInputs(vision.save_model(tmp_path / "model", "llava"), tmp_path)
    image = {"bytes": vision.png(1), "path": None}
    clevr = {"image": image, "problem": "how?", "solution": "<answer> 3 </answer>"}
    geometry = {"images": [image], "problem": "<image>how?", "answer": "3"}

    def first_row(recipe, row, *overrides, algorithm="grpo"):
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list([row]))
        job, _ = imported(recipe, f"policy.model_name={given.model}", *overrides, algorithm=algorithm)
        return load_rows(job, ModelInfo.open(job.policy)).train[0]

    expected = given.expected([vision.user(vision.picture(1), "solve how?\n")], add_generation_prompt=True)
    for problem in (first_row(VLM_GRPO, clevr, "data.validation=null"), first_row(VLM_GRPO, geometry, *GEOMETRY)):
        assert problem.tokens.tolist() == expected and pixels(problem.images) == pictures(1)
    conversation = [vision.user(vision.picture(1), "how?"), {"role": "assistant", "content": "3"}]
    assert first_row(VLM_SFT, clevr, algorithm="sft").ids.tolist() == given.expected(conversation)


def test_the_rewards_read_the_answer_between_its_tags():
    completions = ["<think>a</think><answer> Yes. </answer>", "<answer>no</answer>", "<think>yes</think> yes", "yes"]
    assert tag_format(completions) == [1, 0.75, 0.25, 0]
    assert exact_answer(completions, solution=["<answer> yes </answer>"] * 4) == [True, False, False, False]
    as_messages = [[{"role": "assistant", "content": text}] for text in ("<answer>0.5</answer>", r"\boxed{0.5}")]
    assert math_answer(as_messages, answer=[r"\frac{1}{2}"] * 2) == [True, False]
    with pytest.raises(ValueError, match="no gold answer"):
        exact_answer(completions, answer=[None] * 4)
