"""Kernels, workers and the transformers engine on a real GPU, against the oracle. They need no Ray and no download."""

from importlib.metadata import distributions

import pytest
import torch
from torch.autograd import DeviceType

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn import attention, flash, head
from nemo_rl.nn.kernels import check, table
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.packing.segments import Segments
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.attention import VARIANTS, attention_error, forest
from tests.support.batches import supervised
from tests.support.engines import Asked, engine_for, generate, refit, sampled
from tests.support.head import head_error
from tests.support.layouts import parse
from tests.support.ranks import Ranks, allocated_bytes, save, streamed_weights, take_gradients
from tests.support.recurrent import OPERATORS, operator_error
from tests.support.refit import check_refit
from tests.support.training import PADDED, TOLERANCE, Case, check_bfloat16, config, dynamic, packed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

# bfloat16 rounds to 2**-9, and a wrong mask is off by tenths.
KERNEL_TOLERANCE = 2e-2
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("kernel", ["torch", "flash-attn"])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("sizes", [(6, 5), (300, 170)])  # within one tile of the kernel, and over several
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("window", "soft_cap"), VARIANTS)
def test_attention_matches_the_oracle(monkeypatch, kernel, kv_heads, sizes, share, window, soft_cap):
    if kernel == "torch":
        monkeypatch.setattr(flash, "package_kernel", lambda: None)
    elif flash.package_kernel() is None:
        pytest.skip("needs the flash-attn package")
    if kernel == "flash-attn" or not soft_cap:
        monkeypatch.setattr(attention, "sdpa_attention", None)  # the kernel must be what runs
    error = attention_error(*forest(share, *sizes), window, soft_cap, "cuda", torch.bfloat16, kv_heads)
    assert error < KERNEL_TOLERANCE


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("window", "chunk"), [(None, None), (40, None), (None, 128)])
def test_sinks_and_chunks_match_the_oracle(monkeypatch, share, window, chunk):
    monkeypatch.setattr(attention, "sdpa_attention", None)
    error = attention_error(
        *forest(share, 300, 170), window, None, "cuda", torch.bfloat16, with_sinks=not chunk, chunk=chunk
    )
    assert error < KERNEL_TOLERANCE


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_attention_takes_a_pack_with_one_query_in_each_segment(with_sinks, kv_heads):
    """FlashAttention has a special path for this shape, which decoding has too."""
    segments = Segments.of([1, 1, 1], [torch.tensor(rows) for rows in ([0], [0, 1], [0, 1, 2])], gather=True)
    error = attention_error(segments, [[0, 1, 2]], None, None, "cuda", torch.bfloat16, kv_heads, with_sinks)
    assert error < KERNEL_TOLERANCE


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_flash_attention_passes_the_doctors_check(head_dim):
    assert attention.attention_fault(GPU, head_dim, sinks=True) is None


def skip_if_fla_refuses(name):
    """On Hopper, fla-core refuses the backward of its two chunked recurrences under Triton 3.4 to 3.7.0."""
    if not list(distributions(name="fla-core")):
        pytest.skip("needs fla-core")
    fault = table.recurrent_fault(name, GPU, torch.bfloat16)
    if fault and "Please upgrade Triton" in fault:
        pytest.skip(fault)


@pytest.mark.parametrize(("name", "operator"), list(zip(check.RECURRENT_ARGUMENTS, OPERATORS, strict=True)))
def test_a_recurrence_matches_its_definition_plain_and_fused(name, operator):
    batch = supervised(tiny.nested(prompt=70, reply=140)[0])
    assert operator_error(operator, batch, table.PLAIN, "cuda") < 1e-4
    skip_if_fla_refuses(name)
    assert table.recurrent_fault(name, GPU, torch.bfloat16) is None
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
    rows = 32_768
    vocabulary = 131_072
    weight = torch.randn(vocabulary, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    hidden = torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outputs = head.Head(weight).outputs(hidden, torch.arange(rows), torch.arange(rows)[:, None], OutputSpec())
    outputs["logprobs"].sum().backward()
    assert torch.cuda.max_memory_allocated() - before < rows * vocabulary * 2 / 4


def test_a_hybrid_trains_without_packing_too(one_rank, model_folder):
    """transformers' layers then call flash-linear-attention themselves."""
    skip_if_fla_refuses("delta_rule")
    check_bfloat16(one_rank, model_folder("qwen3_5_text", initializer_range=0.05), "cuda", **PADDED)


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
    workers = one_rank.build(settings)
    policy = Policy(workers, settings)
    case = Case.of(model_folder(), *tiny.conversations())
    count = len(case.train(policy).plan.microbatches)
    localise = workers.worker.data_shard.localise
    started = []

    def start_microbatch(*args):
        """Make every wait an error until the last microbatch, after which the worker waits for its results."""
        started.append(args)
        torch.cuda.set_sync_debug_mode("error" if len(started) < count else "default")
        return localise(*args)

    monkeypatch.setattr(workers.worker.data_shard, "localise", start_microbatch)
    try:
        case.train(policy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(started) == count > 2


def test_auto_fits_the_memory_and_a_smaller_allowance_is_survived(one_rank, model_folder):
    folder = model_folder(hidden_size=512, intermediate_size=16_384)
    no_updates = {"kwargs": {"lr": 0.0}}
    settings = config(
        folder, precision="bfloat16", max_total_sequence_length=256, optimizer=no_updates, **packed("auto")
    )
    warnings = []
    policy = Policy(one_rank.build(settings), settings, report=warnings.append)
    count = policy.measured_budget // 256
    sequences = [tiny.tokens(256, seed) for seed in range(count)]
    batch = with_weights(Batch.from_sequences(sequences, [[1] * 256] * count), "token_mean")

    def loss():
        value = policy.forward_backward(batch, Sampling(), negative_log_likelihood).loss
        return value, policy.step().grad_norm

    torch.cuda.reset_peak_memory_stats()
    expected = loss()
    assert not warnings
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.6 * torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1])
    try:
        assert loss() == pytest.approx(expected, rel=KERNEL_TOLERANCE)
        assert warnings
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_float32_is_exact_on_cuda_too(one_rank, model_folder):
    settings = config(model_folder("mistral"))
    Case.of(settings.model_name, *tiny.conversations()).check(one_rank.build(settings), settings)


@pytest.fixture
def on_gpus(tmp_path):
    """Returns a function from a layout to its ranks and settings. It skips the test if a GPU or package is missing."""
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


def kernels_of_a_pass(workers, settings, case):
    """The names of the GPU kernels that a forward and backward launches, as one string."""
    policy = Policy(workers, settings)
    assert policy.capabilities.fallback is None
    assert policy.capabilities.kernel_fallback is None
    with torch.profiler.profile() as profile:
        case.train(policy)
    return " ".join(event.key for event in profile.key_averages() if event.device_type == DeviceType.CUDA)


@pytest.mark.parametrize("worker", ["dtensor", "megatron"])
def test_a_worker_really_launches_flash_attention_and_the_fused_kernels(one_rank, model_folder, worker):
    pytest.importorskip("liger_kernel")
    if worker == "megatron" and not list(distributions(name="megatron-core")):
        pytest.skip("needs megatron-core")
    folder = model_folder("qwen3")
    settings = config(folder, precision="bfloat16", **parse(worker)[1])
    launched = kernels_of_a_pass(one_rank.build(settings), settings, Case.of(folder, *tiny.conversations()))
    for name in ("flash", "rms_norm_backward", "rope", "swiglu", "log_softmax_backward"):
        assert name in launched.lower()


@pytest.mark.parametrize("layout", ["dtensor", "megatron"])
def test_layers_of_a_real_size_match_the_oracle_on_long_shared_prefixes(on_gpus, model_folder, monkeypatch, layout):
    """Tiny models fit in one tile of each kernel. These are two layers of Qwen3-0.6B, on sequences of 700 tokens."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    folder = model_folder(
        "qwen3", **sizes, head_dim=128, vocab_size=20_000, max_position_embeddings=1024, initializer_range=0.02
    )
    prompt = tiny.tokens(500, 0)
    sequences = [prompt + tiny.tokens(length, seed=length) for length in (200, 33, 1)]
    masks = [[0] * 500 + [1] * (len(sequence) - 500) for sequence in sequences]
    monkeypatch.setattr(tiny, "conversations", lambda: (sequences, masks))
    ranks, settings = on_gpus(layout)
    check_bfloat16(ranks, folder, "cuda", **settings)


@pytest.mark.parametrize("layout", ["dtensor", "megatron"])
def test_experts_match_the_oracle_in_bfloat16(on_gpus, model_folder, layout):
    """Only bfloat16 has a grouped matrix product. Each token takes every expert, so rounding cannot change a route."""
    ranks, settings = on_gpus(layout)
    check_bfloat16(ranks, model_folder("qwen3_moe", initializer_range=0.05, num_experts_per_tok=4), "cuda", **settings)


@pytest.mark.parametrize("layout", ["megatron", "megatron tp2 sp etp1 ep2"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "nemotron_h"])
def test_megatrons_large_families_match_the_oracle_in_bfloat16(on_gpus, model_folder, family, layout):
    ranks, settings = on_gpus(layout)
    check_bfloat16(ranks, model_folder(family, initializer_range=0.05, num_experts_per_tok=4), "cuda", **settings)


@pytest.mark.parametrize("layout", ["megatron", "megatron ep2", "dtensor ep2"])
def test_experts_are_exact_in_float32(on_gpus, model_folder, layout):
    ranks, settings = on_gpus(layout)
    settings = config(model_folder("qwen3_moe"), **settings)
    Case.of(settings.model_name, *tiny.conversations()).check(ranks.build(settings), settings)


@pytest.mark.parametrize("layout", ["dtensor", "dtensor offload", "megatron"])
def test_a_checkpoint_gives_the_same_next_step(on_gpus, model_folder, tmp_path, layout):
    ranks, settings = on_gpus(layout)
    settings = config(model_folder(), optimizer={"kwargs": {"lr": 1e-2}}, **settings)
    case = Case.of(model_folder(), *tiny.conversations())

    def step():
        policy = Policy(ranks, settings)
        case.train(policy)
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
    case = Case.of(settings.model_name, *tiny.conversations())
    policy = Policy(ranks.build(settings, with_reference=True), settings)
    case.train(policy)
    policy.step()
    weights = ranks.apply(streamed_weights)[0]
    before = ranks.apply(allocated_bytes)[0]
    ranks.call("offload", False)
    # At least 14 bytes a weight: a master and two moments in float32, and the reference in bfloat16.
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
    settings = config(folder, precision="bfloat16", **settings)
    case = Case.of(folder, *tiny.conversations(), spread=0)
    assert oracle.error(case.train(Policy(ranks.build(settings), settings)).outputs["logprobs"], case.logprobs) < 2e-2
    assert oracle.gradient_error(ranks.apply(take_gradients)[0], case.gradients) < 0.25


def test_the_engine_reports_the_logprobs_of_each_sample(model_folder):
    engine = engine_for(model_folder(), "bfloat16")
    model = oracle.load(model_folder())
    prompt = tiny.tokens(9, 0)
    for completion in generate(engine, [Asked(prompt, 4, 12, seed=0)], Sampling())[0]:
        expected = oracle.logprobs(model, prompt + completion.tokens, [0] * 9 + [1] * len(completion.tokens))
        assert oracle.error(completion.logprobs, expected) < KERNEL_TOLERANCE


def engine_error(engine, folder, sampling):
    """The relative error of the logprobs that the engine reports, for prompts of unequal lengths."""
    groups = [Asked(tiny.tokens(length, seed), 4, 20, seed) for seed, length in enumerate([9, 3, 9, 6])]
    sequences, masks, logprobs = sampled(engine, sampling, groups)
    settings = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    return oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks, **settings)))


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", KERNEL_TOLERANCE), ("float32", TOLERANCE)])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "qwen3_moe", "lfm2", "qwen3_5_text"])
def test_the_engine_reports_the_models_logprobs_and_keeps_its_cache(model_folder, family, precision, tolerance):
    folder = model_folder(family, initializer_range=0.05)
    engine = engine_for(folder, precision, fused=False)
    widths = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert engine_error(engine, folder, Sampling()) < tolerance
    assert max(widths) == 9  # without a cache, every step would feed a whole sequence


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", KERNEL_TOLERANCE), ("float32", TOLERANCE)])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_paged_decoder_replays_cuda_graphs_while_its_store_grows(
    model_folder, monkeypatch, family, precision, tolerance
):
    monkeypatch.setattr("nemo_rl.generation.paged.store.LEAST_SLOTS", 8)
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    folder = model_folder(family, initializer_range=0.05)
    engine = engine_for(folder, precision)
    replays.clear()
    assert engine_error(engine, folder, Sampling()) < tolerance
    assert len(replays) >= 10


def test_the_engine_samples_from_new_weights_with_top_k_and_top_p(model_folder):
    engine = engine_for(model_folder())
    new_folder = model_folder(seed=1)
    refit(engine, {name: weight.detach() for name, weight in oracle.load(new_folder, "cuda").named_parameters()}, 1)
    assert engine_error(engine, new_folder, Sampling(0.7, top_k=20, top_p=0.9)) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", check.ARGUMENTS)
def test_each_fused_kernel_equals_its_reference(name, dtype):
    pytest.importorskip("liger_kernel")
    assert table.fused_faults(GPU, dtype)[name] is None


def test_the_fused_head_matches_whole_logits(monkeypatch):
    pytest.importorskip("liger_kernel")
    monkeypatch.setattr(head, "LOGITS_PER_FUSED_CHUNK", 100 * 20_000)
    assert head_error(1000, 20_000, "cuda", torch.bfloat16, table.fused_kernels()) < KERNEL_TOLERANCE
