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
    ("architecture", "path", "parts"),
    [
        ("llama", "mlp.linear_fc1", ("mlp.up_proj", "mlp.gate_proj")),
        ("qwen3_moe", "pre_mlp_layernorm", ("input_layernorm",)),
        ("qwen3_5_text", "self_attention.in_proj", [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b")]),
        ("qwen3_5_text", "self_attention.linear_qkv", [f"self_attn.{part}_proj" for part in "qvk"]),  # in a later layer
    ],
)
def test_a_wrong_mapping_is_refused(one_rank, model_folder, monkeypatch, architecture, path, parts):
    import_megatron()
    from nemo_rl.policy.megatron.families import base, qwen3_5

    rules = base.DECODER_RULES if path in base.DECODER_RULES else qwen3_5.DELTA_NET_RULES
    monkeypatch.setitem(rules, path, replace(rules[path], parts=tuple(parts)))
    with pytest.raises(UserError, match=REFUSAL):
        one_rank.build(megatron(model_folder(architecture)))


def test_an_ignored_window_shows_however_wide_it_is(one_rank, model_folder, monkeypatch):
    import_megatron()
    monkeypatch.setattr("nemo_rl.policy.megatron.layers.attend", lambda *args, **rest: attend(*args[:5], None, **rest))
    with pytest.raises(UserError, match=REFUSAL):
        one_rank.build(megatron(model_folder("mistral", sliding_window=200)))


def forget_sections(worker):
    from nemo_rl.policy.megatron.families.qwen3_moe import Qwen3Moe

    weight_mapping = Qwen3Moe.weight_mapping
    Qwen3Moe.weight_mapping = lambda family: replace(weight_mapping(family), sections={})


@pytest.mark.slow
def test_a_fault_that_only_tensor_parallelism_has_is_refused(two_ranks, model_folder):
    two_ranks.build(megatron(model_folder("qwen3_moe"), "tp2 sp")).apply(forget_sections)
    with pytest.raises(AssertionError, match=REFUSAL):  # which ends these ranks
        two_ranks.build(megatron(model_folder("qwen3_moe"), "tp2 sp"))


@pytest.mark.slow
def test_a_model_that_is_cut_in_every_way_passes(two_ranks, model_folder):
    sizes = {"vocab_size": 1100, "pad_token_id": 1099, "intermediate_size": 600, "num_hidden_layers": 4}
    for folder, layout in [
        (model_folder("qwen2", max_window_layers=3, sliding_window=9, **sizes), "tp2"),
        (model_folder("qwen3_moe", num_experts=12, **sizes), "ep2"),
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
