"""A lone rank and its engine keep one set of weights."""

import os
import signal

import pytest
import torch

import nemo_rl
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.generation.weight_sync.shared import Layout
from tests.support import jobs, tiny
from tests.support.adapters import _specs
from tests.support.ranks import master_weights

PROMPTS = [tiny.tokens(6, 0), tiny.tokens(3, 1)]


def connect(folder, runtime="local", **policy):
    keys = {"model_name": folder, "optimizer.kwargs.lr": 0.02, **policy}
    return nemo_rl.connect({"cluster.runtime": runtime} | {f"policy.{key}": value for key, value in keys.items()})


def sample_and_train(policy):
    """Returns the largest gap between the engine's and the trainer's logprobs, and how far the step moved those."""
    groups = policy.sample(PROMPTS, n=2, max_new_tokens=5)
    pairs = [(prompt, sample) for prompt, group in zip(PROMPTS, groups, strict=True) for sample in group]
    masks = [[0] * len(prompt) + [1] * len(sample.tokens) for prompt, sample in pairs]
    batch = nemo_rl.Batch.from_sequences([prompt + sample.tokens for prompt, sample in pairs], masks)
    sampled = torch.tensor([logprob for _, sample in pairs for logprob in sample.logprobs])
    trained = policy.forward_backward(batch, lambda logprobs, batch: -logprobs).outputs["logprobs"]
    policy.optim_step()
    return (sampled - trained).abs().max().item(), (policy.forward(batch)["logprobs"] - trained).abs().max().item()


def engines_of(policy):
    return policy._pool.generators[policy.name].sampler.engines


def addresses(model):
    return {parameter.data_ptr() for parameter in model.parameters()}


@pytest.mark.parametrize(
    ("family", "settings", "are_the_same_tensors"),
    [
        ("llama", {}, True),
        ("deepseek_v3", {}, True),  # with a buffer
        ("qwen3", {"lora.enabled": True}, True),
        ("llama", {"precision": "bfloat16"}, False),
        ("llama", {"precision": "bfloat16", "lora.enabled": True}, True),  # the frozen base is in bfloat16
        ("llama", {"megatron_cfg.enabled": True}, False),
    ],
)
def test_the_engine_follows_training_and_loading(model_folder, tmp_path, family, settings, are_the_same_tensors):
    tolerance = 0.15 if "precision" in settings else 1e-4
    with connect(model_folder(family), **settings) as session:
        policy = session.policy
        policy.save(tmp_path / "start")
        first = policy.sample(PROMPTS, max_new_tokens=5, seed=0)
        for _ in range(2):
            gap, movement = sample_and_train(policy)
            assert gap < tolerance and movement > 0.5
        policy.load(tmp_path / "start")
        assert policy.sample(PROMPTS, max_new_tokens=5, seed=0) == first

        (engines,) = engines_of(policy).apply(lambda engine: addresses(engine.model))
        (workers,) = policy.driver.workers.apply(lambda worker: {w.data_ptr() for w in worker._weight_tensors()})
        assert (engines <= workers) == are_the_same_tensors


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "olmo_hybrid"])  # two keep some parameters in float32
def test_in_bfloat16_a_refit_leaves_the_master_weights_as_they_are(model_folder, family):
    with connect(model_folder(family), precision="bfloat16") as session:
        workers = session.policy.driver.workers
        before = {name: weight.clone() for name, weight in workers.apply(master_weights)[0].items()}
        session.policy.sample(PROMPTS, max_new_tokens=1)
        torch.testing.assert_close(workers.apply(master_weights)[0], before, rtol=0, atol=0)


def test_offloading_for_another_models_engine_leaves_the_shared_weights(model_folder):
    with connect(model_folder()) as session:
        policy = session.policy
        first = policy.sample(PROMPTS, max_new_tokens=5, seed=0)
        policy.driver.workers.call("offload", False)
        (weights,) = engines_of(policy).apply(lambda engine: list(engine.model.parameters()))
        assert min(weight.untyped_storage().nbytes() for weight in weights) > 0
        assert policy.sample(PROMPTS, max_new_tokens=5, seed=0) == first


def test_in_bfloat16_a_pass_computes_with_the_engines_tensors(model_folder):
    def addresses_in_a_pass(worker):
        with worker.packed_model.in_precision():
            return addresses(worker.packed_model)

    with connect(model_folder(), precision="bfloat16") as session:
        policy = session.policy
        policy.sample(PROMPTS, max_new_tokens=1)
        in_engine = engines_of(policy).apply(lambda engine: addresses(engine.model))
        assert policy.driver.workers.apply(addresses_in_a_pass) == in_engine


@pytest.mark.parametrize(("overrides", "may_share"), [([], True), (["recipe=async"], False)])
def test_an_engine_that_generates_during_training_keeps_its_own_weights(model_folder, tmp_path, overrides, may_share):
    _, engine_spec = _specs(compose(GRPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 1), *overrides], None))
    assert engine_spec.may_share_weights == may_share


def test_a_layout_keeps_joined_tensors_joined_and_aligns_the_others():
    first, second = torch.zeros(5, 3).split([2, 3])
    layout = Layout.of({"second": second, "other": torch.zeros(3, dtype=torch.bfloat16), "first": first})
    starts = {name: place[0] for name, place in layout.places.items()}
    assert starts["second"] - starts["first"] == first.nbytes
    assert {starts["first"], starts["other"]} == {0, 256}


@pytest.mark.slow
def test_on_ray_two_processes_share_memory_that_outlives_a_lost_engine(model_folder):
    with connect(model_folder("qwen3"), "ray") as session:
        policy = session.policy
        places = []
        for _ in range(2):
            for _ in range(2):
                gap, movement = sample_and_train(policy)
                assert gap < 1e-4 and movement > 0.5
            # No refit has followed the last step.
            in_engine = engines_of(policy).apply(lambda engine: engine.model.lm_head.weight.tolist())
            assert in_engine == policy.driver.workers.apply(lambda w: w.packed_model.model.lm_head.weight.tolist())
            assert engines_of(policy).apply(lambda engine: type(engine._decoder).__name__) == ["PagedDecoder"]
            os.kill(*engines_of(policy).apply(lambda _: os.getpid()), signal.SIGKILL)
            places += policy.driver.workers.apply(lambda worker: worker._weight_tensors()[0].data_ptr())
        assert places[0] == places[1]  # the second engine has mapped the first one's buffer
