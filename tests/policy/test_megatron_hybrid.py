"""Qwen3.5 on the Megatron worker."""

import pytest
import torch

from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny, towers
from tests.support.layouts import parse
from tests.support.ranks import master_weights, save, streamed_weights
from tests.support.training import TOLERANCE, Case, check_bfloat16, config

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 64}


@pytest.fixture
def start(processes):
    def build(layout, folder, per_rank=None, **settings):
        size, settings = parse(layout, per_rank, **settings)
        settings = config(folder, **settings)
        return processes(size).build(settings), settings

    return build


@pytest.mark.parametrize(
    "layout",
    [
        "megatron",
        "megatron tp2",
        pytest.param("megatron tp2 sp pp2 cp2 recompute", marks=pytest.mark.slow),
        pytest.param("megatron cp4 dynamic", marks=pytest.mark.slow),
    ],
)
def test_nested_prefixes_and_one_token_segments_match_the_oracle(start, model_folder, layout):
    folder = model_folder("qwen3_5_text")
    plan = Case.of(folder, *tiny.nested()).check(*start(layout, folder, 8 if "cp4" in layout else 30))
    assert any(any(microbatch.shared) for microbatch in plan.microbatches)


def test_a_part_of_each_head_is_rotated_under_yarn_too(start, tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_5_text", rope_parameters=YARN | {"partial_rotary_factor": 0.5})
    Case.of(folder, *tiny.nested()).check(*start("megatron", folder))


def test_a_checkpoint_with_a_tower_has_the_names_and_fingerprint_of_the_dtensor_worker(start, tmp_path):
    folder, found = towers.save_model(tmp_path, "qwen3_5"), []
    for layout in ("dtensor", "megatron pp2"):
        workers, settings = start(layout, folder)
        found.append((workers.call("capabilities")[0].starting_weights, workers.apply(streamed_weights)[0]))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1], rtol=0, atol=0)
    Case.of(folder, *tiny.nested()).check(workers, settings)


@pytest.mark.slow
def test_bfloat16_is_as_close_as_the_oracles_own(processes, model_folder):
    size, settings = parse("megatron tp2 sp")
    check_bfloat16(processes(size), model_folder("qwen3_5_text", initializer_range=0.05), "cpu", **settings)


@pytest.mark.slow
def test_either_worker_resumes_the_others_checkpoint(start, model_folder, tmp_path):
    folder, adam = model_folder("qwen3_5_text"), {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
    model, case = oracle.load(folder), Case.of(folder, *tiny.nested(), spread=0)

    def train(layouts):
        for step, layout in enumerate(layouts):
            if layout:
                workers, settings = start(layout, folder, optimizer={"kwargs": adam})
                policy = Policy(workers, settings)
            if layout and step:
                policy.load(tmp_path / f"{layouts[0]} {step}", step, 0)
            case.train(policy)
            policy.step()
            save(policy, tmp_path / f"{layouts[0]} {step + 1}")
        weights = workers.apply(master_weights)[0]
        return {name: weights[name] - before for name, before in model.named_parameters()}

    resumed = train(["megatron tp2", "dtensor", "megatron tp2 pp2"])
    assert oracle.gradient_error(resumed, train(["dtensor", None, None])) < TOLERANCE
