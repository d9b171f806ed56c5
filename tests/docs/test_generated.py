"""The reference of the config, the model families and the commands agrees with the code."""

import re
import runpy

import pytest

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.cli import _parse
from nemo_rl.config.validation import keys
from nemo_rl.packing.bins import PACKERS
from tests.support.jobs import ROOT

REFERENCE = ROOT / "docs/reference"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs/generate.py"))


def test_the_generated_pages_are_up_to_date(generator):
    stale = [path.name for path, text in generator["pages"]().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run: uv run python docs/generate.py"


def test_every_key_and_section_has_a_description(generator):
    entries = generator["config_entries"]()
    undescribed = [name for name, entry in entries.items() if not entry.description]
    assert not undescribed, "write a docstring under each of these fields"
    assert all(f"`{name}`" in entries["policy.sequence_packing.algorithm"].description for name in PACKERS)


def test_the_config_reference_has_a_row_for_every_key():
    rows = re.findall(r"^\| \*\*`([\w.]+)`", (REFERENCE / "config.md").read_text(encoding="utf-8"), re.MULTILINE)
    known = {key for job_class in ALGORITHMS.values() for key in keys(job_class)}
    as_the_policys = {key.replace("policy.", "value.", 1) for key in known if key.startswith("policy.")} - set(rows)
    assert sorted(rows) == sorted(known - as_the_policys) and "value.model_name" in rows


def test_the_command_reference_has_every_command_and_option(capsys):
    def help_text(*command):
        with pytest.raises(SystemExit):
            _parse([*command, "--help"])
        return capsys.readouterr().out

    page = (REFERENCE / "cli.md").read_text(encoding="utf-8")
    commands = re.findall(r"^    (\w+)", help_text(), re.MULTILINE)
    assert {*ALGORITHMS} < {*commands}
    for command in commands:
        assert f"`nemo-rl {command}`" in page
        for option in re.findall(r"--\w[\w-]*", help_text(command).partition("\n\n")[2]):
            assert f"`{option}" in page, f"nemo-rl {command} {option}"
