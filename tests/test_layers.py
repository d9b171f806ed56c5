"""The rules of docs/architecture.md. import-linter's contracts are in pyproject.toml."""

import re
import sys
from pathlib import Path

from tests.support import jobs

PACKAGE = jobs.ROOT / "nemo_rl"


def test_imports_point_down_and_policy_and_generation_do_not_import_each_other():
    done = jobs.run(["--no-cache"], [str(Path(sys.executable).with_name("lint-imports"))], cwd=jobs.ROOT)
    assert "0 broken" in done.stdout


def test_no_algorithm_knows_where_it_runs():
    for file in PACKAGE.glob("algorithms/*.py"):
        assert not re.findall(r"(?i)(?<![a-z])(?:ray(?![a-z])|refit|gpu|cuda|megatron|dtensor)", file.read_text()), file


def test_the_manual_lists_the_packages_parts():
    table = (jobs.ROOT / "docs/architecture.md").read_text().partition("## Decisions")[0]
    listed = {name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"`(.*?)`", cell)}
    folders = {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")}
    assert listed == folders | {file.name for file in PACKAGE.glob("[!_]*.py")}
