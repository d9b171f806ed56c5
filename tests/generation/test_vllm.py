"""Real vLLM in Ray actors: one replica of two ranks. It is slow to start, so each test builds its policy beside it."""

import os
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from nemo_rl.compose import compose
from nemo_rl.config import GRPOJob
from nemo_rl.distributed.config import ClusterConfig
from nemo_rl.distributed.placement import Workers, start_workers
from nemo_rl.distributed.refit import Refit
from nemo_rl.distributed.shape import Shape
from nemo_rl.distributed.turns import Turns
from nemo_rl.generation.backends import engine_spec, vllm_arguments
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Request
from nemo_rl.launch import grpo
from nemo_rl.nn.pretrained import load_config
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from tests.support import jobs, oracle, tiny, vllm
from tests.support.engines import generate, sampled, stops
from tests.support.layouts import parse
from tests.support.training import TOLERANCE, config

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")

# The first prompt is longer than a block, so the prefix cache holds some of it.
REQUESTS = [Request(tiny.tokens(40, 0), 2, 3, seed=1), Request(tiny.tokens(5, 1), 1, 3, seed=2)]


@pytest.fixture(scope="module")
def model(model_folder):
    return lambda seed=0: model_folder(head_dim=32, vocab_size=50, seed=seed)


@pytest.fixture(scope="module")
def spec(model):
    settings = GenerationConfig(**vllm.SETTINGS | {"vllm_cfg": {"enforce_eager": True, "tensor_parallel_size": 2}})
    return engine_spec(settings, False, model(), load_config(model()), "float32", stops(), 64)


@pytest.fixture(scope="module")
def actors(model, spec):
    shape, apart = Shape(False, (2,), (2,), replica_size=2), replace(spec, takes_turns=False)
    with (
        patch.dict(os.environ, vllm.ENVIRONMENT),
        start_workers(shape, WorkerSpec(config(model())), apart, ClusterConfig(call_timeout_seconds=300)) as workers,
    ):
        yield workers


@pytest.fixture
def beside(actors, spec):
    """Builds another policy in the same actors."""

    def build(worker, takes_turns=False):
        policy, generator = actors.policy, replace(actors.generator, recover=None)
        policy.role = replace(policy.role, make=worker.make)
        policy.await_built(policy.build())
        turns = Turns(policy, generator.engines, replace(spec, takes_turns=takes_turns), 0, print)
        return Workers(policy, generator, turns.refit, turns.reclaim)

    return build


def on_engines(actors, function):
    engines = actors.generator.engines
    return engines.gather({rank: engines.submit(rank, function) for rank in range(engines.size)}, "a test")


def error(generator, folder, **settings):
    sequences, masks, logprobs = sampled(generator, Sampling(**settings), REQUESTS)
    return oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks, **settings)))


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.5}, {}, {"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5, "top_p": 0.9}]
)
def test_g4_logprobs_are_those_of_the_distribution_that_the_trainer_uses(actors, model, settings):
    assert error(actors.generator, model(), **settings) < TOLERANCE


def test_greedy_decoding_matches_transformers(actors, model):
    ((completion,),) = generate(actors.generator, REQUESTS[1:], Sampling(0))
    expected = oracle.load(model()).generate(torch.tensor([REQUESTS[1].prompt]), do_sample=False, max_new_tokens=3)
    assert REQUESTS[1].prompt + completion.tokens == expected[0].tolist()


def test_samples_follow_from_their_seed_and_neighbouring_seeds_share_none(actors):
    requests = [Request([5, 6], 2, 4, seed) for seed in (1, 2)]
    together = sampled(actors.generator, Sampling(2.0), requests)[0]
    assert len(set(map(tuple, together))) == 4
    assert sampled(actors.generator, Sampling(2.0), requests[1:])[0] == together[2:]


def test_a_stop_id_or_string_ends_a_completion_and_a_short_group_comes_first(actors):
    request = Request([5, 6], 1, 5, seed=4)
    ((whole,),) = generate(actors.generator, [request], Sampling())
    assert whole.truncated and len(set(whole.tokens[:3])) == 3
    assert [n for n, _ in actors.generator.generate([request, replace(request, max_new_tokens=1)], Sampling())] == [
        1,
        0,
    ]
    for own in (stops(ids=[whole.tokens[2]]), stops(strings=[tiny.tokenizer().decode(whole.tokens[1:3])])):
        on_engines(actors, lambda engine, _, own=own: setattr(engine, "_stops", own))
        ((cut,),) = generate(actors.generator, [request], Sampling())
        assert (cut.tokens, cut.truncated) == (whole.tokens[:3], False)
    on_engines(actors, lambda engine, _, own=stops(): setattr(engine, "_stops", own))  # noqa: B008


def test_the_arguments_that_are_checked_before_start_are_vllms(actors):
    def fields(*_):
        from vllm import EngineArgs

        return list(EngineArgs.__dataclass_fields__)

    assert sorted(vllm_arguments()) == sorted(on_engines(actors, fields)[0])


def test_g7_g8_a_refit_in_small_buckets_leaves_nothing_of_the_old_weights_not_even_in_the_cache(beside, model, spec):
    workers = beside(WorkerSpec(config(model(seed=1), precision="bfloat16")))
    engines, other = workers.generator.engines, oracle.load(model(seed=1), dtype=torch.bfloat16).float()
    generate(workers.generator, REQUESTS, Sampling())
    engines.call("start_refit")
    Refit(workers.policy, engines, spec, bucket_bytes=8192).send()
    engines.call("finish_refit", 7)

    def embedding(engine, _):
        own = engine.llm.llm_engine.model_executor.driver_worker.get_model()
        return own.lm_head.weight is own.model.embed_tokens.weight, own.lm_head.weight.detach()

    tied, halves = zip(*on_engines(workers, embedding), strict=True)
    assert all(tied) and torch.equal(torch.cat(halves)[:50], other.lm_head.weight)
    workers = beside(WorkerSpec(config(model(seed=2))))
    generate(workers.generator, REQUESTS, Sampling())
    workers.refit(8)
    assert error(workers.generator, model(seed=2)) < TOLERANCE
    assert generate(workers.generator, REQUESTS[1:], Sampling())[0][0].policy_version == 8


def test_g7_a_refit_with_a_part_of_a_fused_tensor_left_out_raises(beside, model):
    workers = beside(WorkerSpec(config(model())))
    engines, weights = workers.generator.engines, {n: p.data for n, p in oracle.load(model()).named_parameters()}
    late = {(name := "model.layers.1.self_attn.k_proj.weight"): weights.pop(name)}
    engines.call("start_refit")
    engines.call("load_weights", weights)
    with pytest.raises(RuntimeError, match=r"left out 1 tensors.*k_proj"):
        engines.call("finish_refit", 1)
    with pytest.raises(RuntimeError, match="middle of a refit"):
        generate(workers.generator, REQUESTS, Sampling())
    engines.call("load_weights", late)
    engines.call("finish_refit", 1)
    assert error(workers.generator, model()) < TOLERANCE


def layout_overrides(layout):
    _, settings = parse(layout)
    return [
        f"policy.{name}.{key}={value}" for name in settings if "_cfg" in name for key, value in settings[name].items()
    ]


@pytest.mark.parametrize(
    ("layout", "colocated", "extra"),
    [
        ("dtensor tp2", True, ["loss_fn.reference_policy_kl_penalty=0.01"]),
        ("dtensor cp2", False, ["policy.lora.enabled=true"]),
        ("megatron pp2", True, ["policy.lora.enabled=true", "checkpointing.save_period=1"]),
        ("megatron tp2 sp", False, []),
    ],
)
def test_grpo_keeps_vllm_on_the_policys_weights_as_they_move(beside, model, tmp_path, layout, colocated, extra):
    @contextmanager
    def start(shape, worker, *_):
        yield beside(worker, colocated)

    overrides = [*jobs.tiny_job(model(), tmp_path, 3), *jobs.FEW_TOKENS, *layout_overrides(layout), *extra]
    grpo.run(compose(GRPOJob, overrides), start)
    metrics = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["train/grad_norm"] > 0 for row in metrics] == [True] * 3
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 for row in metrics)
