"""transformers' model files have the global functions and private attributes that we use."""

import pytest
import torch

from nemo_rl.compat import transformers_model_files as model_files
from tests.support import oracle


def test_a_model_tells_its_attention_and_its_layer_class(model_folder):
    model = oracle.load(model_folder())
    assert model_files.attention_implementation(model) == "eager"
    assert "LlamaDecoderLayer" in model_files.layer_class_names(model)


def test_an_attention_module_looks_up_its_rope_when_it_runs(model_folder):
    model = oracle.load(model_folder())
    attention = model.model.layers[0].self_attn
    native_rope = model_files.rope_function(attention)
    calls = []
    attention.forward = model_files.forward_with_rope(attention, lambda *args: calls.append(1) or native_rope(*args))
    model(torch.tensor([[5, 6]]))
    assert len(calls) == 1  # the second layer, from the same file, keeps the model's function
    assert model_files.rope_function(model.model.norm) is None


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("qwen3_5_text", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule", "create_recurrent_attention_mask"]),
        ("bamba", ["mamba2_chunk_scan"]),
        ("jamba", ["mamba_selective_scan"]),
    ],
)
def test_recurrent_models_define_the_operators_that_are_replaced(model_folder, family, names):
    model = oracle.load(model_folder(family))
    assert all(model_files.defines_function(model, name) for name in names)
