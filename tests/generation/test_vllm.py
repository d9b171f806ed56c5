"""Real vLLM in Ray actors: one replica of two ranks. It is slow to start, so each test builds its policy beside it."""

import atexit
import json
import os
import shutil
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from nemo_rl.algorithms.distillation import DistillationJob
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.api import run_job
from nemo_rl.client.pool import WorkerPool
from nemo_rl.compat.vllm_startup import engine_argument_names
from nemo_rl.config.compose import compose
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.weight_sync.sync import WeightSync
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.pretrained import load_config
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from tests.support import jobs, local, oracle, tiny, vllm
from tests.support.engines import Asked, check_mixed_settings, generate, sampled, stops
from tests.support.layouts import parse
from tests.support.ranks import resident_bytes
from tests.support.training import TOLERANCE, config

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")]

# The first prompt is longer than a block, so the prefix cache holds some of it.
REQUESTS = [Asked(tiny.tokens(40, 0), 2, 3, seed=1), Asked(tiny.tokens(5, 1), 1, 3, seed=2)]


@pytest.fixture(scope="module")
def model(model_folder):
    return lambda seed=0: model_folder(head_dim=32, vocab_size=50, seed=seed)


@pytest.fixture(scope="module")
def spec(model, tmp_path_factory):
    """The model's own defaults for sampling would fail every comparison, if vLLM took any of them."""
    folder = shutil.copytree(model(), tmp_path_factory.mktemp("vllm") / "model")
    defaults = {"temperature": 0.1, "top_k": 2, "top_p": 0.3, "min_p": 0.5, "repetition_penalty": 5.0}
    defaults |= {"do_sample": True, "max_new_tokens": 1, "eos_token_id": list(range(50))}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    settings = GenerationConfig(**vllm.SETTINGS | {"vllm_cfg": {"enforce_eager": True, "tensor_parallel_size": 2}})
    return engine_spec(settings, False, str(folder), load_config(model()), "float32", stops(), 64)


@pytest.fixture(scope="module")
def actors(model, spec):
    shape, apart = ClusterLayout(False, (2,), (2,), replica_size=2), replace(spec, shares_gpus=False)
    with (
        patch.dict(os.environ, vllm.ENVIRONMENT),
        closing(WorkerPool(ClusterConfig(call_timeout_seconds=300), shape, print)) as pool,
    ):
        models = pool.start({"policy": WorkerSpec(config(model()))}, {"policy": apart})
        yield SimpleNamespace(policy=models["policy"], sampler=pool.generators["policy"].sampler)


@pytest.fixture
def beside(actors, spec):
    """Builds another policy in the same actors."""

    def build(worker, shares_gpus=False):
        policy, sampler = actors.policy, actors.sampler
        policy.role = replace(policy.role, make=worker.make)
        policy.build()
        policy.wait_until_built()
        sync = WeightSync(policy, sampler.engines, replace(spec, shares_gpus=shares_gpus), 0, print)
        return SimpleNamespace(policy=policy, sampler=sampler, sync=sync)

    return build


def on_engines(actors, function):
    engines = actors.sampler.engines
    return engines.gather({rank: engines.submit(rank, function) for rank in range(engines.size)}, "a test")


def error(generator, folder, **settings):
    sequences, masks, logprobs = sampled(generator, Sampling(**settings), REQUESTS)
    return oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks, **settings)))


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.5}, {}, {"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5, "top_p": 0.9}]
)
def test_logprobs_are_those_of_the_distribution_that_the_trainer_uses(actors, model, settings):
    assert error(actors.sampler, model(), **settings) < TOLERANCE


def test_each_request_of_a_batch_is_sampled_with_its_settings(actors, model):
    check_mixed_settings(actors.sampler, model())


def test_greedy_decoding_matches_transformers(actors, model):
    ((completion,),) = generate(actors.sampler, REQUESTS[1:], Sampling(0))
    expected = oracle.load(model()).generate(torch.tensor([REQUESTS[1].prompt]), do_sample=False, max_new_tokens=3)
    assert REQUESTS[1].prompt + completion.tokens == expected[0].tolist()


def test_samples_follow_from_their_seed_and_neighbouring_seeds_share_none(actors):
    requests = [Asked([5, 6], 2, 4, seed) for seed in (1, 2)]
    together = sampled(actors.sampler, Sampling(2.0), requests)[0]
    assert len(set(map(tuple, together))) == 4
    assert sampled(actors.sampler, Sampling(2.0), requests[1:])[0] == together[2:]


def test_a_stop_id_or_string_ends_a_completion(actors):
    request = Asked([5, 6], 1, 5, seed=4)
    ((whole,),) = generate(actors.sampler, [request], Sampling())
    assert whole.stop_reason == "length" and len(set(whole.tokens[:3])) == 3
    for new_stops in (stops(ids=[whole.tokens[2]]), stops(strings=[tiny.tokenizer().decode(whole.tokens[1:3])])):
        on_engines(actors, lambda engine, _, new_stops=new_stops: setattr(engine, "_stops", new_stops))
        ((cut,),) = generate(actors.sampler, [request], Sampling())
        assert (cut.tokens, cut.stop_reason) == (whole.tokens[:3], "stop_string" if new_stops.strings else "stop_token")
    on_engines(actors, lambda engine, _, new_stops=stops(): setattr(engine, "_stops", new_stops))  # noqa: B008


def test_a_request_joins_those_that_are_running_and_is_answered_before_them(actors):
    long, short = Asked([5, 6], 1, 18, seed=4), Asked([7, 6], 1, 2, seed=5)
    engines = actors.sampler.engines
    assert engines.call("generate", {-1: long.requests(Sampling(0))[0]}) == [{}, {}]
    second, last = (engines.call("generate", new)[0] for new in ({-2: short.requests(Sampling(0))[0]}, {}))
    assert (list(second), list(last)) == ([-2], [-1])
    assert second[-2].tokens.tolist() == generate(actors.sampler, [short], Sampling(0))[0][0].tokens


def test_the_arguments_that_are_checked_before_start_are_vllms(actors):
    def fields(*_):
        from vllm import EngineArgs

        return list(EngineArgs.__dataclass_fields__)

    assert sorted(engine_argument_names()) == sorted(on_engines(actors, fields)[0])


def test_vllm_schedules_and_caches_as_it_does_on_a_gpu(actors):
    def settings(engine, _):
        core = engine.llm.llm_engine.engine_core.engine_core
        scheduler, cache = core.vllm_config.scheduler_config, core.vllm_config.cache_config
        runs_ahead = type(core.scheduler).__name__ == "AsyncScheduler" and core.batch_queue is not None
        return scheduler.async_scheduling, runs_ahead, scheduler.enable_chunked_prefill, cache.enable_prefix_caching

    assert on_engines(actors, settings) == [(True,) * 4] * 2


@pytest.mark.parametrize("sleeps", [False, True])
def test_no_step_stays_scheduled_through_a_sleep_or_a_refit(actors, model, sleeps):
    weights = {name: parameter.data for name, parameter in oracle.load(model()).named_parameters()}
    generate(actors.sampler, REQUESTS[1:], Sampling())

    def queued_before_and_after(engine, _):
        queue = engine.llm.llm_engine.engine_core.engine_core.batch_queue
        before = len(queue)
        if sleeps:
            engine.sleep()
            after = len(queue)
            engine.start_refit()
        else:
            engine.start_refit()
            after = len(queue)
        engine.load_weights(weights)
        engine.finish_refit(1)
        return before, after

    assert on_engines(actors, queued_before_and_after) == [(1, 0)] * 2


def test_a_refit_waits_for_the_device_only_after_its_last_bucket(actors, model):
    weights = {name: parameter.data for name, parameter in oracle.load(model()).named_parameters()}

    def waits(engine, _):
        with patch.object(torch.accelerator, "synchronize") as synchronize:
            engine.start_refit()
            synchronize.reset_mock()
            for name, tensor in weights.items():
                engine.load_weights({name: tensor})
            between_buckets = synchronize.call_count
            engine.finish_refit(1)
            return between_buckets, synchronize.called

    assert on_engines(actors, waits) == [(0, True)] * 2


def test_a_refit_in_small_buckets_leaves_nothing_of_the_old_weights_not_even_in_the_cache(beside, model, spec):
    workers = beside(WorkerSpec(config(model(seed=1), precision="bfloat16")))
    engines, other = workers.sampler.engines, oracle.load(model(seed=1), dtype=torch.bfloat16).float()
    generate(workers.sampler, REQUESTS, Sampling())
    WeightSync(workers.policy, engines, replace(spec, shares_gpus=False), 0, print, 8192).to_generator(7)

    def embedding(engine, _):
        vllm_model = engine.llm.llm_engine.model_executor.driver_worker.get_model()
        return vllm_model.lm_head.weight is vllm_model.model.embed_tokens.weight, vllm_model.lm_head.weight.detach()

    tied, halves = zip(*on_engines(workers, embedding), strict=True)
    assert all(tied) and torch.equal(torch.cat(halves)[:50], other.lm_head.weight)
    workers = beside(WorkerSpec(config(model(seed=2))))
    generate(workers.sampler, REQUESTS, Sampling())
    workers.sync.to_generator(8)
    assert error(workers.sampler, model(seed=2)) < TOLERANCE
    assert generate(workers.sampler, REQUESTS[1:], Sampling())[0][0].versions[0] == 8


def test_a_refit_with_a_part_of_a_fused_tensor_left_out_raises(beside, model):
    workers = beside(WorkerSpec(config(model())))
    engines, weights = workers.sampler.engines, {n: p.data for n, p in oracle.load(model()).named_parameters()}
    late = {(name := "model.layers.1.self_attn.k_proj.weight"): weights.pop(name)}
    engines.call("start_refit")
    engines.call("load_weights", weights)
    with pytest.raises(RuntimeError, match=r"left out 1 tensors.*k_proj"):
        engines.call("finish_refit", 1)
    with pytest.raises(RuntimeError, match="middle of a refit"):
        generate(workers.sampler, REQUESTS, Sampling())
    engines._out_of_step = False  # all ranks have failed alike, so none waits for another
    engines.call("load_weights", late)
    engines.call("finish_refit", 1)
    assert error(workers.sampler, model()) < TOLERANCE


def layout_overrides(layout):
    _, settings = parse(layout)
    return [
        f"policy.{name}.{key}={json.dumps(value)}"
        for name in settings
        if "_cfg" in name
        for key, value in settings[name].items()
    ]


# A job must know that the two engines are one replica.
AS_THE_FIXTURE = "policy.generation={backend:vllm,vllm_cfg:{tensor_parallel_size:2}}"


class Beside(local.Runtime):
    """Gives a job the policy and the running vLLM of the fixture `beside`."""

    def __init__(self, beside, colocated):
        super().__init__()
        self.beside, self.colocated = beside, colocated

    def start_model(self, name, spec, build=True):
        if name != "policy":
            return super().start_model(name, spec)
        self.workers = self.beside(spec, self.colocated)
        return local.Lasting(self.workers.policy)

    def start_engines(self, name, spec):
        return local.Lasting(self.workers.sampler.engines)

    def connect_weight_sync(self, *_):
        return self.workers.sync


def check_grpo(beside, model, tmp_path, layout, colocated, extra):
    overrides = [
        *jobs.tiny_job(model(), tmp_path, 3),
        *jobs.FEW_TOKENS,
        AS_THE_FIXTURE,
        *layout_overrides(layout),
        *extra,
    ]
    with Beside(beside, colocated).installed():
        run_job(compose(GRPOJob, overrides))
    metrics = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["train/grad_norm"] > 0 for row in metrics] == [True] * 3
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 for row in metrics)


@pytest.mark.parametrize(
    ("layout", "colocated", "extra"),
    [("dtensor tp2", True, ["loss_fn.reference_policy_kl_penalty=0.01"]), ("megatron tp2 sp", False, [])],
)
def test_grpo_keeps_vllm_on_the_policys_weights_as_they_move(beside, model, tmp_path, layout, colocated, extra):
    check_grpo(beside, model, tmp_path, layout, colocated, extra)


def test_a_teacher_leaves_the_gpus_while_a_colocated_vllm_samples(beside, model, tmp_path):
    class Watching(Beside):
        def connect_weight_sync(self, *_):
            sync, teacher = self.workers.sync, self.models["teacher"].worker
            send = sync.to_generator
            sync.to_generator = lambda version: held.append(resident_bytes(teacher)[0]) or send(version)
            return sync

    held, overrides = [], [f"{role}.model_name={model()}" for role in ("policy", "teacher")]
    overrides += ["distillation={max_num_steps:2,num_prompts_per_step:2,val_period:0}", *jobs.FEW_TOKENS[1:3]]
    overrides += [f"logger.log_dir={tmp_path / 'run'}", "cluster.gpus_per_node=0", AS_THE_FIXTURE]
    with Watching(beside, colocated=True).installed():
        run_job(compose(DistillationJob, overrides))
    first, second = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert held == [0, 0] and abs(first["train/loss"]) < 1e-6 and second["train/token_mult_prob_error"] < 1.001


class TestWithAnAdapter:
    """These come last, because they start other engines in the same actors."""

    @pytest.fixture(scope="class", autouse=True)
    def engines_with_lora(self, actors, spec):
        name, precision, settings = (spec.make.keywords[key] for key in ("model_name", "precision", "config"))
        arguments = settings, False, name, load_config(name), precision, stops(), 64
        engines = actors.sampler.engines
        # The first engine must live on, because its end would destroy the process groups that the second takes over.
        on_engines(actors, lambda engine, _: atexit.register(id, engine))
        engines.role = replace(engines.role, make=engine_spec(*arguments, adapter=LoRAConfig(enabled=True)).make)
        engines.build()
        engines.wait_until_built()

    @pytest.mark.parametrize(
        ("layout", "colocated", "extra"),
        [("dtensor cp2", False, []), ("megatron pp2", True, ["checkpointing.save_period=1"])],
    )
    def test_grpo_keeps_vllm_on_the_policys_adapter(self, beside, model, tmp_path, layout, colocated, extra):
        check_grpo(beside, model, tmp_path, layout, colocated, ["policy.lora.enabled=true", *extra])
