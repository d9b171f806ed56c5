import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from nemo_rl.batch import Batch
from nemo_rl.checkpoint.export import check_export, export_checkpoint
from nemo_rl.checkpoint.folder import RECORD, find_checkpoint, seal
from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import jobs, local, oracle, quantised, tiny
from tests.support.ranks import streamed_weights
from tests.support.training import TOLERANCE, config

LORA = "policy.lora.enabled=true"


@pytest.fixture
def train(tmp_path):
    def run(model, *overrides, ranks=None):
        settings = ["sft={max_num_steps:2,val_period:0}", "policy.optimizer.kwargs.lr=1e-2", *overrides]
        return local.run("sft", [f"policy.model_name={model}", f"logger.log_dir={tmp_path / 'run'}", *settings], ranks)

    return run


def export(tmp_path, *options, status=0):
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *options]) == status
    return tmp_path / "out"


def error(model, workers, folder, **settings):
    ours = Policy(workers, config(folder, **settings)).logprobs(Batch.from_sequences(*tiny.conversations()), Sampling())
    return oracle.error(torch.cat(oracle.all_logprobs(model, *tiny.conversations())), ours)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe", "deepseek_v3", "jamba"])
def test_plain_transformers_gives_the_trainers_logprobs(
    two_ranks, train, model_folder, tmp_path, architecture, adapter
):
    folder = model_folder(architecture)
    workers = train(folder, *adapter, ranks=two_ranks)
    out = export(tmp_path)
    assert error(oracle.load(out), workers, folder) < TOLERANCE < 1e-2 < error(oracle.load(folder), workers, folder)
    # Other programs know a model's tensors by the names and ties that it was published with.
    assert load_file(out / "model.safetensors").keys() == load_file(f"{folder}/model.safetensors").keys()
    assert (out / "generation_config.json").read_text() == Path(folder, "generation_config.json").read_text()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "deepseek_v3"])
def test_the_adapter_alone_loads_in_peft(train, model_folder, tmp_path, architecture):
    folder = model_folder(architecture)
    workers = train(folder, LORA)
    model = peft.PeftModel.from_pretrained(oracle.load(folder), export(tmp_path, "--adapter"))
    assert error(model, workers, folder) < TOLERANCE


def test_a_bfloat16_export_is_bit_for_bit_what_the_generator_gets(train, model_folder, tmp_path):
    stream = train(model_folder("deepseek_v3"), "policy.precision=bfloat16").apply(streamed_weights)[0]
    model = oracle.load(export(tmp_path, "--dtype", "bfloat16"), dtype="auto")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.dtype == torch.bfloat16
    # transformers widens the router's weight as it loads.
    assert all(torch.equal(model.state_dict()[name].float(), tensor.float()) for name, tensor in stream.items())


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "adapter"), [("llama", []), ("qwen3_moe", []), ("qwen2", [LORA])])
def test_a_megatron_checkpoint_exports_alike(two_ranks, train, model_folder, tmp_path, architecture, adapter):
    folder, layout = model_folder(architecture), {"enabled": True, "pipeline_model_parallel_size": 2}
    workers = train(
        folder, "policy.megatron_cfg={enabled:true,pipeline_model_parallel_size:2}", *adapter, ranks=two_ranks
    )
    assert error(oracle.load(export(tmp_path)), workers, folder, megatron_cfg=layout) < TOLERANCE


def test_a_full_checkpoint_exports_without_its_starting_model_even_an_untied_one(train, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.randn(len(tiny.VOCABULARY), 32)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    workers = train(folder)
    shutil.rmtree(folder)
    assert error(oracle.load(export(tmp_path)), workers, model_folder()) < TOLERANCE


@pytest.mark.slow
def test_grpo_starts_from_an_sft_export_of_a_base_model_with_its_template(train, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    train(folder)
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "x"}]
    assert AutoTokenizer.from_pretrained(export(tmp_path)).apply_chat_template(messages, tokenize=False) == "q\nx</s>"
    local.run("grpo", [*jobs.tiny_job(tmp_path / "out", tmp_path / "grpo", 3), LORA])
    steps = jobs.read_lines(tmp_path / "grpo/run/metrics.jsonl")[1:]
    assert all(row["train/token_mult_prob_error"] < 1.001 and row["train/grad_norm"] > 0 for row in steps)


def test_an_export_stops_at_the_end_that_it_was_taught_wherever_its_checkpoints_are(train, model_folder, tmp_path):
    train(model_folder(eos_token_id=3), f"checkpointing.checkpoint_dir={tmp_path / 'elsewhere'}")
    assert oracle.load(export(tmp_path)).generation_config.eos_token_id == [3, tiny.EOS]


def test_an_adapter_is_merged_into_no_other_base(train, model_folder, tmp_path, capsys):
    train(shutil.copytree(model_folder(), tmp_path / "model"), LORA)
    shutil.rmtree(tmp_path / "model")
    export(tmp_path, status=1)
    export(tmp_path, "--base-model", model_folder(seed=1), status=1)
    missing, other = capsys.readouterr().err.splitlines()
    assert "--base-model" in missing and "other weights" in other
    assert (export(tmp_path, "--base-model", model_folder()) / "model.safetensors").exists()


def test_mistakes_are_one_line_and_overwrite_nothing(train, model_folder, tmp_path, capsys):
    export(tmp_path, status=1)
    train(model_folder())
    export(tmp_path, "--adapter", status=1)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()
    assert [path.name for path in export(tmp_path, status=1).iterdir()] == ["mine"]
    causes = ["No checkpoint at", "without LoRA", "not an empty folder"]
    assert all(cause in line for cause, line in zip(causes, capsys.readouterr().err.splitlines(), strict=True))


def read_json(file):
    return json.loads(Path(file).read_text())


def edit_json(file, drop=(), **changes):
    Path(file).write_text(json.dumps({k: v for k, v in read_json(file).items() if k not in drop} | changes))


@pytest.fixture
def published(model_folder, tmp_path):
    """A model with its files as transformers 4 wrote them."""
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    old = {"rope_theta": 100_000, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.42.3"}
    edit_json(folder / "config.json", ["rope_parameters", "dtype"], **old)
    old = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.TEMPLATE}
    edit_json(folder / "tokenizer_config.json", ["backend"], **old)
    (folder / "chat_template.jinja").unlink()
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    return folder


def small_files(folder):
    """The config as its values, and each other file but the weights and the card as its bytes."""
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix not in (".safetensors", ".md")}
    return files | {"config.json": read_json(folder / "config.json")}


@pytest.mark.parametrize("adapter", [[], [LORA]], ids=["full", "lora"])
def test_an_export_keeps_the_starting_models_files_and_changes_only_the_dtype(train, published, tmp_path, adapter):
    expected = small_files(published)
    expected["config.json"]["torch_dtype"] = "float32"
    train(published, *adapter)
    if not adapter:
        shutil.rmtree(published)
    assert small_files(export(tmp_path)) == expected


def test_a_template_that_the_user_set_is_where_every_version_of_transformers_looks(train, published, tmp_path):
    (tmp_path / "mine.jinja").write_text(template := tiny.TEMPLATE.replace(":", "="))
    train(published, f"policy.tokenizer.chat_template={tmp_path / 'mine.jinja'}")
    out, original = export(tmp_path), read_json(published / "tokenizer_config.json")
    assert read_json(out / "tokenizer_config.json") == original | {"chat_template": template}
    assert (out / "chat_template.jinja").read_text() == AutoTokenizer.from_pretrained(out).chat_template == template


def test_a_tokenizer_that_the_user_set_is_exported_with_its_own_files(train, published, model_folder, tmp_path):
    train(model_folder(), f"policy.tokenizer.name={published}")
    files, expected = small_files(export(tmp_path)), small_files(published)
    assert files == expected | {"config.json": read_json(f"{model_folder()}/config.json")}


def test_a_reward_model_differs_from_its_starting_model_in_its_head_and_padding(published, tmp_path):
    edit_json(published / "config.json", pad_token_id=tiny.EOS)
    overrides = [f"policy.model_name={published}", f"logger.log_dir={tmp_path / 'run'}"]
    local.run("rm", [*overrides, "rm={max_num_steps:1,val_period:0}", "policy.train_global_batch_size=2"])
    head = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    changes = head | {"label2id": {"LABEL_0": 0}, "pad_token_id": 0, "torch_dtype": "float32"}
    assert read_json(export(tmp_path) / "config.json") == read_json(published / "config.json") | changes


def test_code_that_the_config_names_is_exported_with_it_or_no_longer_named(train, published, tmp_path):
    edit_json(published / "config.json", auto_map={"AutoModel": "modeling_mine.Mine"})
    edit_json(published / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_gone.Gone", None]})
    (published / "modeling_mine.py").write_text("raise SystemExit('a run must not import this')")
    train(published)
    out = export(tmp_path)
    assert "auto_map" in read_json(out / "config.json") and (out / "modeling_mine.py").exists()
    assert "auto_map" not in read_json(out / "tokenizer_config.json")


def test_a_checkpoint_without_the_original_files_takes_them_from_a_starting_model_that_is_unchanged(
    train, published, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as earlier_release:
        for function in ("config_files", "tokenizer_files"):
            earlier_release.setattr(f"nemo_rl.checkpoint.source_files.{function}", lambda _: {})
        train(published)
    moved = published.rename(tmp_path / "moved")
    expected = small_files(moved)
    expected["config.json"]["torch_dtype"] = "float32"
    assert small_files(export(tmp_path, "--base-model", str(moved))) == expected
    assert "transformers 4" not in "".join(capsys.readouterr())

    edit_json(moved / "config.json", rope_theta=5)
    edit_json(moved / "tokenizer_config.json", pad_token="<unk>")
    for options in ([], ["--base-model", str(moved)]):
        shutil.rmtree(tmp_path / "out")
        out = export(tmp_path, *options)
        assert oracle.load(out).config.rope_parameters["rope_theta"] == 100_000
        assert AutoTokenizer.from_pretrained(out).pad_token == "<pad>"
        assert "".join(capsys.readouterr()).count("transformers 4 may misread") == 2


def with_prediction_layer(source, folder):
    """As in DeepSeek-V3, it follows the last layer. Returns its tensors."""
    file = shutil.copytree(source, folder) / "model.safetensors"
    weights = load_file(file)
    extra = {name.replace(".1.", ".2.", 1): 2 * weights[name] for name in weights if name.startswith("model.layers.1.")}
    extra["mtp.fc.weight"] = torch.randn(4, 4).bfloat16()
    save_file(weights | extra, file, {"format": "pt"})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return extra


@pytest.mark.parametrize("adapter", [[], [LORA]], ids=["full", "lora"])
def test_tensors_that_training_does_not_load_are_copied(train, model_folder, tmp_path, adapter):
    extra = with_prediction_layer(model_folder("deepseek_v3"), tmp_path / "model")
    train(tmp_path / "model", *adapter)
    out = export(tmp_path, "--max-shard-size", "50KB")
    places = read_json(out / "model.safetensors.index.json")["weight_map"]
    assert places.keys() == load_file(tmp_path / "model/model.safetensors").keys()
    torch.testing.assert_close({name: load_file(out / places[name])[name] for name in extra}, extra, rtol=0, atol=0)


def test_without_the_starting_model_the_config_declares_no_layers_that_the_export_lacks(
    train, model_folder, tmp_path, capsys
):
    with_prediction_layer(model_folder(), tmp_path / "model")
    train(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    assert read_json(export(tmp_path) / "config.json")["num_nextn_predict_layers"] == 0
    assert "--base-model" in "".join(capsys.readouterr())


def test_unloaded_tensors_of_a_quantised_model_become_plain_too(train, model_folder, tmp_path):
    extra = with_prediction_layer(model_folder(), tmp_path / "model")
    fp8, plain = quantised.save_pair(tmp_path / "model", tmp_path, "fp8")
    train(fp8)
    out, expected = export(tmp_path), load_file(f"{plain}/model.safetensors")
    weights = load_file(out / "model.safetensors")
    assert weights.keys() == expected.keys() and "quantization_config" not in read_json(out / "config.json")
    assert all(torch.equal(weights[name], expected[name]) for name in extra)


@pytest.mark.parametrize(
    ("trained_by", "recorded", "architecture"),
    [("sft", "", "LlamaForCausalLM"), ("rm", "my_critic", "LlamaForSequenceClassification")],
)
def test_an_export_needs_no_known_algorithm_no_other_section_and_no_optimizer(
    model_folder, tmp_path, capsys, trained_by, recorded, architecture
):
    overrides = [f"policy.model_name={model_folder()}", f"logger.log_dir={tmp_path / 'run'}"]
    overrides += [f"{trained_by}={{max_num_steps:1,val_period:0}}", "policy.train_global_batch_size=2"]
    local.run(trained_by, overrides)
    original = find_checkpoint(tmp_path / "run")
    saved = shutil.copytree(original.path, tmp_path / "any name")
    tensor_file = saved / "state/rank_0.safetensors"
    shapes = json.loads(safe_open(tensor_file, "pt").metadata()["shapes"])
    shapes = {name: shape for name, shape in shapes.items() if name.startswith("model/")}
    weights = {name: tensor.clone() for name, tensor in load_file(tensor_file).items() if name.startswith("model/")}
    save_file(weights, tensor_file, {"shapes": json.dumps(shapes)})
    (saved / RECORD).unlink()
    seal(saved, replace(original.record, algorithm=recorded, config={"policy": original.record.config["policy"]}))
    capsys.readouterr()

    out = export_checkpoint(find_checkpoint(saved), tmp_path / "from python")
    assert capsys.readouterr() == ("", "")
    assert read_json(out / "config.json")["architectures"] == [architecture]
    assert (out / "model.safetensors").read_bytes() == (export(tmp_path) / "model.safetensors").read_bytes()
    assert main(["compare", str(saved), str(tmp_path / "run"), "--out", str(tmp_path / "page.html")]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dtype": "float16"}, "'float32' or 'bfloat16'"),
        ({"max_shard_size": "5GB"}, "number of bytes"),
        ({"adapter": True, "has_lora": False}, "without LoRA"),
        ({"adapter": True, "has_score_head": True}, "scalar head"),
    ],
)
def test_wrong_arguments_are_refused_before_any_work(tmp_path, arguments, cause):
    with pytest.raises(UserError, match=cause):
        check_export(tmp_path / "out", **arguments)
