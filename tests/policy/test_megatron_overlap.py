"""The Megatron worker's overlaps, and its optimizer in host memory. None of them may change a result."""

import os

import pytest
import torch

from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import master_weights, save, streamed_weights
from tests.support.training import TOLERANCE, Case, config

OVERLAPS = ("overlap_grad_reduce", "overlap_param_gather", "overlap_p2p_comm")
ADAM = {"kwargs": {"lr": 1e-2, "eps": 1e-3}}


def with_small_buckets(worker):
    """Replace the worker by one in which a tiny model fills many buckets, and its head one of its own."""
    from nemo_rl.compat.patching import replaced
    from nemo_rl.policy.megatron import data_parallel

    with replaced(data_parallel, "BUCKET_SIZE", 1000):
        worker.__init__(worker.config)


def with_late_gathers(worker):
    """Make the other ranks' weights NaN until their bucket is waited for, as a slow network might leave them stale."""
    from nemo_rl.compat.megatron_buckets import Bucket

    def delay(bucket):
        def start():
            Bucket.start_gather(bucket)
            Bucket.finish_gather(bucket)
            arrived.update({parameter: parameter.detach().clone() for parameter in bucket.parameters})
            for parameter in bucket.parameters:
                parameter.data.fill_(torch.nan)

        def finish():
            for parameter in bucket.parameters:
                parameter.data.copy_(arrived[parameter])

        arrived = {}
        bucket.start_gather, bucket.finish_gather = start, finish

    for bucket in worker.optimizer.data_parallel._buckets:
        delay(bucket)


@pytest.fixture
def start(processes):
    def build(layout, folder, megatron_cfg, **settings):
        size, settings = parse(layout, 24, megatron_cfg=megatron_cfg, optimizer=ADAM, **settings)
        settings = config(folder, **settings)
        workers = processes(size).build(settings)
        return workers, Policy(workers, settings)

    return build


def train(workers, policy, case, folder):
    """Steps of one, two and no passes, each followed by another kind of call. Returns what can be seen of them."""
    seen = []

    def step(passes):
        seen.extend(case.train(policy).loss for _ in range(passes))
        seen.append(policy.step().grad_norm)

    step(1)
    step(1)
    seen.append(policy.logprobs(case.batch, Sampling()))
    step(2)
    seen.append(workers.apply(streamed_weights)[0])
    step(0)
    step(1)
    save(policy, folder)
    step(1)
    workers.call("offload", False)
    step(1)
    policy.load(folder, 1, 0)
    step(1)
    return [*seen, workers.apply(streamed_weights)[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("llama", "megatron pp2 vp2 dp2", {}),
        ("deepseek_v3", "megatron tp2 sp etp1 ep2 cp2 recompute", {}),
        ("gpt_oss", "megatron dp2", {"lora": {"enabled": True, "adapt_experts": True}}),
    ],
)
def test_the_overlaps_change_no_result(start, model_folder, tmp_path, family, layout, settings):
    folder = model_folder(family, num_hidden_layers=4)
    case, results = Case.of(folder, *tiny.conversations()), []
    for overlaps in (False, True):
        workers, policy = start(layout, folder, dict.fromkeys(OVERLAPS, overlaps), **settings)
        if overlaps:
            workers.apply(with_small_buckets)
        results.append(train(workers, policy, case, tmp_path / str(overlaps)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_no_call_reads_a_weight_before_it_has_arrived(start, model_folder, tmp_path):
    folder = model_folder("nemotron_h")
    case, results = Case.of(folder, *tiny.conversations(), spread=0), []
    for is_late in (False, True):
        # In bfloat16 the masters are apart from the weights.
        workers, policy = start("megatron dp2", folder, {}, precision="bfloat16")
        workers.apply(with_small_buckets)
        if is_late:
            workers.apply(with_late_gathers)
        results.append(train(workers, policy, case, tmp_path / str(is_late)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def watch_the_first_layer(worker):
    """Record how many reductions are under way when backward reaches the first layer."""
    buckets = worker.optimizer.data_parallel._buckets
    worker.under_way = []
    worker.model.chunks[0].decoder.layers[0].blocks[0].norm.weight.register_hook(
        lambda _: worker.under_way.append(sum(bucket._group.grad_reduce_handle is not None for bucket in buckets))
    )


def reductions_under_way(worker):
    return worker.under_way


def test_by_default_only_the_last_microbatch_reduces_and_it_does_so_during_backward(start, model_folder):
    workers, policy = start("megatron dp2", model_folder(), {})
    workers.apply(with_small_buckets)
    case = Case.of(model_folder(), *tiny.conversations())
    case.train(policy)  # in which Megatron learns when a bucket is complete
    policy.step()
    workers.apply(watch_the_first_layer)
    case.train(policy)
    *earlier, last = workers.apply(reductions_under_way)[0]
    assert earlier and not any(earlier) and last > 1


def test_the_optimizer_on_the_host_takes_the_same_steps_and_resumes_on_the_device(start, model_folder, tmp_path):
    folder = model_folder("qwen3_moe")
    case, ends = Case.of(folder, *tiny.conversations()), []
    for on_host in (True, False):
        workers, policy = start("megatron ep2", folder, {"optimizer_cpu_offload": on_host}, max_grad_norm=0.1)
        if on_host:
            case.train(policy), policy.step(), save(policy, tmp_path)
        else:
            policy.load(tmp_path, 1, 0)
        case.train(policy), policy.step()
        ends.append(workers.apply(streamed_weights)[0])
        torch.testing.assert_close(workers.apply(master_weights)[0], ends[-1], rtol=0, atol=0)
    assert oracle.gradient_error(*ends) < TOLERANCE < oracle.gradient_error(ends[0], oracle.load(folder).state_dict())


def max_connections(worker):
    return os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)


def choose_eight_connections(worker):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"


def test_tensor_parallelism_asks_cuda_for_one_queue_unless_the_user_has_chosen(start, model_folder):
    workers, _ = start("megatron tp2", model_folder(), {})
    assert workers.apply(max_connections) == ["1", "1"]
    workers.apply(choose_eight_connections)
    assert start("megatron tp2", model_folder(), {})[0].apply(max_connections) == ["8", "8"]
