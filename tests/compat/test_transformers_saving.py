import json

from transformers import AutoConfig

from nemo_rl.compat.transformers_saving import PROVENANCE_KEYS, keep_name_prefixes, to_file_layout, unsaved_names
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_source import open_weights
from tests.support import towers


def names_in_files(model):
    return to_file_layout(model, pretrained.named_weights(model)).keys()


def test_fused_experts_get_the_names_that_save_pretrained_gave_them(model_folder):
    folder = model_folder("qwen3_moe")
    model = pretrained.meta_model(pretrained.load_config(folder))
    assert names_in_files(model) == open_weights(folder).keys() != pretrained.named_weights(model).keys()
    assert not unsaved_names(model)


def test_a_towers_prefix_is_lost_without_the_workaround(tmp_path):
    model = pretrained.meta_model(pretrained.load_config(towers.save_model(tmp_path, "gemma3")))
    assert not any("vision_model." in name for name in names_in_files(model))
    keep_name_prefixes(model)
    assert any("vision_model." in name for name in names_in_files(model))


def test_a_serialised_config_has_the_provenance_keys():
    assert set(PROVENANCE_KEYS) <= json.loads(AutoConfig.for_model("llama").to_json_string(use_diff=False)).keys()
