"""How the estimate counts a vision tower."""

import json

import pytest

from nemo_rl.cli import main
from nemo_rl.cli.estimate.gpus import GIB
from nemo_rl.policy.vision import ACTIVATION_SHARE
from tests.cli.estimate.test_estimate import REAL_RUN, estimate, pytestmark  # noqa: F401
from tests.support import forked, towers, vision

# ruff: noqa: F811 - the fixture is imported

LARGE_IMAGES = "policy.processor_kwargs={size:{shortest_edge:64,longest_edge:16384}}"
IMAGE_BATCH = """
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.prompts import make_prompt
from tests.support.vision import picture, user

def batch_of(seed):
    prompt = make_prompt(ModelInfo.open(config).encoder, [user(picture(seed, 128, 128), "what")], None)
    return with_weights(Batch.from_sequences([prompt + [5]], [[0] * len(prompt) + [1]]), "token_mean")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen3.5 whose tower takes much more memory than its language model."""
    processor, settings = vision.BUILDERS["qwen3_5"]()
    settings["vision_config"] |= {"hidden_size": 64, "intermediate_size": 4096, "depth": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vision.BUILDERS, "qwen3_5", lambda: (processor, settings))
        return vision.save_model(tmp_path_factory.mktemp("model"), "qwen3_5")


def tower_gib(folder, bytes_per_value):
    parameters = towers.load(folder).named_parameters()
    return bytes_per_value * sum(p.numel() for name, p in parameters if "vis" in name or "connector" in name) / GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["policy.megatron_cfg.enabled=true"],
        ["policy.train_vision_tower=true", "policy.dtensor_cfg.activation_checkpointing=true"],
    ],
    ids=["frozen", "trained"],
)
def test_on_a_cpu_the_peak_is_within_15_percent_of_what_the_allocator_sees(estimate, folder, overrides):
    job = [f"policy.model_name={folder}", "policy.max_total_sequence_length=272", "cluster.gpus_per_node=0", *overrides]
    job += ["policy.sequence_packing.train_mb_tokens=272", LARGE_IMAGES]
    # Each step reads a new image, which a frozen tower has yet to encode.
    script = REAL_RUN.replace("    for _ in range(2):\n", "    for seed in range(2):\n        batch = batch_of(seed)\n")
    measured = int(forked.succeed(["-c", IMAGE_BATCH + script, *job]).stdout)
    assert estimate("sft", *job, "--image-size", "128x128")["peak_gib"] * GIB == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
def test_a_trained_tower_has_masters_optimizer_state_and_its_share_of_activations(estimate, folder):
    job = ["sft", f"policy.model_name={folder}", "policy.max_total_sequence_length=64", "cluster.gpus_per_node=2"]
    frozen = estimate(*job, "--image-size", "32x32")
    trained = estimate(*job, "policy.train_vision_tower=true")
    added = {name: trained["parts_gib"][name] - size for name, size in frozen["parts_gib"].items()}
    assert frozen["tower"]["copies_gib"] == pytest.approx(tower_gib(folder, 2), rel=0.01)
    expected = [tower_gib(folder, size / 2) for size in (4, 4, 8)]
    assert [added[name] for name in ("weights", "gradients", "optimizer")] == pytest.approx(expected, rel=0.01)
    assert added["activations"] == pytest.approx(ACTIVATION_SHARE * trained["memory_gib"], rel=0.01)
    assert "1024 by 1024 pixels" in trained["notes"][0]


@pytest.mark.slow
def test_the_largest_image_of_the_data_is_counted_and_a_lone_rank_needs_no_copy(estimate, vision_folder, tmp_path):
    for seed, width in enumerate((16, 32, 8)):
        (tmp_path / f"{seed}.png").write_bytes(vision.png(seed, width))

    def of(rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        job = [f"policy.model_name={vision_folder('qwen3_vl')}", f"data.train.data_path={tmp_path / 'rows.jsonl'}"]
        return estimate("sft", *job, "sft.val_period=0", "policy.max_total_sequence_length=64")

    text = of([{"prompt": "what", "completion": "so"}])
    assert text["tower"] is None and not text["notes"]
    images = of([{"prompt": "what", "completion": "so", "image": f"{seed}.png"} for seed in range(3)])
    assert "32 by 16 pixels" in images["notes"][0] and images["tower"]["image_tokens"] == 8
    assert images["tower"]["copies_gib"] == 0 and images["peak_gib"] > text["peak_gib"]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "backend"), [("idefics3", "vllm"), ("qwen3_5", "transformers")])
def test_the_generator_has_a_tower_if_the_job_has_images(estimate, vision_folder, family, backend):
    job = ["grpo", f"policy.model_name={vision_folder(family)}", "policy.max_total_sequence_length=64"]
    job += [f"policy.generation.backend={backend}", "policy.megatron_cfg.enabled=true"]
    text, images = estimate(*job), estimate(*job, "--image-size", "32x32")
    assert "No image is counted" in text["notes"][0]
    added = images["generator"]["weights_gib"] - text["generator"]["weights_gib"]
    assert added == pytest.approx(tower_gib(vision_folder(family), 2), abs=2e-6)


def test_a_wrong_image_size_is_refused(model_folder, vision_folder, capsys):
    for model, size, message in [(model_folder(), "8x8", "takes no images"), (vision_folder(), "8", "as in 1024x768")]:
        job = [f"policy.model_name={model}", "policy.max_total_sequence_length=64"]
        assert main(["estimate", "sft", *job, "--image-size", size]) == 1
        assert message in capsys.readouterr().err
