"""Tests are named for behaviour alone."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def nodes(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield file, node


def test_no_test_name_starts_with_a_label():
    functions = [
        (file, node) for file, node in nodes("tests") if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    assert [f"{file}::{node.name}" for file, node in functions if re.match(r"test_[a-z]\d+_", node.name)] == []
