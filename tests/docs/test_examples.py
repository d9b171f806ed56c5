"""The examples of the README, the tutorial and the how-to guides run as they are written, on tiny models."""

import os
import shlex
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from tests.support import forked, manual, stand_ins
from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow

TUTORIAL = sorted(manual.DOCS.glob("tutorial/[0-9]*.md"))
GUIDES = sorted(set(manual.DOCS.glob("how-to/*.md")) - {manual.DOCS / "how-to/index.md"})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return stand_ins.save_models(tmp_path_factory.mktemp("stand_ins"))


@pytest.fixture
def clone(models, tmp_path):
    """The reader's working directory. A folder there takes the place of the hub's model of the same name."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / models.name).symlink_to(models)
    return tmp_path


def run_command(line, folder):
    words = shlex.split(line, comments=True)
    variables = {}
    while "=" in words[0]:
        name, _, variables[name] = words.pop(0).partition("=")
    programs = Path(sys.executable).parent
    if words[:2] != ["uv", "run"]:
        return subprocess.run(["bash", "-ec", line], cwd=folder, capture_output=True, text=True)
    program, *arguments = words[2:]
    if program != "python":
        arguments.insert(0, program if program.endswith(".py") else programs / program)
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    return forked.run(arguments, cwd=folder, prepare=stand_ins.use_ray_only_for_several_ranks, PATH=path, **variables)


def follow(page, folder):
    """Do what the page tells its reader to do. Returns how many commands that took."""
    commands_run = 0
    script_names = (f"example_{number}.py" for number in count())
    for block in manual.blocks(page):
        if not block.is_run:
            continue
        commands = block.commands
        if block.file_name:
            (folder / block.file_name).parent.mkdir(parents=True, exist_ok=True)
            (folder / block.file_name).write_text(block.text)
        elif block.language == "python":
            script = folder / next(script_names)
            script.write_text(block.text)
            commands = [f"uv run python {script.name}"]
        for line in commands:
            done = run_command(line, folder)
            output = done.stdout + done.stderr
            assert done.returncode == 0, f"{page.name}: {line}\n{output}"
            commands_run += 1
    return commands_run


def test_the_readme(clone):
    assert follow(ROOT / "README.md", clone) > 0


def test_the_tutorial(clone):
    assert TUTORIAL
    for page in TUTORIAL:
        assert follow(page, clone) > 0


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide(page, clone):
    if not follow(page, clone):
        assert not manual.blocks(page)[0].is_run, "a guide opens with an example that runs, or says why none can"
