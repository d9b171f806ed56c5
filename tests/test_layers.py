"""The rules of docs/explanation/architecture.md. import-linter's contracts are in pyproject.toml."""

import ast
import re
import sys
from pathlib import Path

import pytest

import nemo_rl
from tests.support import jobs

PACKAGE = jobs.ROOT / "nemo_rl"
ON_THE_PUBLIC_API = [
    *sorted(PACKAGE.glob("algorithms/*.py")),
    *(jobs.ROOT / f"examples/{name}.py" for name in ("branching_rollouts", "grpo_loop", "kto", "rejection_sampling")),
]
# What a `Run` and a `Model` have for each other's use.
INTERNAL_ATTRIBUTES = {"driver", "info", "sampler", "logger", "schedule", "inputs", "timer", "on_result", "steps_done"}


def test_the_import_contracts_hold():
    done = jobs.run(["--no-cache"], [str(Path(sys.executable).with_name("lint-imports"))], cwd=jobs.ROOT)
    assert "0 broken" in done.stdout


@pytest.mark.parametrize("file", ON_THE_PUBLIC_API, ids=lambda file: file.name)
def test_algorithms_and_examples_use_only_public_names(file):
    """import-linter sees the imports of modules, but not the attributes of `nemo_rl`."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            assert node.attr not in INTERNAL_ATTRIBUTES
            assert ast.unparse(node.value) != "nemo_rl" or node.attr in nemo_rl.__all__
        elif isinstance(node, ast.ImportFrom) and node.module == "nemo_rl":
            assert {alias.name for alias in node.names} <= set(nemo_rl.__all__)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("nemo_rl."):
            assert node.module.startswith(("nemo_rl.algorithms.", "nemo_rl.envs.math"))


def test_every_public_name_resolves():
    assert sorted(nemo_rl._LOCATIONS) == sorted(nemo_rl.__all__)
    assert all(getattr(nemo_rl, name) for name in nemo_rl.__all__)


def test_the_manual_lists_the_packages_parts_and_names_only_files_that_exist():
    manual = (jobs.ROOT / "docs/explanation/architecture.md").read_text()
    table = manual.partition("## Layout")[2].partition("\n## ")[0]
    listed = {name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"`(.*?)`", cell)}
    folders = {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")}
    assert listed == folders | {file.name for file in PACKAGE.glob("[!_]*.py")}
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", manual):
        assert (PACKAGE / path).exists() or (jobs.ROOT / path).exists(), path
