import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from tests.support import oracle


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_the_flops_model_matches_torchs_count(model_folder, architecture):
    model = oracle.load(model_folder(architecture))
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 20, dtype=torch.long))
    flops = pretrained.flops_model(model.config)
    # Eager attention computes the masked pairs too.
    estimate = 20 * (flops.per_token + flops.per_target) + 20 * 20 * flops.per_pair
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_layers_of_different_head_sizes_are_each_counted(model_folder):
    plain = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "enable_moe_block": False}
    model = oracle.load(model_folder("gemma4_text", **plain))
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 20, dtype=torch.long))
    flops = pretrained.flops_model(model.config)
    estimate = 20 * (flops.per_token + flops.per_target) + 20 * 20 * flops.per_pair
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert pretrained.head_dim(model.config) == 16


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3", "nemotron_h", "gpt_oss", "llama4_text"])
def test_experts_are_counted_whatever_a_family_calls_them(model_folder, architecture):
    config = pretrained.load_config(model_folder(architecture))
    assert (pretrained.num_experts(config), pretrained.experts_per_token(config)) == (4, 2)


def test_longrope_is_limited_to_the_positions_that_batching_cannot_change():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = AutoConfig.for_model("phi3", max_position_embeddings=131072, rope_parameters=rope)
    assert pretrained.max_positions(config) == 4096


def test_what_is_not_a_causal_lm_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Cannot open policy\.model_name"):
        pretrained.load_config(str(tmp_path))
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is a t5 model"):
        pretrained.load_config(str(tmp_path))
    AutoConfig.for_model("blip-2").save_pretrained(tmp_path)  # it cannot run without an image
    with pytest.raises(UserError, match="is a blip-2 model"):
        pretrained.load_config(str(tmp_path))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "deepseek_v3", "gpt2"])
def test_weights_can_be_streamed_as_the_files_that_vllm_starts_from_have_them(model_folder, architecture):
    folder = model_folder(architecture)
    weights = pretrained.named_weights(pretrained.load_model(folder, torch.float32))
    streamed = dict(pretrained.as_stored(pretrained.load_config(folder))(weights.items()))
    torch.testing.assert_close(streamed, load_file(f"{folder}/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "heads_times_dim"), [("qwen3_5_text", 64), ("nemotron_h", 32), ("bamba", 32), ("lfm2", 32)]
)
def test_only_a_hybrids_one_attention_layer_costs_more_for_longer_sequences(model_folder, family, heads_times_dim):
    assert pretrained.flops_model(pretrained.load_config(model_folder(family))).per_pair == 4 * heads_times_dim
