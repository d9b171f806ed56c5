"""The names of vLLM's arguments, for a check before anything starts."""

import ast
from importlib.util import find_spec
from pathlib import Path


def vllm_arguments() -> list[str]:
    """The fields of `EngineArgs`, read from its source: vLLM 0.35 takes many seconds to import. A test compares."""
    spec = find_spec("vllm")
    assert spec is not None and spec.origin is not None
    module = ast.parse(Path(spec.origin).with_name("engine").joinpath("arg_utils.py").read_bytes())
    found = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "EngineArgs")
    return [ast.unparse(node.target) for node in found.body if isinstance(node, ast.AnnAssign)]
