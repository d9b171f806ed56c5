"""The Megatron worker's experts, FP8, hybrid and self-check on a simulated GPU."""

from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.cli.estimate.rank import full_microbatch
from nemo_rl.cli.estimate.stand_ins import install_stand_ins
from nemo_rl.nn import attention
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


@pytest.mark.parametrize(("layout", "exchanges"), [("megatron", 0), ("megatron ep2 tp2 sp cp2", 2)])
def test_replay_and_counting_the_load_add_no_wait_in_a_layer(simulate, layout, exchanges):
    keys = {"router_replay": {"enabled": True}}
    counts = simulate(layout, "small_moe", function=replaying_pass, **keys)
    assert counts.waits == Counter({"synchronize": exchanges, "item": 1, "copy to cpu": 2})  # the outputs, and the load
    assert "gate_up_forward" in " ".join(counts.moved)


@pytest.mark.parametrize("layout", ["megatron tp2 sp cp2 grpo recompute"])
def test_a_hybrid_runs_the_fused_recurrences_and_its_waits_do_not_grow_with_its_layers(simulate, layout):
    shallow, deep = (simulate(layout, "small_delta", layers).accumulation for layers in (4, 6))
    assert deep.waits == shallow.waits and deep.waits["item"] == 1
    assert all(name in " ".join(deep.moved) for name in ("gated_delta_rule_bwd", "causal_conv1d_bwd"))


def only_flash_in_bfloat16():
    def checked(query, *args, original=attention.sdpa_attention, **kwargs):
        assert query.dtype == torch.float32
        return original(query, *args, **kwargs)

    return patch.object(attention, "sdpa_attention", checked)


@pytest.mark.parametrize(
    ("model", "layout", "kernel"),
    [
        ("small_latent", "megatron tp2 sp etp1 ep4 cp2 grpo", "rope"),
        ("small_nemotron", "megatron ep2 lora recompute", "chunk_bwd_kernel_dqkwg"),
        ("small_sinks", "megatron etp2 ep2", "rope"),
    ],
)
def test_a_large_family_runs_fused_attention_and_waits_once_for_each_layer_of_experts(simulate, model, layout, kernel):
    report = simulate(
        layout,
        model,
        fault=only_flash_in_bfloat16,
        lora={"enabled": "lora" in layout, "adapt_experts": "lora" in layout},
    )
    waits = report.microbatch.waits.copy()
    del waits["copy to cuda"]  # flash-linear-attention's, which the hybrid's test bounds
    assert waits == {"synchronize": 1 if model == "small_latent" else 2, "item": 1, "copy to cpu": 2}
    assert kernel in " ".join(report.microbatch.moved)


@pytest.mark.parametrize("layout", ["megatron pp2 vp2 dp4 last", "megatron pp2 tp2 sp dp2"])
def test_overlaps_and_pipeline_transfers_make_the_host_wait_for_nothing(simulate, layout):
    report = simulate(layout, layers=4)
    outputs = 4 if "last" in layout else 0  # one copy for each microbatch
    assert report.accumulation.waits == Counter({"item": 1, "copy to cpu": outputs})
    assert report.step.waits == {"item": 1}
    reductions = [
        sum(count for name, count in phase.collectives.items() if "reduce_scatter_tensor" in name)
        for phase in (report.accumulation, report.step)
    ]
    assert reductions[0] > 0 == reductions[1]


def test_the_optimizer_in_host_memory_takes_none_of_the_gpus(simulate):
    on_gpu, on_host = (
        simulate("megatron dp2", megatron_cfg={"enabled": True, "optimizer_cpu_offload": offload})
        for offload in (False, True)
    )
    assert on_host.optimizer == 0 < on_gpu.optimizer <= on_host.host
    assert on_host.weights < on_gpu.weights and on_host.microbatch.waits == on_gpu.microbatch.waits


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
