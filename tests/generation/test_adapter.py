"""A generator under the policy's LoRA adapter. vLLM's part is in its own files."""

from dataclasses import replace

import pytest
import torch

from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn import lora
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from tests.support import adapters, in_flight, merged_oracle, oracle, tiny
from tests.support.engines import Asked, refit, sampled, stops
from tests.support.training import TOLERANCE

ADAPTER = LoRAConfig(enabled=True, dim=4, alpha=12)


@pytest.mark.slow
@pytest.mark.parametrize("megatron", ["false", "true"])
def test_in_bfloat16_the_generator_follows_the_trainer_through_an_early_small_update(tmp_path, megatron):
    def send(engine, worker, spec):
        refit(engine, dict(worker.weights()), 1)

    gains = adapters.gains_of_a_small_update(tmp_path, send, [f"policy.megatron_cfg.enabled={megatron}"])
    assert gains.generator == pytest.approx(gains.trainer, rel=0.2)


def adapted_engine(folder, mode=None):
    """It has had its first refit, with the adapter of seed 0."""
    engine = TransformersEngine(folder, "float32", replace(stops(), ids=frozenset()), 3, False, mode, ADAPTER)
    refit(engine, adapters.random_factors(folder, ADAPTER, 0) | adapters.base_weights(folder), 0)
    return engine


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_next", "deepseek_v3", "jamba"])
def test_later_refits_bring_only_the_adapter(model_folder, architecture):
    engine = adapted_engine(folder := model_folder(architecture))
    assert engine.start_refit() is False
    engine.load_weights(factors := adapters.random_factors(folder, ADAPTER, 1))
    engine.finish_refit(1)
    sequences, masks, logprobs = sampled(engine, Sampling(), [Asked(tiny.tokens(9, 0), 2, 4, seed=0)])
    expected = oracle.all_logprobs(adapters.adapted_model(folder, ADAPTER, factors), sequences, masks)
    assert oracle.error(logprobs, torch.cat(expected)) < TOLERANCE


@pytest.mark.parametrize("architecture", ["qwen3_moe", "llama4_text"])
def test_the_experts_adapters_are_served_unmerged(model_folder, architecture):
    folder, adapter = model_folder(architecture), ADAPTER.model_copy(update={"adapt_experts": True})
    engine = TransformersEngine(folder, "float32", stops(), 3, with_experts=True, adapter=adapter)
    refit(engine, adapters.random_factors(folder, adapter, 0) | adapters.base_weights(folder), 0)
    refit(engine, factors := adapters.random_factors(folder, adapter, 1), 1)
    sequences, masks, logprobs = sampled(engine, Sampling(), [Asked(tiny.tokens(9, 0), 2, 4, seed=0)])
    merged_oracle.merge(model := oracle.load(folder), factors, adapter.scale)
    assert oracle.error(logprobs, torch.cat(oracle.all_logprobs(model, sequences, masks))) < TOLERANCE


def test_a_refit_must_bring_every_factor_and_all_of_the_base_or_none(model_folder):
    engine = adapted_engine(folder := model_folder())
    factors, base = adapters.random_factors(folder, ADAPTER, 1), adapters.base_weights(folder)
    with pytest.raises(RuntimeError, match=r"left out 1 tensors.*lora_A"):
        refit(engine, dict(list(factors.items())[1:]), 1)
    with pytest.raises(RuntimeError, match=f"left out {len(base) - 1} tensors"):
        refit(engine, factors | dict([base.popitem()]), 1)
    assert engine.start_refit() is True


@pytest.mark.parametrize("mode", ["keep", "recompute"])
def test_running_requests_go_on_under_a_new_adapter(model_folder, mode):
    engine = adapted_engine(folder := model_folder(), mode)
    factors = [adapters.random_factors(folder, ADAPTER, seed) for seed in (0, 1)]
    models = [adapters.adapted_model(folder, ADAPTER, version) for version in factors]
    in_flight.check(engine, lambda: refit(engine, factors[1], 1), models, mode)


def test_stochastic_merging_keeps_a_small_update_and_is_reproducible():
    base = torch.tensor([1.5, -1.5, 0.75]).repeat(100_000, 1).bfloat16()
    delta = torch.tensor([1e-3, 1e-3, -3e-4]).expand(base.shape)  # a step is 8e-3, or 4e-3 in the last column
    merged = lora.merge_stochastically(base, delta, "weight")
    assert merged.dtype == torch.bfloat16 and (merged - base).abs().max() <= 2**-7
    torch.testing.assert_close((merged.double() - base).mean(0).float(), delta[0], rtol=0.05, atol=0)
    assert torch.equal(merged, lora.merge_stochastically(base, delta, "weight"))
    assert torch.equal(base, lora.merge_stochastically(base, 0 * delta, "weight"))
