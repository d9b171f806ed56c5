"""What the Megatron worker's start-up check catches, and how little it builds."""

from dataclasses import replace

import pytest

from nemo_rl.cli.estimate.stand_ins import EmptySource
from nemo_rl.compat.megatron_import import import_megatron
from nemo_rl.errors import UserError
from nemo_rl.nn.attention import attend
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.policy.megatron import source
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.mapping import Rule
from tests.support import tiny
from tests.support.layouts import parse
from tests.support.shapes import config_folder
from tests.support.training import Case, config

REFUSAL = r"differ from transformers'.* Set policy\.megatron_cfg\.enabled=false"


def megatron(folder, layout=""):
    return config(folder, **parse(f"megatron {layout}")[1])


def test_a_setting_that_the_mapping_ignores_is_refused_by_every_rank(two_ranks, model_folder):
    with pytest.raises(AssertionError, match=f"UserError: .*{REFUSAL}"):
        two_ranks.build(megatron(model_folder(is_causal=False), "pp2"))


@pytest.mark.parametrize(
    ("architecture", "first", "second"),
    [
        ("llama", "gate_proj", "up_proj"),
        ("qwen3_moe", "input_layernorm", "post_attention_layernorm"),
        ("qwen3_5_text", "in_proj_a", "in_proj_b"),
        ("qwen3_5_text", "k_proj", "v_proj"),  # in a later layer
        ("deepseek_v3", "shared_experts.gate_proj", "shared_experts.up_proj"),  # which only its tensors tell apart
        ("nemotron_h", "dt_bias", "A_log"),
    ],
)
def test_a_mapping_that_swaps_two_tensors_is_refused(one_rank, model_folder, monkeypatch, architecture, first, second):
    def swapped(name):
        return name.replace(first, second) if first in name else name.replace(second, first)

    original = Rule.map
    monkeypatch.setattr(
        Rule, "map", lambda rule, *args: original(replace(rule, parts=(*map(swapped, rule.parts),)), *args)
    )
    with pytest.raises(UserError, match=REFUSAL):
        one_rank.build(megatron(model_folder(architecture)))


def test_a_tensor_that_a_family_leaves_out_is_named(one_rank, model_folder, monkeypatch):
    monkeypatch.setattr(Family, "mlp", lambda family, build: None)
    with pytest.raises(UserError, match=r"it has model\.layers\.0\.mlp\.gate_proj\.weight"):
        one_rank.build(megatron(model_folder()))


def test_a_tensor_that_a_family_asks_for_in_vain_is_named(one_rank, model_folder, monkeypatch):
    monkeypatch.setattr(Family, "mlp", lambda family, build: build.row_linear("down"))
    with pytest.raises(UserError, match=r"no model\.layers\.0\.mlp\.down\.weight.* nearest .*mlp\.down_proj\.weight"):
        one_rank.build(megatron(model_folder()))


def test_an_ignored_window_shows_however_wide_it_is(one_rank, model_folder, monkeypatch):
    import_megatron()
    monkeypatch.setattr(
        "nemo_rl.policy.megatron.layers.attention.attend", lambda *args, window, **rest: attend(*args, **rest)
    )
    with pytest.raises(UserError, match=REFUSAL):
        one_rank.build(megatron(model_folder("mistral", sliding_window=200)))


def forget_sections(worker):
    original = Rule.map
    Rule.map = lambda rule, *args: original(replace(rule, sections={}), *args)


@pytest.mark.slow
def test_a_fault_that_only_tensor_parallelism_has_is_refused(two_ranks, model_folder):
    two_ranks.build(megatron(model_folder("qwen3_moe"), "tp2 sp")).apply(forget_sections)
    with pytest.raises(AssertionError, match=REFUSAL):  # which ends these ranks
        two_ranks.build(megatron(model_folder("qwen3_moe"), "tp2 sp"))


@pytest.mark.slow
def test_a_model_that_is_cut_in_every_way_passes(two_ranks, model_folder):
    sizes = {"vocab_size": 1100, "pad_token_id": 1099, "intermediate_size": 600, "num_hidden_layers": 4}
    groups = {"n_routed_experts": 32, "n_group": 4, "topk_group": 2}
    for folder, layout in [
        (model_folder("qwen2", max_window_layers=3, sliding_window=9, **sizes), "tp2"),
        (model_folder("qwen3_moe", num_experts=12, **sizes), "ep2"),
        (model_folder("deepseek_v3", first_k_dense_replace=2, moe_intermediate_size=300, **groups, **sizes), "ep2"),
    ]:
        settings = megatron(folder, layout)
        Case.of(folder, *tiny.conversations()).check(two_ranks.build(settings), settings)


def test_the_miniature_of_a_235b_model_is_under_2_gb(tmp_path, monkeypatch):
    import_megatron()
    from nemo_rl.policy.megatron.miniature import Miniature

    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "moe_intermediate_size": 1536}
    monkeypatch.setattr(source, "WeightSource", lambda name, section: EmptySource(name))
    whole = source.WeightReader(config_folder(tmp_path, "Qwen/Qwen3-30B-A3B", **sizes), LoRAConfig(), 0)
    miniature = Miniature(whole, Parallelism(tensor=4, pipeline=2, expert=16))
    values = [sum(shape.numel() for shape in model.shapes.values()) for model in (whole, miniature)]
    assert values[0] > 235e9 and 4 * values[1] < 2e9
