"""Workarounds for vLLM 0.35 that apply before it is imported. This file does not import vLLM."""

import ast
import os
from importlib.util import find_spec
from pathlib import Path


def engine_argument_names() -> list[str]:
    """The fields of vLLM's `EngineArgs`, for checking a config before anything starts.

    They are read from vLLM's source, because vLLM 0.35 takes many seconds to import and lists them nowhere else.
    """
    spec = find_spec("vllm")
    assert spec is not None and spec.origin is not None
    module = ast.parse(Path(spec.origin).with_name("engine").joinpath("arg_utils.py").read_bytes())
    engine_args = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "EngineArgs")
    return [ast.unparse(node.target) for node in engine_args.body if isinstance(node, ast.AnnAssign)]


def use_separate_compile_cache(replica: str) -> None:
    """Give this replica its own subfolder of vLLM's cache.

    vLLM 0.35 rewrites a file of its compile cache in place, while a replica that starts beside it may be reading it.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    root = os.environ.get("VLLM_CACHE_ROOT", Path(cache_home, "vllm"))
    os.environ["VLLM_CACHE_ROOT"] = str(Path(root, f"replica_{replica}"))
