"""Exports of LoRA runs on mixtures of experts."""

import shutil

import peft
import pytest

from tests.checkpoint.test_export import error, export
from tests.support import local, oracle, towers
from tests.support.training import TOLERANCE

EXPERTS = "policy.lora.adapt_experts=true"


def check_exports(folder, tmp_path, overrides, loaders=(oracle.load,)):
    settings = ["sft={max_num_steps:1,val_period:0}", "policy.train_global_batch_size=4", "policy.lora.enabled=true"]
    settings += ["policy.optimizer.kwargs.lr=1e-2", f"policy.model_name={folder}", f"logger.log_dir={tmp_path / 'run'}"]
    workers = local.run("sft", [*settings, *overrides])
    out = export(tmp_path)
    assert error(loaders[0](out), workers, folder) < TOLERANCE
    assert error(loaders[0](folder), workers, folder) > 1e-3
    shutil.rmtree(out)
    export(tmp_path, "--adapter")
    for load in loaders:
        model = peft.PeftModel.from_pretrained(load(folder), out)
        assert error(model, workers, folder) < TOLERANCE
        assert all(factor.any() for name, factor in model.named_parameters() if ".lora_B." in name)  # none is left over


def test_experts_alone_export_merged_and_for_peft_where_the_model_stores_their_transpose(model_folder, tmp_path):
    check_exports(model_folder("llama4_text"), tmp_path, [EXPERTS, "policy.lora.target_modules=[]"])


@pytest.mark.parametrize("overrides", [[], [EXPERTS]], ids=["linear layers", "and experts"])
def test_peft_does_not_take_a_long_list_of_targets_for_the_names_of_experts(model_folder, tmp_path, overrides):
    """peft shortens a list of 20 or more targets to their endings, which here include `up_proj`."""
    check_exports(model_folder("deepseek_v3", num_hidden_layers=3), tmp_path, overrides)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # those for the other class
def test_the_experts_adapter_loads_onto_the_base_with_and_without_its_tower(tmp_path):
    folder = towers.save_model(tmp_path / "model", "qwen3_5_moe")
    check_exports(folder, tmp_path, [EXPERTS], loaders=(towers.load, oracle.load))
