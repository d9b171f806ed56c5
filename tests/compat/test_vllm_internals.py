"""The names that compat/vllm_internals.py, vllm_images.py and vllm_startup.py rely on are still in vLLM.

Importing vLLM is slow and changes torch, so these tests read its source. The slow tests in tests/generation run it.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest

from nemo_rl.compat import vllm_startup

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")

RELIED_ON = {
    "renderers/base.py": ["Chat template warmup failed", "Multi-modal warmup failed"],
    "lora/worker_manager.py": ["Loading LoRA from tensors"],
    "lora/request.py": ["class _TensorLoRARequest", "_lora_tensors", "_peft_config", "load_inplace"],
    "lora/utils.py": ["def parse_fine_tuned_lora_name"],
    "lora/model_manager.py": ["lora_manager = self", "self.packed_modules", "self.modules"],
    "v1/engine/core.py": ["self.batch_queue"],
    "v1/engine/output_processor.py": ["self.external_req_ids", "self.request_states", "self.routed_experts_chunks"],
    "distributed/aux_output_connector/worker.py": ["get_tp_group().is_first_rank"],
    "distributed/weight_transfer/factory.py": ["def register_engine"],
    "model_executor/model_loader/reload/__init__.py": ["start_reload", "finish_reload"],
    "multimodal/encoder_budget.py": ["all_mm_max_toks_per_item = get_mm_max_toks_per_item("],
    "v1/worker/gpu/mm/encoder_runner.py": ["self.model.embed_multimodal(**mm_kwargs_batch)"],
    "v1/attention/backends/utils.py": ["(r[1] - r[0] + 1) > sliding_window"],
    "v1/worker/gpu/model_states/default.py": ["mm_prefix_clamp_sliding_window"],
    "model_executor/layers/attention/attention.py": ["self.use_mm_prefix", "self.attn_backend"],
    "envs.py": ["VLLM_CACHE_ROOT"],
}


@pytest.mark.parametrize("file", RELIED_ON)
def test_vllm_still_has_the_names(file):
    source = (Path(find_spec("vllm").origin).parent / file).read_text()
    assert [text for text in RELIED_ON[file] if text not in source] == []


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_a_deepstack_family_names_the_missing_layer_only_to_turn_deepstack_off(family):
    source = (Path(find_spec("vllm").origin).parent / f"model_executor/models/{family}.py").read_text()
    assert "not isinstance(self.visual, StageMissingLayer)" in source
    assert source.count("StageMissingLayer") == 2  # the other is the import


def test_the_engines_arguments_are_found_in_its_source():
    assert {"model", "max_num_seqs", "enable_prefix_caching"} <= set(vllm_startup.engine_argument_names())
