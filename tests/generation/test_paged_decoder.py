"""The fast decoder against plain transformers. tests/nn/test_native_kernels.py tries its kernels at other sizes."""

import random
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from transformers.models.llama import modeling_llama

from nemo_rl.generation import decoder_choice
from nemo_rl.generation.general_decoder import GeneralDecoder
from nemo_rl.generation.paged import cuda_step, step, store
from nemo_rl.generation.paged.decoder import PagedDecoder
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from tests.support import adapters, oracle, tiny, triton_on_cpu
from tests.support.engines import Asked, engine_for, generate, refit, sampled, stops
from tests.support.training import TOLERANCE

GROUPS = [Asked(tiny.tokens(length, seed), 4, 12, seed) for seed, length in enumerate([9, 1, 9, 6])]
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
COVERED = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("llama", {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", NO_WINDOW),
    ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
]


def error_of(engine, model, groups=GROUPS):
    sequences, masks, logprobs = sampled(engine, Sampling(), groups)
    return oracle.error(logprobs, torch.cat(oracle.all_logprobs(model, sequences, masks)))


def count_tokens(engine):
    """A list that gets the number of tokens of each forward."""
    counts = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize(("family", "settings"), COVERED)
def test_it_samples_the_general_decoders_tokens_with_the_oracles_logprobs(tmp_path, family, settings):
    folder = tiny.save_model(tmp_path, family, **settings)
    engine = engine_for(folder)
    assert isinstance(engine._decoder, PagedDecoder)
    assert error_of(engine, oracle.load(folder)) < TOLERANCE
    assert sampled(engine, Sampling(), GROUPS)[0] == sampled(engine_for(folder, fused=False), Sampling(), GROUPS)[0]


@pytest.mark.parametrize(
    ("family", "settings", "precision"),
    [
        ("mistral", {"sliding_window": 100}, "float32"),
        ("qwen2", {"sliding_window": 100}, "float32"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}, "float32"),
        ("llama", {"hidden_act": "gelu"}, "float32"),
        ("llama", {}, "bfloat16"),
        ("granite", {}, "float32"),
    ],
)
def test_other_models_get_the_general_decoder_without_a_warning(tmp_path, caplog, family, settings, precision):
    engine = engine_for(tiny.save_model(tmp_path, family, **settings), precision)
    assert isinstance(engine._decoder, GeneralDecoder)
    assert "Fast decoding" not in caplog.text


def test_a_model_that_computes_something_else_fails_the_check_at_the_start(model_folder, monkeypatch, caplog):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, states: 1.01 * forward(mlp, states))
    assert error_of(engine_for(model_folder()), oracle.load(model_folder())) < TOLERANCE
    assert "Fast decoding fails (its logprobs differ" in caplog.text


def test_each_distinct_prefix_is_computed_once_and_nothing_is_padded(model_folder):
    opening = tiny.tokens(20, 0)
    prompts = [[*opening, 5, 6, 7], [9], [*opening, 5, 8], [*opening[:4], 4, 4], [*opening, 6]]
    groups = [Asked(prompt, 4, 12, seed) for seed, prompt in enumerate(prompts)]
    engine = engine_for(model_folder(), ids=list(range(10, 20)))
    counts = count_tokens(engine)
    sequences, masks, logprobs = sampled(engine, Sampling(), groups)
    assert sum(counts) == len({tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens))})
    expected = oracle.all_logprobs(oracle.load(model_folder()), sequences, masks)
    assert oracle.error(logprobs, torch.cat(expected)) < TOLERANCE


def test_a_prompt_may_be_the_beginning_of_another(model_folder):
    groups = [Asked(tiny.tokens(9, 0)[:length], 2, 3, length) for length in (9, 1, 5, 6)]
    assert error_of(engine_for(model_folder()), oracle.load(model_folder()), groups) < TOLERANCE


def test_slots_are_reused_and_the_store_grows_under_a_stream_of_requests(model_folder, monkeypatch):
    monkeypatch.setattr(store, "LEAST_SLOTS", 4)
    monkeypatch.setattr(step, "LEAST_KEY_SLOTS", 4)
    engine = engine_for(model_folder(), batch_size=6)
    engine._stops = replace(engine._stops, ids=frozenset())
    counts = count_tokens(engine)
    capacities = []
    kept = engine._decoder._store
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda *_: capacities.append(len(kept.keys[0])))
    lengths = random.Random(0)
    groups = [Asked(tiny.tokens(lengths.randint(1, 20), n), 2, lengths.randint(1, 20), n) for n in range(40)]
    assert error_of(engine, oracle.load(model_folder()), groups) < TOLERANCE
    assert len(set(capacities)) > 1
    assert max(capacities) < store.GROWTH * 6 * 40 < sum(counts) / 3
    assert [len(states) for states in kept.keys + kept.values] == [0] * 4  # an idle engine holds no cache


def test_a_small_request_runs_when_the_memory_of_an_earlier_large_one_is_gone(model_folder, monkeypatch):
    monkeypatch.setattr(store, "LEAST_SLOTS", 4)
    engine = engine_for(model_folder())
    generate(engine, GROUPS, Sampling())
    resized = store._resized
    refused = []

    def with_little_memory(states, capacity):
        if capacity > 50:
            refused.append(capacity)
            raise torch.OutOfMemoryError
        return resized(states, capacity)

    monkeypatch.setattr(store, "_resized", with_little_memory)
    assert error_of(engine, oracle.load(model_folder()), [Asked([5, 6], 2, 3, 0)]) < TOLERANCE
    assert refused


def test_more_rows_than_the_smallest_recording(model_folder):
    groups = [Asked(tiny.tokens(3, seed), 35, 4, seed) for seed in range(2)]
    assert error_of(engine_for(model_folder(), batch_size=70), oracle.load(model_folder()), groups) < TOLERANCE


def test_joining_weights_holds_none_twice(model_folder):
    engine = engine_for(model_folder("qwen2", **NO_WINDOW))
    layer = engine._decoder._model.layers[0]
    engine.model.model.layers[0].self_attn.v_proj.bias.fill_(7)
    engine.model.model.layers[0].mlp.up_proj.weight.fill_(7)
    assert (layer.qkv.bias == 7).tolist() == [False] * 48 + [True] * 16
    assert (layer.gate_up.weight == 7).all(1).tolist() == [False] * 48 + [True] * 48


def adapted_error(folder, targets):
    adapter = LoRAConfig(enabled=True, dim=3, alpha=12, target_modules=targets)
    engine = TransformersEngine(folder, "float32", stops(), 64, adapter=adapter)
    assert isinstance(engine._decoder, PagedDecoder)
    factors = adapters.random_factors(folder, adapter, 0)
    refit(engine, factors | adapters.base_weights(folder), 0)
    groups = [Asked(tiny.tokens(length, length), 2, 4, length) for length in (70, 2, 5)]
    return error_of(engine, adapters.adapted_model(folder, adapter, factors), groups)


def test_an_adapter_on_some_of_the_joined_layers(model_folder):
    assert adapted_error(model_folder("qwen3"), ["k_proj", "up_proj", "down_proj"]) < TOLERANCE


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0), Sampling(top_k=3, top_p=0.5)])
def test_weights_that_are_not_finite_are_reported(model_folder, sampling):
    engine = engine_for(model_folder())
    engine.model.model.layers[0].self_attn.k_proj.weight[0, 0] = torch.nan
    with pytest.raises(Exception, match="logits are not finite"):
        generate(engine, GROUPS, sampling)


def error_of_a_gpus_step(folder):
    """A replay runs what a CUDA graph would hold: all rows of the recording, with the Triton kernel."""

    def record(model, kept, buffers):
        cuda_step.run_layers(model, kept, buffers)  # as the warm-up does
        return lambda rows: cuda_step.run_layers(model, kept, buffers)

    triton_on_cpu.launches.clear()
    with patch.object(decoder_choice, "CpuRecorder", partial(SimpleNamespace, least_rows=4, record=record)):
        return adapted_error(folder, ["q_proj", "o_proj"]), {launch.kernel for launch in triton_on_cpu.launches}


def assemblies_of_the_attention():
    from nemo_rl.generation.paged import triton_attention

    for dtype, dim in ((torch.bfloat16, 128), (torch.float32, 128), (torch.bfloat16, 8)):
        query, cache = torch.zeros(2, 6, dim, dtype=dtype), torch.zeros(5, 2, dim, dtype=dtype)
        triton_attention.attend(query, cache, cache, torch.arange(5), torch.tensor([0, 2, 5]), 0.1)
    return [(".target sm_90" in asm["ptx"], asm["cubin"][:4]) for asm in triton_on_cpu.assemblies]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_gpus_step_matches_the_oracle_under_tritons_interpreter_and_compiles_for_sm_90(model_folder):
    folder = model_folder("qwen3", num_attention_heads=6, head_dim=24)
    with triton_on_cpu.process(triton_on_cpu.interpret) as process:
        error, kernels = process.submit(error_of_a_gpus_step, folder).result()
    assert error < TOLERANCE and kernels == {"_attend_to_slots"}
    with triton_on_cpu.process(triton_on_cpu.compile_for_sm_90) as process:
        assert process.submit(assemblies_of_the_attention).result() == [(True, b"\x7fELF")] * 3
