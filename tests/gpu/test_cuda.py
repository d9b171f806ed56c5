"""bfloat16 on CUDA against the oracle. These need no Ray and no download."""

from importlib.metadata import distributions

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn import attention, head
from nemo_rl.nn.kernels import check, table
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.attention import VARIANTS, attention_error, forest
from tests.support.batches import supervised
from tests.support.engines import Asked, engine_for, generate
from tests.support.head import head_error
from tests.support.layouts import parse
from tests.support.ranks import Ranks, allocated_bytes, save, streamed_weights, take_gradients
from tests.support.recurrent import OPERATORS, operator_error
from tests.support.refit import check_refit
from tests.support.training import PADDED, Case, check_bfloat16, config, dynamic, packed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

# bfloat16 rounds to 2**-9, and a wrong mask is off by tenths.
KERNEL_TOLERANCE = 2e-2


@pytest.mark.parametrize("kernel", ["torch", "flash-attn"])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("sizes", [(6, 5), (300, 170)])  # within one tile of the kernel, and over several
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("window", "soft_cap"), VARIANTS)
def test_attention_matches_the_oracle(monkeypatch, kernel, kv_heads, sizes, share, window, soft_cap):
    if kernel == "torch":
        monkeypatch.setattr(attention, "_flash_attn_package", lambda: None)
    elif attention._flash_attn_package() is None:
        pytest.skip("needs the flash-attn package")
    if kernel == "flash-attn" or not soft_cap:
        monkeypatch.setattr(attention, "_per_segment", None)  # the kernel must be what runs
    error = attention_error(*forest(share, *sizes), window, soft_cap, "cuda", torch.bfloat16, kv_heads)
    assert error < KERNEL_TOLERANCE


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("window", "chunk"), [(None, None), (40, None), (None, 128)])
def test_sinks_and_chunks_match_the_oracle(monkeypatch, share, window, chunk):
    monkeypatch.setattr(attention, "_per_segment", None)
    error = attention_error(*forest(share, 300, 170), window, None, "cuda", torch.bfloat16, 2, not chunk, chunk)
    assert error < KERNEL_TOLERANCE


@pytest.mark.parametrize(("name", "operator"), list(zip(check.RECURRENT_ARGUMENTS, OPERATORS, strict=True)))
def test_a_recurrence_matches_its_definition_plain_and_fused(name, operator):
    batch = supervised(tiny.nested(prompt=70, reply=140)[0])
    assert operator_error(operator, batch, table.PLAIN, "cuda") < 1e-4
    if not list(distributions(name="fla-core")):
        pytest.skip("needs fla-core")
    assert table.recurrent_fault(name, torch.device("cuda", 0), torch.bfloat16) is None
    fused = table.Kernels(**{name: table.recurrent_kernel(name)})
    assert operator_error(operator, batch, fused, "cuda", torch.bfloat16) < KERNEL_TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "lfm2", "gpt_oss"])
def test_hybrids_and_sinks_are_as_close_as_the_plain_model(one_rank, model_folder, family):
    every_expert = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}
    check_bfloat16(one_rank, model_folder(family, initializer_range=0.05, **every_expert), "cuda", **packed(30))


def test_the_head_matches_whole_logits(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 100 * 5000)
    assert head_error(1000, 5000, "cuda", torch.bfloat16) < KERNEL_TOLERANCE


def test_the_head_never_holds_all_logits():
    rows, vocabulary = 32_768, 131_072
    weight = torch.randn(vocabulary, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    hidden = torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outputs = head.Head(weight).outputs(hidden, torch.arange(rows), torch.arange(rows)[:, None], OutputSpec())
    outputs["logprobs"].sum().backward()
    assert torch.cuda.max_memory_allocated() - before < rows * vocabulary * 2 / 4


@pytest.mark.parametrize("mode", [packed(30), packed(500), packed(30, share_prefixes=False), dynamic(48), PADDED])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "jamba"])
def test_the_worker_matches_the_oracle(one_rank, model_folder, architecture, mode):
    check_bfloat16(one_rank, model_folder(architecture), "cuda", **mode)


def test_activation_checkpointing_matches_the_oracle(one_rank, model_folder):
    check_bfloat16(one_rank, model_folder(), "cuda", dtensor_cfg={"activation_checkpointing": True})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_match_the_oracle(one_rank, model_folder, checkpointing):
    torch.compiler.reset()
    check_bfloat16(
        one_rank, model_folder(), "cuda", compile=True, dtensor_cfg={"activation_checkpointing": checkpointing}
    )


def test_no_microbatch_waits_for_the_gpu(one_rank, model_folder, monkeypatch):
    settings = config(model_folder(), precision="bfloat16", **packed(30))
    workers, case = one_rank.build(settings), Case.of(model_folder(), *tiny.conversations())
    policy, part, started = Policy(workers, settings), workers.worker.data_shard.localise, []
    count = len(case.train(policy).plan.microbatches)

    def watched(*args):
        """The waits for the results follow the last microbatch."""
        started.append(args)
        torch.cuda.set_sync_debug_mode("error" if len(started) < count else "default")
        return part(*args)

    monkeypatch.setattr(workers.worker.data_shard, "localise", watched)
    try:
        case.train(policy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(started) == count > 2


def test_auto_fits_the_memory_and_a_smaller_allowance_is_survived(one_rank, model_folder):
    folder = model_folder(hidden_size=512, intermediate_size=16_384)
    still, said = {"kwargs": {"lr": 0.0}}, []
    settings = config(folder, precision="bfloat16", max_total_sequence_length=256, optimizer=still, **packed("auto"))
    policy = Policy(one_rank.build(settings), settings, report=said.append)
    count = policy.measured_budget // 256
    batch = with_weights(
        Batch.from_sequences([tiny.tokens(256, n) for n in range(count)], [[1] * 256] * count), "token_mean"
    )

    def loss():
        value = policy.forward_backward(batch, Sampling(), negative_log_likelihood).loss
        return value, policy.step().grad_norm

    torch.cuda.reset_peak_memory_stats()
    expected = loss()
    assert not said
    if not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP after a failure")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.6 * torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1])
    try:
        assert loss() == pytest.approx(expected, rel=KERNEL_TOLERANCE) and said
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_float32_is_exact_on_cuda_too(one_rank, model_folder):
    settings = config(model_folder("mistral"))
    Case.of(settings.model_name, *tiny.conversations()).check(one_rank.build(settings), settings)


@pytest.fixture
def on_gpus(tmp_path):
    """The ranks and settings of a layout, where this machine has what it needs."""
    started = []

    def start(layout):
        size, settings = parse(layout)
        if torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        for word, package in (("megatron", "megatron-core"), ("fp8", "torchao")):
            if word in layout and not list(distributions(name=package)):
                pytest.skip(f"needs {package}")
        started.append(Ranks(size, tmp_path, cuda=True))
        return started[-1], settings

    yield start
    for ranks in started:
        ranks.close()


LAYOUTS = [f"{worker} {axes}" for worker in ("dtensor", "megatron") for axes in ("recompute", "dp2", "tp2 sp", "cp2")]


@pytest.mark.parametrize("layout", [*LAYOUTS, "dtensor offload", "dtensor dp2 offload", "megatron pp2"])
def test_each_layout_matches_the_oracle_over_nccl(on_gpus, model_folder, layout):
    ranks, settings = on_gpus(layout)
    check_bfloat16(ranks, model_folder(vocab_size=50), "cuda", **settings)


@pytest.mark.parametrize("layout", ["megatron", "megatron ep2", "dtensor ep2"])
def test_experts_are_exact_in_float32(on_gpus, model_folder, layout):
    ranks, settings = on_gpus(layout)
    settings = config(model_folder("qwen3_moe"), **settings)
    Case.of(settings.model_name, *tiny.conversations()).check(ranks.build(settings), settings)


@pytest.mark.parametrize("layout", ["dtensor", "dtensor offload", "megatron"])
def test_a_checkpoint_gives_the_same_next_step(on_gpus, model_folder, tmp_path, layout):
    ranks, settings = on_gpus(layout)
    settings, case = (
        config(model_folder(), optimizer={"kwargs": {"lr": 1e-2}}, **settings),
        Case.of(model_folder(), *tiny.conversations()),
    )

    def step():
        case.train(policy := Policy(ranks, settings))
        policy.step()
        return ranks.apply(streamed_weights)[0]

    ranks.build(settings)
    step()
    save(Policy(ranks, settings), tmp_path / "state")
    expected = step()
    ranks.build(settings).call("load", str(tmp_path / "state"))
    assert oracle.gradient_error(step(), expected) < 1e-4


@pytest.mark.parametrize("layout", ["dtensor", "megatron"])
def test_offloading_frees_the_memory_and_changes_nothing(on_gpus, model_folder, layout):
    ranks, settings = on_gpus(layout)
    settings = config(model_folder(hidden_size=512, intermediate_size=2048), precision="bfloat16", **settings)
    case, policy = Case.of(settings.model_name, *tiny.conversations()), Policy(ranks.build(settings, True), settings)
    case.train(policy)
    policy.step()
    weights, before = ranks.apply(streamed_weights)[0], ranks.apply(allocated_bytes)[0]
    ranks.call("offload", False)
    # A master, two moments and the reference, at the least.
    assert before - ranks.apply(allocated_bytes)[0] >= 14 * sum(tensor.numel() for tensor in weights.values())
    ranks.call("onload")
    torch.testing.assert_close(ranks.apply(streamed_weights)[0], weights, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["dtensor", "megatron"])
def test_a_refit_goes_through_cudas_handles(on_gpus, model_folder, layout):
    ranks, settings = on_gpus(layout)
    check_refit(ranks.build(config(model_folder(), **settings)), "ipc", model_folder())


def test_a_refit_goes_through_a_lane_of_nccl(on_gpus, model_folder, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    ranks, settings = on_gpus("dtensor")
    ranks.build(config(model_folder(), **settings))
    monkeypatch.setenv("LOCAL_RANK", "1")  # the engine's GPU
    with torch.cuda.device(1):
        check_refit(ranks, "nccl", model_folder())


def test_fp8_stays_near_the_oracle(on_gpus, model_folder):
    ranks, settings = on_gpus("dtensor fp8")
    folder = model_folder(hidden_size=64, intermediate_size=64, initializer_range=0.05)
    settings, case = config(folder, precision="bfloat16", **settings), Case.of(folder, *tiny.conversations(), spread=0)
    assert oracle.error(case.train(Policy(ranks.build(settings), settings)).outputs["logprobs"], case.logprobs) < 2e-2
    assert oracle.gradient_error(ranks.apply(take_gradients)[0], case.gradients) < 0.25


def test_the_engine_reports_the_models_logprobs(model_folder):
    engine = engine_for(model_folder(), "bfloat16")
    prompt, model = tiny.tokens(9, 0), oracle.load(model_folder())
    for completion in generate(engine, [Asked(prompt, 4, 12, seed=0)], Sampling())[0]:
        expected = oracle.logprobs(model, prompt + completion.tokens, [0] * 9 + [1] * len(completion.tokens))
        assert oracle.error(completion.logprobs, expected) < KERNEL_TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", check.ARGUMENTS)
def test_each_fused_kernel_equals_its_twin(name, dtype):
    pytest.importorskip("liger_kernel")
    assert table.fused_faults(torch.device("cuda", 0), dtype)[name] is None


def test_the_fused_head_matches_whole_logits(monkeypatch):
    pytest.importorskip("liger_kernel")
    monkeypatch.setattr(head, "LOGITS_PER_FUSED_CHUNK", 100 * 20_000)
    assert head_error(1000, 20_000, "cuda", torch.bfloat16, table.fused_kernels()) < KERNEL_TOLERANCE
