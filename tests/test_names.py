"""One meaning for a class's name, and tests that are named for behaviour alone."""

import ast
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
ACTORS = "nemo_rl/distributed/host.py"  # Ray shows an actor under its class's name, so these are named for their roles


def nodes(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield file, node


def test_no_class_or_type_name_is_defined_twice():
    files = defaultdict(list)
    for file, node in nodes("nemo_rl"):
        if isinstance(node, ast.ClassDef | ast.TypeAlias) and file != ACTORS:
            files[node.name if isinstance(node, ast.ClassDef) else node.name.id].append(file)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_no_test_name_starts_with_a_label():
    functions = [
        (file, node) for file, node in nodes("tests") if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    assert [f"{file}::{node.name}" for file, node in functions if re.match(r"test_[a-z]\d+_", node.name)] == []
