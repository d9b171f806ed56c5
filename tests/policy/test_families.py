"""The table in tests/support/families.py, cell by cell, and what must hold for the families' operators."""

from contextlib import nullcontext

import pytest
import torch

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.packing.segments import Forest, Segments
from nemo_rl.policy.backends import check_backend
from nemo_rl.policy.megatron.families import check_supported, families
from tests.support import tiny
from tests.support.families import AXES, FAMILIES
from tests.support.layouts import parse
from tests.support.training import Case, check_bfloat16, config, packed

PACKS = {family.model_type: family.packs for family in FAMILIES}
CELLS = [
    (
        family.model_type,
        f"dtensor {axis.lower()}2" + " sp" * (axis == "TP" and family.takes_sp),
        axis in family.dtensor.split(),
    )
    for family in FAMILIES
    for axis in AXES
]
HYBRIDS = ["qwen3_5_text", "qwen3_next", "nemotron_h", "bamba", "lfm2", "jamba"]
NEW_ATTENTION = ["gpt_oss", "llama4_text", "gemma4_text"]
DISTINCT_TOKENS = 51  # of `tiny.nested()`: its histories that are fed


@pytest.fixture(scope="module")
def case(model_folder):
    cases = {}

    def of(family):
        if family not in cases:
            cases[family] = Case.of(model_folder(family), *tiny.nested())
        return cases[family]

    return of


def test_the_table_is_read_whole():
    assert len(PACKS) == len(FAMILIES) and {*HYBRIDS, *NEW_ATTENTION} <= PACKS.keys()
    assert all({*family.dtensor.split()} <= {*AXES} for family in FAMILIES)
    sequences = tiny.nested()[0]
    assert len({tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens))}) == DISTINCT_TOKENS


@pytest.mark.parametrize("family", PACKS)
def test_a_family_packs_as_listed_and_matches_the_oracle(one_rank, model_folder, case, family):
    settings = config(model_folder(family), **packed(500))
    plan = case(family).check(one_rank.build(settings), settings)
    assert (plan.computed_tokens == DISTINCT_TOKENS) == PACKS[family]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [cell[:2] for cell in CELLS if cell[2]])
def test_a_listed_layout_matches_the_oracle(two_ranks, model_folder, case, family, layout):
    settings = config(model_folder(family), **parse(f"{layout} recompute", 30)[1])
    check_backend(settings, pretrained.load_config(settings.model_name))
    plan = case(family).check(two_ranks.build(settings), settings)
    assert all(microbatch.packed == PACKS[family] for microbatch in plan.microbatches)


@pytest.mark.parametrize("family", PACKS)
def test_any_other_layout_is_refused(processes, model_folder, family):
    for layout in [layout for row_family, layout, listed in CELLS if row_family == family and not listed]:
        settings = config(model_folder(family), **parse(layout)[1])
        by_self_check = layout == "dtensor cp2"  # which a lone rank cannot run
        with nullcontext() if by_self_check else pytest.raises(UserError):
            check_backend(settings, pretrained.load_config(settings.model_name))
    if family not in families():
        with pytest.raises(UserError, match="the DTensor worker will"):
            check_supported(pretrained.load_config(model_folder(family)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "jamba", "llama4_text"])
def test_three_context_ranks_need_not_divide_the_heads(processes, model_folder, case, family):
    settings = config(model_folder(family), **parse("dtensor cp3 dynamic", 10)[1])
    plan = case(family).check(processes(3).build(settings), settings)
    assert {microbatch.context for microbatch in plan.microbatches} == {3, 1}


@pytest.mark.parametrize(
    "changes", [{"num_kv_shared_layers": 0}, {"attention_k_eq_v": True, "num_global_key_value_heads": 1}]
)
def test_gemma_4_packs_in_its_other_variants(one_rank, model_folder, changes):
    settings = config(model_folder("gemma4_text", enable_moe_block=False, **changes), **packed(500))
    plan = Case.of(settings.model_name, *tiny.nested()).check(one_rank.build(settings), settings)
    assert plan.computed_tokens == DISTINCT_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "lfm2", "gpt_oss"])
def test_bfloat16_is_as_close_as_the_plain_model(one_rank, model_folder, family):
    every_expert = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}  # or rounding would change the choice
    check_bfloat16(one_rank, model_folder(family, initializer_range=0.05, **every_expert), "cpu", **packed(30))


def one_run(forest):
    rows = sum(forest.segments.query_lengths)
    return Forest(Segments.of([rows], [torch.arange(rows)], gather=False))


def no_parents(forest):
    return Forest(Segments.of(forest.segments.query_lengths, [torch.arange(1)], gather=False))


@pytest.mark.parametrize("fault", [one_run, no_parents])
@pytest.mark.parametrize(
    ("family", "operator"), [("lfm2", "conv"), ("qwen3_5_text", "delta_rule"), ("bamba", "mamba2"), ("jamba", "mamba")]
)
def test_a_state_that_leaks_or_is_lost_is_noticed(one_rank, model_folder, case, monkeypatch, family, operator, fault):
    settings = config(model_folder(family), **packed(500))
    original = getattr(Recurrences, operator)
    workers = one_rank.build(settings)
    monkeypatch.setattr(
        Recurrences, operator, lambda ours, *args: original(Recurrences(fault(ours.forest), ours.kernels), *args)
    )
    with pytest.raises(AssertionError, match=r"< 0\.0001"):
        case(family).check(workers, settings)
    assert not one_rank.build(settings).call("capabilities")[0].can_pack
