"""Both workers on a simulated GPU, in bfloat16."""

import sys
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from nemo_rl.cli.estimate.gpus import GPUS, Gpu
from nemo_rl.cli.estimate.processes import Setup
from nemo_rl.cli.estimate.rank import run_rank
from nemo_rl.cli.estimate.stand_ins import install_stand_ins
from nemo_rl.nn import flash
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.local import LocalGroup
from tests.support import towers
from tests.support.combinations import each_once
from tests.support.layouts import parse
from tests.support.shapes import config_folder
from tests.support.simulation import on_simulated_gpu
from tests.support.training import PADDED, dynamic

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build of torch"),
]
H100 = GPUS["h100"]


@pytest.fixture(scope="module")
def simulate(simulator, tmp_path_factory):
    def run(layout, model="small", layers=None, fault=nullcontext, function=run_rank, gpu=H100, outputs=None, **keys):
        changes = {"num_hidden_layers": layers} if layers else {}
        ranks, settings = parse(layout, model_name=config_folder(tmp_path_factory.mktemp("model"), model, **changes))
        config = PolicyConfig(**settings | {"lora": {"enabled": "lora" in layout}} | keys)
        worker, rank = WorkerSpec(config, with_reference=True), ranks - 1 if "last" in layout else 0
        setup = Setup(worker, gpu, ranks, rank, outputs or OutputSpec(), "grpo" in layout, refits=True, offloads=True)
        return simulator.submit(on_simulated_gpu, function, setup, fault).result()

    return run


def check_waits_only_for_results(report):
    """The loss, and the outputs of each microbatch; and in a step, the gradient's norm."""
    assert report.microbatch.waits == {"item": 1, "copy to cpu": 1}
    assert report.accumulation.waits == {"item": 1, "copy to cpu": 2}
    assert report.step.waits == {"item": 1}


BOTH = ["lora grpo", "dp64", "tp2 dp4 lora recompute", "tp2 sp cp2 dp16 grpo", "cp8 dynamic recompute"]


@pytest.mark.parametrize(
    "layout", [*(f"{worker} {layout}" for worker in ("dtensor", "megatron") for layout in BOTH), "dtensor dp8 fp8"]
)
def test_a_pass_runs_the_fused_kernels_and_waits_only_for_its_results(simulate, layout):
    report = simulate(layout)
    check_waits_only_for_results(report)
    launched = " ".join(report.accumulation.moved)
    assert all(name in launched for name in ("rms_norm_backward", "rope", "swiglu", "log_softmax_backward"))
    assert report.fallback is None and report.gradients > 0 and report.optimizer > 0


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(top_k=20, top_p=0.9)])
@pytest.mark.parametrize("layout", ["dtensor", "megatron tp2 dp4"])
def test_entropy_and_cuts_add_no_wait(simulate, layout, sampling):
    report = simulate(layout, outputs=OutputSpec(sampling, ("logprobs", "entropy")))
    assert report.microbatch.waits == {"item": 1, "copy to cpu": 2}


@pytest.mark.parametrize(
    ("layout", "keys"),
    each_once(["dtensor", "megatron dp8"], [PADDED, dynamic(2048), {"fused_kernels": False}, {"precision": "float32"}]),
)
def test_other_modes_run_too(simulate, layout, keys):
    report = simulate(layout, **keys)
    check_waits_only_for_results(report)
    assert ("_log_softmax_forward" in report.microbatch.moved) == ("fused_kernels" not in keys)


@pytest.mark.parametrize("layout", ["megatron pp2 dp4", "megatron pp2 tp2 sp dp16 last lora recompute"])
def test_a_pipeline_stage_sends_and_receives_once_a_microbatch_and_never_waits_in_a_layer(simulate, layout):
    shallow, deep = (simulate(layout, layers=layers).accumulation for layers in (2, 6))
    assert shallow.waits == deep.waits
    assert (deep.collectives["send"], deep.collectives["recv"]) == (3, 3)


@pytest.mark.parametrize(("layout", "hops"), [("megatron ep8", 1), ("megatron ep4 tp2 sp dp8", 2)])
def test_experts_cost_one_wait_a_layer_and_six_exchanges_for_each_group_that_splits_them(simulate, layout, hops):
    counts = simulate(layout, "small_moe", layers=3).microbatch
    assert counts.waits == {"synchronize": 3, "item": 1, "copy to cpu": 2}
    assert counts.collectives["alltoall_base"] == 6 * 3 * hops


@pytest.mark.parametrize(("layout", "per_layer"), [("dp8", 0), ("ep4 dp2 cp2 grpo", 1), ("ep8 lora", 1)])
def test_experts_on_the_dtensor_worker_cost_a_wait_a_layer_only_if_they_are_spread(simulate, layout, per_layer):
    counts = simulate(f"dtensor {layout}", "small_moe", layers=3, router_replay={"enabled": True}).microbatch
    assert counts.waits == Counter({"synchronize": 3 * per_layer, "item": 1, "copy to cpu": 2})  # the load too
    assert counts.collectives["alltoall_base"] == 7 * 3 * per_layer


@pytest.mark.parametrize(
    ("model", "kernel", "layout"),
    [
        ("delta", "gated_delta_rule_bwd", "dtensor cp2 dp4 grpo recompute"),
        ("mamba2", "chunk_bwd_kernel_dqkwg", "dtensor grpo"),
        ("mamba", "hgrn_bwd", "dtensor cp2 grpo"),
        ("conv", "compute_dh0", "dtensor grpo"),
    ],
)
def test_a_hybrid_runs_the_fused_recurrences_and_its_waits_do_not_grow_with_its_layers(simulate, model, kernel, layout):
    shallow, deep = (simulate(layout, f"small_{model}", layers) for layers in (4, 6))
    assert deep.fallback is None and deep.accumulation.waits == shallow.accumulation.waits
    assert (
        set(deep.accumulation.waits) == {"item", "copy to cpu", "copy to cuda"} and deep.accumulation.waits["item"] == 1
    )
    assert all(name in " ".join(deep.accumulation.moved) for name in (kernel, "causal_conv1d_bwd"))


@pytest.mark.parametrize("model", ["sinks", "chunks", "shared_keys"])
def test_other_kinds_of_attention_add_no_wait(simulate, model):
    report = simulate("dtensor cp2 grpo recompute", f"small_{model}")
    assert report.fallback is None
    assert report.accumulation.waits == {"item": 1, "copy to cpu": 2 + (model != "shared_keys")}  # the experts' load


def test_the_experts_adapters_add_no_wait_and_no_product_of_full_size(simulate):
    plain, adapted = (
        simulate("dtensor", "small_moe", lora={"enabled": True, "adapt_experts": on}) for on in (False, True)
    )
    layers, experts, rank, widths = 2, 8, 8, (256 + 2 * 64) + (64 + 256)
    assert adapted.gradients - plain.gradients == 4 * layers * experts * rank * widths
    assert adapted.accumulation.waits == plain.accumulation.waits
    assert plain.microbatch.flops < adapted.microbatch.flops < 1.02 * plain.microbatch.flops


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_a_tower_adds_no_wait(simulate, tmp_path, family):
    report = simulate("dtensor dp2", model_name=towers.save_model(tmp_path, family))
    assert report.fallback is None and report.microbatch.waits.keys() == {"item", "copy to cpu"}
    assert report.microbatch.waits["item"] == 1


@pytest.mark.parametrize("ranks", [8, 64])
def test_gradients_are_reduced_once_a_step(simulate, ranks):
    """FSDP has a unit for each of three layers, and the root, whose weights stay for backward."""
    sharded, megatron = (simulate(f"{worker} dp{ranks}", layers=3) for worker in ("dtensor", "megatron"))
    assert sharded.accumulation.collectives == {"allgather_base": 2 * (2 * 3 + 1), "reduce_scatter_base": 3 + 1}
    assert sharded.step.collectives == {"all_reduce": 1}
    assert megatron.accumulation.collectives == {"reduce_scatter_tensor_coalesced": 1}  # in the last backward
    assert megatron.step.collectives.total() == 2  # the norm, and the new weights


@pytest.mark.parametrize("layout", ["dtensor offload", "dtensor offload dp8"])
def test_cpu_offload_keeps_the_optimizers_state_off_the_gpu(simulate, layout):
    report = simulate(layout)
    assert report.optimizer == report.gradients == 0 < report.host
    assert report.microbatch.waits["item"] == 1 and "copy to cuda" not in report.microbatch.waits


def freed_by_offloading(setup, meter):
    install_stand_ins(setup.worker.config)
    worker = setup.worker.make()
    worker.step(1.0)
    before = meter.device.live
    worker.offload(keep_weights=False)
    freed = before - meter.device.live
    worker.onload()
    return freed, before - meter.device.live, sum(tensor.numel() for _, tensor in worker.weights())


@pytest.mark.parametrize(("layout", "per_weight"), [("dtensor", 14), ("dtensor dp8", 14 / 8), ("megatron", 20)])
def test_offloading_for_the_generator_frees_all_state(simulate, layout, per_weight):
    freed, lost, weights = simulate(layout, function=freed_by_offloading)
    assert freed == pytest.approx(per_weight * weights, rel=0.01) and lost == 0


def measured_budget(setup, meter):
    install_stand_ins(setup.worker.config)
    return Policy(LocalGroup(setup.worker.make()), setup.worker.config).measured_budget


def test_auto_takes_more_tokens_on_a_larger_gpu(simulate):
    keys = {"function": measured_budget, "sequence_packing": {"train_mb_tokens": "auto"}}
    assert 1024 <= simulate("dtensor", gpu=Gpu("small", 0.5, (9, 0)), **keys) < simulate("dtensor", **keys) == 32_768


def waiting_in_a_layer():
    kernel = flash.flash_attention

    def waiting(*args, **kwargs):
        return args[4].key_offsets.max().item() and kernel(*args, **kwargs)

    return patch.object(flash, "flash_attention", waiting)


def leaving_columns_on_the_host():
    return patch("nemo_rl.batch.Batch.columns_to", lambda batch, _: batch)


def leaving_offsets_on_the_host():
    return patch("nemo_rl.packing.segments.Segments.to", lambda segments, _: segments)


@pytest.mark.parametrize("worker", ["dtensor", "megatron"])
def test_a_wait_inside_a_layer_is_noticed(simulate, worker):
    with pytest.raises(AssertionError, match="'item': 3"):
        check_waits_only_for_results(simulate(worker, fault=waiting_in_a_layer))


@pytest.mark.parametrize("fault", [leaving_columns_on_the_host, leaving_offsets_on_the_host])
def test_a_tensor_that_is_left_on_the_host_is_noticed(simulate, fault):
    with pytest.raises(RuntimeError, match=r"two different devices|same device|on the host|while .* on cpu"):
        simulate("megatron", fault=fault)


@pytest.mark.parametrize("worker", ["dtensor", "megatron"])
def test_a_step_of_a_model_of_qwen_1_5b_moves_little_besides_its_products(simulate, worker):
    keys = {"max_total_sequence_length": 1025, "sequence_packing": {"train_mb_tokens": 8192}}
    report = simulate(worker, "Qwen/Qwen2.5-1.5B-Instruct", **keys)
    assert report.tokens == 8192 and report.microbatch.moved.total() <= 100e9
    assert report.accumulation.moved.total() + report.step.moved.total() <= 250e9
    layers, head, attending = 28 * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960), 1536 * 151_936, 28 * 14 * 1536 * 512.5
    recomputed = 2 * head * 2 * (2**29 // 151_936)
    assert report.microbatch.flops == pytest.approx(8192 * (6 * (layers + head) + attending) + recomputed)
