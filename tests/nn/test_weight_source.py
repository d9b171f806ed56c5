"""Slices of a model's files, against what plain transformers loads."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained, weight_source
from nemo_rl.nn.weight_files import StoredTensor, write_file
from nemo_rl.nn.weight_source import WeightSource
from nemo_rl.policy.dtensor.loader import keep_first_layers
from nemo_rl.policy.dtensor.sharding import layers_of
from tests.support import oracle, quantised, tiny, towers
from tests.support.layouts import parse
from tests.support.training import config


def check(source, expected):
    choose = random.Random(0)
    assert [name for name, _ in source.model.named_parameters()] == [name for name, _ in expected.named_parameters()]
    for name, tensor in expected.state_dict().items():
        box = tuple(slice(*sorted(choose.sample(range(size + 1), 2))) for size in tensor.shape)
        assert source.read(name, box).float().equal(tensor[box].float()), name
        assert source.whole(name).float().equal(tensor.float()), name
    torch.testing.assert_close(dict(source.model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    assert source.fingerprint() == pretrained.fingerprint(expected.parameters())
    assert all(parameter.is_meta for parameter in source.model.parameters())


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_any_slice_is_that_of_the_loaded_model(model_folder, architecture):
    check(WeightSource(model_folder(architecture)), oracle.load(model_folder(architecture)))


@pytest.mark.parametrize("family", towers.FAMILIES)
def test_also_with_a_tower(tmp_path, family):
    folder = towers.save_model(tmp_path, family)
    check(WeightSource(folder, whole=True), towers.load(folder))


@pytest.mark.parametrize(("architecture", "method"), [("deepseek_v3", "fp8"), ("gpt_oss", "mxfp4")])
def test_also_when_quantised(model_folder, tmp_path, architecture, method):
    folder, plain = quantised.save_pair(model_folder(architecture, intermediate_size=64), tmp_path, method)
    check(WeightSource(folder), oracle.load(plain))


@pytest.mark.parametrize("form", ["shards", "bin", "equal head", "other head", "head alone", "no prefix"])
def test_also_in_each_form_of_files(model_folder, tmp_path, form):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if "head" in form:
        embedding = (weights.pop if form == "head alone" else weights.get)("model.embed_tokens.weight")
        weights["lm_head.weight"] = embedding + (form == "other head")
    if form == "shards":
        oracle.load(model_folder()).bfloat16().save_pretrained(folder, max_shard_size=4000)
    elif form == "bin":
        torch.save(oracle.load(model_folder()).state_dict(), folder / "pytorch_model.bin")
    else:
        cut = "model." if form == "no prefix" else ""
        save_file({name.removeprefix(cut): tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    check(WeightSource(str(folder)), oracle.load(folder))


def test_files_that_are_cut_short_or_missing_are_named(model_folder, tmp_path):
    file = shutil.copytree(model_folder(), tmp_path / "model") / "model.safetensors"
    for damage in (lambda: file.write_bytes(file.read_bytes()[:-1]), file.unlink):
        damage()
        with pytest.raises(UserError, match="Cannot load the weights"):
            WeightSource(str(file.parent))


def count_reads(worker):
    """Builds the worker again, and returns how many values it has read from the model's files."""
    counts, open_weights = [], weight_source.open_weights

    def counting(stored):
        return StoredTensor(
            stored.shape, stored.dtype, lambda box: counts.append((part := stored.read(box)).numel()) or part
        )

    weight_source.open_weights = lambda *args: {key: counting(stored) for key, stored in open_weights(*args).items()}
    try:
        type(worker)(worker.config)
    finally:
        weight_source.open_weights = open_weights
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dtensor dp4", "dtensor ep2 dp2", "megatron tp2 sp ep2"])
def test_a_rank_reads_little_more_than_its_own_part(processes, model_folder, layout):
    folder = model_folder("qwen3_moe", num_hidden_layers=16, moe_intermediate_size=256, initializer_range=0.05)
    size, settings = parse(layout)
    counts = processes(size).build(config(folder, **settings)).apply(count_reads)
    total = sum(tensor.numel() for tensor in load_file(Path(folder, "model.safetensors")).values())
    assert all(0.24 * total < count < 0.4 * total for count in counts)


@pytest.mark.parametrize(
    ("architecture", "settings", "kept"),
    [
        ("llama", {}, 2),
        ("qwen2", {"max_window_layers": 3}, 4),
        ("deepseek_v3", {"first_k_dense_replace": 4}, 5),
        ("qwen3_next", {"layer_types": 2 * ["linear_attention", "linear_attention", "full_attention"]}, 3),
    ],
)
def test_the_self_check_keeps_the_first_layer_of_each_kind(tmp_path, architecture, settings, kept):
    keep_first_layers(model := oracle.load(tiny.save_model(tmp_path, architecture, num_hidden_layers=6, **settings)))
    assert len(layers_of(model)) == kept and model(torch.tensor([[5, 6]]), use_cache=False).logits.isfinite().all()


def test_a_file_that_is_written_in_pieces_is_read_by_the_library(tmp_path):
    tensors = {"odd": torch.randn(3).bfloat16(), "turned": torch.randn(2, 5).T, "count": torch.tensor(3)}
    tensors |= {"none": torch.zeros(0, 2), "flags": torch.tensor([True])}
    write_file(tmp_path / "file", tensors, tensors.values(), {"format": "pt"})
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
