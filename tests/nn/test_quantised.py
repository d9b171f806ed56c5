import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from tests.support import jobs, local, oracle, quantised, tiny, towers
from tests.support.training import Case, config

WIDE_EXPERTS = {"intermediate_size": 64}  # MXFP4 has blocks of 32


@pytest.mark.parametrize(
    ("architecture", "method"),
    [("qwen3", "fp8"), ("qwen3_moe", "fp8"), ("deepseek_v3", "fp8"), ("gpt_oss", "mxfp4")],
)
def test_weights_are_those_dequantised_by_hand(model_folder, tmp_path, architecture, method):
    source = model_folder(architecture, **WIDE_EXPERTS if method == "mxfp4" else {})
    folder, plain = quantised.save_pair(source, tmp_path, method)
    model = pretrained.load_model(folder, torch.float32)
    torch.testing.assert_close(model.state_dict(), oracle.load(plain).state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert pretrained.is_quantised(folder) and not pretrained.is_quantised(plain)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "mistral3"])
def test_a_model_with_a_tower_is_dequantised_too(tmp_path, family, whole):
    folder, plain = quantised.save_pair(towers.save_model(tmp_path / "source", family), tmp_path, "fp8")
    ours, expected = (pretrained.load_model(name, torch.float32, whole) for name in (folder, plain))
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert "quantization_config" not in ours.config.to_json_string()


def test_loss_and_gradients_match_the_oracle(one_rank, model_folder, tmp_path):
    folder, plain = quantised.save_pair(model_folder("gpt_oss", **WIDE_EXPERTS), tmp_path, "mxfp4")
    Case.of(plain, *tiny.conversations()).check(one_rank.build(config(folder)), config(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "lora"), [("fp8", False), ("mxfp4", True)])
def test_a_run_resumes_and_exports_as_one_from_the_plain_model(model_folder, tmp_path, method, lora):
    source = model_folder("gpt_oss", **WIDE_EXPERTS) if method == "mxfp4" else model_folder("qwen3_moe")
    exports = []
    for name, model in zip("ab", quantised.save_pair(source, tmp_path, method), strict=True):
        for steps in (1, 2):
            few = "grpo={num_prompts_per_step:2,num_generations_per_prompt:4,val_period:0}"
            local.run("grpo", [*jobs.tiny_job(model, tmp_path / name, steps), few, f"policy.lora.enabled={lora}"])
        out = tmp_path / name / "out"
        assert main(["export", str(tmp_path / name / "run"), str(out)]) == 0
        exports.append((json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")))
    assert exports[0][0] == exports[1][0]
    torch.testing.assert_close(exports[0][1], exports[1][1], rtol=0, atol=0)
    assert oracle.gradient_error(exports[0][1], load_file(f"{model}/model.safetensors")) > 1e-3


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_other_methods_are_refused(model_folder, tmp_path, method):
    quantised.set_quantisation(shutil.copytree(model_folder(), tmp_path / "model"), {"quant_method": method})
    with pytest.raises(UserError, match=f"quantised with {method}.*Give the unquantised model"):
        pretrained.load_config(str(tmp_path / "model"))


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.experts"])
def test_a_weight_is_never_taken_without_its_scales(model_folder, tmp_path, layer):
    folder, _ = quantised.save_pair(model_folder("qwen3_moe"), tmp_path, "fp8")
    weights = load_file(f"{folder}/model.safetensors")
    renamed = {name.removesuffix("_inv") if layer in name else name: tensor for name, tensor in weights.items()}
    save_file(renamed, f"{folder}/model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=f"no weight_scale_inv for .*{layer}.*Give the unquantised model"):
        pretrained.load_model(folder, torch.float32)


def test_stacked_experts_are_not_taken_without_their_scales_either(tmp_path):
    folder = towers.save_model(tmp_path, "qwen3_vl_moe")
    weights, name = load_file(f"{folder}/model.safetensors"), "model.language_model.layers.0.mlp.experts.down_proj"
    weights |= {name: weights[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((4, 1, 1), 2.0)}
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    quantised.set_quantisation(folder, quantised.SETTINGS["fp8"])
    with pytest.raises(UserError, match=f"cannot be applied, such as {name}_scale_inv"):
        pretrained.load_model(folder, torch.float32)


def test_the_megatron_worker_reads_them_too(two_ranks, model_folder, tmp_path):
    folder, plain = quantised.save_pair(model_folder("qwen3_moe"), tmp_path, "fp8")
    settings = config(folder, megatron_cfg={"enabled": True, "expert_model_parallel_size": 2})
    Case.of(plain, *tiny.conversations()).check(two_ranks.build(settings), settings)
