"""No layout of a batch changes logprobs, loss or gradient."""

import random

import pytest
import torch

from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn import head
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.combinations import each_once, pairwise
from tests.support.training import PADDED, TOLERANCE, Case, check_bfloat16, config, dynamic, given_loss, packed

MODES = {"packed": packed(30), "dynamic": dynamic(48, 4), "padded": PADDED | {"train_micro_batch_size": 2}}
# A packer only chooses which sequences go together, so tests/packing/ checks the packers without a model.
LAYOUTS = [packed(30), packed(30, share_prefixes=False), packed(500), MODES["dynamic"], MODES["padded"]]
RANKS = ["one_rank", "two_ranks"]


def supervised(*sequences):
    return sequences, [[1] * len(sequence) for sequence in sequences]


def with_fed_lengths(*lengths):
    return supervised(*(tiny.tokens(length + 1, seed) for seed, length in enumerate(lengths)))


@pytest.mark.parametrize(
    ("ranks", "architecture"),
    each_once(RANKS, ["qwen3", "llama", "mistral", "gemma2", "jamba", "gpt2"]),
    indirect=["ranks"],
)
def test_every_mode_matches_the_oracle(ranks, model_folder, architecture):
    folder = model_folder(architecture)
    case = Case.of(folder, *tiny.conversations())
    workers = ranks.build(config(folder), with_reference=True)
    for layout in LAYOUTS:
        plan = case.check(workers, config(folder, **layout), with_reference=True)
        packs = layout["sequence_packing"].get("enabled", True)
        assert {microbatch.packed for microbatch in plan.microbatches} == {packs}
        shares = packs and layout["sequence_packing"].get("share_prefixes", True)
        assert any(any(microbatch.shared) for microbatch in plan.microbatches) == shares


def test_three_ranks_with_uneven_shards_match_the_oracle(model_folder, processes):
    folder = model_folder()
    Case.of(folder, *tiny.conversations()).check(processes(3).build(config(folder)), config(folder, **packed(30)))


@pytest.mark.parametrize(
    ("ranks", "architecture", "mode"), pairwise(RANKS, ["gemma2", "gpt2"], MODES), indirect=["ranks"]
)
def test_activation_checkpointing_changes_nothing(ranks, model_folder, architecture, mode):
    settings = config(model_folder(architecture), dtensor_cfg={"activation_checkpointing": True}, **MODES[mode])
    Case.of(settings.model_name, *tiny.conversations()).check(ranks.build(settings), settings)


@pytest.mark.parametrize("worker", [{}, {"megatron_cfg": {"enabled": True}}], ids=["dtensor", "megatron"])
def test_a_model_wide_enough_for_onednn_matches_the_oracle_again_after_a_step(processes, model_folder, worker):
    folder = model_folder(hidden_size=256, intermediate_size=256, tie_word_embeddings=True, initializer_range=0.05)
    settings = config(folder, optimizer={"kwargs": {"lr": 0.0}}, **packed(30), **worker)
    case, workers = Case.of(folder, *tiny.conversations()), processes(1).build(settings)
    case.train(policy := Policy(workers, settings))
    policy.step()
    case.check(workers, settings)


@pytest.mark.parametrize("fused", [True, False])
def test_a_head_in_many_chunks_changes_nothing(one_rank, model_folder, monkeypatch, fused):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 3 * len(tiny.VOCABULARY))
    settings = config(model_folder("gemma2"), fused_kernels=fused)
    Case.of(settings.model_name, *tiny.conversations()).check(one_rank.build(settings), settings)


def test_packed_sequences_equal_separate_runs_and_do_not_affect_each_other(one_rank, model_folder):
    settings = config(model_folder())
    workers = one_rank.build(settings)
    sequences, masks = with_fed_lengths(5, 1, 7)
    assert len(Case.of(settings.model_name, sequences, masks).check(workers, settings).microbatches) == 1

    policy = Policy(workers, settings)
    before = policy.logprobs(Batch.from_sequences(sequences, masks), Sampling())
    # The edit keeps the first token, and with it the order of the pack.
    edited = [sequences[0][:1] + tiny.tokens(5, 99), *sequences[1:]]
    after = policy.logprobs(Batch.from_sequences(edited, masks), Sampling())
    assert torch.equal(before[5:], after[5:])
    assert not torch.allclose(before[:5], after[:5])


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt2", "granite", "cohere", "phi", "jamba", "lfm2"])
def test_model_variants_equal_their_own_forward(one_rank, model_folder, architecture):
    settings = config(model_folder(architecture))
    plan = Case.of(settings.model_name, *with_fed_lengths(5, 1, 7)).check(one_rank.build(settings), settings)
    assert plan.microbatches[0].packed


def test_no_target_crosses_a_boundary(ranks, model_folder):
    settings = config(model_folder())
    case = Case.of(settings.model_name, *supervised([5, 6, 7], [8, 9]))
    assert case.batch.tokens[case.batch.mask].tolist() == [6, 7, 9]
    case.check(ranks.build(settings), settings)


def test_the_loss_is_a_mean_over_tokens_not_microbatches(ranks, model_folder):
    settings = config(model_folder(), **packed(9))
    batch = with_weights(Batch.from_sequences(*with_fed_lengths(1, 9)), "token_mean")
    batch = batch.with_targets(given=torch.tensor([10.0] + [1.0] * 9))
    done = Policy(ranks.build(settings), settings).forward_backward(batch, Sampling(), given_loss)
    assert len(done.plan.microbatches) == 2
    assert done.loss == pytest.approx(1.9)


@pytest.mark.parametrize(
    ("ranks", "rows"),
    [pytest.param("one_rank", 249, marks=pytest.mark.slow), ("two_ranks", 7), ("two_ranks", 49)],
    indirect=["ranks"],
)
def test_each_row_is_taken_once_and_comes_back_in_order(ranks, model_folder, rows):
    folder = model_folder()
    case = Case.of(folder, *with_fed_lengths(*random.Random(rows).choices(range(1, 9), k=rows)))
    workers = ranks.build(config(folder))
    for mode in MODES.values():
        plan = case.check(workers, config(folder, **mode))
        assert sorted(row for microbatch in plan.microbatches for row in microbatch.sequences) == list(range(rows))


def test_each_rank_is_sent_only_its_own_sequences(two_ranks, model_folder, monkeypatch):
    settings, sent, scatter = config(model_folder()), [], two_ranks.scatter
    monkeypatch.setattr(two_ranks, "scatter", lambda *args: sent.extend(args[1]) or scatter(*args))
    case = Case.of(model_folder(), *with_fed_lengths(*[5] * 6))
    case.train(Policy(two_ranks.build(settings), settings))
    stored = [sum(batch.tokens.untyped_storage().nbytes() for batch, _ in share) for share in sent]
    assert stored == [case.batch.tokens.nbytes // 2] * 2


def test_ranks_with_unequal_work_do_not_hang(two_ranks, model_folder):
    workers = two_ranks.build(config(model_folder()))
    for supervision in ([1, 1, 1], [1], [1, 0]):
        sequences, _ = with_fed_lengths(*[9] * len(supervision))
        case = Case.of(model_folder(), sequences, [[flag] * 10 for flag in supervision])
        for mode in (packed(10), dynamic(10), PADDED | {"train_micro_batch_size": 1}):
            plan = case.check(workers, config(model_folder(), **mode))
            assert sum(not microbatch.sequences for microbatch in plan.microbatches) == 1


PROMPT, REPLY = tiny.tokens(8, 0), tiny.tokens(5, 1)
GROUPS = {
    "equal": [REPLY, REPLY, REPLY],
    "one begins another": [REPLY, REPLY[:2], REPLY[:1], REPLY[:4]],
    "an empty one": [REPLY, [], tiny.tokens(3, 2)],
    "over the budget": [tiny.tokens(6, seed) for seed in range(8)],
}


@pytest.mark.parametrize(("ranks", "group"), each_once(RANKS, GROUPS), indirect=["ranks"])
def test_sharing_leaves_the_gradient_of_odd_groups_unchanged(ranks, model_folder, group):
    settings = config(model_folder(), **packed(20))
    sequences = [PROMPT + reply for reply in GROUPS[group]]
    masks = [[0] * len(PROMPT) + [1] * len(reply) for reply in GROUPS[group]]
    plan = Case.of(settings.model_name, sequences, masks).check(ranks.build(settings), settings)
    assert plan.computed_tokens < sum(len(sequence) - 1 for sequence in sequences)


def test_the_oracle_notices_a_wrong_gradient(model_folder):
    expected = Case.of(model_folder(), *tiny.conversations()).gradients
    for name in expected:
        assert oracle.gradient_error(expected | {name: expected[name] * 1.001}, expected) > TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "architecture"),
    each_once(RANKS, ["qwen3", "llama", "mistral", "gemma2", "jamba", "gpt2"]),
    indirect=["ranks"],
)
def test_bfloat16_is_as_close_as_the_plain_model(ranks, model_folder, architecture):
    check_bfloat16(ranks, model_folder(architecture), "cpu", **packed(30))
