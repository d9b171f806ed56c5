"""Refits while requests are unfinished: in each engine, and through the sampler."""

import asyncio
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.errors import WorkerLost
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from tests.support import adapters, in_flight, jobs, oracle, vllm_jobs
from tests.support.adapters import base_weights
from tests.support.engines import Asked, refit, stops

MODES = ["keep", "recompute"]
NEVER = replace(stops(), ids=frozenset())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_5_text", "qwen3_moe"])
def test_the_transformers_engine_goes_on_under_new_weights(model_folder, architecture, mode):
    folders, routes = [model_folder(architecture, seed=seed) for seed in (0, 1)], architecture == "qwen3_moe"
    engine = TransformersEngine(folders[0], "float32", NEVER, 3, routes, mode)
    models = [oracle.load(folder) for folder in folders]
    finished = in_flight.check(engine, lambda: refit(engine, base_weights(folders[1]), 1), models, mode)
    if routes:
        layers = oracle.load(folders[0])(torch.tensor([in_flight.PROMPT]), output_router_logits=True).router_logits
        chosen = torch.stack(layers, 1).topk(2).indices.numpy()
        assert np.array_equal(np.sort(finished[0].experts[: len(chosen)]), np.sort(chosen))


def _update_vllm(folders, mode):
    engine = vllm_jobs.start(folders[0], with_experts=True, in_flight=mode)
    engine._stops = NEVER

    def send():
        worker = SimpleNamespace(weights=base_weights(folders[1]).items)
        vllm_jobs.refit(engine, worker, pretrained.load_config(folders[1]), sleeps=False)

    in_flight.check(engine, send, [oracle.load(folder) for folder in folders], mode)


def _update_vllms_adapter(folder, mode):
    adapter = LoRAConfig(enabled=True, dim=4, alpha=12)
    engine = vllm_jobs.start(folder, with_experts=True, in_flight=mode, has_policy=True, adapter=adapter)
    engine._stops = NEVER
    factors, sent_base = [adapters.random_factors(folder, adapter, seed) for seed in (0, 1)], []

    def send(version):
        worker = SimpleNamespace(weights=(factors[version] | base_weights(folder)).items)
        sent_base.append(vllm_jobs.refit(engine, worker, pretrained.load_config(folder), version, sleeps=False))

    send(0)
    models = [adapters.adapted_model(folder, adapter, version) for version in factors]
    in_flight.check(engine, lambda: send(1), models, mode)
    assert sent_base == [True, False]


@pytest.mark.slow
def test_vllm_goes_on_under_new_weights(in_vllm, model_folder, tmp_path):
    folders = [model_folder("qwen3_moe", seed=seed, head_dim=32, moe_intermediate_size=32) for seed in (0, 1)]
    for mode in MODES:
        in_vllm(_update_vllm, folders, mode)
    in_vllm(_update_vllms_adapter, folders[0], "keep")
    overrides = [*jobs.tiny_job(folders[0], tmp_path, 4), *jobs.FEW_TOKENS, "policy.generation.max_new_tokens=12"]
    in_vllm(vllm_jobs.grpo, [*overrides, "recipe=async", "policy.optimizer.kwargs.lr=1e-7"])
    metrics = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    assert max(row["train/trajectory_age_max"] for row in metrics) in (1, 2)
    assert [row["train/grad_norm"] > 0 and row["train/token_mult_prob_error"] < 1.001 for row in metrics] == [True] * 4


class Gated:
    """One real engine. Its first call waits until a refit has been asked for, and may then fail."""

    size = 1

    def __init__(self, folder, mode, error=None):
        self.folder, self.mode, self.error, self.called = folder, mode, error, threading.Event()
        self.replace()

    def replace(self, lost=None):
        self.engine = TransformersEngine(self.folder, "float32", NEVER, 64, False, self.mode)
        return [0]

    def call_ranks(self, ranks, method, argument):
        if not self.called.is_set():
            self.called.set()
            while self.waits():
                threading.Event().wait(0.01)
            if self.error:
                raise self.error
        return [getattr(self.engine, method)(argument)]

    def send(self):
        refit(self.engine, base_weights(self.folder), 1)


@contextmanager
def under_way(engines):
    """A sampler with a long request in its first call, and a second request that waits for the next."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def submit(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    try:
        with closing(Sampler(engines, recover=engines.replace, in_flight=engines.mode)) as sampler:
            engines.waits, (first, second) = lambda: not sampler._is_paused, Asked([5], 2, 30, 0).requests(Sampling())
            submit(sampler.allow_recovery(False)).result(60)
            futures = [submit(sampler.sample(first))]
            engines.called.wait(60)
            futures.append(submit(sampler.sample(second)))
            yield sampler, lambda: [sorted(set(future.result(60).versions.tolist())) for future in futures]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.mark.parametrize(("mode", "first"), [(None, [0]), ("keep", [0, 1])])
def test_a_refit_waits_for_running_requests_unless_it_is_in_flight(model_folder, mode, first):
    with under_way(engines := Gated(model_folder(), mode)) as (sampler, versions):
        sampler.refit(engines.send)
        assert versions() == [first, [1]]


@pytest.mark.parametrize("lost_before", [True, False])
def test_requests_are_sampled_again_if_the_engine_is_lost_around_a_refit(model_folder, lost_before):
    engines = Gated(model_folder(), "keep", WorkerLost("It died.", "generator", 0) if lost_before else None)
    with under_way(engines) as (sampler, versions):
        sampler.refit(engines.send if lost_before else lambda: engines.replace() + (engines.send() or []))
        assert versions() == [[1], [1]]


def test_a_refit_raises_the_error_that_an_engine_had_meanwhile(model_folder):
    engines = Gated(model_folder(), None, KeyError("cause"))
    with under_way(engines) as (sampler, _), pytest.raises(KeyError, match="cause"):
        sampler.refit(engines.send)
