import json
import sys

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.cli import main
from nemo_rl.cli.estimate.generator import check_generator, generator_memory
from nemo_rl.cli.estimate.gpus import GIB, GPUS
from nemo_rl.cli.estimate.rank import run_rank
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from tests.support import forked, jobs
from tests.support.shapes import config_folder, shape
from tests.support.simulation import on_simulated_gpu

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build of torch")
# These take minutes, so they are tried on two stages with a few layers.
FEW_LAYERS = {
    "gsm8k_235b": {"num_hidden_layers": 5},
    "gsm8k_deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "gsm8k_nemotron_nano": {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
}
RECIPES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(jobs.ROOT.glob("configs/recipe/*.yaml"))}


@pytest.fixture
def estimate(simulator, monkeypatch, capsys):
    """The command's JSON. Its ranks share a process here; the tests that read its text start one for each."""

    def simulate(setups):
        return [simulator.submit(on_simulated_gpu, run_rank, setup).result() for setup in setups]

    monkeypatch.setattr("nemo_rl.cli.estimate.command.simulate", simulate)

    def run(*arguments):
        assert main(["estimate", *arguments, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [name for name, recipe in RECIPES.items() if "cluster" in recipe and name not in FEW_LAYERS]
)
def test_every_gpu_recipe_fits_its_hardware(estimate, tmp_path, recipe):
    folder = config_folder(tmp_path, RECIPES[recipe]["policy"]["model_name"])
    result = estimate("sft" if "sft" in RECIPES[recipe] else "grpo", f"recipe={recipe}", f"policy.model_name={folder}")
    cluster = RECIPES[recipe]["cluster"]
    assert result["fits"] and result["ranks"] == cluster["gpus_per_node"] * cluster.get("num_nodes", 1)
    assert result["start_gib"] <= result["peak_gib"] < result["needed_gib"] < 80 and result["host_gib"] < 60


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FEW_LAYERS)
def test_a_large_recipes_layout_is_simulated(estimate, tmp_path, recipe):
    folder = config_folder(tmp_path, RECIPES[recipe]["policy"]["model_name"], **FEW_LAYERS[recipe])
    result = estimate(
        "grpo", f"recipe={recipe}", f"policy.model_name={folder}", "policy.megatron_cfg.pipeline_model_parallel_size=2"
    )
    assert result["fits"] and result["ranks"] == 8 * RECIPES[recipe]["cluster"]["num_nodes"]
    assert result["start_gib"] < sum(result["parts_gib"].values())


@pytest.mark.slow
def test_full_training_of_72b_does_not_fit_eight_gpus_and_the_advice_is_more(estimate, tmp_path):
    folder = config_folder(tmp_path, "Qwen/Qwen2.5-72B-Instruct")
    result, weights = estimate("sft", f"policy.model_name={folder}", "cluster.gpus_per_node=8"), 72.706e9 / GIB
    assert not result["fits"] and "Try 32 ranks of the policy" in result["advice"][0] and "lora" in result["advice"][-1]
    parts = [result["parts_gib"][name] for name in ("weights", "gradients", "optimizer")]
    assert parts == pytest.approx([4 * weights / 8, 4 * weights / 8, 8 * weights / 8], rel=0.01)
    assert result["host_gib"] == pytest.approx(12 * weights / 8, rel=0.02)  # the copy for a save


@pytest.mark.slow
def test_a_microbatch_that_is_too_large_is_named_in_words(tmp_path, capsys):
    folder = config_folder(tmp_path, "small", intermediate_size=65_536)
    job = [f"policy.model_name={folder}", "policy.sequence_packing.train_mb_tokens=32768"]
    assert main(["estimate", "grpo", "--gpu", "L4", *job]) == 0
    shown = capsys.readouterr().out
    assert "does not fit" in shown and "activation_checkpointing=true" in shown and "below 32768" in shown
    assert "generator" in shown and "not measured" in shown


@pytest.mark.slow
def test_a_start_that_is_too_large_is_not_blamed_on_activations(tmp_path, capsys):
    folder = config_folder(tmp_path, "small", hidden_size=8192, intermediate_size=131_072, num_hidden_layers=2)
    job = [f"policy.model_name={folder}", "policy.lora.enabled=true", "policy.max_total_sequence_length=256"]
    assert main(["estimate", "sft", "--gpu", "L4", *job, "policy.sequence_packing.train_mb_tokens=256"]) == 0
    shown = capsys.readouterr().out
    assert "does not fit" in shown and "  start " in shown and "float32 copy" in shown
    assert "activation_checkpointing" not in shown


@pytest.mark.slow
def test_a_generator_that_crowds_out_the_policy_is_named(estimate, tmp_path):
    job = [f"policy.model_name={config_folder(tmp_path, 'small')}", "policy.max_total_sequence_length=1024"]
    job += ["--gpu", "l4", "policy.generation.backend=transformers"]
    config = shape("small")
    per_sequence = 1024 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    result = estimate("grpo", *job, f"policy.generation.batch_size={20 * GIB // per_sequence}")
    (advice,) = result["advice"]
    assert "Lower policy.generation.batch_size" in advice


REAL_RUN = """
import sys, torch
from nemo_rl.runtime.local import LocalGroup
from nemo_rl.batch import Batch
from nemo_rl.config.compose import compose
from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.nn.sampling import Sampling
from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import with_weights
from nemo_rl.policy.backends import build_worker
from nemo_rl.policy.driver import Policy

config = compose(SFTJob, sys.argv[1:]).policy
batch = with_weights(Batch.from_sequences(torch.randint(1000, (16, 256)).tolist(), [[1] * 256] * 16), "token_mean")
with torch.autograd.profiler.profile(profile_memory=True) as profile:
    policy = Policy(LocalGroup(build_worker(config)), config)
    for _ in range(2):
        with torch.autograd.profiler.record_function("step"):
            policy.forward_backward(batch, Sampling(), negative_log_likelihood)
            policy.step()
events = profile.kineto_results.events()
began, live, peak = min(event.start_ns() for event in events if event.name() == "step"), 0, 0
for time, size in sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"):
    live += size
    peak = max(peak, live * (time > began))
print(peak)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "policy.lora.enabled=true",
        "policy.dtensor_cfg.activation_checkpointing=true",
        "policy.megatron_cfg.enabled=true",
    ],
)
def test_on_a_cpu_the_peak_is_within_15_percent_of_what_the_allocator_sees(estimate, tmp_path, override):
    AutoModelForCausalLM.from_config(shape("small", num_hidden_layers=4, vocab_size=8192)).save_pretrained(tmp_path)
    job = [f"policy.model_name={tmp_path}", "policy.max_total_sequence_length=256", "cluster.gpus_per_node=0", override]
    measured = int(forked.succeed(["-c", REAL_RUN, *job]).stdout)
    assert estimate("sft", *job)["peak_gib"] * GIB == pytest.approx(measured, rel=0.15)


def test_vllm_gets_its_share_less_its_weights_for_the_cache():
    def memory(name, *overrides):
        return generator_memory(compose(GRPOJob, overrides).policy, shape(name), GPUS["h100"], on_gpus=True)

    small, large = memory("Qwen/Qwen2.5-1.5B-Instruct"), "Qwen/Qwen2.5-72B-Instruct"
    assert small.weights == pytest.approx(2 * 1.5437e9, rel=1e-3) and not small.advice
    assert small.cache_tokens == pytest.approx((0.75 * 79.1 * GIB - 4 * GIB - small.weights) / 28_672, rel=1e-4)
    assert "tensor_parallel_size" in memory(large).advice[0]
    assert not memory(large, "policy.generation.vllm_cfg.tensor_parallel_size=4").advice
    for key in ("vllm_cfg.gpu_memory_utilization=1.0", "vllm_kwargs.kv_cache_memory_bytes=90000000000"):
        (advice,) = memory("small", f"policy.generation.{key}").advice
        assert f"for the policy's process. Lower policy.generation.{key.partition('=')[0]}" in advice
    for key, message in {"vllm_kwargs.kv_cache_memory_bytes=4G": "whole number", "batch_size=8": "ignored"}.items():
        with pytest.raises(UserError, match=message):
            check_generator(compose(GRPOJob, [f"policy.generation.{key}"]).policy.generation, shape("small"), True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["policy.dtensor_cfg.tensor_parallel_size=4"], "must divide the model's"),
        (["policy.dtensor_cfg.context_parallel_size=4", "cluster.gpus_per_node=6"], "must be a multiple of 4"),
        (["policy.model_name=/no/such/model"], "Cannot open policy.model_name"),
    ],
)
def test_a_job_that_could_not_start_is_refused(tmp_path, capsys, overrides, message):
    assert main(["estimate", "sft", f"policy.model_name={config_folder(tmp_path, 'small')}", *overrides]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_teacher_is_counted_with_weights_alone_and_a_reward_model_without_logits(estimate, model_folder):
    student, teacher = model_folder(), model_folder("qwen3", hidden_size=512, intermediate_size=8192)
    common = f"policy.model_name={student}", "policy.max_total_sequence_length=64", "cluster.gpus_per_node=1"
    small = "teacher.sequence_packing.logprob_mb_tokens=64", "policy.generation.backend=transformers"
    result = estimate("distillation", *common, f"teacher.model_name={teacher}", *small)
    weights = AutoModelForCausalLM.from_pretrained(teacher).num_parameters()
    assert result["fits"] and 2 * weights < result["parts_gib"]["teacher"] * GIB < 4 * weights
    assert estimate("rm", *common)["flops"] < estimate("dpo", *common)["flops"]
