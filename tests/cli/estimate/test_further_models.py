"""How the estimate counts the models beside the policy, such as PPO's critic."""

import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemo_rl.algorithms.distillation import DistillationJob
from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.cli import main
from nemo_rl.cli.estimate.generator import GeneratorMemory, generator_memory
from nemo_rl.cli.estimate.gpus import GIB, GPUS
from nemo_rl.cli.estimate.processes import Report
from nemo_rl.cli.estimate.usage import ModelUsage
from nemo_rl.cli.estimate.verdict import judge
from nemo_rl.compat.simulated_gpu.meter import Counts
from nemo_rl.config.compose import compose
from nemo_rl.runtime.layout import ClusterLayout
from tests.cli.estimate.test_estimate import estimate, pytestmark  # noqa: F401
from tests.support.shapes import config_folder, shape

# ruff: noqa: F811 - the fixture is imported

VLLM = GeneratorMemory(is_vllm=True, weights=3 * GIB, cache=50 * GIB, cache_tokens=1, advice=[])
SHORT = "policy.max_total_sequence_length=256"


def report(state, activations, start=0, refit=0):
    """The report of a rank with these GiB."""
    peak = Counts(peak=(state + activations) * GIB)
    phases = {"start": Counts(peak=start * GIB), "refit": Counts(peak=refit * GIB)}
    phases |= dict.fromkeys(("microbatch", "accumulation", "step"), peak)
    return Report(tokens=1, **phases, weights=state * GIB, gradients=0, optimizer=0, host=0, fallback=None)


@pytest.fixture
def verdict(tmp_path):
    """The verdict on two H100s for made-up reports."""
    folder = config_folder(tmp_path, "small")

    def run(*overrides, job_class=PPOJob, generator=VLLM, **reports):
        job = compose(job_class, [*(f"{name}.model_name={folder}" for name in reports), *overrides])
        models = {name: ModelUsage(job.models[name], [reports[name]]) for name in reports}
        return judge(
            job, ClusterLayout(True, (2,), (2,), colocated=True), GPUS["h100"], models=models, generator=generator
        )

    return run


def keys_in(result):
    return set(re.findall(r"\b(?:policy|value|teacher)\.[\w.]*\w", " ".join(result.advice)))


def test_the_models_take_turns_with_their_activations_and_only_vllm_has_the_critic_offloaded(verdict):
    reports = {"policy": report(10, 5, refit=30), "value": report(8, 4)}
    with_vllm = verdict(**reports)
    assert (with_vllm.peak_gib, with_vllm.parts_gib["value"]) == (30 + 3, 8)
    assert with_vllm.needed_gib == pytest.approx(33 * 1.05 + 3 * 2) and with_vllm.host_gib == 10 + 8
    assert verdict(generator=replace(VLLM, is_vllm=False, cache=GIB), **reports).peak_gib == 30 + 3 + 8
    assert verdict(policy=report(10, 5), value=report(8, 4, start=20)).peak_gib == 10 + 20
    assert verdict(policy=report(10, 5), value=report(8, 7)).peak_gib == 10 + 8 + 7


def test_the_advice_names_the_keys_of_the_model_that_is_to_blame(verdict):
    critics = {"value.dtensor_cfg.activation_checkpointing", "value.sequence_packing.train_mb_tokens"}
    assert keys_in(verdict(SHORT, policy=report(10, 5), value=report(10, 60))) == critics
    both = verdict("policy.max_total_sequence_length=4096", policy=report(10, 60), value=report(10, 60))
    assert {"policy.dtensor_cfg.context_parallel_size", "value.dtensor_cfg.context_parallel_size"} < keys_in(both)
    assert "value.max_total_sequence_length" not in keys_in(both)

    state = verdict("policy.lora.enabled=true", policy=report(5, 1), value=report(80, 1))
    assert keys_in(state) == {"value.dtensor_cfg.cpu_offload", "value.lora.enabled"}
    assert "Try 4 ranks" in state.advice[0]
    megatron = verdict("value.megatron_cfg.enabled=true", policy=report(5, 1), value=report(5, 1, start=70))
    assert keys_in(megatron) == {f"value.megatron_cfg.{axis}_model_parallel_size" for axis in ("tensor", "pipeline")}


def test_a_teacher_is_never_advised_on_training(verdict):
    def advised(teacher):
        return keys_in(verdict(SHORT, job_class=DistillationJob, policy=report(5, 1), teacher=teacher))

    assert advised(report(10, 60)) == {"teacher.sequence_packing.logprob_mb_tokens"}
    assert advised(report(80, 1)) == {"teacher.dtensor_cfg.cpu_offload"}


def test_vllm_must_leave_room_for_the_process_of_every_model():
    policy = compose(PPOJob, ["policy.generation.vllm_cfg.gpu_memory_utilization=0.96"]).policy
    arguments = policy, shape("small"), GPUS["h100"], True
    assert not generator_memory(*arguments).advice
    (advice,) = generator_memory(*arguments, models=["policy", "value"]).advice
    assert "4 GiB for the processes of policy and value" in advice


def test_a_critic_that_could_not_start_is_refused_by_its_own_keys(tmp_path, capsys):
    job = ["estimate", "ppo", f"policy.model_name={config_folder(tmp_path, 'small')}"]
    for overrides, message in [
        ([SHORT, "value.dtensor_cfg.tensor_parallel_size=4"], "value.dtensor_cfg.tensor_parallel_size=4 must divide"),
        ([SHORT, "value.optimizer.name=torch.optim.Nothing"], "value.optimizer.name"),
        (["data.train.dataset_name=a/b", "value.sequence_packing.train_mb_tokens=64"], "value.sequence_packing"),
    ]:
        assert main([*job, *overrides]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_critic_trains_all_but_its_lm_head_and_leaves_its_state_to_the_host(estimate, tmp_path):
    folder = config_folder(tmp_path, "small", vocab_size=32_768, tie_word_embeddings=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape("small", vocab_size=32_768, tie_word_embeddings=False))
    of_policy, of_critic = model.num_parameters() / GIB, (model.model.num_parameters() + 256) / GIB
    kl = "loss_fn.use_kl_in_reward=true", "loss_fn.reference_policy_kl_penalty=0.1"
    result = estimate(
        "ppo", f"policy.model_name={folder}", SHORT, "cluster.gpus_per_node=2", *kl, "checkpointing.enabled=false"
    )
    parts, critic = result["parts_gib"], result["models"]["value"]
    state = [critic["parts_gib"][name] for name in ("weights", "gradients", "optimizer")]
    frozen_head = 2 * model.lm_head.weight.numel() / GIB
    assert state == pytest.approx([(4 * of_critic + frozen_head) / 2, 4 * of_critic / 2, 8 * of_critic / 2], rel=0.01)
    assert parts["weights"] == pytest.approx(of_policy * (4 + 2) / 2, rel=0.01)  # with the reference model
    assert parts["value"] == pytest.approx(sum(state), abs=1e-5)
    assert result["host_gib"] == pytest.approx((of_policy * (12 + 2) + of_critic * 12 + frozen_head) / 2, rel=0.01)
    assert result["fits"] and critic["flops"] < result["flops"] / 2


@pytest.mark.slow
def test_a_critic_from_a_reward_model_is_simulated_in_a_pipeline_without_its_weights(estimate, tmp_path):
    labels = {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    models = [f"policy.model_name={config_folder(tmp_path, 'small')}"]
    models += [f"value.model_name={config_folder(tmp_path / 'reward', 'small', **labels)}", "value.lora.enabled=true"]
    result = estimate("ppo", *models, SHORT, "value.megatron_cfg={enabled: true, pipeline_model_parallel_size: 2}")
    critic = result["models"]["value"]["parts_gib"]
    assert result["ranks"] == 2 and 0 < critic["optimizer"] < result["parts_gib"]["optimizer"] / 10


@pytest.mark.slow
def test_a_critic_has_its_own_tower(estimate, vision_folder):
    job = [f"policy.model_name={vision_folder('qwen3_vl')}", "policy.max_total_sequence_length=64"]
    result = estimate("ppo", *job, "cluster.gpus_per_node=2", "value.train_vision_tower=true", "--image-size", "32x32")
    critic = result["models"]["value"]
    assert critic["tower"]["copies_gib"] > 0 and critic["tower"]["image_gib"] > result["tower"]["image_gib"]
