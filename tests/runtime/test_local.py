"""The local runtime: real workers and engines in this process."""

import asyncio
import gc
import os
import sys
import threading
import weakref
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.errors import OutOfMemory, UserError
from nemo_rl.generation.backends import EngineSpec, engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Request
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.weight_sync.sync import connect_weight_sync
from nemo_rl.nn import pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.start import has_cluster, open_runtime, plan_cluster
from tests.support import jobs, vllm
from tests.support.engines import stops
from tests.support.refit import Recorder
from tests.support.training import config

LOCAL = ClusterConfig(runtime="local", gpus_per_node=0)
MEGATRON = {"megatron_cfg": {"enabled": True}}
LORA = {"lora": {"enabled": True}}
PROMPT = [5, 6, 7]


def local_runtime():
    return open_runtime(LOCAL, plan_cluster(LOCAL, generation=GenerationConfig()))


def factory(make):
    return SimpleNamespace(make=make, memory_advice="Lower the budget.")


def start(runtime, name, folder, generation=None, **settings):
    """Start a model and its engine, in the order that a job does."""
    policy_config = config(folder, optimizer={"kwargs": {"lr": 0.02}}, **settings)
    spec = engine_spec(
        generation or GenerationConfig(),
        False,
        folder,
        pretrained.load_config(folder),
        "float32",
        stops(),
        64,
        has_policy=True,
        adapter=policy_config.lora,
    )
    engines = runtime.start_engines(name, spec)
    if spec.shares_gpus:
        engines.call("sleep")
    ranks = runtime.start_model(name, WorkerSpec(policy_config))
    ranks.wait_until_built()
    sync = connect_weight_sync(ranks, engines, spec, 0, print)
    return SimpleNamespace(policy=Policy(ranks, policy_config), ranks=ranks, engines=engines, sync=sync)


def as_batch(completion):
    return Batch.from_sequences([PROMPT + completion], [[False] * len(PROMPT) + [True] * len(completion)])


def train(model, token):
    batch = with_weights(as_batch([token] * 3), "token_mean")
    model.policy.forward_backward(batch, Sampling(), negative_log_likelihood)
    assert model.policy.step().grad_norm > 0


def check_engine_follows_training(model, version):
    train(model, token=10 + version)
    model.sync.to_generator(version)
    with closing(Sampler(model.engines)) as sampler:
        completion = asyncio.run(sampler.sample(Request(np.array(PROMPT, np.int32), Sampling(), 3, seed=version)))
    if model.sync.shares_gpus:
        model.sync.to_policy()
    expected = model.policy.logprobs(as_batch(completion.tokens.tolist()), Sampling())
    np.testing.assert_allclose(completion.logprobs, expected.numpy(), atol=1e-4)
    assert set(completion.versions) == {version}


def run_in_new_process(function, *arguments, **variables):
    """Call a function of this file where no test has made a process group, and where Ray cannot be imported."""
    code = (
        "import sys; sys.modules['ray'] = None\n"
        "from nemo_rl.compat.hidden_imports import hide_unneeded; hide_unneeded()\n"
        f"from tests.runtime.test_local import {function.__name__} as function; function(*sys.argv[1:])"
    )
    jobs.run(list(arguments), [sys.executable, "-c", code], **{"PYTHONPATH": str(jobs.ROOT), **variables})


def test_several_models_each_keep_their_engine_on_their_weights(model_folder):
    pytest.importorskip("megatron")
    with local_runtime() as runtime:
        kinds = {"policy": {}, "critic": MEGATRON, "adapter": LORA, "Megatron adapter": MEGATRON | LORA}
        models = [start(runtime, name, model_folder(), **settings) for name, settings in kinds.items()]
        for version in (1, 2):
            for model in models:
                check_engine_follows_training(model, version)


def test_an_engine_that_keeps_tensors_gets_copies_in_the_stored_form_and_shares_the_device(model_folder):
    class SleepingRecorder(Recorder):
        def start_refit(self):
            return True

        def finish_refit(self, version):
            pass

        def sleep(self):
            pass

    folder = model_folder("qwen3_moe")
    model_config = pretrained.load_config(folder)
    spec = EngineSpec(SleepingRecorder, "", shares_gpus=True, stored_as=model_config)
    with local_runtime() as runtime:
        ranks = runtime.start_model("policy", WorkerSpec(config(folder)))
        engines = runtime.start_engines("policy", spec)
        [weights] = ranks.apply(lambda worker: {name: tensor.clone() for name, tensor in worker.weights()})
        sync = connect_weight_sync(ranks, engines, spec, 0, print)
        sync.to_generator(1)  # which ends by emptying the worker's tensors
        expected = dict(pretrained.as_stored(model_config)(weights.items()))
        torch.testing.assert_close(engines.worker.weights, expected, rtol=0, atol=0)
        sync.to_policy()
        torch.testing.assert_close(dict(ranks.worker.weights()), weights, rtol=0, atol=0)

        with pytest.raises(UserError, match=r"has a vLLM engine already.*cluster.runtime=ray"):
            runtime.start_engines("critic", spec)
        runtime.start_engines("critic", replace(spec, shares_gpus=False))
        engines.close()
        runtime.start_engines("critic", spec)


def test_a_worker_runs_in_the_calling_thread_whatever_the_callers_grad_mode():
    with local_runtime() as runtime, torch.inference_mode():
        group = runtime.start_model("policy", factory(dict))
        assert group.apply(lambda _: (threading.get_ident(), torch.is_grad_enabled())) == [
            (threading.get_ident(), True)
        ]


def test_a_failed_start_is_raised_by_the_wait_and_leaves_the_runtime_usable():
    with local_runtime() as runtime:
        broken = runtime.start_model("critic", factory(lambda: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            broken.wait_until_built()
        group = runtime.start_model("critic", factory(list))
        assert group.call("copy") == [[]]
    group.close()
    with pytest.raises(RuntimeError, match="the critic is closed"):
        group.call("copy")


def test_running_out_of_memory_gives_the_advice_and_frees_the_failed_calls_tensors():
    activations = []

    def forward(worker):
        tensor = torch.ones(1)
        activations.append(weakref.ref(tensor))
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    with local_runtime() as runtime:
        group = runtime.start_model("critic", factory(dict))
        with pytest.raises(OutOfMemory, match=r"critic ran out of memory in forward .*2.00 GiB.* Lower the") as raised:
            group.apply(forward)
        assert raised.value.__cause__ and activations[0]() is None


def test_closing_frees_a_model_even_if_an_import_has_frozen_it():
    def make():
        model = torch.nn.Linear(2, 2)
        model.cycle = [model]
        return model

    with local_runtime() as runtime:
        group = runtime.start_model("policy", factory(make))
        [model] = group.apply(weakref.ref)
        gc.freeze()
    assert model() is None


def test_the_callers_environment_and_random_stream_are_restored_when_the_last_runtime_closes(monkeypatch):
    def make():
        os.environ["SET_BY_A_WORKER"] = "1"
        torch.manual_seed(0)
        return {}

    monkeypatch.setenv("WORLD_SIZE", "8")  # as under torchrun
    monkeypatch.setenv("SET_BY_THE_CALLER", "before")
    variables = dict(os.environ)
    random_state = torch.get_rng_state()
    with local_runtime():
        with local_runtime() as inner:
            inner.start_model("policy", factory(make)).wait_until_built()
        assert os.environ["WORLD_SIZE"] == "1" and dist.get_world_size() == 1
        os.environ["SET_BY_THE_CALLER"] = "meanwhile"
    assert dict(os.environ) == variables | {"SET_BY_THE_CALLER": "meanwhile"}
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_local_run_ignores_ray_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert not has_cluster(LOCAL)


def test_a_callers_process_group_of_several_ranks_is_refused(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with pytest.raises(UserError, match=r"process group of 2.*cluster.runtime=ray"), local_runtime():
        pass


def open_again_and_again(folder):
    sharded = {"dtensor_cfg": {"cpu_offload": True}}  # which makes even a lone rank use FSDP
    for settings in (sharded, MEGATRON, sharded, MEGATRON):
        with local_runtime() as runtime:
            model = start(runtime, "policy", folder, **settings)
            check_engine_follows_training(model, 1)
            [parameter] = model.engines.apply(lambda engine: weakref.ref(next(engine.model.parameters())))
            [worker] = model.ranks.apply(weakref.ref)
        assert not dist.is_initialized()
        assert worker() is None and parameter() is None


@pytest.mark.slow
def test_it_opens_again_and_again_without_ray_and_leaves_no_process_group(model_folder):
    pytest.importorskip("megatron")
    run_in_new_process(open_again_and_again, model_folder())


def train_beside_vllm(folder):
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # or vLLM would be imported again, to inspect the model
    for settings in ({}, MEGATRON | LORA):
        with local_runtime() as runtime:
            model = start(runtime, "policy", folder, GenerationConfig(**vllm.SETTINGS), **settings)
            check_engine_follows_training(model, 1)
            check_engine_follows_training(model, 2)
            [served] = model.engines.apply(lambda engine: engine.llm.apply_model(weakref.ref)[0])
            model.engines.close()
            assert served() is None
            train(model, token=9)  # the policy's process group has outlived vLLM
        assert not dist.is_initialized()


@pytest.mark.slow
def test_vllm_runs_beside_either_worker_and_starts_again(model_folder):
    pytest.importorskip("megatron")
    if not find_spec("vllm"):
        pytest.skip("needs the vllm extra")
    run_in_new_process(
        train_beside_vllm, model_folder(head_dim=32, vocab_size=50), CUDA_VISIBLE_DEVICES="", **vllm.ENVIRONMENT
    )
