"""The Megatron worker's experts, FP8, hybrid and self-check on a simulated GPU."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.cli.estimate.rank import full_microbatch
from nemo_rl.cli.estimate.stand_ins import install_stand_ins
from nemo_rl.nn.outputs import OutputSpec
from tests.cli.estimate.test_workers import check_waits_only_for_results, pytestmark, simulate  # noqa: F401

# ruff: noqa: F811 - the fixture is imported


@pytest.mark.parametrize("layout", ["megatron fp8", "megatron fp8 tp2 sp cp2 dp2 lora recompute"])
def test_fp8_runs_in_the_layers_and_adds_no_wait(simulate, layout):
    report = simulate(layout)
    check_waits_only_for_results(report)
    assert report.microbatch.moved["amax"] > 0 == simulate(layout.replace(" fp8", "")).microbatch.moved["amax"]


def replaying_pass(setup, meter):
    config = setup.worker.config
    install_stand_ins(config)
    worker = setup.worker.make()
    [(batch, microbatch)] = full_microbatch(config, worker.capabilities())
    batch = batch.with_tokens(experts=torch.zeros(len(batch.tokens), 2, 2, dtype=torch.int16))
    meter.take()
    worker.forward_backward([(batch, microbatch)], OutputSpec(), negative_log_likelihood)
    return meter.take()


@pytest.mark.parametrize("layout", ["megatron", "megatron ep2 tp2 sp cp2"])
def test_replay_and_counting_the_load_add_no_wait_in_a_layer(simulate, layout):
    keys = {"router_replay": {"enabled": True}}
    counts = simulate(layout, "small_moe", function=replaying_pass, **keys)
    assert counts.waits == {"synchronize": 2, "item": 1, "copy to cpu": 2}  # the outputs, and the load
    assert "gate_up_forward" in " ".join(counts.moved)


@pytest.mark.parametrize("layout", ["megatron tp2 sp cp2 grpo recompute"])
def test_a_hybrid_runs_the_fused_recurrences_and_its_waits_do_not_grow_with_its_layers(simulate, layout):
    shallow, deep = (simulate(layout, "small_delta", layers).accumulation for layers in (4, 6))
    assert deep.waits == shallow.waits and deep.waits["item"] == 1
    assert all(name in " ".join(deep.moved) for name in ("gated_delta_rule_bwd", "causal_conv1d_bwd"))


def without_self_check():
    from nemo_rl.compat.megatron_import import import_megatron

    import_megatron()
    return patch("nemo_rl.policy.megatron.self_check.check")


def start(setup, meter):
    install_stand_ins(setup.worker.config)
    worker = setup.worker.make()
    return meter.take().peak, meter.device.live, len(worker.model.mappings)


def test_the_self_check_adds_nothing_to_the_peak_of_the_start(simulate):
    checked, unchecked = (
        simulate("megatron ep8 lora", "Qwen/Qwen3-30B-A3B", layers=2, function=start, fault=fault)
        for fault in (nullcontext, without_self_check)
    )
    assert checked == unchecked
