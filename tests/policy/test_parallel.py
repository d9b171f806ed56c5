"""The parallel layouts of both workers, against the oracle. These back the table in docs/reference/parallelism.md."""

import math
from contextlib import nullcontext

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.nn.sampling import Sampling
from nemo_rl.packing.config import SequencePackingConfig
from nemo_rl.policy.config import DTensorConfig, MegatronConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.megatron.stages import chunk_layers
from tests.support import oracle, tiny
from tests.support.combinations import each_once
from tests.support.layouts import parse
from tests.support.ranks import local_sizes, master_weights, resident_bytes, streamed_weights, take_gradients
from tests.support.training import PADDED, TOLERANCE, Case, check_bfloat16, config, dynamic, given_loss

WORKERS = ("dtensor", "megatron")
PADDED_MODES = {"padded": PADDED, "dynamic": dynamic(64)}
UNSHARED = SequencePackingConfig(train_mb_tokens=32, share_prefixes=False)


def on_both(*axes):
    return [f"{worker} {layout}" for worker in WORKERS for layout in axes]


def slow(*values):
    """A case for the slow suite. In the quick one, each axis of each worker appears, mostly on two ranks."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def start(processes):
    def build(layout, folder, per_rank=None, with_reference=False, **settings):
        size, settings = parse(layout, per_rank, **settings)
        settings = config(folder, **settings)
        return processes(size).build(settings, with_reference), settings

    return build


@pytest.mark.parametrize(
    "layout",
    [
        *on_both("dp2", "tp2", "tp2 sp", "cp2"),
        *("dtensor offload", "dtensor dp2 offload", "megatron", "megatron pp2", "megatron pp2 dp2 recompute"),
        *map(slow, on_both("cp4 recompute", "tp2 dp2")),
        *map(slow, ["dtensor dp2 tp2 cp2 sp recompute", "megatron tp2 pp2 cp2", "megatron tp2 sp pp2 cp2 recompute"]),
    ],
)
def test_each_layout_matches_the_oracle_with_tied_embeddings(start, model_folder, layout):
    folder = model_folder(vocab_size=50)  # two divide it, and four do not. Other tests have 49
    workers, settings = start(
        layout, folder, 8 if "cp4" in layout else 16 if "cp2" in layout else 32, with_reference=True
    )
    plan = Case.of(folder, *tiny.conversations()).check(workers, settings, with_reference=True)
    assert len(plan.microbatches) > 1 and any(any(microbatch.shared) for microbatch in plan.microbatches)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [*on_both("cp4 dynamic", "cp2 dp2 tp2 sp dynamic"), "megatron cp2 pp2 dynamic"],
)
def test_dynamic_cp_matches_the_oracle_and_only_long_sequences_share_ranks(start, model_folder, layout):
    per_rank = 8 if "cp4" in layout else 14
    workers, settings = start(layout, model_folder(), per_rank)
    plan = Case.of(model_folder(), *tiny.conversations()).check(workers, settings)
    assert {microbatch.context for microbatch in plan.microbatches} == set(settings.parallelism.context_sizes)


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        *each_once(["qwen2", "mistral", "qwen3_moe", "qwen3"], on_both("tp2 sp cp2")),
        *(
            ("qwen3_moe", f"megatron {axes}")
            for axes in ("dp2", "ep2", "ep2 dp2 recompute", "ep2 tp2 sp pp2", "ep4 cp2")
        ),
        *(
            ("qwen2", "megatron pp2"),
            ("qwen3_moe", "dtensor tp2"),
            ("gemma2", "dtensor tp2 sp cp2"),
            ("gpt2", "dtensor cp2"),
        ),
        ("granite", "dtensor tp2"),
        *(("qwen3", layout) for layout in on_both("tp2")),
    ],
)
def test_each_architecture_matches_the_oracle(start, model_folder, architecture, layout):
    Case.of(model_folder(architecture), *tiny.conversations()).check(*start(layout, model_folder(architecture), 32))


@pytest.mark.parametrize("rope", [LLAMA_3, YARN], ids=["llama3", "yarn"])
def test_megatron_follows_scaled_rope(start, tmp_path, rope):
    rope = rope | {"rope_theta": 100.0, "original_max_position_embeddings": 64}
    folder = tiny.save_model(tmp_path, "llama", rope_parameters=rope)
    Case.of(folder, *tiny.conversations()).check(*start("megatron", folder))


@pytest.mark.slow
@pytest.mark.parametrize("layout", on_both("tp2 sp"))
def test_a_pad_token_in_the_text_gets_no_gradient_from_its_lookup(start, model_folder, layout):
    folder = model_folder("qwen3", vocab_size=50, pad_token_id=max(tiny.tokens(6, 0)))
    Case.of(folder, *tiny.conversations()).check(*start(layout, folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "mode"),
    each_once(["dtensor tp2", "dtensor tp2 sp", "dtensor cp2"], PADDED_MODES)
    + each_once(["megatron tp2", "megatron tp2 sp", "megatron cp2", "megatron pp2"], reversed(PADDED_MODES)),
)
def test_padded_modes_match_the_oracle(start, model_folder, layout, mode):
    plan = Case.of(model_folder(), *tiny.conversations()).check(*start(layout, model_folder(), **PADDED_MODES[mode]))
    assert not any(microbatch.packed for microbatch in plan.microbatches)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [{"top_k": 40}, {"top_p": 0.95}])
@pytest.mark.parametrize("layout", on_both("tp2"))
def test_a_split_vocabulary_is_cut_as_a_whole_one(start, model_folder, layout, cut):
    folder, (sequences, masks) = model_folder(vocab_size=50 + ("megatron" in layout)), tiny.conversations()
    model = oracle.load(folder)
    expected = torch.cat(oracle.all_logprobs(model, sequences, masks, **cut))
    inside = expected.isfinite()
    batch = Batch.from_sequences(sequences, masks).with_targets(
        given=inside.float(), loss_weight=torch.ones(len(inside))
    )
    workers, settings = start(layout, folder)
    done = Policy(workers, settings).forward_backward(batch, Sampling(**cut), given_loss)
    assert oracle.error(done.outputs["logprobs"][inside], expected[inside]) < TOLERANCE and not inside.all()
    gradients = oracle.gradients(model, expected[inside].sum())
    assert oracle.gradient_error(workers.apply(take_gradients)[0], gradients) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*on_both("dp2", "cp2", "tp2 sp"), "megatron pp2"])
def test_few_sequences_and_ranks_without_targets_match_the_oracle(start, model_folder, layout):
    workers, settings = start(layout, model_folder(), 10)
    nines = [tiny.tokens(10, seed) for seed in range(3)]
    for sequences, masks in [
        ([[5, 6, 7], [8, 9]], [[1] * 3, [1] * 2]),
        (nines, [[1] * 10] * 3),
        (nines[:1], [[1] * 10]),
        (nines[:2], [[0] * 10, [0] * 9 + [1]]),
    ]:
        Case.of(model_folder(), sequences, masks).check(workers, settings)


@pytest.mark.parametrize(
    "layout", [*on_both("tp2 sp dp2"), "dtensor offload", "megatron pp2", slow("megatron tp2 pp2")]
)
def test_steps_equal_plain_adamw_with_clipping_and_an_empty_step(start, model_folder, layout):
    folder, adam = (
        model_folder("qwen3", vocab_size=50, tie_word_embeddings=True),
        {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.5},
    )
    workers, settings = start(layout, folder, optimizer={"kwargs": adam}, max_grad_norm=0.5)
    policy, model, (sequences, masks) = Policy(workers, settings), oracle.load(folder), tiny.conversations()
    optimizer, batch = torch.optim.AdamW(model.parameters(), **adam), Batch.from_sequences(sequences, masks)
    for scale in (1, 0, 0.01):
        given = torch.full((batch.num_targets,), scale / batch.num_targets)
        if scale:
            policy.forward_backward(
                batch.with_targets(given=-given, loss_weight=torch.ones_like(given)), Sampling(), given_loss
            )
        oracle.gradients(model, scale * oracle.sft_loss(model, sequences, masks))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimizer.step()
        assert policy.step().grad_norm == pytest.approx(norm, rel=TOLERANCE)
    assert oracle.gradient_error(workers.apply(streamed_weights)[-1], dict(model.named_parameters())) < TOLERANCE


@pytest.mark.parametrize("layout", ["dtensor tp2 dp2", "megatron pp2 dp2"])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(start, model_folder, layout):
    workers, settings = start(layout, model_folder())
    policy, before, case = (
        Policy(workers, settings),
        workers.apply(master_weights)[0],
        Case.of(model_folder(), *tiny.conversations()),
    )
    given = torch.ones(case.batch.num_targets).index_fill(0, torch.tensor(0), math.inf)
    policy.forward_backward(case.batch.with_targets(given=given), Sampling(), given_loss)
    assert not math.isfinite(policy.step().grad_norm)
    torch.testing.assert_close(workers.apply(master_weights)[0], before, rtol=0, atol=0)
    case.check(workers, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("dtensor", "float32"),
        ("dtensor tp2 dp2", "bfloat16"),
        ("megatron dp2", "float32"),
        ("megatron tp2 dp2", "bfloat16"),
    ],
)
def test_offloading_between_steps_frees_the_tensors_and_changes_nothing(start, model_folder, layout, precision):
    case = Case.of(model_folder(), *tiny.conversations())

    def train(offload):
        workers, settings = start(layout, model_folder(), None, True, precision=precision)
        policy = Policy(workers, settings)
        for _ in range(2):
            case.train(policy)
            policy.step()
            if offload:
                weights, state = workers.apply(resident_bytes)[0]
                workers.call("offload", True)
                assert state and workers.apply(resident_bytes)[0] == [weights, 0]
            stream = workers.apply(streamed_weights)[0]
            if offload:
                workers.call("offload", False)
                assert workers.apply(resident_bytes)[0] == [0, 0]
                workers.call("onload")
        return stream, workers.apply(master_weights)[0], policy.logprobs(case.batch, Sampling(), reference=True)

    torch.testing.assert_close(train(offload=True), train(offload=False), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [*map(slow, on_both("tp2 sp cp2")), "megatron pp2"])
def test_bfloat16_is_as_close_as_the_oracles_own(processes, model_folder, layout):
    size, settings = parse(layout)
    check_bfloat16(processes(size), model_folder(), "cpu", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*on_both("tp2 dp2"), "megatron pp2"])
def test_masters_start_exact_take_small_steps_and_stream_as_one_tied_tensor(start, model_folder, layout):
    workers, settings = start(layout, model_folder(), precision="bfloat16", optimizer={"kwargs": {"lr": 1e-6}})
    policy, stored = Policy(workers, settings), dict(oracle.load(model_folder()).named_parameters())
    torch.testing.assert_close(workers.apply(master_weights)[0], stored, rtol=0, atol=0)
    Case.of(model_folder(), *tiny.conversations()).train(policy)
    policy.step()
    masters = workers.apply(master_weights)[0]
    assert (masters["model.norm.weight"] - 1).abs().median().item() == pytest.approx(1e-6, rel=0.1)
    for stream in workers.apply(streamed_weights):
        torch.testing.assert_close(stream, {name: masters[name].bfloat16() for name in stored}, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "mode"),
    [("megatron", PADDED), ("megatron ep2 cp2 dynamic", {}), ("megatron tp2 sp pp2 cp2 recompute", {})],
)
def test_the_auxiliary_loss_is_each_sequences_own_whatever_the_padding_and_sharing(start, model_folder, layout, mode):
    folder, (sequences, masks) = model_folder("qwen3_moe"), tiny.conversations()
    model, counts = oracle.load(folder), [sum(mask[1:]) for mask in masks]
    fed = [
        sequence[: max(n for n, kept in enumerate([1, *mask[1:]]) if kept)]
        for sequence, mask in zip(sequences, masks, strict=True)
    ]
    expected = sum(
        n / sum(counts) * oracle.balance_loss(model, tokens) for n, tokens in zip(counts, fed, strict=True) if n
    )

    workers, settings = start(layout, folder, 16, megatron_cfg={"moe_aux_loss_coeff": 0.3}, **mode)
    batch = Case.of(folder, sequences, masks).batch
    done = Policy(workers, settings).forward_backward(
        batch.with_targets(given=torch.zeros(batch.num_targets)), Sampling(), given_loss
    )
    assert done.aux_loss == pytest.approx(expected.item(), rel=TOLERANCE)
    assert oracle.gradient_error(workers.apply(take_gradients)[0], oracle.gradients(model, 0.3 * expected)) < TOLERANCE


@pytest.mark.slow
def test_fp8_rounds_a_little_and_alike_in_every_layout_of_the_batch(start, model_folder):
    folder = model_folder(hidden_size=64, intermediate_size=64, initializer_range=0.05)
    case = Case.of(folder, *tiny.conversations(), spread=0)

    def outcome(layout, **mode):
        workers, settings = start(layout, folder, **mode)
        done, multiple = case.train(Policy(workers, settings)), 16 * (1 + ("tp2" in layout)) * (1 + ("cp2" in layout))
        assert all(math.prod(microbatch.shape) % multiple == 0 for microbatch in done.plan.microbatches)
        gradients = workers.apply(take_gradients)[0]
        assert 1e-4 < oracle.error(done.outputs["logprobs"], case.logprobs) < 2e-2
        assert oracle.gradient_error(gradients, case.gradients) < 0.25
        return done.outputs["logprobs"]

    assert oracle.error(outcome("dtensor fp8"), outcome("dtensor fp8 dp2", **PADDED)) < TOLERANCE
    outcome("dtensor fp8 tp2 sp cp2")
    assert oracle.error(outcome("megatron fp8"), outcome("megatron fp8 dp2", **PADDED)) < TOLERANCE


WIDE = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.05}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "axes", "changes"),
    [
        ("qwen2", "", {}),
        ("qwen2", "tp2", {}),
        ("qwen2", "cp2", {}),
        ("qwen2", "tp2 sp cp2 lora recompute", {}),
        ("qwen3_moe", "tp2 sp", {"head_dim": 8}),  # keys too narrow for FP8
        ("qwen3_5_text", "", {}),  # as are its decay's and beta's maps
    ],
)
def test_megatron_rounds_to_fp8_as_the_dtensor_worker_does(start, model_folder, architecture, axes, changes):
    folder = model_folder(architecture, **WIDE | changes)
    case = Case.of(folder, *tiny.conversations(), spread=0)

    def outcome(worker):
        workers, settings = start(f"{worker} fp8 {axes}", folder, lora={"enabled": "lora" in axes})
        return case.train(Policy(workers, settings)), workers.apply(take_gradients)[0]

    (theirs, their_gradients), (ours, gradients) = map(outcome, WORKERS)
    multiple = 16 * (1 + ("tp2" in axes)) * (1 + ("cp2" in axes))
    assert all(math.prod(microbatch.shape) % multiple == 0 for microbatch in ours.plan.microbatches)
    assert ours.loss == pytest.approx(theirs.loss, rel=2e-3) and ours.loss != pytest.approx(case.loss, rel=TOLERANCE)
    logprobs = ours.outputs["logprobs"]
    assert oracle.error(logprobs, theirs.outputs["logprobs"]) < 1e-3 < oracle.error(logprobs, case.logprobs)
    assert oracle.gradient_error(gradients, their_gradients) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout", "message"),
    [
        ("kimi_linear", "dtensor cp2", "needs a model that packs"),
        ("olmo2", "dtensor tp2", "other results under tensor"),
    ],
)
def test_a_model_that_a_layout_would_get_wrong_is_refused_at_start(start, model_folder, architecture, layout, message):
    with pytest.raises(AssertionError, match=f"UserError: .*{message}"):
        start(layout, model_folder(architecture))


STAGES = {"num_layers_in_first_pipeline_stage": 2, "num_layers_in_last_pipeline_stage": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout", "layers", "keys"),
    [
        ("llama", "pp2", 3, {}),
        ("qwen2", "pp2", 5, {"num_layers_in_first_pipeline_stage": 1}),  # a window in some layers only
        ("llama", "pp2 vp2", 5, {}),
        ("llama", "pp2 vp2 cp2 dynamic recompute", 4, {}),
        ("qwen3_moe", "pp2 vp2 ep2", 5, STAGES),
        ("qwen3", "pp4 vp2", 11, STAGES),
        ("qwen3", "pp2 vp3 tp2 sp", 7, {}),
    ],
)
def test_uneven_and_virtual_stages_match_the_oracle(start, model_folder, architecture, layout, layers, keys):
    folder = model_folder(architecture, num_hidden_layers=layers, initializer_range=0.1)
    workers, settings = start(f"megatron {layout}", folder, 32, with_reference=True, megatron_cfg=keys)
    plan = Case.of(folder, *tiny.conversations()).check(workers, settings, with_reference=True)
    assert any(any(microbatch.shared) for microbatch in plan.microbatches)
    expected = dict(oracle.load(folder).named_parameters())
    torch.testing.assert_close(workers.apply(streamed_weights)[-1], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layers", "keys", "sizes"),
    [
        (94, {"pipeline_model_parallel_size": 8}, [11, 12, 12, 12, 12, 12, 12, 11]),
        (94, {"pipeline_model_parallel_size": 4, "num_layers_in_last_pipeline_stage": 19}, [25, 25, 25, 19]),
        (10, {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}, [2, 3, 3, 2]),
        (3, {"pipeline_model_parallel_size": 4}, None),
        (6, {"pipeline_model_parallel_size": 2, **STAGES}, None),
        (6, {"pipeline_model_parallel_size": 3, "virtual_pipeline_model_parallel_size": 2, **STAGES}, None),
    ],
)
def test_the_ends_of_a_pipeline_get_fewer_layers_and_a_stage_without_any_is_refused(layers, keys, sizes):
    with nullcontext() if sizes else pytest.raises(UserError, match=f"{layers} layers cannot be divided"):
        assert list(map(len, chunk_layers(MegatronConfig(**keys), layers))) == sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout", "shards", "reduces_once"),
    [
        ("llama", "dp4", 2, False),
        ("llama", "dp4", 2, True),
        ("llama", "dp2 tp2", 1, False),
        ("qwen3_moe", "dp2 ep2", 2, True),
    ],
)
def test_copies_of_a_sharded_model_match_the_oracle(start, model_folder, architecture, layout, shards, reduces_once):
    folder = model_folder(architecture, vocab_size=50)
    workers, settings = start(f"dtensor {layout}", folder, 32, dtensor_cfg={"dp_shard_size": shards})
    workers.call("__setattr__", "_keeps_unsharded_gradients", reduces_once)
    case = Case.of(folder, *(3 * column for column in tiny.conversations()))
    policy = Policy(workers, settings.model_copy(update={"sequence_packing": UNSHARED}))
    assert len(case.train(policy).plan.shards[0]) > 1
    assert oracle.gradient_error(workers.apply(take_gradients)[0], case.gradients) < TOLERANCE
    case.train(policy)
    norm = torch.cat([gradient.flatten() for gradient in case.gradients.values()]).norm()
    assert oracle.error(policy.step().grad_norm, norm) < TOLERANCE
    assert max(workers.apply(local_sizes)[0]) == max((size // 2, size) for _, size in workers.apply(local_sizes)[0])


def test_a_few_stacked_experts_are_sharded_without_padding(start, model_folder):
    workers, _ = start("dtensor dp4", model_folder("qwen3_moe", num_experts=2, vocab_size=52))
    sizes = [(stored, whole) for rank in workers.apply(local_sizes) for stored, whole in rank if whole > 64]
    assert all(4 * stored == whole for stored, whole in sizes)


@pytest.mark.parametrize(("ranks", "tensor", "expected"), [(8, 1, 8), (1024, 1, 128), (1024, 8, 128), (320, 1, 160)])
def test_by_default_a_weight_is_sharded_over_a_bounded_group(ranks, tensor, expected):
    assert DTensorConfig(tensor_parallel_size=tensor).shard_size(ranks) == expected
