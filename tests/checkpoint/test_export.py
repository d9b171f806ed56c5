import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from nemo_rl.batch import Batch
from nemo_rl.cli import main
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import jobs, local, oracle, tiny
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
    assert main(["grpo", f"policy.model_name={tmp_path / 'run'}"]) == 1
    causes = ["No checkpoint at", "without LoRA", "not an empty folder", "nemo-rl export"]
    assert all(cause in line for cause, line in zip(causes, capsys.readouterr().err.splitlines(), strict=True))
