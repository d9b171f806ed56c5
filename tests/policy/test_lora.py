import pytest
import torch

from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import FACTORS, initial_factor
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import master_weights, streamed_weights, take_gradients
from tests.support.training import TEMPERATURE, TOLERANCE, Case, config, given_loss

SGD = {"name": "SGD", "kwargs": {"lr": 0.5}}
OTHER_OPERATORS = ("qwen3_5_text", "nemotron_h", "bamba", "lfm2", "jamba", "gpt_oss", "llama4_text", "gemma4_text")


def moved(ranks, folder, lora=None, **settings):
    """A policy whose adapter has taken a step, and so has an effect."""
    settings = config(folder, optimizer=SGD, lora={"enabled": True, "dim": 4, "alpha": 8, **(lora or {})}, **settings)
    workers, case = ranks.build(settings, with_reference=True), Case.of(folder, *tiny.conversations())
    policy = Policy(workers, settings)
    assert policy.capabilities.can_pack
    case.train(policy)
    assert policy.step().grad_norm > 0
    return workers, policy, case


@pytest.mark.parametrize(
    ("architecture", "layout", "targets"),
    [
        ("gpt2", "dtensor", None),
        ("llama", "dtensor dp2", None),
        pytest.param("qwen2", "dtensor tp2", None, marks=pytest.mark.slow),
        ("qwen2", "megatron tp2", None),
        pytest.param("llama", "megatron pp2 dp2", ["v_proj", "up_proj", "o_proj"], marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "megatron ep2", None, marks=pytest.mark.slow),
        pytest.param("qwen2", "dtensor tp2 sp cp2", None, marks=pytest.mark.slow),
        pytest.param("qwen2", "megatron tp2 sp cp2", None, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", "megatron tp2 sp", None, marks=pytest.mark.slow),
        pytest.param("qwen3_next", "dtensor ep2 cp2", None, marks=pytest.mark.slow),
        *(pytest.param(name, "dtensor cp2", None, marks=pytest.mark.slow) for name in OTHER_OPERATORS),
    ],
)
def test_gradients_reference_and_streamed_weights_match_the_oracle(
    processes, model_folder, architecture, layout, targets
):
    folder, (size, settings) = model_folder(architecture), parse(f"{layout} recompute")
    workers, policy, case = moved(processes(size), folder, {"target_modules": targets}, **settings)
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE), reference=True), case.logprobs) < TOLERANCE

    weights = workers.apply(master_weights)[0]
    layers = [name.removesuffix(".lora_A.default.weight") for name in weights if ".lora_A" in name]
    factors = {layer: [weights[f"{layer}.lora_{part}.default.weight"] for part in "AB"] for layer in layers}
    model = oracle.add_lora(oracle.load(folder), factors, scale=2)
    expected = torch.cat(oracle.all_logprobs(model, *tiny.conversations(), temperature=TEMPERATURE))
    assert oracle.error(expected, case.logprobs) > 1e-2
    gradients = oracle.gradients(model, expected.mean())

    batch = case.batch.with_targets(given=torch.ones(len(expected)))
    done = policy.forward_backward(batch, Sampling(TEMPERATURE), given_loss)
    assert oracle.error(done.outputs["logprobs"], expected) < TOLERANCE
    ours = {
        name.replace("lora_A.default.weight", "down")
        .replace("lora_B.default.weight", "up")
        .replace(".base_layer", ""): g
        for name, g in workers.apply(take_gradients)[0].items()
    }
    assert oracle.gradient_error(ours, gradients) < TOLERANCE

    plain, stream = oracle.load(folder), workers.apply(streamed_weights)[0]
    base = pretrained.named_weights(plain)
    sent = {layer + suffix: factor for layer in layers for suffix, factor in zip(FACTORS, factors[layer], strict=True)}
    torch.testing.assert_close(stream, sent | base, rtol=0, atol=0)


def test_under_bfloat16_only_the_chosen_adapters_have_float32_masters(ranks, model_folder):
    workers, policy, case = moved(ranks, model_folder(), {"target_modules": ["q_proj"]}, precision="bfloat16")
    masters = [name for name, weight in workers.apply(master_weights)[0].items() if weight.dtype == torch.float32]
    assert len(masters) == 4 and all(".q_proj.lora_" in name for name in masters)
    assert {weight.dtype for weight in workers.apply(streamed_weights)[0].values()} == {torch.bfloat16}
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE), reference=True), case.logprobs) < 2e-2


def test_the_first_factor_may_start_as_xaviers():
    down, up = (initial_factor(name, torch.Size((64, 448)), LoRAConfig(lora_A_init="xavier"), 0) for name in FACTORS)
    assert down.std().item() == pytest.approx((2 / 512) ** 0.5, rel=0.02) and not up.any()
