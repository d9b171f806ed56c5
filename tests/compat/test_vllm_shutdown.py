"""What `compat/vllm_shutdown.py` assumes of vLLM. Importing vLLM is slow and changes torch, so its source is read."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch.distributed as dist

from nemo_rl.compat import vllm_shutdown


@pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")
def test_vllm_still_destroys_the_default_process_group():
    site_packages = Path(find_spec("vllm").origin).parents[1]
    source = site_packages.joinpath(*vllm_shutdown.PARALLEL_STATE.split(".")).with_suffix(".py").read_text()
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    assert "destroy_model_parallel" in functions
    assert "torch.distributed.destroy_process_group()" in ast.unparse(functions["destroy_distributed_environment"])


def test_only_subgroups_are_destroyed_in_the_block(monkeypatch):
    destroyed = []
    monkeypatch.setattr(dist, "destroy_process_group", lambda group=None: destroyed.append(group))
    with vllm_shutdown.keeping_default_process_group():
        dist.destroy_process_group()
        dist.destroy_process_group("subgroup")
    assert destroyed == ["subgroup"]
